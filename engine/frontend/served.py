"""The parent knows a loaded model by its description and its prompter, and holds no weights."""

from __future__ import annotations

import logging
from typing import Any

from engine.messages import ModelInfo
from engine.params.options import EngineOptions
from engine.params.resolution import default_values, unused_fields
from engine.text.mock import MockPrompter
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer

log = logging.getLogger("unmask.engine")

_COPIED = "family fingerprint attention device dtype kernels threads cache_tokens draft".split()
UNDESCRIBED = dict.fromkeys(
    [*_COPIED, *"context_length chat_template reasoning defaults memory kernel_choices".split()]
)


class ServedModel:
    def __init__(self, info: ModelInfo, options: EngineOptions, before: ServedModel | None) -> None:
        """`before` is the same model in the last worker, whose tokenizer need not be read again."""
        self.info, self.defaults, self._options = info, options.default_params or {}, options
        self._is_restart = before is not None
        self.prompter: Prompter | MockPrompter = before.prompter if before else _prompter_for(info)
        self.description: dict[str, Any] = {
            "model": info.name,
            **{name: getattr(info, name) for name in _COPIED},
            "context_length": info.context,
            "chat_template": self.prompter.has_chat_template,
            "reasoning": self.prompter.has_reasoning,
            "defaults": default_values(self.defaults, info),
            "memory": {"weights_bytes": info.weight_bytes, "cache_bytes": info.cache_bytes},
            "kernel_choices": list(info.kernel_choices),
        }

    def announce(self) -> None:
        info = self.info
        for setting in () if self._is_restart else self._idle_settings():
            log.warning("%s does not apply to %s models", setting, info.family)
        log.info(
            "%s is ready (device: %s, dtype: %s, kernels: %s, weights: %s, cache: %d tokens in %s)",
            *(info.name, info.device, info.dtype, info.kernels, _size(info.weight_bytes)),
            *(info.cache_tokens, _size(info.cache_bytes)),
        )

    def _idle_settings(self) -> list[str]:
        unused = unused_fields(self.info)
        idle = [f"--default-params: {name}" for name in self.defaults if name in unused]
        if self._options.self_speculation.isdigit() and "steps" in unused:
            idle.append("--self-speculation")
        return idle


def _prompter_for(info: ModelInfo) -> Prompter | MockPrompter:
    if info.tokenizer is None:
        return MockPrompter()
    tokens, template = (info.mask_id, info.stop_ids), (info.template_options, info.chat_template)
    tokenizer = Tokenizer(
        info.tokenizer, *tokens, *template, context=info.context, needs_bos=info.needs_bos
    )
    return Prompter(tokenizer, info.vocab_size, info.is_toy)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
