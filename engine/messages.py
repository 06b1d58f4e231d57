"""All the messages that cross the queues between the parent and the worker."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.params.fields import Decoding

if TYPE_CHECKING:
    from engine.constraints.grammar import Constraint
    from engine.text.tokenizer import ParsedTokenizer


# ---- Parent to worker


class Picture(NamedTuple):
    """An image, decoded and resized for the model."""

    size: tuple[int, int]  # width, height
    pixels: bytes  # RGB
    digest: int  # of the size and the pixels
    tokens: int


class PlacedPicture(NamedTuple):
    positions: range  # its placeholder tokens in the prompt
    picture: Picture


@dataclass(frozen=True)
class Job:
    """A tokenized generation request, with the sizes computed at admission."""

    key: int  # never reused, unlike a request id
    prompt: tuple[int, ...]
    decoding: Decoding
    max_tokens: int  # positions requested after the prompt
    length: int  # positions laid out after the prompt; can exceed max_tokens if open-ended
    room: int  # positions after the prompt that fit in the context and the KV cache
    block_length: int = 1
    steps_per_block: int = 1
    stop_ids: tuple[int, ...] = ()
    report_steps: bool = False  # send progress after every step, not only after every block
    token_details: bool = False
    trajectory: bool = False
    vocab_size: int = 2**31  # bounds the token ids that a plugin's rule may write
    template: tuple[int, ...] = ()  # for infill, the canvas after the prompt, OPEN in its gaps
    unsized: tuple[range, ...] = ()  # the template's gaps whose size the worker chooses
    fits_cache: bool = True  # whether the KV cache could hold it, even if it asks for no cache
    top_logprobs: int | None = None
    constraint: Constraint | None = None  # the schema, regex or tools that the reply must follow
    script: tuple[int, ...] = ()  # the tokens that the mock model outputs
    prediction: tuple[int, ...] = ()  # what the reply is expected to resemble
    pictures: tuple[PlacedPicture, ...] = ()


@dataclass(frozen=True)
class ScoreJob:
    key: int
    prompt: tuple[int, ...]
    continuations: tuple[tuple[int, ...], ...]
    closing: tuple[int, ...]  # tokens that the model expects at the end of any text
    samples: int
    seed: int
    block_length: int  # the attention block size of a block-causal model
    cfg_scale: float | None = None


@dataclass(frozen=True)
class Abort:
    key: int


@dataclass(frozen=True)
class Stop:
    pass


@dataclass(frozen=True)
class Room:
    """The answer to `NeedsRoom`."""

    was_freed: bool


Command = Job | ScoreJob | Abort | Stop | Room

# ---- Worker to parent


class Heartbeat(ctypes.Structure):
    """The worker's liveness state, kept in shared memory since it changes too often to send."""

    _fields_ = (
        ("beats", ctypes.c_uint64),
        ("is_drafting", ctypes.c_bool),
        ("suspect", ctypes.c_char * 32),  # the kernel to exclude if the worker crashes now
    )

    def beat(self) -> None:
        self.beats += 1

    def set_suspect(self, kernel: str) -> None:
        self.suspect = kernel.encode()


class MethodInfo(NamedTuple):
    """What the parent needs to know about the model's decoding method."""

    fields: frozenset[str]  # the `by_method` request fields that this method accepts
    unsupported_reason: str  # explains, in error messages, why it rejects the others
    block_unit: int = 1  # `block_length` must be a multiple of this


class VisionInfo(NamedTuple):
    """What the parent needs in order to put an image in a prompt."""

    placeholder: int  # the token that stands for each part of an image
    opener: int
    closer: int
    side: int  # one token stands for a square of pixels with this side
    max_tokens: int  # for one image


class RuleInfo(NamedTuple):
    """What the parent knows of a rule that a plugin has registered."""

    parameters: Mapping[str, Any]  # name -> default value
    required: tuple[str, ...]
    takes_any: bool  # whether it accepts **kwargs
    source_hash: str  # of the file that defines it, so that a batch notices an edit


@dataclass(frozen=True, kw_only=True)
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
    method: MethodInfo
    rules: Mapping[str, RuleInfo] = field(default_factory=dict)  # by name
    vision: VisionInfo | None = None
    no_vision_reason: str = "this model reads only text"
    kernels: str = "none"
    kernel_choices: tuple[Mapping[str, str], ...] = ()  # each has an operation, kernel and reason
    threads: int = 0  # CPU compute threads
    draft: str | None = None  # the drafter for speculative decoding, if any
    draft_folder: str | None = None
    adapters: tuple[str, ...] = ()  # the folders of the LoRA adapters
    fingerprint: str | None = None  # a hash of the weights, the config and the adapters
    # The tokenizer's folder, or its settings from a GGUF file.
    tokenizer: Path | Mapping[str, Any] | None = field(default=None, repr=False)
    parsed_tokenizer: ParsedTokenizer | None = field(default=None, repr=False)  # for a restart
    chat_template: str | None = field(default=None, repr=False)  # overrides the model's own
    quantize: str = "none"  # what --quantize is, or has defaulted to
    weight_bytes: int = 0
    offload: Mapping[str, int] | None = None  # how experts are split, if some are on the host
    step_bytes: int = 0  # the bytes of weights that one step reads
    cache_bytes: int = 0
    row_bytes: int = 0  # activation bytes per token in a pass, computed from the model's shape
    # Copied from the model's `Family`.
    family: str = "LLaDA"
    attention: str = "full"
    stop_strings: tuple[str, ...] = ()
    needs_bos: bool = False
    has_baseline: bool = False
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
class NeedsRoom:
    """Asks for another model to be unloaded. The worker waits for `Room`."""

    device: str
    is_required: bool  # False if the model could start as it is, but would be slower


@dataclass(frozen=True)
class LoadFailed:
    cause: str


@dataclass(frozen=True)
class Ready:
    info: ModelInfo


@dataclass(frozen=True)
class Started:
    """Sent before these jobs' first pass, so that a job that kills the worker is not rerun."""

    keys: tuple[int, ...]


class TokenDetail(NamedTuple):
    """The confidence, step and logprobs with which a token was committed."""

    confidence: float | None  # None if a rule wrote a token whose probability it did not read
    step: int  # from 1
    logprob: float = -9999.0  # set with `top_logprobs`, unless a constraint inserted the token
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Candidate(NamedTuple):
    position: int  # counted from the end of the prompt
    token: int
    confidence: float
    top_logprobs: tuple[tuple[int, float], ...]
    is_committed: bool


class Step(NamedTuple):
    """One denoising step, for a trajectory."""

    number: int  # from 1
    offset: int  # where the block starts, counted from the end of the prompt
    tokens: tuple[int, ...]  # the block's tokens after the step
    candidates: tuple[Candidate, ...]


class Round(NamedTuple):
    """One draft and its verification. A reply's `speculation` sums each field over its rounds."""

    drafted: int
    accepted: int
    lookahead_reused: int
    lookahead_dropped: int
    drafting_s: float
    verifying_s: float


class GapSize(NamedTuple):
    tokens: int
    is_cut: bool = False  # whether the model had more to write than the gap's limit allows


@dataclass(frozen=True)
class Progress:
    key: int
    offset: int  # where `tokens` starts, counted from the end of the prompt
    # The current or newest block. Under a constraint, everything from `offset` on.
    tokens: tuple[int, ...]
    settled: int  # leading positions of the reply that will never change again
    nfe: int
    finished: bool
    cached_tokens: int = 0  # prompt tokens served from the prefix cache
    details: tuple[TokenDetail | None, ...] = ()  # one for each of `tokens`, with `token_details`
    rounds: tuple[Round, ...] = ()  # since the last report
    gap_sizes: tuple[GapSize, ...] = ()  # the sizes chosen for the unsized gaps
    predicted_tokens: int = 0  # how many tokens so far came from the job's prediction
    is_whole: bool = False  # whether a constraint leaves nothing more to write
    is_cut: bool = False  # whether the reply ended before the model completed its constraint
    steps: tuple[Step, ...] = ()  # since the last report, with `trajectory`


class Estimate(NamedTuple):
    log_likelihood: float
    standard_error: float | None
    is_greedy: bool


@dataclass(frozen=True)
class Scored:
    """The score of one continuation. The worker sends one per continuation, in order."""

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
    """The work done since the last report."""

    passes: int = 0
    lane_passes: int = 0  # the sum of the passes' batch sizes
    rows: int = 0
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0


@dataclass
class Gauges:
    """Current and peak values of the worker's state."""

    cache_used: int = 0
    draft_length: int = 0
    acceptance: float = 0.0  # the acceptance rate of recent drafts
    peak_verifications: int = 0
    peak_branches: int = 0


@dataclass(frozen=True)
class Tick:
    events: tuple[Event, ...]
    counters: Counters
    gauges: Gauges


Report = Loading | NeedsRoom | LoadFailed | Ready | Started | Tick
