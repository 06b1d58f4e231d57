"""Measure the perplexity cost of quantizing activations to int8 in groups. This needs no GPU.

Both runs use the dequantized weights in float32, in torch. The second also quantizes the input of
every group-quantized matmul, as the GPU kernels do. Tests check that those kernels match this
arithmetic.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from benchmarks.checkpoints import smol
from benchmarks.perplexity import prose, score
from engine.text.tokenizer import Tokenizer
from model.backends.base import Linear
from model.backends.layouts import layout_of
from model.backends.torch.backend import TorchBackend
from model.backends.torch.matmuls import DenseLinear
from model.quant.groups import GROUP_SIZE
from model.quant.weights import ACTIVATION_LEVELS, Weight, dequantize, format_of


class RoundingLinear(DenseLinear):
    def multiply(self, x: Tensor) -> Tensor:
        groups = x.unflatten(1, (-1, GROUP_SIZE))
        scales = groups.abs().amax(2, keepdim=True).clamp_(min=1e-30) / ACTIVATION_LEVELS
        return super().multiply(((groups / scales).round_() * scales).flatten(1))


def perplexity(model: Path, quantize: str, ids: list[int], kind: type[DenseLinear]) -> float:
    usual = TorchBackend.linear

    def linear(backend: TorchBackend, weight: Weight) -> Linear:
        if not layout_of(format_of(weight)).has_groups:
            return usual(backend, weight)
        return kind(dequantize(weight, torch.float32), torch.float32)

    with mock.patch.object(TorchBackend, "linear", linear):
        return score(model, ids, quantize, kernels="torch")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="GGUF files of SmolLM2, in any size")
    files = parser.parse_args().files
    ids = list(Tokenizer(smol("135M")).encode(prose()))
    for model, quantize in [(smol("135M"), "int4"), *((file, "none") for file in files)]:
        exact, rounded = (
            perplexity(model, quantize, ids, k) for k in (DenseLinear, RoundingLinear)
        )
        name = "135M in int4" if quantize == "int4" else model.name
        print(
            f"{name}: {exact:.3f}, and rounded {rounded:.3f} ({rounded / exact - 1:+.2%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
