"""Each command's flags. They are declared here so that `--help` need not import the commands."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from api.settings import API_KEY, ServerOptions
from engine.errors import InvalidRequest
from engine.params.fields import DECODING_FIELDS, FIELDS
from engine.params.kinds import (
    BOOLEAN,
    TEXT,
    Kind,
    choice,
    column,
    integer,
    list_of,
    matching,
    refuse,
    text,
)
from engine.params.options import EngineOptions, Options


def _read_schema(value: str) -> Any:
    try:
        is_file = not value.lstrip().startswith("{")
        return json.loads(Path(value).expanduser().read_bytes() if is_file else value)
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"--json-schema must be JSON, or a file of it: {error}") from None


def _flags_for(name: str, fields: Iterable[str]) -> type[Options]:
    """Build an options class from request fields, with no defaults: those depend on the model."""
    columns = [(field, Any, _flag_for(field)) for field in fields]
    return dataclasses.make_dataclass(name, columns, bases=(Options,), frozen=True, kw_only=True)


def _flag_for(field: str) -> Any:
    kind = FIELDS[field]["kind"]
    if field == "json_schema":
        kind = dataclasses.replace(kind, parse=_read_schema)
    return column(kind, FIELDS[field]["about"], verbatim=field == "stop")


_CHAT_FIELDS = ("json_schema", "show_schema", "regex", "chat_template_kwargs")
DecodingOptions = _flags_for("DecodingOptions", DECODING_FIELDS)
RequestOptions = _flags_for(
    "RequestOptions",
    [name for name in FIELDS if name in (*DECODING_FIELDS, *_CHAT_FIELDS)],
)


def explicit_fields(options: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}


def _check_encoding(name: str, value: Any) -> str:
    try:
        "".encode(TEXT.check(name, value))
    except LookupError:
        refuse(name, "the name of an encoding, such as cp1252", value)
    return value


_PATH = Kind({}, lambda name, value: value)  # not validated: a file name may contain any bytes
_URL = matching(r"https?://[!-.0-~]+(/[!-~]*)?", "an address like http://localhost:8000")


@dataclass(frozen=True, kw_only=True)
class ClientOptions(Options):
    url: str | None = column(_URL, "a running server (default: start an engine)")
    api_key: str | None = column(API_KEY, "that server's key")
    system: str | None = column(text(1), "a system message")


@dataclass(frozen=True, kw_only=True)
class PsOptions(Options):
    url: str = column(_URL, "the server", "http://127.0.0.1:8000")
    api_key: str | None = column(API_KEY, "that server's key")
    json: bool = column(BOOLEAN, "print JSON instead of a table", False)


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(ClientOptions):
    prompt: tuple[str, ...] = column(
        list_of(TEXT, most=2**20),
        "what to ask; - or nothing stands for standard input",
        (),
        positional=True,
        argparse={"nargs": "*", "metavar": "PROMPT"},
    )
    raw: bool = column(BOOLEAN, "continue the prompt, with no chat template", False)
    json: bool = column(BOOLEAN, "print the whole reply, as JSON", False)


@dataclass(frozen=True, kw_only=True)
class BatchOptions(ClientOptions):
    input: str = column(
        _PATH, "the prompts; - is standard input", positional=True, argparse={"metavar": "IN"}
    )
    output: str | None = column(
        _PATH, "the JSON Lines file to write or resume", short="-o", argparse={"metavar": "OUT"}
    )
    export: str | None = column(
        _PATH, "a .xlsx or .csv for IN's columns and the answers", argparse={"metavar": "FILE"}
    )
    template: str | None = column(text(1), 'a prompt made of columns, like "Summarize {body}"')
    json_schema: dict[str, Any] | None = _flag_for("json_schema")
    retry_errors: bool = column(BOOLEAN, "run the rows that have an error again", False)
    format: str = column(choice("auto", "jsonl", "csv", "text"), "how to read a text file", "auto")
    sheet: str | None = column(text(1), "that of a workbook (default: the first with the columns)")
    encoding: str | None = column(
        Kind({}, _check_encoding), "that of IN (default: UTF-8, UTF-16 or UTF-32)"
    )
    prompt_column: str = column(text(1), "the column that holds the prompts", "prompt")


@dataclass(frozen=True, kw_only=True)
class BatchEngineOptions(EngineOptions):
    # Effectively no timeout: latency does not matter here, and a row takes many times longer in a
    # full batch than alone.
    timeout: float = column(
        EngineOptions.__dataclass_fields__["timeout"].metadata["kind"],
        "seconds that a row may take",
        1e6,
    )


@dataclass(frozen=True, kw_only=True)
class BenchOptions(Options):
    prompt: str = column(text(1), "what to ask", "Tell me a story about a fox.")
    max_tokens: int = column(integer(32, 2**20), "tokens to generate; all are decoded", 128)
    runs: int = column(integer(1, 1000), "runs of each setting, whose median is shown", 3)
    no_baseline: bool = column(BOOLEAN, "leave out the published algorithm, which is slow", False)
    json: bool = column(BOOLEAN, "print JSON instead of a table", False)


def _copy_option(table: Any, name: str) -> Any:
    field = table.__dataclass_fields__[name]
    return column(default=field.default, **field.metadata)


@dataclass(frozen=True, kw_only=True)
class ProposerOptions(Options):
    model: tuple[str, ...] = column(
        list_of(text(1, 4096), most=64),
        "ID=SOURCE, where SOURCE is a model or ngram (repeatable)",
        (),
    )
    default_model: str | None = column(
        text(1), "the ID for calls that name none (default: the first)"
    )
    host: str = _copy_option(ServerOptions, "host")
    port: int = column(integer(0, 65535), "the port; 0 picks a free one", 50051)
    max_block_size: int = column(integer(1, 4096), "the largest block that a call may ask for", 256)
    log_level: str = _copy_option(ServerOptions, "log_level")
    device: str = _copy_option(EngineOptions, "device")
    dtype: str = _copy_option(EngineOptions, "dtype")
    quantize: str = _copy_option(EngineOptions, "quantize")
    kernels: str = _copy_option(EngineOptions, "kernels")
    cache_tokens: int | None = _copy_option(EngineOptions, "cache_tokens")


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(Options):
    model: str | None = column(text(1, 4096), "the unquantized model, as for serve")
    output: str | None = column(
        _PATH, "the folder to make", short="-o", argparse={"metavar": "FOLDER"}
    )
    quantize: str = column(choice("int4", "int8", "fp8"), "the format", "int4")
    revision: str | None = _copy_option(EngineOptions, "revision")
    lora: tuple[str, ...] = _copy_option(EngineOptions, "lora")
    chat_template: str | None = _copy_option(EngineOptions, "chat_template")
    attention: str = _copy_option(EngineOptions, "attention")
    device: str = _copy_option(EngineOptions, "device")
    dtype: str = _copy_option(EngineOptions, "dtype")


@dataclass(frozen=True, kw_only=True)
class PullOptions(Options):
    model: str = column(
        text(1, 4096), "a hub id, or HUB_ID:Q4_K_M", positional=True, argparse={"metavar": "MODEL"}
    )
    revision: str | None = _copy_option(EngineOptions, "revision")


@dataclass(frozen=True, kw_only=True)
class ListOptions(Options):
    json: bool = column(BOOLEAN, "print JSON instead of a table", False)
