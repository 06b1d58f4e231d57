"""From --draft to a drafter that is known to suit the target."""

from __future__ import annotations

import logging
from dataclasses import replace

from engine.errors import RemoteProposerError
from engine.proposers.base import DEFAULT_STEPS
from engine.worker.source import Source
from engine.worker.speculation.base import Drafter, NgramDrafter
from engine.worker.speculation.model import DFlashDrafter, ModelDrafter
from model.checkpoint import Checkpoint
from model.dflash import DFlashRunner, require_match
from model.errors import LoadError
from model.graphs import MOST_SPANS
from model.runner import DecoderRunner

log = logging.getLogger("unmask.worker")

_REMOTE = "grpc://"
_MISCONFIGURED = ("NOT_FOUND", "FAILED_PRECONDITION", "UNIMPLEMENTED")


class DrafterStartup:
    """Checks come first, weights next, and the pools last, since those take what memory is left."""

    def __init__(self, name: str, target: Source, folder: str | None, is_restart: bool) -> None:
        if target.family.attention != "causal":
            raise LoadError(
                f"--draft needs a left-to-right --model to check the drafts, and {target.name} is "
                f"a {target.family.name} model. To draft with it, swap the two"
            )
        self.target, self.steps = target, target.options.draft_steps or DEFAULT_STEPS
        self.source: Source | None = None
        self.modelless: Drafter = NgramDrafter()
        self.taps: tuple[int, ...] = ()
        if name.startswith(_REMOTE):
            self.modelless = self._connect(name.removeprefix(_REMOTE), strict=not is_restart)
        elif name != "ngram":
            self.source = self._locate(name, folder)

    def load(self) -> int:
        """Gives the bytes that it needs for each slot of the pool."""
        if not self.source:
            return 0
        shape = self.source.model.architecture
        values = shape.cache_values_per_token + len(self.taps) * shape.width
        return values * self.source.plan.dtype.itemsize

    def finish(self, runner: DecoderRunner, cache_tokens: int) -> Drafter:
        if not (source := self.source):
            return self.modelless
        usable = self.target.usable_ids(runner.model.architecture.vocab_size)
        shape = source.model.architecture
        if shape.drafts and isinstance(mask := source.family.mask, int):
            options = source.runner_options(usable - {mask}, {shape.drafts.block_size: MOST_SPANS})
            return DFlashDrafter(DFlashRunner(source.model, runner, cache_tokens, **options), mask)
        shared = usable & source.usable_ids(shape.vocab_size)
        own = DecoderRunner(
            source.model, cache_tokens, **source.runner_options(shared, source.step_shapes())
        )
        return ModelDrafter(own, source.family, source.tokenizer.mask_id, shared, self.steps)

    def _locate(self, name: str, folder: str | None) -> Source:
        target = self.target
        target.report(f"reading {name}")
        try:
            checkpoint = Checkpoint.locate(folder or name, name=name)
        except LoadError as error:
            raise LoadError(str(error).replace("--model", "--draft")) from error
        if not (shape := checkpoint.family.architecture):
            raise LoadError(f"{name} is a masked LM. To draft with it, run `unmask proposer`")
        source = replace(target, name=name, checkpoint=checkpoint)
        if shape.drafts:  # which computes with the target's embedding, head and hidden states
            require_match(shape, target.checkpoint.architecture)
            self.taps = shape.drafts.taps
            source.options = replace(source.options, dtype=target.plan.dtype_name)
        else:
            _require_same_tokens(target, source)
        return source

    def _connect(self, url: str, strict: bool) -> Drafter:
        from engine.proposers.remote import Call, RemoteProposer  # only this needs grpcio
        from engine.worker.speculation.remote import RemoteDrafter

        address, _, model_id = url.partition("/")
        remote = RemoteProposer(address, model_id)
        remote.vocabulary = self.target.tokenizer.fingerprint()
        try:
            Call(remote, [0], 1, 1).result(timeout=2)
        except RemoteProposerError as error:
            if strict and error.code in _MISCONFIGURED:
                raise LoadError(f"{error}. Check --draft") from error
            log.warning("%s; drafting will begin when it answers", error)
        return RemoteDrafter(remote, self.steps, not self.target.options.no_lookahead)


def _require_same_tokens(target: Source, drafter: Source) -> None:
    """But for the drafter's mask, which never reaches the target."""
    mask = drafter.tokenizer.mask_id
    ours, theirs = (
        {id_: token for token, id_ in source.tokenizer.ids().items() if id_ != mask}
        for source in (target, drafter)
    )
    if differing := [
        id_ for id_ in ours.keys() | theirs.keys() if ours.get(id_) != theirs.get(id_)
    ]:
        first = min(differing)
        raise LoadError(
            f"the tokenizers of {target.name} and {drafter.name} differ in {len(differing)} ids: "
            f"{first} is {ours.get(first)!r} in one and {theirs.get(first)!r} in the other. "
            "Choose a drafter with the same tokenizer, or --draft ngram"
        )
