"""This module makes the automata of JSON numbers, within bounds and with a divisor."""

from __future__ import annotations

import functools
import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import NamedTuple

from engine.constraints.regex import compile_regex
from engine.constraints.text import ByteAutomaton, TooLarge, explore

_PLACES = 15  # on each side of the point, so that every parser reads a whole number exactly
_LARGEST, _LEAST = 10**_PLACES - 1, Decimal(10) ** -_PLACES
_WHOLE = rf"-?(0|[1-9][0-9]{{0,{_PLACES - 1}}})"
_DECIMAL = rf"{_WHOLE}(\.[0-9]{{1,{_PLACES}}})?"


class Bound(NamedTuple):
    value: float
    is_exclusive: bool = False


@functools.lru_cache(maxsize=256, typed=True)
def numbers(
    is_whole: bool, low: Bound | None, high: Bound | None, divisors: tuple[float, ...] = ()
) -> ByteAutomaton:
    exponent = r"([eE][+-]?[0-9]{1,2})?" * (not is_whole and not (low or high or divisors))
    automaton = compile_regex(_WHOLE if is_whole else _DECIMAL + exponent)
    if low:
        least = _inclusive(low, 1)
        above = _at_least(least) if least >= 0 else f"[0-9.]+|-({_at_most(-least)})"
        automaton = automaton.meet(compile_regex(above))
    if high:
        most = _inclusive(high, -1)
        below = f"-({_at_least(-most)})" if most < 0 else f"-[0-9.]+|{_at_most(most)}"
        automaton = automaton.meet(compile_regex(below))
    for divisor in divisors:
        automaton = automaton.meet(_multiples(Decimal(repr(divisor))))
    return automaton


def _inclusive(bound: Bound, inward: int) -> Decimal:
    """A parser rounds to the nearest float, so the next float is the first surely inside."""
    value = max(-_LARGEST - 1, min(bound.value, _LARGEST + 1))
    value = math.nextafter(value, inward * math.inf) if bound.is_exclusive else value
    rounding = ROUND_CEILING if inward > 0 else ROUND_FLOOR
    return Decimal(repr(value)).quantize(_LEAST, rounding, Context(40))


def _parts(size: Decimal) -> tuple[int, str]:
    whole, _, fraction = f"{size:f}".lstrip("-").partition(".")
    return int(whole), fraction.rstrip("0")


def _at_least(size: Decimal) -> str:
    whole, fraction = _parts(size)
    rises = (f"{fraction[:n]}[{int(d) + 1}-9]" for n, d in enumerate(fraction) if d != "9")
    equal = rf"{whole}\.({'|'.join([*rises, fraction])})[0-9]*"
    larger = _digits(whole + bool(fraction), _LARGEST)
    return "|".join([equal, *(rf"{each}(\.[0-9]*)?" for each in larger)])


def _at_most(size: Decimal) -> str:
    whole, fraction = _parts(size)
    falls = (f"{fraction[:n]}[0-{int(d) - 1}][0-9]*" for n, d in enumerate(fraction) if d != "0")
    starts = (fraction[:n] + "0*" for n in range(len(fraction) + 1))
    equal = rf"{whole}(\.({'|'.join([*falls, *starts])}))?"
    return "|".join([equal, *(rf"{each}(\.[0-9]*)?" for each in _digits(0, whole - 1))])


def _multiples(divisor: Decimal) -> ByteAutomaton:
    """A state is the remainder so far, and the number of digits after any point."""
    if (places := len(_parts(divisor)[1])) > _PLACES:
        raise TooLarge
    modulus, symbols = int(divisor.scaleb(places)), b"0123456789.-"

    def after(state: tuple[int, int]) -> list[tuple[int, int] | None]:
        remainder, seen = state
        if seen == places:
            return [state, *[None] * 12]
        digits = [((10 * remainder + d) % modulus, seen + (seen >= 0)) for d in range(10)]
        return [*digits, (remainder, 0), state, None]

    kinds = [symbols.find(byte) % 13 for byte in range(256)]
    return explore(
        (0, -1), kinds, after, lambda s: not s[0] * 10 ** (places - max(s[1], 0)) % modulus
    )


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
