"""A PEFT adapter is merged into its base model's rows as they are read."""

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

from model.checkpoint.hub import Repo
from model.checkpoint.shards import Shards, read_json, unwrapped
from model.checkpoint.stored import FLOAT_TYPES, Stored
from model.errors import LoadError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# These are implemented, or only matter in training, or show in the tensors. Any other option
# that is set is refused, so that one which PEFT adds later cannot change a result unseen.
_KNOWN = """
    peft_type r lora_alpha alpha_pattern rank_pattern use_rslora use_dora ensure_weight_tying
    base_model_name_or_path revision task_type auto_mapping peft_version inference_mode
    lora_dropout fan_in_fan_out init_lora_weights eva_config megatron_core qalora_group_size
    runtime_config target_modules exclude_modules layers_to_transform layers_pattern bias
    modules_to_save
""".split()
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base too
_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)(\.default)?")


class Adapter:
    def __init__(self, path: Path, repo: Repo | None = None) -> None:
        self.path, self._repo = path, repo
        self._config = config = read_json(path / CONFIG)
        for key, value in ({"peft_type": None} | config).items():
            is_known = {"peft_type": value == "LORA", "init_lora_weights": value in _PLAIN_STARTS}
            if not is_known.get(key, key in _KNOWN or not value):
                self._refuse(f"sets {key} to {json.dumps(value)}, which is not implemented")
        self.base: str = str(config.get("base_model_name_or_path") or "")
        self.revision: str | None = config.get("revision")
        self.ties_weights = bool(config.get("ensure_weight_tying"))

    def download(self, report: Callable[[str], None]) -> None:
        if self._repo and WEIGHTS in self._repo.files and not (self.path / WEIGHTS).exists():
            self._repo.download([WEIGHTS], report)

    def merge(self, base: Mapping[str, Stored]) -> dict[str, Stored]:
        if not (self.path / WEIGHTS).exists():
            raise LoadError(
                f"{self.path} has no {WEIGHTS}. Save the adapter as safetensors; a .bin is not "
                "read, because loading a pickle can run code"
            )
        if not (held := Shards().tensors(self.path / WEIGHTS)):
            raise LoadError(f"{self.path / WEIGHTS} holds no tensors. Save the adapter again")
        tensors, modules = dict(base), defaultdict[str, dict[str, Stored]](dict)
        for key, each in held.items():
            part = _PART.fullmatch(name := unwrapped(key))
            target = f"{part[1]}.weight" if part else _WRAPPER.sub("", name)
            if ".original_module." in name:  # the base's copy of a module that was trained whole
                continue
            if target not in base or each.format not in FLOAT_TYPES:
                self._misfit(key)
            if part:
                modules[part[1]][part[2] + "ᵀ" * (".lora_embedding_" in name)] = each
            else:  # a module that was trained whole
                tensors[target] = each
        for module, parts in modules.items():
            tensors[f"{module}.weight"] = self._merged(module, tensors[f"{module}.weight"], parts)
        return tensors

    def _merged(self, module: str, weight: Stored, parts: Mapping[str, Stored]) -> Stored:
        rank, alpha = (self._setting(module, *k) for k in (("r", "rank"), ("lora_alpha", "alpha")))
        outputs, inputs = weight.shape[0], weight.shape[-1]
        expected: dict[str, Any] = {"A": (rank, inputs), "B": (outputs, rank)}
        if is_table := "Aᵀ" in parts:  # an embedding's pair makes its transpose
            expected = {"Aᵀ": (rank, outputs), "Bᵀ": (inputs, rank)}
        if self._config.get("use_dora"):
            if is_table:
                self._refuse("sets use_dora for an embedding, which is not implemented")
            expected["magnitude_vector"] = (outputs,)
        if {name: each.shape for name, each in parts.items()} != expected:
            self._misfit(module)
        scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

        def read(first: int, stop: int) -> Tensor:
            if is_table:
                left, right = parts["Aᵀ"].floats().T[first:stop], parts["Bᵀ"].floats().T
            else:
                left, right = parts["B"].floats(first, stop), parts["A"].floats()
            rows = weight.floats(first, stop).addmm(left, right, alpha=scale)
            if lengths := parts.get("magnitude_vector"):
                rows *= (lengths.floats(first, stop) / rows.norm(dim=1))[:, None]
            return rows

        merged = replace(weight, format="F32", read=read)
        # Rounded to four bits again, most of the change would be lost.
        return merged.converted("q8", "merged LoRA") if weight.is_quantized else merged

    def _setting(self, module: str, key: str, kind: str) -> float:
        try:
            patterns = (self._config.get(f"{kind}_pattern") or {}).items()
            own = (value for name, value in patterns if re.fullmatch(rf"(.*\.)?({name})", module))
            return float(next(own, self._config.get(key, 8)))
        except (AttributeError, TypeError, ValueError, re.error):
            self._refuse(f"has no usable {key} or {kind}_pattern")

    def _refuse(self, what: str) -> NoReturn:
        raise LoadError(
            f"{self.path / CONFIG} {what}. Merge the adapter with PEFT's merge_and_unload, "
            "and serve the result"
        )

    def _misfit(self, name: str) -> NoReturn:
        raise LoadError(
            f"{name} in {self.path / WEIGHTS} does not fit this model. Use the base that the "
            f"adapter was trained on ({self.base or 'which it does not name'})"
        )
