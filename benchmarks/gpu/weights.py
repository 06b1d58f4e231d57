"""Random weights that are made on the card in seconds, and loaded as a checkpoint would be."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from unittest import mock

import torch

from benchmarks.gpu.models import FORMATS, GEMMA_EXPERTS_IN_USE
from engine.messages import Heartbeat
from engine.params.options import EngineOptions
from engine.worker.loaded import LoadedModel
from engine.worker.startup import Startup
from model.quant.quantizer import quantize
from model.quant.weights import Weight
from tests.support.made_up import made_up

CUDA = torch.device("cuda")
_DISTINCT_ROWS = 8191  # for each format and width; a matrix is a run of them, from its own start


@functools.cache
def _rows(format_: str, inputs: int) -> Weight:
    rows = torch.randn(_DISTINCT_ROWS, inputs, device=CUDA, dtype=torch.bfloat16).mul_(0.02)
    return rows if format_ == "BF16" else quantize(rows, format_, CUDA)


def reader(name: str, shape: tuple[int, ...], format_: str) -> Callable[[int, int], Weight]:
    def read(first: int, stop: int) -> Weight:
        if len(shape) == 1:
            value = 0.0 if name.endswith("bias") else 1.0
            return torch.full([stop - first], value, device=CUDA, dtype=torch.bfloat16)
        numbers = torch.arange(first, stop, device=CUDA)
        rows = _rows(format_, shape[-1])[(numbers + zlib.crc32(name.encode())) % _DISTINCT_ROWS]
        if name.endswith("router.proj.weight"):  # an expert whose logit is zero is never chosen
            assert isinstance(rows, torch.Tensor)
            rows[numbers >= GEMMA_EXPERTS_IN_USE] = 0
        return rows

    return read


def load(model: str, how: str, report: Callable[[str], None], **options: object) -> LoadedModel:
    """Start the worker's model as a server does: plan, tune, load, size the cache, capture."""
    torch.manual_seed(0)
    saved_format = how if how in ("int8", "fp8", "int4") else ""
    with (
        made_up(model, reader, FORMATS[how]) as (folder, _),
        mock.patch("model.checkpoint.saved.format_of", lambda _: saved_format),
    ):
        settings = EngineOptions(model=str(folder), device="cuda", **options)  # type: ignore[arg-type]
        loaded = Startup(settings, None, report, Heartbeat()).load()
    _rows.cache_clear()
    return loaded
