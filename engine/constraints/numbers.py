"""Find ways to end a number so that it lies within its bounds and is a multiple of its divisor."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Iterator

from engine.constraints.schema import exact
from engine.constraints.shapes import Shape

_MOST_VARIANTS = 300
_MOST_NEW_DIGITS = 24  # beyond those that a bound has


def endings(text: str, shape: Shape) -> Iterator[str]:
    """Yield texts that can follow the start of a number, the shortest first."""
    numbers: Iterable[str]
    if shape.listed is not None:
        spellings = [json.dumps(each) for each in shape.listed if type(each) in (int, float)]
        numbers = sorted((each for each in spellings if each.startswith(text)), key=len)
    elif "e" in text.lower():
        numbers = [text + "0"]
    else:
        starts = [text] if text else ["", "-"]
        numbers = itertools.chain.from_iterable(map(_Range(shape).starting_with, starts))
    return (number[len(text) :] for number in numbers)


class _Range:
    def __init__(self, shape: Shape) -> None:
        self._context = shape.finder.context
        self._is_whole = "number" not in shape.kinds
        self._lows = [(exact(each), False) for each in shape.each("minimum")]
        self._lows += [(exact(each), True) for each in shape.each("exclusiveMinimum")]
        self._highs = [(exact(each), False) for each in shape.each("maximum")]
        self._highs += [(exact(each), True) for each in shape.each("exclusiveMaximum")]
        self._divisors = [exact(each) for each in shape.each("multipleOf")]

    def starting_with(self, text: str) -> Iterator[str]:
        return itertools.islice(self._starting_with(text), _MOST_VARIANTS)

    def _starting_with(self, text: str) -> Iterator[str]:
        """Try each number of places after the point, and then each number of digits before it."""
        sign = "-" if text.startswith("-") else ""
        whole, point, fraction = text.removeprefix(sign).partition(".")
        if point and self._is_whole:  # 3.0 is an integer, but not to every client
            return
        given = [bound for bound, _ in self._lows + self._highs] + self._divisors
        digits = max((len(str(each.numerator * each.denominator)) for each in given), default=0)
        most_digits = digits + _MOST_NEW_DIGITS
        least_places = max(len(fraction), 1) if point else 0
        for places in range(least_places, least_places + (1 if self._is_whole else most_digits)):
            # All that follows counts in units of the last place, and leaves out the sign.
            least, most = self._bounds(10**places, is_negative=bool(sign))
            step = math.lcm(*((divisor * 10**places).numerator for divisor in self._divisors))
            for first, stop in _runs(whole + fraction, places - len(fraction), point, most_digits):
                self._context.spend()
                first = max(first, least)
                if first > most:
                    break
                for units in range(first + -first % step, int(min(stop, most + 1)), step):
                    padded = str(units).zfill(places + 1)
                    yield sign + (f"{padded[:-places]}.{padded[-places:]}" if places else padded)

    def _bounds(self, scale: int, is_negative: bool) -> tuple[int, float]:
        lows = self._lows
        highs = self._highs
        if is_negative:
            lows = [(-bound, is_exclusive) for bound, is_exclusive in self._highs]
            highs = [(-bound, is_exclusive) for bound, is_exclusive in self._lows]
        leasts = [
            math.floor(b * scale) + 1 if is_open else math.ceil(b * scale) for b, is_open in lows
        ]
        mosts = [
            math.ceil(b * scale) - 1 if is_open else math.floor(b * scale) for b, is_open in highs
        ]
        return max([1 if is_negative else 0, *leasts]), min(mosts, default=math.inf)


def _runs(digits: str, new_places: int, point: str, most: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges of the numbers that begin with those digits, in ascending order."""
    if not digits:
        yield 0, 10 ** (new_places + most)
        return
    can_grow = not point and digits != "0"
    for new_digits in range(most if can_grow else 1):
        scale = 10 ** (new_places + new_digits)
        yield int(digits) * scale, (int(digits) + 1) * scale
