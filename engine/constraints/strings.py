"""This module makes the automata of strings: their patterns, formats and lengths."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from engine.constraints.regex import compile_pattern, compile_regex
from engine.constraints.text import DEAD, MOST_IN_A_SCALAR, ByteAutomaton, TooLarge

UNROLLED = 8  # characters. A longer maxLength is counted while the reply is written
_LEAP_YEAR = r"([12][0-9](0[48]|[2468][048]|[13579][26])|2000)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"([12][0-9]{{3}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?(Z|[+-](0[0-9]|1[0-4]):[0-5][05])"
_LABEL = r"[a-z0-9]+(-[a-z0-9]+)*"
_HOST = rf"({_LABEL}\.)+[a-z]{{2,12}}"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX, _URI_TEXT = "[0-9a-f]", r"([A-Za-z0-9_.~/?=&+,:@!$*;()-]|%[0-9A-F]{2})*"
_WORD = f"{_HEX}{{1,4}}"
_COUNT = "[0-9]{1,4}"
_CLOCK = f"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
# Of each format's regexes, the first is used that leaves any string.
FORMATS = {
    "date": [_DATE],
    "time": [_TIME],
    "date-time": [f"{_DATE}T{_TIME}"],
    "duration": [f"P({_COUNT}[WMY]|{_COUNT}D({_CLOCK})?|{_CLOCK})"],
    "uuid": [f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"],
    "uuid4": [f"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}"],
    "email": [rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}"],
    "hostname": [rf"{_LABEL}(\.{_LABEL})*"],
    "uri": [
        rf"https?://({_HOST}|localhost|{_IPV4})(:[1-9][0-9]{{1,3}})?([/?]{_URI_TEXT})?(#{_URI_TEXT})?",
        rf"[a-z][a-z0-9+.-]*:(//{_LABEL}/|[a-z]){_URI_TEXT}",
    ],
    "ipv4": [_IPV4],
    "ipv6": [f"{_WORD}(:{_WORD}){{7}}|({_WORD}(:{_WORD}){{0,2}})?::({_WORD}(:{_WORD}){{0,3}})?"],
}


@functools.lru_cache(maxsize=256, typed=True)
def strings(
    patterns: Sequence[str], formats: Sequence[str], least: int, most: int | None, escaped: bool
) -> ByteAutomaton:
    """Give the insides of the strings. A `most` past `UNROLLED` is left to the caller."""
    if least > MOST_IN_A_SCALAR // 10:
        raise TooLarge
    top = "" if most is None or most > UNROLLED else most
    automaton = compile_regex(f"(?s).{{{least},{top}}}", escaped)
    for pattern in patterns:
        automaton = automaton.meet(compile_pattern(pattern, escaped))
    # A format is only a note to most validators, so it yields to the other keywords.
    for name in formats:
        for regex in FORMATS.get(name, ()):
            narrower = automaton.meet(compile_regex(regex, escaped))
            if narrower.start != DEAD and fewest(narrower, escaped)[narrower.start] <= (
                most or 2**62
            ):
                automaton = narrower
                break
    return automaton


@functools.lru_cache(maxsize=256, typed=True)
def between_characters(automaton: ByteAutomaton, escaped: bool) -> frozenset[int]:
    """Give the states that are not in the middle of a character or an escape."""
    plain = compile_regex("(?s).*", escaped)
    twins, frontier = {automaton.start: plain.start}, [automaton.start]
    for state in frontier:
        for byte, _, ahead in automaton.moves[state]:
            if state + ahead not in twins:
                twins[state + ahead] = plain.walk(twins[state], bytes([byte]))
                frontier.append(state + ahead)
    return frozenset(state for state, twin in twins.items() if twin == plain.start)


@functools.lru_cache(maxsize=256, typed=True)
def fewest(automaton: ByteAutomaton, escaped: bool) -> list[int]:
    """Give for each state the fewest characters that must still be completed."""
    whole, before = between_characters(automaton, escaped), [set[int]() for _ in automaton.moves]
    for state, moves in enumerate(automaton.moves):
        for _, _, ahead in moves:
            before[state + ahead].add(state)
    counts = [0 if is_accepting else 2**62 for is_accepting in automaton.accepting]
    pending = [state for state, count in enumerate(counts) if not count]
    for state in pending:  # which grows meanwhile
        count = counts[state] + (state in whole)
        for earlier in before[state]:
            if count < counts[earlier]:
                counts[earlier] = count
                pending.append(earlier)
    return counts
