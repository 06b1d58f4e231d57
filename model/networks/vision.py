"""Gemma's vision tower, run by transformers' own classes. It turns an image into embeddings."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Gemma4VisionConfig, Gemma4VisionModel
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.utils import logging as transformers_logging

from model.checkpoint.tower import StoredTower
from model.errors import LoadError
from model.spans import Image


class VisionTower:
    def __init__(
        self,
        stored: StoredTower,
        dtype: torch.dtype,
        device: torch.device,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        vision = stored.vision
        weights = {name: tensor.copied() for name, tensor in stored.tensors.items()}
        self._projection = weights.pop(vision.projection).to(device, dtype)
        transformers_logging.disable_progress_bar()
        model, loading = Gemma4VisionModel.from_pretrained(
            None,
            config=Gemma4VisionConfig(**vision.config),
            state_dict={name.removeprefix(vision.prefix): w for name, w in weights.items()},
            dtype=dtype,
            output_loading_info=True,
        )
        if wrong := sorted({*loading["missing_keys"], *loading["unexpected_keys"]}):
            raise LoadError(
                f"{vision.prefix}{wrong[0]} is in only one of the vision tower's config and its "
                "weights. Download the model again, or pass --images off"
            )
        self._model = model.to(device).eval()
        for layer in model.encoder.layers:
            layer.register_forward_hook(lambda *_: heartbeat())
        self._processor = Gemma4ImageProcessorPil(**stored.processor_settings)

    def __call__(self, image: Image) -> Tensor:
        """Return [tokens, width]. The image already has the size that the processor would give."""
        width, height = image.size
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(height, width, 3)
        inputs = self._processor(
            pixels, do_resize=False, input_data_format="channels_last", return_tensors="pt"
        ).to(self._projection.device)
        output = self._model(inputs["pixel_values"], inputs["image_position_ids"])
        features = output.last_hidden_state
        eps = self._model.config.rms_norm_eps
        normed = F.rms_norm(features.float(), features.shape[-1:], eps=eps)
        return F.linear(normed.to(features.dtype), self._projection)
