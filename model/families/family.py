"""A family describes a checkpoint: its architecture, decoding method, tokens and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from model.families.architecture import Architecture
from model.spans import Grid

DEFAULT_BLOCK_LENGTH = 32


@dataclass(frozen=True)
class Vision:
    """The vision tower that a config describes. The checkpoint may still lack its weights."""

    config: Mapping[str, Any]  # for transformers
    prefix: str  # of the names of its tensors
    projection: str  # the matrix that maps its output to the text model's width
    heads: int
    patch_size: int
    pooling: int  # a token stands for a square of patches with this side
    max_tokens: int  # for one image, unless the processor's settings say otherwise
    placeholder: int  # these three are token ids
    opener: int
    closer: int


@dataclass(frozen=True)
class Family:
    name: str
    architecture: Architecture | None  # None for a masked LM, which transformers' own class runs
    method: str = "diffusion"  # the decoding method, by its name in engine/worker/methods
    # Whether a position sees all others, its own and earlier blocks, or only earlier positions.
    attention: Literal["full", "block", "causal"] = "full"
    shifted: bool = False  # row i - 1 predicts position i
    # Blocks align to the prompt's end instead of its start, as if it were left-padded.
    pads_left: bool = False
    # In which cases confidence is measured after temperature and filters.
    tempered: Literal["never", "when sampling", "always"] = "never"
    # If set, how the pass that caches a block's context picks the block's first token.
    lead: Literal["greedy", "sampled"] | None = None
    # The family to use under --draft, if the model can also decode autoregressively.
    as_target: Family | None = None
    draft_block: int = 0  # the block length with which it can then draft for itself
    vision: Vision | None = None

    # Each token is given as an id, or as a string for the tokenizer to look up.
    mask: int | str | None = None  # the tokenizer's own mask token overrides a string
    stop_tokens: tuple[int | str, ...] = ()
    stop_strings: tuple[str, ...] = ()
    control_tokens: tuple[int, ...] = ()  # handled by the decoding method, and never output as text
    needs_bos: bool = False  # add BOS even to a raw prompt, where the tokenizer may not
    template_options: Mapping[str, Any] = field(default_factory=dict)

    # The authors' default request fields, and overrides for when a step commits many tokens.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    parallel_defaults: Mapping[str, Any] = field(default_factory=dict)
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    has_baseline: bool = False  # whether model/baseline.py runs it
    notice: str = ""  # tells the user what is unsupported, or had to be guessed

    @property
    def shift(self) -> int:
        return 1 if self.shifted else 0

    @property
    def block_length(self) -> int:
        """The block length that the model was trained with."""
        return self.defaults.get("block_length", DEFAULT_BLOCK_LENGTH)

    def grid(self, prompt_tokens: int, block_length: int) -> Grid:
        """Return the attention blocks of a block-causal model."""
        return Grid(block_length, -prompt_tokens % block_length if self.pads_left else 0)
