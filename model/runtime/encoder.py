"""Run masked LMs such as ModernBERT through transformers' own classes, with no KV cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForMaskedLM
from transformers.utils import logging as transformers_logging

from model.backends.torch.sampler import TorchSampler
from model.checkpoint.files import Checkpoint
from model.errors import LoadError, NotEnoughMemory
from model.runtime import hardware
from model.runtime.runner import Hidden, Runner
from model.sampling import Head
from model.sizes import as_size
from model.spans import Span

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


def load_encoder(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, report: Callable[[str], None]
) -> Any:
    try:
        config = AutoConfig.from_pretrained(checkpoint.path, **_LOCAL)
        with torch.device("meta"):
            empty = AutoModelForMaskedLM.from_config(config, trust_remote_code=False)
    except ValueError as error:
        raise LoadError(
            f"transformers has no class of its own for {checkpoint.config.class_name}, and a "
            "checkpoint's code is never run. Choose another model, or upgrade transformers"
        ) from error
    needed = empty.num_parameters() * dtype.itemsize
    free = hardware.free_bytes(device)
    if needed > free:
        raise NotEnoughMemory(
            f"not enough memory: the weights need {as_size(needed)}, but {device} has "
            f"{as_size(free)} free. Free some, or try --dtype bfloat16",
            needed,
        )
    checkpoint.open(report)
    transformers_logging.disable_progress_bar()
    weights = {name: tensor.copied() for name, tensor in checkpoint.files.tensors(None).items()}
    model, loading_info = type(empty).from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True
    )
    # transformers would initialize missing tensors randomly.
    if missing := sorted(loading_info["missing_keys"]):
        raise LoadError(
            f"the tensor {missing[0]} is missing from {checkpoint.path}. Download the model again"
        )
    return model.to(device).eval()


def encoder_context(model: Any) -> int:
    # RoBERTa's positions begin after its padding id.
    skipped = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1) + 1
    return getattr(model.config, "max_position_embeddings", 512) - skipped


class EncoderRunner(Runner):
    def __init__(
        self, model: Any, banned: Sequence[int] = (), heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        head = Head(model.config.vocab_size, banned)
        super().__init__(model.device, head, TorchSampler(head, model.device), heartbeat)
        self.model = model
        for layers in (module for module in model.modules() if isinstance(module, nn.ModuleList)):
            for layer in layers:
                layer.register_forward_hook(lambda *_: heartbeat())

    def forward(self, spans: Sequence[Span]) -> Hidden:
        """Return logits in place of hidden states.

        Spans are right-padded, with an attention mask.
        """
        longest = max(len(span.tokens) for span in spans)
        pad = self.model.config.pad_token_id or 0
        ids = [[*span.tokens, *[pad] * (longest - len(span.tokens))] for span in spans]
        attention_mask = torch.arange(longest) < torch.tensor(
            [[len(span.tokens)] for span in spans]
        )
        wanted = [
            n * longest + position for n, span in enumerate(spans) for position in span.wanted
        ]

        def select(rows: Tensor) -> Tensor:
            return rows.flatten(0, 1)[wanted]

        head = self.model.get_output_embeddings() or nn.Identity()
        with head.register_forward_pre_hook(lambda _, inputs: select(inputs[0])):
            logits = self.model(
                torch.tensor(ids, device=self.device),
                attention_mask=attention_mask.long().to(self.device),
            ).logits
        # A few models bypass the head module, so the hook does not run.
        return Hidden(logits if logits.ndim == 2 else select(logits))

    def logits_of(self, states: Tensor) -> Tensor:
        return states
