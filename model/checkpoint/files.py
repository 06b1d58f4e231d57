"""A checkpoint is a model's files and its adapters. Opening it checks them against its config."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from model import families
from model.checkpoint.fingerprint import fingerprint
from model.checkpoint.folder import Folder
from model.checkpoint.hub import Repo
from model.checkpoint.lora import CONFIG, WEIGHTS, Adapter
from model.checkpoint.stored import FLOAT_TYPES, Stored, in_one_format, stacked
from model.errors import LoadError
from model.families.architecture import Architecture, expert_matrices
from model.families.config import Config
from model.quant.weights import widen

if TYPE_CHECKING:
    from model.checkpoint.gguf import GgufFile

log = logging.getLogger("unmask.notices")


class Checkpoint:
    """`path` is a folder or a GGUF file. A folder's weights may still be on the hub, in `repo`."""

    def __init__(
        self,
        path: Path,
        repo: Repo | None = None,
        names: Sequence[str] = (),
        attention: str = "auto",
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.path, self.adapters = path, adapters
        self.files = files = Folder(path, repo) if path.is_dir() else _gguf_file(path)
        self.config = Config(files.config, files.generation, names or [path.name], attention)
        try:
            self.family = families.describe(self.config)
        except LoadError as error:
            raise self._in_its_own_terms(str(error)) from error
        self.tensors: dict[str, Stored] = {}  # once it is open
        self._architecture = self.family.architecture
        if not self._architecture and (adapters or files.scheme):
            what = "LoRA adapters" if adapters else "quantized checkpoints"
            raise LoadError(
                f"{what} are not read for {self.family.name}. Save it merged, in floats"
            )
        if adapters and files.saved_format:
            raise LoadError(
                f"{path} is quantized already, so no adapter can be merged into it. "
                "Run `unmask quantize` on the original model, with --lora"
            )

    @property
    def architecture(self) -> Architecture:
        assert self._architecture, "a masked LM has none"
        return self._architecture

    @property
    def tokenizer(self) -> Path | Mapping[str, Any]:
        """Training may have added tokens or a template, and saved them beside its adapter."""
        own = [each.path for each in self.adapters if (each.path / "tokenizer.json").exists()]
        return own[-1] if own else self.files.tokenizer

    @property
    def is_16_bit(self) -> bool:
        """Until it is open, this is the config's word for the type of its weights."""
        if not self.tensors:  # LLaDA-8B-Base names no type
            return (self.config.get("dtype") or self.config.get("torch_dtype")) != "float32"
        parameters = (p for p in self.architecture.parameters().values() if p.kind != "router")
        matrices = (self.tensors[name] for each in parameters for name in each.tensors)
        return all(each.format != "F32" for each in matrices if len(each.shape) > 1)

    @property
    def formats(self) -> dict[str, str]:
        """Give that of each quantized tensor. Until it is open, this is the config's word too."""
        if self.tensors or not self.files.scheme:
            return {name: each.format for name, each in self.tensors.items() if each.is_quantized}
        layers = (
            p for p in self.architecture.parameters().values() if p.kind in ("matrix", "experts")
        )
        return {name: self.files.scheme.format for each in layers for name in each.tensors}

    def open(self, report: Callable[[str], None] = lambda _: None) -> None:
        """Download what is absent, and check that the tensors are just those of the config."""
        for each in (*self.adapters, self.files):
            each.download(report)
        found = self.files.tensors(self._architecture)
        if not self._architecture:
            return
        found = self._merged(_with_experts_stacked(found, self.architecture))
        self._verify(found)
        for parameter in self.architecture.parameters().values():
            if parameter.kind == "experts":
                same = in_one_format([found[name] for name in parameter.tensors])
                found |= zip(parameter.tensors, same, strict=True)
        self.tensors = {name: found[name] for name in self.architecture.tensors()}
        changes = ((each.converted_from, each.format) for each in self.tensors.values())
        for (source, format_), count in Counter(each for each in changes if each[0]).items():
            log.warning(
                "%s: %d tensors have no kernel of their own, so they are rounded to %s",
                *(source, count, format_),
            )

    def fingerprint(self) -> str:
        """It covers the weights, the config and the adapters, which must all be here."""
        adapters = (each.path / name for each in self.adapters for name in (CONFIG, WEIGHTS))
        return fingerprint([*self.files.paths, *adapters])

    def require_finite(self) -> None:
        """This reads every weight, so it is for when the logits have shown a fault."""
        for name, tensor in (self.tensors or self.files.tensors(None)).items():
            if not all(widen(piece, torch.float32).isfinite().all() for piece in tensor.pieces()):
                raise LoadError(
                    f"{name} in {tensor.file} holds NaN or infinity. The file is damaged, or the "
                    "training that wrote it diverged. Use another checkpoint"
                )

    def _merged(self, found: dict[str, Stored]) -> dict[str, Stored]:
        """Apply the adapters. Tensors that the config ties may differ, before that or after."""
        shape, twins = self.architecture, self.architecture.twins()
        embedding, head = (f"{shape.names[role]}.weight" for role in ("embedding", "head"))
        for twin, original in twins.items():
            if held := [found[name] for name in (original, twin) if name in found]:
                is_rounded_apart = twin != head and any(each.is_quantized for each in held)
                found[original], found[twin] = held[0], held[0 if is_rounded_apart else -1]
        for adapter in self.adapters:
            log.info("merging the adapter in %s", adapter.path)
            before, found = found, adapter.merge(found)
            if adapter.ties_weights and head in twins and found[head] is before[head]:
                found[head] = found[embedding]
        if (self.adapters or self.files.saved_format) and embedding in found:  # with new tokens
            shape = replace(shape, vocab_size=max(shape.vocab_size, found[embedding].rows))
        for twin in [each for each in twins if each in found]:
            if found[twin].equals(found[twins[twin]]):
                del found[twin]
            elif twin == head:
                shape = replace(shape, tied=False)
            else:
                raise LoadError(
                    f"{twin} and {twins[twin]} are one tensor in this model, but its files or its "
                    "adapter make them differ. To share the change, merge it with PEFT first"
                )
        self._architecture = shape
        return found

    def _verify(self, found: dict[str, Stored]) -> None:
        expected = self.architecture.tensors()
        advice = "Use the config.json that came with these weights"
        for name, shape in expected.items():
            if not (each := found.get(name)):
                is_unmerged = any(".lora_" in other for other in found)
                advice = (
                    "Save it after merge_and_unload" if is_unmerged else "Download the model again"
                )
                raise LoadError(f"the tensor {name} is missing from {self.path}. {advice}")
            if each.format == "F64":
                found[name] = each = each.widened()
            if each.format not in FLOAT_TYPES and not each.is_quantized:
                raise LoadError(
                    f"{name} in {each.file} is stored as {each.format}, with no scheme in "
                    "config.json. Use the unquantized checkpoint, perhaps with --quantize"
                )
            if each.shape != shape:
                raise self._in_its_own_terms(
                    f"{name} in {each.file} has the shape {list(each.shape)}, but config.json "
                    f"implies {list(shape)}. {advice}"
                )
        extra = found.keys() - expected.keys()
        if unused := sorted(name for name in extra if not self.architecture.is_redundant(name)):
            raise self._in_its_own_terms(
                f"config.json has no use for the tensor {unused[0]}, so the result would be "
                f"wrong. {advice}"
            )

    def _in_its_own_terms(self, message: str) -> LoadError:
        if isinstance(self.files, Folder):
            return LoadError(message)
        cause = re.sub(r"(generation_)?config\.json", "its header", message.rpartition(". ")[0])
        return LoadError(f"{self.path} cannot be served: {cause}. Choose another file")


def _gguf_file(path: Path) -> GgufFile:
    from model.checkpoint.gguf import GgufFile  # only this format needs the gguf package

    return GgufFile(path)


def _with_experts_stacked(found: dict[str, Stored], shape: Architecture) -> dict[str, Stored]:
    """Quantizers take a stack of experts apart, into a matrix for each."""
    for name, size in shape.tensors().items():
        if name in found or not (parts := expert_matrices(name, size)):
            continue
        matrix = size[0] * size[1] // len(parts), size[2]
        if all(part in found and found[part].shape == matrix for part in parts):
            found[name] = stacked([found.pop(part) for part in parts], size)
    return found
