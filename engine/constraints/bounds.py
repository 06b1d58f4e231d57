"""This module writes regexes for JSON numbers within bounds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from engine.errors import InvalidRequest

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST = 10**15 - 1  # so that every parser reads a number exactly
_FRACTION = r"\.[0-9]{0,7}[1-9]"  # strictly between two whole numbers


def number_regex(schema: Mapping[str, Any], whole: bool) -> str:
    least, most, above, below = (schema.get(keyword) for keyword in BOUNDS)
    if not whole and all(bound is None for bound in (least, most, above, below)):
        return r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,15})?([eE][+-]?[0-9]{1,2})?"
    lows = [-_LARGEST, *(bound for bound in (least, above) if bound is not None)]
    highs = [_LARGEST, *(bound for bound in (most, below) if bound is not None)]
    low, high = math.ceil(max(lows)), math.floor(min(highs))
    wholes = _signed(low + (low == above), high - (high == below))
    if whole:
        return _any_of(wholes)
    for keyword in BOUNDS:
        if schema.get(keyword, 0) % 1:
            raise InvalidRequest(f"{keyword} is supported only as a whole number")
    # With more digits in all, a float could round to a bound.
    low, high = max(low, min(high - 1, -(10**6))), min(high, max(low + 1, 10**6))
    if max(abs(low), abs(high)) > 10**7:
        return _any_of(wholes)
    positive = [each + _FRACTION for each in _digits(max(low, 0), high - 1)]
    negative = ["-" + each + _FRACTION for each in _digits(max(-high, 0), -low - 1)]
    return _any_of([*(each + r"(\.0)?" for each in wholes), *positive, *negative])


def _any_of(options: list[str]) -> str:
    if not options:
        raise InvalidRequest("no number lies between its minimum and maximum")
    return "|".join(options)


def _signed(low: int, high: int) -> list[str]:
    negative = ["-" + each for each in _digits(max(-high, 1), -low)]
    return [*negative, *_digits(max(low, 0), high)]


def _digits(low: int, high: int) -> list[str]:
    """Cover `low` to `high` with regexes, each the largest run whose last digits are free."""
    options = []
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        head = low // 10**free
        last = min(head - head % 10 + 9, (high + 1) // 10**free - 1)
        options.append(f"{head // 10 or ''}[{head % 10}-{last % 10}][0-9]{{{free}}}")
        low = (last + 1) * 10**free
    return options
