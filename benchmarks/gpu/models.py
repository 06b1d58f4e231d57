"""The models, formats and workloads that the GPU benchmarks share. This does not import torch."""

from __future__ import annotations

import random
from typing import Any, NamedTuple


class Workload(NamedTuple):
    block: int  # the rows of a step
    context: int  # the cached tokens that the measured step sees
    prompt: int  # these three describe the whole request
    tokens: int
    steps: int

    def prompt_ids(self, variant: int = 0) -> list[int]:
        return random.Random(variant).choices(range(1000, 100_000), k=self.prompt)


# Random weights are never sure of a token, so each request takes a fixed number of steps.
MODELS = {
    "LLaDA-8B": Workload(block=32, context=480, prompt=384, tokens=128, steps=128),
    "DiffusionGemma": Workload(block=256, context=4096, prompt=1024, tokens=256, steps=16),
    "LLaDA2-mini": Workload(block=32, context=480, prompt=384, tokens=64, steps=64),
}
# Of DiffusionGemma's 128, a real canvas uses about this many in a layer (arXiv 2608.00146).
GEMMA_EXPERTS_IN_USE = 84

_FLOATS = dict.fromkeys(["wte", "embed", "transformer.ff_out", "lm_head"], "BF16")
# As `format_in` takes them. Under `--quantize` the head is rounded only as it loads.
FORMATS: dict[str, Any] = {
    "bfloat16": None,
    **{how: _FLOATS | {"": how} for how in ("int8", "fp8", "int4")},
    "Q4_K_M": "Q4_K_M",
}
