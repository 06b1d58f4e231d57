"""Models as drafters. A request has the same slots in the drafter's pool as in the target's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.messages import Job
from engine.params.fields import DEFAULT_BLOCK_LENGTH, Decoding
from engine.worker.lanes import make_lane
from engine.worker.lanes.base import Lane
from engine.worker.speculation.base import Draft, Drafter, DraftRequest
from model.dflash import DFlashRunner
from model.families.family import Family
from model.runner import DecoderRunner
from model.spans import Grid, Span

_MOST_ROWS = 4096  # in one pass


@dataclass
class _Cached:
    """What the drafter's pool holds for a request."""

    slots: range
    count: int = 0
    grid: Grid | None = None
    tokens: list[int] = field(default_factory=list)  # as the drafter reads them
    guesses: Sequence[int] = ()  # its last draft, some of which `count` may take in


class _CachingDrafter(Drafter):
    def __init__(self, runner: DecoderRunner) -> None:
        self.runner = runner
        self._cached: dict[int, _Cached] = {}

    def forget(self, key: int) -> None:
        self._cached.pop(key, None)

    def _claim(self, wish: DraftRequest) -> _Cached:
        """Follow the request to its present slots, and disown whoever had them."""
        own, slots = self._cached.setdefault(wish.key, _Cached(range(0))), wish.slots
        if own.slots != slots:
            for other in self._cached.values():
                overlaps = other.slots.start < slots.stop and slots.start < other.slots.stop
                if overlaps and other is not own:
                    other.slots, other.count = range(0), 0
            if own.count and own.slots.start != slots.start:
                self.runner.copy_slots(own.slots[: own.count], slots[: own.count])
            own.slots = slots
        return own


class ModelDrafter(_CachingDrafter):
    """A diffusion model or a causal one. Each draft is a short job, run by its ordinary lane."""

    def __init__(
        self,
        runner: DecoderRunner,
        family: Family,
        mask_id: int | None,
        shared_ids: frozenset[int],
        steps: int,
    ) -> None:
        super().__init__(runner)
        self.family, self.mask_id, self.steps = family, mask_id, steps
        self.shared_ids, self.stand_in = shared_ids, min(shared_ids)

    def draft(self, wishes: Sequence[DraftRequest]) -> list[Draft]:
        context = self.runner.model.architecture.context
        fitting = [wish for wish in wishes if len(wish.tokens) + wish.length <= context]
        lanes = [(self._lane(wish), wish.slots) for wish in fitting]
        drafts = self._run(lanes)
        for wish, (lane, _) in zip(fitting, lanes, strict=True):
            own = self._cached[wish.key]
            own.guesses = drafts[wish.key]
            if lane.history:
                own.count, own.grid = lane.history.cached, lane.history.grid
        return [Draft(drafts.get(wish.key, ())) for wish in wishes]

    def _lane(self, wish: DraftRequest) -> Lane:
        own = self._claim(wish)
        news = wish.tokens[len(own.tokens) :]
        wrong = (n for n, (a, b) in enumerate(zip(news, own.guesses, strict=False)) if a != b)
        valid = min(own.count, len(own.tokens) + next(wrong, len(own.guesses)))
        own.tokens += [token if token in self.shared_ids else self.stand_in for token in news]
        own.count = 0  # until the draft succeeds

        lane = make_lane(self._job(wish, own.tokens), self.mask_id, self.family)
        if history := lane.history:
            history.reserved = len(wish.slots)
            if history.grid == own.grid:
                history.cached = history.grid.floor(min(valid, history.settled))
        return lane

    def _job(self, wish: DraftRequest, tokens: Sequence[int]) -> Job:
        length = block = wish.length
        if self.family.attention == "block":
            block = self.family.defaults.get("block_length", DEFAULT_BLOCK_LENGTH)
        steps = max(1, min(self.steps, length) * block // max(block, length))
        # Under the target's own noise, a causal drafter often draws the target's own sample.
        names = ("temperature", "top_p", "top_k", "seed") if self.mask_id is None else ()
        sampling = {name: getattr(wish.sampling, name) for name in names}
        return Job(
            wish.key, tuple(tokens), Decoding(**sampling), length, length, length, block, steps
        )

    def _run(self, lanes: Sequence[tuple[Lane, range]]) -> dict[int, list[int]]:
        drafts: dict[int, list[int]] = {lane.key: [] for lane, _ in lanes}
        while lanes := [(lane, slots) for lane, slots in lanes if not lane.finished]:
            spans: list[Span] = []
            for lane, slots in lanes:
                spans += lane.spans(slots[: lane.cache_tokens], 0)
                if sum(len(span.tokens) for span in spans) >= _MOST_ROWS:
                    break
            results = self.runner.run(spans)
            for (lane, _), span, result in zip(lanes, spans, results, strict=False):
                for progress in lane.advance([span], [result]):
                    drafts[lane.key][progress.offset :] = progress.tokens  # type: ignore[union-attr]
        return drafts


class DFlashDrafter(_CachingDrafter):
    """One pass over the last token and masks, which attend to the target's hidden states."""

    runner: DFlashRunner

    def __init__(self, runner: DFlashRunner, mask_id: int) -> None:
        super().__init__(runner)
        self.mask_id = mask_id

    def draft(self, wishes: Sequence[DraftRequest]) -> list[Draft]:
        spans, unread = [], []
        for wish in wishes:
            last = len(wish.tokens) - 1
            unread.append((wish.slots, range(self._claim(wish).count, last)))
            # The block that it was trained on, even for a shorter draft.
            stop = min(last + self.runner.block_size, len(wish.slots))
            block = [wish.tokens[-1], *[self.mask_id] * (stop - last - 1)]
            wanted = range(last + 1, stop)[: wish.length]
            spans.append(Span(block, last, wanted, wish.slots[:stop]))
        self.runner.read_features(unread)
        for wish in wishes:
            self._cached[wish.key].count = len(wish.tokens) - 1
        return [Draft([each.token for each in result]) for result in self.runner.run(spans)]
