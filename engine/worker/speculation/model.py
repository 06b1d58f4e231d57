"""Proposers that run a draft model inside the worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch

from engine.messages import Job, Progress
from engine.proposers.base import Draft, DraftRequest, Proposer
from engine.worker.lanes.base import Lane
from engine.worker.methods.base import Method
from engine.worker.pages import PageManager, PageTable
from engine.worker.prefixes import common_length
from model.kv_cache import KVCache
from model.networks.dflash import DFlash
from model.runtime.runner import DecoderRunner
from model.spans import Grid, Span

_MAX_ROWS = 1024  # per forward pass


@dataclass
class _Context:
    """What the drafter's own KV cache holds for one request."""

    table: PageTable = field(default_factory=lambda: PageTable([]))  # in the drafter's vocabulary
    grid: Grid | None = None
    guesses: Sequence[int] = ()  # the last draft, part of which may be cached too


class _Contexts:
    def __init__(self, capacity: int) -> None:
        self._pages = PageManager(capacity)
        self._by_key = dict[int, _Context]()

    def claim(self, requests: Sequence[DraftRequest]) -> list[tuple[DraftRequest, _Context]]:
        """Reserve as many pages as each request has in the target. Return the requests that fit."""
        claimed = []
        for request in requests:
            context = self._by_key.setdefault(request.key, _Context())
            if not self._pages.reserve(context.table, len(request.pages)):
                active = {other.key for other in requests}
                for key in self._by_key.keys() - active:
                    self.forget(key)
            if self._pages.reserve(context.table, len(request.pages)):
                claimed.append((request, context))
        return claimed

    def forget(self, key: int) -> None:
        if context := self._by_key.pop(key, None):
            self._pages.release(context.table)


class ModelProposer(Proposer):
    """Drafts with a diffusion or causal model, by running a short job on its ordinary lane."""

    def __init__(
        self, runner: DecoderRunner, method: Method, shared_ids: frozenset[int], steps: int
    ) -> None:
        self.runner = runner
        self.method = method
        self.steps = steps
        self.shared_ids = shared_ids
        self.fallback_id = min(shared_ids)
        self.contexts = _Contexts(runner.cache.capacity)

    def forget(self, key: int) -> None:
        self.contexts.forget(key)

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        max_length = self.runner.network.architecture.context
        fitting = [
            request for request in requests if len(request.tokens) + request.length <= max_length
        ]
        claimed = self.contexts.claim(fitting)
        lanes = [self._lane(request, context) for request, context in claimed]
        drafts = self._run(lanes)
        for (_, context), lane in zip(claimed, lanes, strict=True):
            context.table.cached = lane.cache.table.cached
            context.grid = lane.cache.table.grid
            context.guesses = drafts[lane.key]
        return [Draft(drafts.get(request.key, ())) for request in requests]

    def _lane(self, request: DraftRequest, context: _Context) -> Lane:
        context_table = context.table
        new_tokens = request.tokens[len(context_table.tokens) :]
        valid = min(
            context_table.cached,
            len(context_table.tokens) + common_length(new_tokens, context.guesses),
        )
        context_table.tokens += [
            token if token in self.shared_ids else self.fallback_id for token in new_tokens
        ]
        context_table.cached = 0  # until the draft succeeds

        lane = self.method.lane(self._job(request, context_table.tokens))
        table = lane.cache.table
        table.pages = context_table.pages
        if table.grid and table.grid == context.grid:
            table.cached = table.grid.floor(min(valid, table.settled))
        return lane

    def _job(self, request: DraftRequest, tokens: Sequence[int]) -> Job:
        family = self.method.family
        length = request.length
        block_length = family.block_length if family.attention == "block" else length
        steps = min(self.steps, length) * block_length // max(block_length, length)
        return Job(
            key=request.key,
            prompt=tuple(tokens),
            decoding=self.method.draft_decoding(request.decoding),
            max_tokens=length,
            length=length,
            room=length,
            block_length=block_length,
            steps_per_block=max(1, steps),
        )

    def _run(self, lanes: Sequence[Lane]) -> dict[int, list[int]]:
        drafts: dict[int, list[int]] = {lane.key: [] for lane in lanes}
        while lanes := [lane for lane in lanes if not lane.finished]:
            spans: list[Span] = []
            for lane in lanes:
                spans += lane.spans(0)
                if sum(len(span.tokens) for span in spans) >= _MAX_ROWS:
                    break
            for lane, span, result in zip(lanes, spans, self.runner.run(spans), strict=False):
                for progress in lane.advance([span], [result]):
                    assert isinstance(progress, Progress)
                    drafts[lane.key][progress.offset :] = progress.tokens
        return drafts


class DFlashProposer(Proposer):
    """DFlash: one pass over the last token and masks, attending to the target's hidden states."""

    def __init__(self, runner: DecoderRunner, target: KVCache, mask_id: int) -> None:
        drafts = runner.network.architecture.drafts
        assert drafts
        self.runner = runner
        self.target = target
        self.mask_id = mask_id
        self.block_size = drafts.block_size
        self.contexts = _Contexts(runner.cache.capacity)

    def forget(self, key: int) -> None:
        self.contexts.forget(key)

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        claimed = self.contexts.claim(requests)
        self._catch_up(claimed)
        tables = {request.key: context.table.pages for request, context in claimed}
        return _draft_in_one_step(self.runner, requests, tables, self.block_size, self.mask_id)

    def _catch_up(self, claimed: Sequence[tuple[DraftRequest, _Context]]) -> None:
        """Cache the K/V of every committed token except the last, which the target has not run."""
        while claimed := [
            (request, context)
            for request, context in claimed
            if context.table.cached < len(request.tokens) - 1
        ]:
            spans = list[Span]()
            target_pages = list[int]()
            for request, context in claimed:
                start = context.table.cached
                pages = context.table.pages
                stop = min(len(request.tokens) - 1, start + _MAX_ROWS - len(target_pages))
                tokens = request.tokens[start:stop]
                spans.append(Span(tokens, start, wanted=(), pages=pages[:stop], keep=True))
                target_pages += request.pages[start:stop]
                if len(target_pages) == _MAX_ROWS:
                    break
            self._store_context(spans, target_pages)
            for (_, context), span in zip(claimed, spans, strict=False):
                context.table.cached = span.stop

    @torch.inference_mode()
    def _store_context(self, spans: Sequence[Span], pages: Sequence[int]) -> None:
        """Compute the drafter's K/V for `spans` from the hidden states in the target's `pages`."""
        runner = self.runner
        outputs = self.target.read_outputs(torch.tensor(pages).to(runner.device, non_blocking=True))
        batch = runner.describe(spans).on(runner.device)
        cast(DFlash, runner.network).store_context(outputs, batch, runner.cache)
        runner.heartbeat()


@dataclass
class SelfProposer(Proposer):
    """Drafts with the target itself, which denoises a block in one pass over its own KV cache."""

    runner: DecoderRunner
    block_size: int
    mask_id: int

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        tables = {request.key: request.pages for request in requests}
        return _draft_in_one_step(self.runner, requests, tables, self.block_size, self.mask_id)


def _draft_in_one_step(
    runner: DecoderRunner,
    requests: Sequence[DraftRequest],
    tables: Mapping[int, Sequence[int]],
    block_size: int,
    mask_id: int,
) -> list[Draft]:
    """Draft in one step, by running the last token and masks of each request in `tables`."""
    spans = list[tuple[int, Span]]()
    drafts = dict[int, list[int]]()
    for request in requests:
        if request.key not in tables:
            continue
        last = len(request.tokens) - 1
        # Use the block size that the model was trained on, even for a shorter draft.
        stop = min(last + block_size, len(request.pages))
        block = [request.tokens[-1], *[mask_id] * (stop - last - 1)]
        wanted = range(last + 1, stop)[: request.length]
        spans.append((request.key, Span(block, last, wanted, tables[request.key][:stop])))
    count = max(1, _MAX_ROWS // block_size)
    for first in range(0, len(spans), count):
        keys, batch = zip(*spans[first : first + count], strict=True)
        for key, result in zip(keys, runner.run(batch), strict=True):
            drafts[key] = [prediction.token for prediction in result]
    return [Draft(drafts.get(request.key, ())) for request in requests]
