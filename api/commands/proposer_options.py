"""The flags of `unmask proposer`, apart so that the command line needs none of its imports."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from api.settings import ServerOptions
from engine.kinds import column, integer, list_of, text
from engine.options import EngineOptions, Options


def _as_in(table: Any, name: str) -> Any:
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
    host: str = _as_in(ServerOptions, "host")
    port: int = column(integer(0, 65535), "the port; 0 picks a free one", 50051)
    max_block_size: int = column(integer(1, 4096), "the largest block that a call may ask for", 256)
    log_level: str = _as_in(ServerOptions, "log_level")
    device: str = _as_in(EngineOptions, "device")
    dtype: str = _as_in(EngineOptions, "dtype")
    quantize: str = _as_in(EngineOptions, "quantize")
    cache_tokens: int | None = _as_in(EngineOptions, "cache_tokens")
