"""Find ways to complete a number so that it satisfies its bounds and `multipleOf`."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Iterator

from engine.constraints.schema import exact
from engine.constraints.shapes import Shape

_MAX_VARIANTS = 300
_MAX_NEW_DIGITS = 24  # beyond the digits of the longest bound or divisor


def endings(text: str, shape: Shape) -> Iterator[str]:
    """Yield suffixes that complete the partial number `text`, shortest first."""
    numbers: Iterable[str]
    if shape.listed is not None:
        spellings = [json.dumps(value) for value in shape.listed if type(value) in (int, float)]
        numbers = sorted((number for number in spellings if number.startswith(text)), key=len)
    elif "e" in text.lower():
        numbers = [text + "0"]
    else:
        starts = [text] if text else ["", "-"]
        numbers = itertools.chain.from_iterable(map(_Range(shape).starting_with, starts))
    return (number[len(text) :] for number in numbers)


class _Range:
    def __init__(self, shape: Shape) -> None:
        self._context = shape.finder.context
        self._is_integer = "number" not in shape.kinds
        # Bounds are (value, is_exclusive).
        self._lows = [(exact(bound), False) for bound in shape.each("minimum")]
        self._lows += [(exact(bound), True) for bound in shape.each("exclusiveMinimum")]
        self._highs = [(exact(bound), False) for bound in shape.each("maximum")]
        self._highs += [(exact(bound), True) for bound in shape.each("exclusiveMaximum")]
        self._divisors = [exact(divisor) for divisor in shape.each("multipleOf")]

    def starting_with(self, text: str) -> Iterator[str]:
        return itertools.islice(self._starting_with(text), _MAX_VARIANTS)

    def _starting_with(self, text: str) -> Iterator[str]:
        """Yield valid numbers, by number of decimal places and then by digits before the point."""
        sign = "-" if text.startswith("-") else ""
        whole, point, fraction = text.removeprefix(sign).partition(".")
        if point and self._is_integer:  # 3.0 is an integer, but not to every client
            return
        constants = [bound for bound, _ in self._lows + self._highs] + self._divisors
        digits = max(
            (len(str(value.numerator * value.denominator)) for value in constants), default=0
        )
        max_digits = digits + _MAX_NEW_DIGITS
        min_places = max(len(fraction), 1) if point else 0
        place_counts = 1 if self._is_integer else max_digits
        for places in range(min_places, min_places + place_counts):
            # From here on, values are unsigned integers in units of the last decimal place.
            lowest, highest = self._bounds(10**places, is_negative=bool(sign))
            step = math.lcm(*((divisor * 10**places).numerator for divisor in self._divisors))
            for first, stop in _runs(whole + fraction, places - len(fraction), point, max_digits):
                self._context.spend()
                first = max(first, lowest)
                if first > highest:
                    break
                first_multiple = first + -first % step
                for units in range(first_multiple, int(min(stop, highest + 1)), step):
                    padded = str(units).zfill(places + 1)
                    yield sign + (f"{padded[:-places]}.{padded[-places:]}" if places else padded)

    def _bounds(self, scale: int, is_negative: bool) -> tuple[int, float]:
        lows = self._lows
        highs = self._highs
        if is_negative:
            lows = [(-bound, is_exclusive) for bound, is_exclusive in self._highs]
            highs = [(-bound, is_exclusive) for bound, is_exclusive in self._lows]
        minimums = [
            math.floor(bound * scale) + 1 if is_exclusive else math.ceil(bound * scale)
            for bound, is_exclusive in lows
        ]
        maximums = [
            math.ceil(bound * scale) - 1 if is_exclusive else math.floor(bound * scale)
            for bound, is_exclusive in highs
        ]
        return max([1 if is_negative else 0, *minimums]), min(maximums, default=math.inf)


def _runs(digits: str, new_places: int, point: str, max_digits: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges of integers that start with `digits`, in ascending order."""
    if not digits:
        yield 0, 10 ** (new_places + max_digits)
        return
    can_grow = not point and digits != "0"
    for new_digits in range(max_digits if can_grow else 1):
        scale = 10 ** (new_places + new_digits)
        yield int(digits) * scale, (int(digits) + 1) * scale
