"""These messages are all that crosses the queues between the parent and the worker."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.params.fields import Decoding

if TYPE_CHECKING:
    from engine.constraints.grammar import Constraint


# ---- Parent to worker


@dataclass(frozen=True)
class Job:
    """A job is a request for text, tokenized, with the sizes that admission worked out."""

    key: int  # never used twice, unlike a request's id
    prompt: tuple[int, ...]
    decoding: Decoding
    max_tokens: int  # positions that are wanted after the prompt
    length: int  # positions that are laid out for them, which is more in an open-ended request
    room: int  # positions that the context and the cache leave
    block_length: int = 1
    steps_per_block: int = 1
    stop_ids: tuple[int, ...] = ()
    report_steps: bool = False  # send progress after every step, not only after every block
    token_details: bool = False
    template: tuple[int, ...] = ()  # for infill, the canvas after the prompt, OPEN in its gaps
    unsized: tuple[range, ...] = ()  # those of its gaps that may shrink to a size of their own
    top_logprobs: int | None = None
    constraint: Constraint | None = None  # that the reply must follow
    script: tuple[int, ...] = ()  # what the mock model is to say


@dataclass(frozen=True)
class ScoreJob:
    key: int
    prompt: tuple[int, ...]
    continuations: tuple[tuple[int, ...], ...]
    closing: tuple[int, ...]  # what the model expects at the end of any text
    samples: int
    seed: int
    block_length: int  # of a block-causal model's attention
    cfg_scale: float | None = None


@dataclass(frozen=True)
class Abort:
    key: int


@dataclass(frozen=True)
class Stop:
    pass


Command = Job | ScoreJob | Abort | Stop

# ---- Worker to parent


class Heartbeat(ctypes.Structure):
    """The heartbeat is in shared memory, because it changes too often for messages."""

    _fields_ = (
        ("beats", ctypes.c_uint64),
        ("is_drafting", ctypes.c_bool),
        ("suspect", ctypes.c_char * 32),  # the kernel to go without if the worker crashes now
    )

    def beat(self) -> None:
        self.beats += 1

    def set_suspect(self, kernel: str) -> None:
        self.suspect = kernel.encode()


@dataclass(frozen=True)
class ModelInfo:
    name: str
    folder: str | None  # or a GGUF file; None for the mock
    device: str
    dtype: str
    context: int
    vocab_size: int
    mask_id: int | None  # a causal model has none
    stop_ids: tuple[int, ...]
    cache_tokens: int  # 0 if the model cannot use a cache
    kernels: str = "none"
    kernel_choices: tuple[Mapping[str, str], ...] = ()  # each has an operation, kernel and reason
    threads: int = 0  # that compute on the CPU
    draft: str | None = None  # what drafts for it
    draft_folder: str | None = None
    adapters: tuple[str, ...] = ()  # their folders
    fingerprint: str | None = None  # of the weights, the config and the adapters
    tokenizer: Path | Mapping[str, Any] | None = field(default=None, repr=False)  # its source
    chat_template: str | None = field(default=None, repr=False)  # in the place of the model's
    weight_bytes: int = 0
    step_bytes: int = 0  # those of them that a step reads
    cache_bytes: int = 0
    row_bytes: int = 0  # the activations for each token in a pass, worked out from the shape
    # As in the model's `Family`.
    family: str = "LLaDA"
    method: str = "diffusion"
    attention: str = "full"
    stop_strings: tuple[str, ...] = ()
    needs_bos: bool = False
    is_tempered: bool = False
    template_options: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    parallel_defaults: Mapping[str, Any] = field(default_factory=dict)
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    is_toy: bool = False  # too small to follow a description of a tool or a schema


@dataclass(frozen=True)
class Loading:
    detail: str


@dataclass(frozen=True)
class LoadFailed:
    cause: str


@dataclass(frozen=True)
class Ready:
    info: ModelInfo


@dataclass(frozen=True)
class Started:
    """This precedes their first pass, so that a job that kills the worker is not run again."""

    keys: tuple[int, ...]


class TokenDetail(NamedTuple):
    """This says how a token was committed."""

    confidence: float
    step: int  # from 1
    logprob: float = -9999.0  # with `top_logprobs`, unless a schema has put the token there
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Round(NamedTuple):
    """A round is one draft and its verification. A reply's `speculation` sums each field."""

    drafted: int
    accepted: int
    lookahead_reused: int
    lookahead_dropped: int
    drafting_s: float
    verifying_s: float


@dataclass(frozen=True)
class Progress:
    key: int
    offset: int  # of `tokens`, counted from the end of the prompt
    tokens: tuple[int, ...]  # the current block, or the newest. Under a constraint, all the rest
    settled: int  # leading positions of the reply that will never change again
    nfe: int
    finished: bool
    cached_tokens: int = 0  # of the prompt, whose K/V an earlier request had left
    details: tuple[TokenDetail | None, ...] = ()  # one for each of `tokens`, with `token_details`
    rounds: tuple[Round, ...] = ()  # since its last report
    gap_sizes: tuple[int, ...] = ()  # that the unsized gaps have found
    is_whole: bool = False  # whether a constraint leaves nothing more to write
    is_cut: bool = (
        False  # whether the reply has ended before the model could complete its constraint
    )


class Estimate(NamedTuple):
    log_likelihood: float
    standard_error: float | None
    is_greedy: bool


@dataclass(frozen=True)
class Scored:
    """There is one of these for each continuation, in order."""

    key: int
    estimate: Estimate
    nfe: int


@dataclass(frozen=True)
class Failed:
    key: int
    cause: str


Event = Progress | Scored | Failed


@dataclass
class Counters:
    """These count the work done since the last report."""

    passes: int = 0
    lane_passes: int = 0  # the sum of the passes' batch sizes
    rows: int = 0
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0


@dataclass
class Gauges:
    """These say how things stand, and the highest that they have stood."""

    cache_used: int = 0
    draft_length: int = 0
    acceptance: float = 0.0  # the share of recent drafts that passed
    peak_verifications: int = 0
    peak_branches: int = 0


@dataclass(frozen=True)
class Tick:
    events: tuple[Event, ...]
    counters: Counters
    gauges: Gauges


Report = Loading | LoadFailed | Ready | Started | Tick
