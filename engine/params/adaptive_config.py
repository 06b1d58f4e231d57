"""Read and validate SGLang's config file for adaptive draft lengths."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from engine.errors import InvalidRequest
from engine.params.kinds import OBJECT, Kind, integer, number, refuse, reject_conflicting_keys, show

DRAFT_LENGTH = integer(0, 64)
DEFAULT_ADAPTIVE_CONFIG: dict[str, Any] = {
    # More aggressive than SGLang's defaults: with few requests a short draft is nearly free. Where
    # it is not, the controller's timings lead it to a shorter length.
    "1": {
        "candidate_steps": [0, 1, 3, 5, 7, 15],
        "warmup_batches": 0,
        "update_interval": 2,
        "down_hysteresis": -3,
        "up_hysteresis": -2.75,
    },
    "8": {"candidate_steps": [0, 1, 3]},
    "32": {"candidate_steps": [0, 1]},
    "64": {"candidate_steps": [0]},
}
# A model that drafts for itself pays for a whole block, however little of it is verified.
SELF_DRAFT_CONFIG = DEFAULT_ADAPTIVE_CONFIG | {
    "1": DEFAULT_ADAPTIVE_CONFIG["1"] | {"candidate_steps": [0, 7, 15, 31]},
    "8": {"candidate_steps": [0, 7, 15]},
    "32": {"candidate_steps": [0]},
}


def _check_candidates(name: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not value:
        refuse(name, "a list of at least one length", value)
    return sorted({DRAFT_LENGTH.check(f"{name}[{n}]", length) for n, length in enumerate(value)})


_KEYS = {
    "candidate_steps": Kind({}, _check_candidates),
    "ema_alpha": number(0, 1, above=True),
    "warmup_batches": integer(0, 10**9),
    "update_interval": integer(1, 10**9),
    "down_hysteresis": number(-64, 64),
    "up_hysteresis": number(-64, 64),
    "ceiling_coeff": number(0, 64),
}


def check_config(name: str, value: Any) -> dict[str, Any]:
    """Validate a config, or the file at that path. Return its slots by minimum batch size.

    Each returned slot has the config's top-level defaults merged in.
    """
    try:
        if isinstance(value, str | os.PathLike):
            value = _read_json(Path(value).expanduser())
        config = OBJECT.check("its content", value)
        sizes = [key for key in config if str(key).isascii() and str(key).isdigit()]
        defaults = _check_settings({key: config[key] for key in config if key not in sizes}, "")
        slots: dict[str, Any] = {}
        for size in sizes:
            slot = defaults | _check_settings(OBJECT.check(f'"{size}"', config[size]), f'"{size}".')
            if "candidate_steps" not in slot:
                raise InvalidRequest(f'"{size}" has no candidate_steps')
            if slots.setdefault(str(int(size)), slot) is not slot:
                raise InvalidRequest(f'the slot "{size}" is given twice')
        if not slots:
            raise InvalidRequest('it has no slot, such as "1": {"candidate_steps": [1, 3, 7]}')
    except InvalidRequest as error:
        raise InvalidRequest(f"{name}: {error}", name) from None
    return slots


def _check_settings(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    for key in values:
        if key not in _KEYS:
            raise InvalidRequest(f"unknown key {prefix}{show(key)}; known: {', '.join(_KEYS)}")
    non_null = {key: value for key, value in values.items() if value is not None}
    return {key: _KEYS[key].check(prefix + key, value) for key, value in non_null.items()}


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes(), object_pairs_hook=reject_conflicting_keys)
    except OSError as error:
        raise InvalidRequest(f"cannot read {file}: {error.strerror}") from None
    except InvalidRequest:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{file} is not valid JSON: {error}") from None
