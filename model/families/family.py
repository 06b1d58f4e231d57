"""A family describes a checkpoint: its architecture, decoding method, tokens and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from model.families.architecture import Architecture
from model.spans import Grid

# A decoding method decides the lane that serves a request, and the fields that it may have.
Method = Literal["diffusion", "block_diffusion", "causal"]


@dataclass(frozen=True)
class Family:
    name: str
    architecture: Architecture | None  # None for a masked LM, which transformers' own class runs
    method: Method = "diffusion"
    shifted: bool = False  # row i - 1 predicts position i
    # Blocks count from the prompt's end, as if it were padded on the left, and not from its start.
    pads_left: bool = False
    tempered: bool = False  # confidence is taken after temperature and filters

    # A token is an id, or a spelling for the tokenizer to look up.
    mask: int | str | None = None  # the tokenizer's own mask token wins over a spelling
    stop_tokens: tuple[int | str, ...] = ()
    stop_strings: tuple[str, ...] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)

    # The authors' settings, by request field, and what differs when a step commits many tokens.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    parallel_defaults: Mapping[str, Any] = field(default_factory=dict)
    notice: str = ""  # what users should know that we leave out

    @property
    def attention(self) -> str:
        """Whether a position sees all others, its own and earlier blocks, or earlier positions."""
        return {"diffusion": "full", "block_diffusion": "block", "causal": "causal"}[self.method]

    def grid(self, prompt_tokens: int, block_length: int) -> Grid:
        """Give the blocks of a block-causal model."""
        return Grid(block_length, -prompt_tokens % block_length if self.pads_left else 0)
