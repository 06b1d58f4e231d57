"""Merge a PEFT LoRA adapter into the base model's weights as they are read."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from model.checkpoint.folder import has_file
from model.checkpoint.hub import Repo
from model.checkpoint.shards import Shards, read_json, unwrapped
from model.checkpoint.stored import FLOAT_TYPES, Stored
from model.errors import LoadError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# These options are implemented, matter only in training, or are evident from the tensors. Any other
# option that is set is rejected, so that a future PEFT option cannot silently change the result.
_KNOWN_OPTIONS = """
    peft_type r lora_alpha alpha_pattern rank_pattern use_rslora use_dora ensure_weight_tying
    base_model_name_or_path revision task_type auto_mapping peft_version inference_mode
    lora_dropout fan_in_fan_out init_lora_weights eva_config megatron_core qalora_group_size
    runtime_config target_modules exclude_modules layers_to_transform layers_pattern bias
    modules_to_save
""".split()
# Other initializations also modify the base weights.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")
_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)(\.default)?")


class Lora:
    def __init__(self, path: Path, repo: Repo | None = None) -> None:
        self.path = path
        self._repo = repo
        self._config = config = read_json(path / CONFIG)
        for key, value in ({"peft_type": None} | config).items():
            if key == "peft_type":
                is_supported = value == "LORA"
            elif key == "init_lora_weights":
                is_supported = value in _SUPPORTED_INITS
            else:
                is_supported = key in _KNOWN_OPTIONS or not value
            if not is_supported:
                self._refuse(f"sets {key} to {json.dumps(value)}, which is not implemented")
        self.base: str = str(config.get("base_model_name_or_path") or "")
        self.revision: str | None = config.get("revision")
        self.ties_weights = bool(config.get("ensure_weight_tying"))

    @property
    def _has_weights(self) -> bool:
        return has_file(self.path, self._repo, WEIGHTS)

    def download(self, report: Callable[[str], None]) -> None:
        if self._repo and self._has_weights:
            self._repo.download_weights([self.path / WEIGHTS], report)

    def merge(self, base: Mapping[str, Stored]) -> dict[str, Stored]:
        if not self._has_weights:
            raise LoadError(
                f"{self.path} has no {WEIGHTS}. Save the adapter as safetensors; a .bin is not "
                "read, because loading a pickle can run code"
            )
        if not (adapter_tensors := Shards(self._repo).tensors(self.path / WEIGHTS)):
            raise LoadError(f"{self.path / WEIGHTS} holds no tensors. Save the adapter again")
        tensors = dict(base)
        modules = defaultdict[str, dict[str, Stored]](dict)
        for key, tensor in adapter_tensors.items():
            name = unwrapped(key)
            part = _PART.fullmatch(name)
            target = f"{part[1]}.weight" if part else _WRAPPER.sub("", name)
            if ".original_module." in name:  # the base model's copy of a fully fine-tuned module
                continue
            if target not in base or tensor.format not in FLOAT_TYPES:
                self._raise_mismatch(key)
            if part:
                module, role = part.groups()
                if ".lora_embedding_" in name:
                    role += "ᵀ"
                modules[module][role] = tensor
            else:  # a fully fine-tuned module
                tensors[target] = tensor
        for module, parts in modules.items():
            tensors[f"{module}.weight"] = self._merged(module, tensors[f"{module}.weight"], parts)
        return tensors

    def _merged(self, module: str, weight: Stored, parts: Mapping[str, Stored]) -> Stored:
        rank = self._setting(module, "r", "rank")
        alpha = self._setting(module, "lora_alpha", "alpha")
        outputs = weight.shape[0]
        inputs = weight.shape[-1]
        expected: dict[str, Any] = {"A": (rank, inputs), "B": (outputs, rank)}
        is_embedding = "Aᵀ" in parts
        if is_embedding:  # for an embedding, B @ A is the transpose of the update
            expected = {"Aᵀ": (rank, outputs), "Bᵀ": (inputs, rank)}
        if self._config.get("use_dora"):
            if is_embedding:
                self._refuse("sets use_dora for an embedding, which is not implemented")
            expected["magnitude_vector"] = (outputs,)
        if {name: part.shape for name, part in parts.items()} != expected:
            self._raise_mismatch(module)
        scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

        def read(first: int, stop: int) -> Tensor:
            if is_embedding:
                left = parts["Aᵀ"].floats().T[first:stop]
                right = parts["Bᵀ"].floats().T
            else:
                left = parts["B"].floats(first, stop)
                right = parts["A"].floats()
            rows = weight.floats(first, stop).addmm(left, right, alpha=scale)
            if magnitudes := parts.get("magnitude_vector"):
                rows *= (magnitudes.floats(first, stop) / rows.norm(dim=1))[:, None]
            return rows

        merged = replace(weight, format="F32", read=read)
        # Requantizing to four bits would lose most of the adapter's update.
        return merged.converted("q8", "merged LoRA") if weight.is_quantized else merged

    def _setting(self, module: str, key: str, kind: str) -> float:
        try:
            patterns = (self._config.get(f"{kind}_pattern") or {}).items()
            overrides = (
                value for name, value in patterns if re.fullmatch(rf"(.*\.)?({name})", module)
            )
            return float(next(overrides, self._config.get(key, 8)))
        except (AttributeError, TypeError, ValueError, re.error):
            self._refuse(f"has no usable {key} or {kind}_pattern")

    def _refuse(self, what: str) -> NoReturn:
        raise LoadError(
            f"{self.path / CONFIG} {what}. Merge the adapter with PEFT's merge_and_unload, "
            "and serve the result"
        )

    def _raise_mismatch(self, name: str) -> NoReturn:
        raise LoadError(
            f"{name} in {self.path / WEIGHTS} does not fit this model. Use the base that the "
            f"adapter was trained on ({self.base or 'which it does not name'})"
        )
