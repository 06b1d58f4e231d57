"""The table of engine options: the keyword arguments of `LLMEngine`, and the matching flags."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.errors import InvalidRequest
from engine.params.adaptive_config import DRAFT_LENGTH, check_config
from engine.params.fields import DECODING_FIELDS, SamplingParams, check_fields
from engine.params.kinds import (
    BOOLEAN,
    OBJECT,
    Kind,
    choice,
    column,
    integer,
    list_of,
    matching,
    number,
    refuse,
    text,
)
from engine.params.resolution import resolve
from engine.proposers.base import DEFAULT_STEPS

MAX_BATCH = 64  # the limit without --max-batch; KV cache memory may keep batches smaller
_SECONDS = number(0, 1e6, above=True)
_DEPTH = matching("auto|off|[1-9]|1[0-6]", "auto, off or a depth from 1 to 16")
_NAME = text(1, 4096)


def _check_default_params(name: str, value: Any) -> dict[str, Any]:
    try:
        defaults = check_fields(OBJECT.check("it", value), DECODING_FIELDS)
        resolve(SamplingParams(prompt=[0], open_ended=True), defaults)
    except InvalidRequest as error:
        raise InvalidRequest(f"{name}: {error}", name) from None
    return defaults


def _check_source(name: str, value: Any) -> str:
    return _NAME.check(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _check_template(name: str, value: Any) -> str:
    path = _check_source(name, value)
    _read_template(path)
    return path


def _read_template(path: str) -> str:
    try:
        template = Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"cannot read the chat template: {error}", "chat_template") from error
    if "messages" not in template:
        raise InvalidRequest(f"the chat template {path} never reads `messages`", "chat_template")
    return template


def _check_draft(name: str, value: Any) -> str:
    source = _check_source(name, value)
    address = re.fullmatch(r"grpc://(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})(/.*)?", source)
    if "://" in source and not (address and 0 < int(address[2]) < 2**16):
        refuse(name, "ngram, a model or grpc://HOST:PORT[/MODEL_ID]", source)
    return source


def _check_draft_length(name: str, value: Any) -> str:
    if value == "auto":
        return value
    return str(DRAFT_LENGTH.check(name, DRAFT_LENGTH.parse(str(value))))


SOURCES = replace(list_of(Kind(_NAME.schema, _check_source), most=64), parse=str)
DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Base class for a table of options, validated on construction. None means the default."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kind = field.metadata["kind"]
            value = field.default if value is None else kind.check(field.name, value)
            object.__setattr__(self, field.name, value)


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    model: str | None = column(
        Kind(_NAME.schema, _check_source),
        "a hub id, HUB_ID:Q4_K_M, a folder, a GGUF file or 'demo' "
        "(default: LLaDA-8B-Instruct on a GPU, else demo)",
    )
    revision: str | None = column(_NAME, "the branch, tag or commit of a hub model")
    lora: Sequence[str] = column(
        SOURCES,
        "a PEFT adapter's folder or hub id, merged while loading (repeatable); "
        "'none' ignores an adapter in the model's own folder",
        (),
        verbatim=True,
    )
    plugin: Sequence[str] = column(
        SOURCES,
        "a Python file or module that registers decoding rules (repeatable)",
        (),
        verbatim=True,
    )
    chat_template: str | None = column(
        Kind(_NAME.schema, _check_template), "a Jinja file that overrides the model's chat template"
    )
    mock: bool = column(BOOLEAN, "echo the prompt, with no model and no torch", False)
    mock_delay: float = column(number(0, 3600), "seconds that each step of --mock takes", 0.0)
    mock_size: int = column(
        integer(0, 1000), "the percentage of an imaginary card that the model takes, for tests", 0
    )
    device: str = column(
        matching(r"auto|cpu|mps|cuda(:[0-9]{1,2})?", "auto, cpu, cuda, cuda:N or mps"),
        "auto, cpu, cuda, cuda:N or mps",
        "auto",
    )
    dtype: str = column(
        choice("auto", *DTYPES), "the data type of the weights and the KV cache", "auto"
    )
    quantize: str | None = column(
        choice("none", "int8", "fp8", "int4"),
        "weight quantization: int4 uses the least memory; fp8 is for GPUs (default: none, but "
        "with no --model, whatever makes the default model fit the GPU)",
    )
    offload: str = column(
        choice("auto", "none", "experts"),
        "which experts of a mixture stay in the host's memory, on a GPU: auto (those that do not "
        "fit), none, or experts (all of them)",
        "auto",
    )
    images: str = column(
        choice("auto", "on", "off"),
        "whether to load a model's vision tower; auto leaves it out if memory is tight",
        "auto",
    )
    kernels: str = column(
        choice("auto", "torch", "native", "triton"),
        "the kernel back end; auto validates and benchmarks those available",
        "auto",
    )
    self_speculation: str = column(
        Kind(_DEPTH.schema, lambda name, value: _DEPTH.check(name, str(value))),
        "denoising steps to speculate per pass: auto, off or 1 to 16. On a CPU the output is "
        "unchanged; on a GPU a near tie can flip, and with auto that varies between runs",
        "auto",
    )
    draft: str | None = column(
        Kind(_NAME.schema, _check_draft),
        "the drafter for speculative decoding of a left-to-right model: ngram, a model, "
        "grpc://HOST:PORT[/MODEL_ID], or self for Nemotron",
    )
    draft_length: str = column(
        Kind({}, _check_draft_length), "tokens per draft: auto, or up to 64", "auto"
    )
    draft_steps: int | None = column(
        integer(1, 64), f"diffusion steps for a draft (default: {DEFAULT_STEPS})"
    )
    adaptive_config: Any = column(
        Kind({}, check_config),
        "a JSON file, in SGLang's format, with the draft lengths that auto may choose",
    )
    no_lookahead: bool = column(
        BOOLEAN, "do not request the next block from a remote proposer in advance", False
    )
    attention: str = column(
        choice("auto", "full", "block"),
        "the attention type of a dllm-hub model whose name has neither mdlm nor bd3lm",
        "auto",
    )
    eager: bool = column(BOOLEAN, "disable CUDA graphs, and make --kernels auto mean torch", False)
    timeout: float = column(_SECONDS, "the request timeout, in seconds", 600.0)
    idle_timeout: float | None = column(
        _SECONDS, "unload a model after this many seconds with no request (default: never)"
    )
    max_batch: int | None = column(
        integer(1, 1024), f"requests that run at once (default: by memory, at most {MAX_BATCH})"
    )
    max_queue: int = column(
        integer(0, 4096), "requests that may wait in the queue, beyond those running", 256
    )
    cache_tokens: int | None = column(
        integer(1, 2**31 - 1), "the KV cache size, in tokens (default: half of the free memory)"
    )
    stall_timeout: float = column(
        _SECONDS, "seconds without progress before the worker is restarted", 60.0
    )
    default_params: dict[str, Any] | None = column(
        Kind(OBJECT.schema, _check_default_params, OBJECT.parse),
        "a JSON object of default request fields, for clients that cannot send them",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.draft and (self.draft_length != "auto" or self.draft_steps):
            raise InvalidRequest("--draft-length and --draft-steps need --draft", "draft")
        if self.adaptive_config and self.draft_length != "auto":
            raise InvalidRequest(
                "give --adaptive-config or --draft-length, not both", "draft_length"
            )

    @property
    def chat_template_text(self) -> str | None:
        return self.chat_template and _read_template(self.chat_template)

    @property
    def batch_limit(self) -> int:
        return self.max_batch or MAX_BATCH

    @property
    def request_limit(self) -> int:
        return self.batch_limit + self.max_queue
