"""Build the proposer that --draft names, and validate that it is compatible with the target."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from engine.errors import RemoteProposerError
from engine.proposers.base import DEFAULT_STEPS, Proposer
from engine.proposers.ngram import NgramProposer
from engine.worker.methods import METHODS
from engine.worker.model_loader import ModelLoader
from engine.worker.speculation.model import DFlashProposer, ModelProposer, SelfProposer
from model.checkpoint.locate import Locator
from model.errors import LoadError
from model.families.dflash import require_match
from model.runtime.runner import DecoderRunner

log = logging.getLogger("unmask.worker")

_REMOTE = "grpc://"
_MISCONFIGURED = ("NOT_FOUND", "FAILED_PRECONDITION", "UNIMPLEMENTED")


class ProposerStartup:
    def __init__(
        self, name: str, target: ModelLoader, folder: str | None, is_restart: bool
    ) -> None:
        if target.family.attention != "causal":
            raise LoadError(
                f"--draft needs a left-to-right --model to check the drafts, and {target.name} is "
                f"a {target.family.name} model. To draft with it, swap the two"
            )
        self.target = target
        self.steps = target.options.draft_steps or DEFAULT_STEPS
        self.loader: ModelLoader | None = None
        self.modelless: Proposer = NgramProposer()
        self.taps: tuple[int, ...] = ()
        self.is_self_drafting = name == "self" and (
            target.family.draft_block or not Path(name).exists()
        )
        if self.is_self_drafting:
            _require_self_drafting(target)
        elif name.startswith(_REMOTE):
            self.modelless = self._connect(name.removeprefix(_REMOTE), strict=not is_restart)
        elif name != "ngram":
            self.loader = self._locate(name, folder)

    def finish(self, target: DecoderRunner, usable: frozenset[int]) -> Proposer:
        """Build the proposer once the target is loaded. `usable` has the ids that it may sample."""
        if self.is_self_drafting and (mask_id := self.target.tokenizer.mask_id) is not None:
            return SelfProposer(target, self.target.family.draft_block, mask_id)
        if not (source := self.loader):
            return self.modelless
        architecture = source.network.architecture
        cache_tokens = target.cache.capacity
        if architecture.drafts and isinstance(mask := source.family.mask, int):
            return DFlashProposer(source.runner(cache_tokens, usable - {mask}), target.cache, mask)
        shared = usable & source.usable_ids(architecture.vocab_size)
        return ModelProposer(source.runner(cache_tokens, shared), source.method, shared, self.steps)

    def _locate(self, name: str, folder: str | None) -> ModelLoader:
        target = self.target
        target.report(f"reading {name}")
        try:
            checkpoint = Locator(target.report).checkpoint(folder or name, name=name)
        except LoadError as error:
            raise LoadError(str(error).replace("--model", "--draft")) from error
        if not (architecture := checkpoint.family.architecture):
            raise LoadError(f"{name} is a masked LM. To draft with it, run `unmask proposer`")
        if not METHODS[checkpoint.family.method].can_draft:
            raise LoadError(f"{name} cannot write short drafts. Check --draft")
        source = replace(
            target,
            name=name,
            checkpoint=checkpoint,
            target=target,
            chat_template=None,
            parsed_tokenizer=None,  # after a restart this is the target's, which has no mask
        )
        if architecture.drafts:
            require_match(architecture, target.checkpoint.architecture)
            self.taps = architecture.drafts.taps
        else:
            _require_same_tokens(target, source)
        return source

    def _connect(self, url: str, strict: bool) -> Proposer:
        # Imported here because only a remote proposer needs grpcio.
        from engine.proposers.remote import PendingProposal, RemoteProposer
        from engine.worker.speculation.remote import PipelinedProposer

        address, _, model_id = url.partition("/")
        remote = RemoteProposer(address, model_id)
        remote.vocabulary = self.target.tokenizer.fingerprint()
        try:
            PendingProposal(remote, [0], 1, 1).result(timeout=2)
        except RemoteProposerError as error:
            if strict and error.code in _MISCONFIGURED:
                raise LoadError(f"{error}. Check --draft") from error
            log.warning("%s; drafting will begin when it answers", error)
        return PipelinedProposer(remote, self.steps, lookahead=not self.target.options.no_lookahead)


def _require_self_drafting(target: ModelLoader) -> None:
    if not target.family.draft_block:
        raise LoadError(
            f"--draft self needs a model that also denoises, as Nemotron does, and {target.name} "
            "only writes left to right. Try --draft ngram"
        )
    if target.options.draft_steps not in (None, 1):
        raise LoadError("--draft self drafts in one pass. Leave out --draft-steps")


def _require_same_tokens(target: ModelLoader, drafter: ModelLoader) -> None:
    """Require equal vocabularies, except for the drafter's mask, which the target never sees."""
    mask = drafter.tokenizer.mask_id

    def tokens_by_id(loader: ModelLoader) -> dict[int, str]:
        return {id_: token for token, id_ in loader.tokenizer.ids().items() if id_ != mask}

    target_tokens = tokens_by_id(target)
    draft_tokens = tokens_by_id(drafter)
    all_ids = target_tokens.keys() | draft_tokens.keys()
    differing = [id_ for id_ in all_ids if target_tokens.get(id_) != draft_tokens.get(id_)]
    if differing:
        first = min(differing)
        raise LoadError(
            f"the tokenizers of {target.name} and {drafter.name} differ in {len(differing)} ids: "
            f"{first} is {target_tokens.get(first)!r} in one and "
            f"{draft_tokens.get(first)!r} in the other. "
            "Choose a drafter with the same tokenizer, or --draft ngram"
        )
