"""A checkpoint: a model's files and LoRA adapters, validated against its config when opened."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from model import families
from model.checkpoint.fingerprint import fingerprint
from model.checkpoint.folder import Folder
from model.checkpoint.hub import Repo
from model.checkpoint.lora import CONFIG, WEIGHTS, Lora
from model.checkpoint.stored import FLOAT_TYPES, Stored, in_one_format, stacked
from model.checkpoint.tower import StoredTower, find_tower
from model.errors import LoadError
from model.families.architecture import Architecture, expert_matrices
from model.families.config import Config
from model.quant.weights import is_finite

if TYPE_CHECKING:
    from model.checkpoint.gguf import GgufFile

log = logging.getLogger("unmask.notices")
Comparison = Callable[[Stored, Stored], bool]


class Checkpoint:
    """`path` is a folder or a GGUF file. Its weights may still be on the hub, in `repo`."""

    def __init__(
        self,
        path: Path,
        repo: Repo | None = None,
        names: Sequence[str] = (),
        attention: str = "auto",
        adapters: Sequence[Lora] = (),
    ) -> None:
        self.path = path
        self.repo = repo
        self.adapters = adapters
        self.files = files = Folder(path, repo) if path.is_dir() else _gguf_file(path, repo)
        self.config = Config(files.config, files.generation, names or [path.name], attention)
        try:
            self.family = families.describe(self.config)
        except LoadError as error:
            raise self._load_error(str(error)) from error
        self.tensors: dict[str, Stored] = {}  # filled in by `preview` or `open`
        self.tower: StoredTower | None = None  # likewise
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
        """The last adapter's tokenizer, if any adapter has one, or else the model's.

        Fine-tuning may have added tokens or a chat template, and saved them with the adapter.
        """
        paths = [
            adapter.path for adapter in self.adapters if (adapter.path / "tokenizer.json").exists()
        ]
        return paths[-1] if paths else self.files.tokenizer

    @property
    def is_16_bit(self) -> bool:
        """Whether no matrix is stored in float32."""
        parameters = (p for p in self.architecture.parameters().values() if p.kind != "router")
        tensors = (self.tensors[name] for parameter in parameters for name in parameter.tensors)
        return all(tensor.format != "F32" for tensor in tensors if len(tensor.shape) > 1)

    @property
    def formats(self) -> dict[str, str]:
        """The format of each quantized tensor."""
        return {name: tensor.format for name, tensor in self.tensors.items() if tensor.is_quantized}

    @property
    def paths(self) -> list[Path]:
        """The files of the weights, the config and the adapters."""
        adapters = (adapter.path / name for adapter in self.adapters for name in (CONFIG, WEIGHTS))
        return [*self.files.paths, *adapters]

    @property
    def is_downloaded(self) -> bool:
        return not self.files.absent and all((a.path / WEIGHTS).exists() for a in self.adapters)

    def preview(self) -> None:
        """List and check the tensors by the files' headers, on disk or on the hub.

        This is enough for a plan. No value is read, so tensors that the config ties are assumed to
        be equal.
        """
        if not self.tensors:
            self._list_tensors(are_equal=lambda a, b: (a.shape, a.format) == (b.shape, b.format))

    def download(self, report: Callable[[str], None] = lambda _: None) -> None:
        self.files.download(report)
        for adapter in self.adapters:
            adapter.download(report)

    def open(self, report: Callable[[str], None] = lambda _: None) -> None:
        """Download any missing files, and check that the tensors match the config exactly."""
        self.download(report)
        for adapter in self.adapters:
            log.info("merging the adapter in %s", adapter.path)
        self._list_tensors(are_equal=Stored.equals)
        conversions = Counter(
            (tensor.converted_from, tensor.format)
            for tensor in self.tensors.values()
            if tensor.converted_from
        )
        for (source, format_), count in conversions.items():
            log.warning(
                "%s: %d tensors have no kernel of their own, so they are converted to %s",
                source,
                count,
                format_,
            )

    def _list_tensors(self, are_equal: Comparison) -> None:
        self._architecture = self.family.architecture  # a merge may have changed it
        found = self.files.tensors(self._architecture)
        if not self._architecture:
            return
        found = self._merged(_with_experts_stacked(found, self.architecture), are_equal)
        self._verify(found)
        for parameter in self.architecture.parameters().values():
            if parameter.kind == "experts":
                same = in_one_format([found[name] for name in parameter.tensors])
                found |= zip(parameter.tensors, same, strict=True)
        self.tensors = {name: found[name] for name in self.architecture.tensors()}
        self.tower = find_tower(self.family.vision, found, self.path)

    def fingerprint(self) -> str:
        """Hash the weights, the config and the adapters. They must all be downloaded already."""
        return fingerprint(self.paths)

    def require_finite(self) -> None:
        """Raise if any weight is NaN or infinite.

        This reads every weight, so call it only after the logits have shown a problem.
        """
        for name, tensor in (self.tensors or self.files.tensors(None)).items():
            if not all(map(is_finite, tensor.pieces())):
                raise LoadError(
                    f"{name} in {tensor.file} holds NaN or infinity. The file is damaged, or the "
                    "training that wrote it diverged. Use another checkpoint"
                )

    def _merged(self, found: dict[str, Stored], are_equal: Comparison) -> dict[str, Stored]:
        """Merge the adapters, and resolve tied tensors.

        Tensors that the config ties may differ, either in the files or after the merge.
        """
        arch = self.architecture
        aliases = arch.tied_aliases()
        embedding = f"{arch.names['embedding']}.weight"
        head = f"{arch.names['head']}.weight"
        for alias, original in aliases.items():
            if copies := [found[name] for name in (original, alias) if name in found]:
                is_quantized_separately = alias != head and any(
                    tensor.is_quantized for tensor in copies
                )
                found[original] = copies[0]
                found[alias] = copies[0] if is_quantized_separately else copies[-1]
        for adapter in self.adapters:
            before = found
            found = adapter.merge(found)
            if adapter.ties_weights and head in aliases and found[head] is before[head]:
                found[head] = found[embedding]
        # Fine-tuning may have added tokens to the vocabulary.
        if (self.adapters or self.files.saved_format) and embedding in found:
            arch = replace(arch, vocab_size=max(arch.vocab_size, found[embedding].rows))
        for alias in [name for name in aliases if name in found]:
            if are_equal(found[alias], found[aliases[alias]]):
                del found[alias]
            elif alias == head:
                arch = replace(arch, tied=False)
            else:
                raise LoadError(
                    f"{alias} and {aliases[alias]} are one tensor in this model, but its files or "
                    "its adapter make them differ. To share the change, merge it with PEFT first"
                )
        self._architecture = arch
        return found

    def _verify(self, found: dict[str, Stored]) -> None:
        expected = self.architecture.tensors()
        advice = "Use the config.json that came with these weights"
        for name, shape in expected.items():
            if not (tensor := found.get(name)):
                is_unmerged = any(".lora_" in other for other in found)
                advice = (
                    "Save it after merge_and_unload" if is_unmerged else "Download the model again"
                )
                raise LoadError(f"the tensor {name} is missing from {self.path}. {advice}")
            if tensor.format == "F64":
                found[name] = tensor = tensor.as_float32()
            if tensor.format not in FLOAT_TYPES and not tensor.is_quantized:
                raise LoadError(
                    f"{name} in {tensor.file} is stored as {tensor.format}, with no scheme in "
                    "config.json. Use the unquantized checkpoint, perhaps with --quantize"
                )
            if tensor.shape != shape:
                raise self._load_error(
                    f"{name} in {tensor.file} has the shape {list(tensor.shape)}, but config.json "
                    f"implies {list(shape)}. {advice}"
                )
        extra = found.keys() - expected.keys()
        if unused := sorted(name for name in extra if not self.architecture.is_redundant(name)):
            raise self._load_error(
                f"config.json has no use for the tensor {unused[0]}, so the result would be "
                f"wrong. {advice}"
            )

    def _load_error(self, message: str) -> LoadError:
        """Build the error. For a GGUF file, reword it to cite the header, not config.json."""
        if isinstance(self.files, Folder):
            return LoadError(message)
        cause = re.sub(r"(generation_)?config\.json", "its header", message.rpartition(". ")[0])
        return LoadError(f"{self.path} cannot be served: {cause}. Choose another file")


def _gguf_file(path: Path, repo: Repo | None) -> GgufFile:
    from model.checkpoint.gguf import GgufFile  # only this format needs the gguf package

    return GgufFile(path, repo)


def _with_experts_stacked(found: dict[str, Stored], arch: Architecture) -> dict[str, Stored]:
    """Restack expert tensors that a quantizer has split into one matrix per expert."""
    for name, shape in arch.tensors_with_aliases().items():
        if name in found or not (parts := expert_matrices(name, shape)):
            continue
        matrix = shape[0] * shape[1] // len(parts), shape[2]
        if all(part in found and found[part].shape == matrix for part in parts):
            found[name] = stacked([found.pop(part) for part in parts], shape)
    return found
