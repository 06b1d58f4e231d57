"""The server's options, and parsing of any options class from flags and environment variables."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import logging
import os
import sys
from dataclasses import dataclass
from typing import Any, TypeVar

from engine.errors import InvalidRequest
from engine.params.kinds import (
    BOOLEAN,
    Kind,
    choice,
    column,
    integer,
    list_of,
    matching,
    number,
    text,
)
from engine.params.options import SOURCES, EngineOptions, Options

Table = TypeVar("Table", bound=Options)

_LEVEL = choice("debug", "info", "warning", "error", "critical")
_ORIGIN = matching(r"\*|[\w.+-]+://[^/\s]+/?", "an origin like http://localhost:3000, or *")


def _check_key(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value.isascii() and value.isprintable() and value.strip()):
        # The value is a secret, so the message does not quote it.
        raise InvalidRequest(f"{name} must be printable ASCII, and not empty", name)
    return value.strip()


API_KEY = Kind({}, _check_key)


@dataclass(frozen=True, kw_only=True)
class ServedOptions(EngineOptions):
    """The engine's flags as `serve` takes them, with any number of models."""

    model: Any = column(
        SOURCES,
        EngineOptions.__dataclass_fields__["model"].metadata["about"]
        + ". Repeat it to serve several; the first is the default",
        (),
        verbatim=True,
    )


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    models: str | None = column(
        text(1, 4096),
        "a TOML file with a table of engine flags for each model's name",
        argparse={"metavar": "FILE"},
    )
    evict_after: float = column(
        number(0, 86400),
        "seconds that a model waits for memory before a busy one must drain and leave",
        10.0,
    )
    host: str = column(text(1, 255), "the address to listen on", "127.0.0.1")
    port: int = column(integer(0, 65535), "the port; 0 picks a free one", 8000)
    log_level: str = column(Kind(_LEVEL.schema, _LEVEL.check, str.lower), "how much to log", "info")
    api_key: str | None = column(API_KEY, "require this as a Bearer token")
    cors_origin: tuple[str, ...] = column(
        list_of(_ORIGIN, most=256), "a web page's origin that may call the server (repeatable)", ()
    )
    allowed_host: tuple[str, ...] = column(
        list_of(text(1, 255), most=256), "a further name for this server (repeatable)", ()
    )
    replicas: int | None = column(integer(1, 256), "run this many engines, on Ray Serve")
    ray_address: str | None = column(
        text(1, 255), "the Ray cluster for them (default: a new one on this machine)"
    )
    response_ttl: float = column(
        number(0, 2**31),
        "seconds that /v1/responses keeps a response in memory; 0 keeps none",
        3600.0,
    )
    drain_timeout: float = column(
        number(0, 86400), "seconds that running requests get after SIGTERM", 30.0
    )


def start_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("unmask").setLevel(level.upper())


def add_flags(parser: argparse.ArgumentParser, table: type[Options], title: str) -> None:
    """Add a flag for each option.

    A field's metadata may set `positional`, `short` (a short flag) or `argparse` (extra keywords).
    """
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(table):
        kind = field.metadata["kind"]
        about = field.metadata["about"]
        names = [_flag(field.name)]
        if short := field.metadata.get("short"):
            names.insert(0, short)
        keywords: dict[str, Any] = {"action": "append"}
        if field.metadata.get("positional"):
            names = [field.name]
            keywords = {}
        elif kind is BOOLEAN:
            keywords = {"action": "append_const", "const": "true"}
        else:
            if field.default:
                about += f" (default: {field.default})"
            keywords["metavar"] = "|".join(kind.schema.get("enum", [])) or None
        keywords |= field.metadata.get("argparse", {})
        group.add_argument(*names, help=about.replace("%", "%%"), **keywords)


def read_options(table: type[Table], flags: argparse.Namespace | None = None) -> Table:
    """Read each option from its flag, or else from its UNMASK_* environment variable.

    A validation error names the flag or variable that had the bad value.
    """
    values = {}
    for field in dataclasses.fields(table):
        kind = field.metadata["kind"]
        variable = f"UNMASK_{field.name.upper()}"
        flag_value = getattr(flags, field.name, None)
        if field.metadata.get("positional"):
            values[field.name] = flag_value
        elif flag_value and field.metadata.get("verbatim"):  # a list whose items may hold commas
            values[field.name] = kind.check(_flag(field.name), flag_value)
        elif flag_value:
            values[field.name] = kind.check(_flag(field.name), _merge_repeats(field, flag_value))
        elif field.name == "port" and os.environ.get(variable, "").startswith("tcp://"):
            _warn_of_service_link()
        elif value := os.environ.get(variable, "").strip():
            values[field.name] = kind.check(variable, kind.parse(value))
    return table(**values)


def _merge_repeats(field: dataclasses.Field[Any], occurrences: list[str]) -> Any:
    """Combine a repeated flag. Lists concatenate and objects merge; otherwise the last wins."""
    values = [field.metadata["kind"].parse(occurrence) for occurrence in occurrences]
    if all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    if all(isinstance(value, dict) for value in values) and field.name != "json_schema":
        return {key: item for value in values for key, item in value.items()}
    return values[-1]


@functools.cache
def _warn_of_service_link() -> None:
    cause = "it is an address, as Kubernetes sets for a service named unmask"
    print(f"unmask: UNMASK_PORT is passed over: {cause}", file=sys.stderr)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
