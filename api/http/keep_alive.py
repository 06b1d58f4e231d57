"""Ollama's `keep_alive`: seconds, or a duration as Go writes it. A negative one means for ever."""

from __future__ import annotations

import math
import re
from typing import Any

from engine.params.kinds import Kind, refuse

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}"
_TERM = rf"({_NUMBER})({'|'.join(_UNITS)})"
_DURATION = rf"[-+]?(?:{_NUMBER}|(?:{_TERM}){{1,8}})"
_FOR_EVER = 2**31  # seconds


def _check(name: str, value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(_DURATION, value):
        terms = re.findall(_TERM, value) or [(value.lstrip("+-"), "s")]
        seconds = sum(float(count) * _UNITS[unit] for count, unit in terms)
        value = -seconds if value.startswith("-") else seconds
    if type(value) not in (int, float) or value != value:  # the last is true of NaN
        refuse(name, 'seconds, or a duration like "10m"', value)
    return float(value) if 0 <= value < _FOR_EVER else math.inf


KEEP_ALIVE = Kind(
    {"anyOf": [{"type": "number"}, {"type": "string", "pattern": f"^{_DURATION}$"}]}, _check
)
