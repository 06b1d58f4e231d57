"""Compiles the tiles of a step in those formats, and those of large heads, for an absent card.

    python -m tests.support.compile_tiles 89 int4 q4_k

It prints a line of JSON for each, as `compile_ahead` does.
"""

import sys

from tests.support.compile_ahead import print_description, use_card  # first, as there

# isort: split
import torch

from model.backends.triton.backend import TritonBackend
from model.backends.triton.card import Card
from model.batch import STEP_ROWS, CacheShape, Description
from model.quant.quantizer import quantize
from model.spans import FIRST_PAGE, Span

CPU = torch.device("cpu")


def launches(card, choices, launch):
    ((key, tiles),) = choices
    card.recorded = []
    for card.tiles[key] in tiles:
        launch()
    return dict.fromkeys(card.recorded)


def main(capability, formats):
    use_card(capability)
    card = Card(CPU, torch.bfloat16)
    card.capability = divmod(capability, 10)
    backend = TritonBackend(card)
    x = torch.empty(STEP_ROWS, 1024, dtype=card.dtype)
    for format_ in formats:
        linear = backend.linear(quantize(torch.ones(256, 1024), format_, CPU))
        for variant in launches(card, linear.choices(STEP_ROWS), lambda: linear(x)):  # noqa: B023
            print_description(variant, format=format_)

    batch = Description([Span([0] * 256, 0, [0])], CacheShape(0)).on(CPU)
    card.rounds_activations = True
    for kv_heads, size in ((8, 256), (2, 512)):  # DiffusionGemma's
        qkv = x.new_empty(256, 16 + 2 * kv_heads, size)
        cache = x.new_empty(2 * kv_heads, FIRST_PAGE, size)
        choices = backend.attention_choices(qkv, cache)
        for variant in launches(card, choices, lambda: backend.attention(qkv, batch, cache)):  # noqa: B023
            print_description(variant)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
