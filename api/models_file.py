"""Which models a server offers: those of `--model`, then the tables of `--models FILE`."""

from __future__ import annotations

import difflib
import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from api.settings import ServedOptions, ServerOptions
from engine.errors import InvalidRequest
from engine.params.kinds import show
from engine.params.options import EngineOptions

Models = dict[str | None, EngineOptions]  # by name; with None, the model names itself

_FLAGS = list(EngineOptions.__dataclass_fields__)
_PATH_FLAGS = ("model", "lora", "plugin", "draft", "chat_template", "adaptive_config")


def served_models(flags: ServedOptions, server: ServerOptions) -> Models:
    """Return each model's options, the default first. The flags apply unless a table differs."""
    if repeated := [name for name in flags.model if flags.model.count(name) > 1]:
        raise InvalidRequest(f"--model {repeated[0]} is given twice")
    shared = EngineOptions(**{flag: getattr(flags, flag) for flag in _FLAGS if flag != "model"})
    models: Models = {name: replace(shared, model=name) for name in flags.model}
    if server.models:
        models |= _read(Path(server.models).expanduser(), shared)
    elif len(models) < 2:
        models = {None: replace(shared, model=next(iter(models), None))}
    if server.replicas:
        _check_replicas(models)
    return models


def _check_replicas(models: Models) -> None:
    if len(models) > 1:
        raise InvalidRequest("--replicas serves one model. Run a server for each model")
    if any(options.idle_timeout for options in models.values()):
        raise InvalidRequest("--replicas keeps its model loaded. Leave out --idle-timeout")


def _read(file: Path, shared: EngineOptions) -> Models:
    try:
        tables = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"--models: cannot read {file}: {error}") from None
    if not tables:
        raise InvalidRequest(f"--models: {file} names no model. Add a table, such as [demo]")
    models: Models = {}
    for name, table in tables.items():
        try:
            models[name] = replace(shared, **_flags_of(name, table, file.absolute().parent))
        except InvalidRequest as error:
            raise InvalidRequest(f"--models: {show(name)} in {file}: {error}") from None
    return models


def _flags_of(name: str, table: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InvalidRequest("a flag must be under its model's name, such as [demo]")
    if not name.strip() or not name.isprintable():
        raise InvalidRequest("a name must be printable, and not empty")
    flags: dict[str, Any] = {}
    for key, value in table.items():
        flag = key.replace("-", "_")
        if flag not in _FLAGS:
            raise InvalidRequest(f"{show(key)} is not an engine flag. {_hint(name, key, value)}")
        if flag in flags:
            raise InvalidRequest(f"{key} is given twice")
        flags[flag] = _beside(folder, value) if flag in _PATH_FLAGS else value
    return {"model": name} | flags


def _hint(name: str, key: str, value: Any) -> str:
    if nearest := difflib.get_close_matches(key.replace("-", "_"), _FLAGS, 1):
        return f"Did you mean {nearest[0].replace('_', '-')}?"
    if isinstance(value, dict):
        return f'Quote a name that has a dot: ["{name}.{key}"]'
    return "`unmask serve --help` lists them"


def _beside(folder: Path, value: Any) -> Any:
    """Resolve a relative path against the file's folder. Anything else may be a hub id."""
    if isinstance(value, list):
        return [_beside(folder, item) for item in value]
    is_path = isinstance(value, str) and value and os.path.exists(folder / value)
    return str(folder / value) if is_path else value
