"""This module has the server's options, and reads any options from flags and the environment."""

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
from engine.params.options import Options

Table = TypeVar("Table", bound=Options)

_LEVEL = choice("debug", "info", "warning", "error", "critical")
_ORIGIN = matching(r"\*|[\w.+-]+://[^/\s]+/?", "an origin like http://localhost:3000, or *")


def _check_key(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value.isascii() and value.isprintable() and value.strip()):
        raise InvalidRequest(f"{name} must be printable ASCII, and not empty", name)  # never shown
    return value.strip()


API_KEY = Kind({}, _check_key)


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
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
    """Add a flag for each option, which may be `positional`, or have `short` or `argparse` keys."""
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(table):
        kind, about = field.metadata["kind"], field.metadata["about"]
        names = [*filter(None, [field.metadata.get("short")]), _flag(field.name)]
        how: dict[str, Any] = {"action": "append"}
        if field.metadata.get("positional"):
            names, how = [field.name], {}
        elif kind is BOOLEAN:
            how = {"action": "append_const", "const": "true"}
        else:
            about += f" (default: {field.default})" if field.default else ""
            how["metavar"] = "|".join(kind.schema.get("enum", [])) or None
        how |= field.metadata.get("argparse", {})
        group.add_argument(*names, help=about.replace("%", "%%"), **how)


def read_options(table: type[Table], flags: argparse.Namespace | None = None) -> Table:
    """Read each option from its flag, or else its variable. An error names the one at fault."""
    values = {}
    for field in dataclasses.fields(table):
        kind, variable = field.metadata["kind"], f"UNMASK_{field.name.upper()}"
        given = getattr(flags, field.name, None)
        if field.metadata.get("positional"):
            values[field.name] = given
        elif given and field.metadata.get("verbatim"):  # a list whose items may hold commas
            values[field.name] = kind.check(_flag(field.name), given)
        elif given:
            values[field.name] = kind.check(_flag(field.name), _joined(field, given))
        elif field.name == "port" and os.environ.get(variable, "").startswith("tcp://"):
            _note_service_link()
        elif value := os.environ.get(variable, "").strip():
            values[field.name] = kind.check(variable, kind.parse(value))
    return table(**values)


def _joined(field: dataclasses.Field[Any], given: list[str]) -> Any:
    """A flag that is repeated adds to a list or an object. Of any other, the last counts."""
    *earlier, last = map(field.metadata["kind"].parse, given)
    if all(isinstance(each, list) for each in (*earlier, last)):
        return [item for each in (*earlier, last) for item in each]
    if all(isinstance(each, dict) for each in (*earlier, last)) and field.name != "json_schema":
        return {key: value for each in (*earlier, last) for key, value in each.items()}
    return last


@functools.cache
def _note_service_link() -> None:
    cause = "it is an address, as Kubernetes sets for a service named unmask"
    print(f"unmask: UNMASK_PORT is passed over: {cause}", file=sys.stderr)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
