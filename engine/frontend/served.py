"""The parent's view of a loaded model: its description and its prompter, but no weights."""

from __future__ import annotations

from typing import Any

from engine.frontend.logs import ModelLog
from engine.messages import ModelInfo
from engine.params.options import EngineOptions
from engine.params.resolution import default_values, unused_fields
from engine.text.mock import MockPrompter
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer

_INFO_FIELDS = (
    "family fingerprint attention device dtype kernels threads cache_tokens draft".split()
)
EMPTY_DESCRIPTION = dict.fromkeys(
    [
        *_INFO_FIELDS,
        *"context_length chat_template reasoning vision defaults memory".split(),
        *"offload kernel_choices rules".split(),
    ]
)


class ServedModel:
    def __init__(
        self, info: ModelInfo, options: EngineOptions, previous: ServedModel | None
    ) -> None:
        """After a restart, `previous` is the last worker's model, whose tokenizer is reused."""
        self.info = info
        self.defaults = options.default_params or {}
        self._options = options
        self._is_restart = previous is not None
        self.prompter: Prompter | MockPrompter = (
            previous.prompter if previous else _prompter_for(info)
        )
        self.description: dict[str, Any] = {
            "model": info.name,
            **{name: getattr(info, name) for name in _INFO_FIELDS},
            "context_length": info.context,
            "chat_template": self.prompter.has_chat_template,
            "reasoning": self.prompter.has_reasoning,
            "vision": bool(info.vision),
            "defaults": default_values(self.defaults, info),
            "memory": {"weights_bytes": info.weight_bytes, "cache_bytes": info.cache_bytes},
            "offload": info.offload,
            "rules": {name: dict(rule.parameters) for name, rule in info.rules.items()},
            "kernel_choices": list(info.kernel_choices),
        }

    def announce(self, log: ModelLog) -> None:
        info = self.info
        if not self._is_restart:
            for setting in self._ignored_settings():
                log.warning("%s does not apply to %s models", setting, info.family)
        log.info(
            "%s is ready (device: %s, dtype: %s, kernels: %s, weights: %s, cache: %d tokens in %s)",
            info.name,
            info.device,
            info.dtype,
            info.kernels,
            format_bytes(info.weight_bytes),
            info.cache_tokens,
            format_bytes(info.cache_bytes),
        )

    def _ignored_settings(self) -> list[str]:
        unused = unused_fields(self.info)
        ignored = [f"--default-params: {name}" for name in self.defaults if name in unused]
        if self._options.self_speculation.isdigit() and "steps" in unused:
            ignored.append("--self-speculation")
        return ignored


def _prompter_for(info: ModelInfo) -> Prompter | MockPrompter:
    if info.tokenizer is None:
        return MockPrompter()
    tokenizer = Tokenizer(
        info.tokenizer,
        mask=info.mask_id,
        stop_tokens=info.stop_ids,
        template_options=info.template_options,
        chat_template=info.chat_template,
        context=info.context,
        needs_bos=info.needs_bos,
    )
    has_gaps = "parts" in info.method.fields
    return Prompter(tokenizer, info.vocab_size, info.is_toy, has_gaps, info.vision)


def format_bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
