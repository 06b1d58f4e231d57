"""A family describes a checkpoint: its architecture, decoding method, tokens and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from model.families.architecture import Architecture
from model.spans import Grid

# A decoding method decides the lane that serves a request, and the fields that it may have.
Method = Literal[
    "diffusion",  # fills masks, and every position sees all others
    "block_diffusion",  # fills masks, and a position sees its own and earlier blocks
    "causal_diffusion",  # fills a block's masks, after a context that is read left to right
    "renoising",  # redraws a block of random tokens, after such a context
    "causal",
]


@dataclass(frozen=True)
class Family:
    name: str
    architecture: Architecture | None  # None for a masked LM, which transformers' own class runs
    method: Method = "diffusion"
    shifted: bool = False  # row i - 1 predicts position i
    # Blocks count from the prompt's end, as if it were padded on the left, and not from its start.
    pads_left: bool = False
    # When confidence is taken after temperature and filters.
    tempered: Literal["never", "when sampling", "always"] = "never"
    # If set, the pass that stores a block's context gives the block's first token, in this way.
    lead: Literal["greedy", "sampled"] | None = None
    as_target: Family | None = None  # what it is under --draft, if it can also write left to right
    draft_block: int = 0  # the block in which it can then draft for itself

    # A token is an id, or a spelling for the tokenizer to look up.
    mask: int | str | None = None  # the tokenizer's own mask token wins over a spelling
    stop_tokens: tuple[int | str, ...] = ()
    stop_strings: tuple[str, ...] = ()
    needs_bos: bool = False  # even before a raw prompt, where its tokenizer may add none
    template_options: Mapping[str, Any] = field(default_factory=dict)

    # The authors' settings, by request field, and what differs when a step commits many tokens.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    parallel_defaults: Mapping[str, Any] = field(default_factory=dict)
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    notice: str = ""  # what we leave out, or have had to guess

    @property
    def attention(self) -> str:
        """Whether a position sees all others, its own and earlier blocks, or earlier positions."""
        return {"diffusion": "full", "causal": "causal"}.get(self.method, "block")

    def grid(self, prompt_tokens: int, block_length: int) -> Grid:
        """Give the blocks of a model that sees no later block."""
        return Grid(block_length, -prompt_tokens % block_length if self.pads_left else 0)
