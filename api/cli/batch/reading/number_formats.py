"""Formats a workbook's number or date with its Excel number format, in English."""

from __future__ import annotations

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

_TOKEN = re.compile(
    r'"[^"]*"|\[[^]]*\]|[\\_*].|general|am/pm|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL
)
_CONDITION = re.compile(r"\[(<>|[<>]?=?)(-?[\d.]+)\]")
_DIGIT_PLACEHOLDERS = ("0", "#", "?")
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)
# Excel shows these according to the viewer's locale, so they stay in ISO 8601.
_LOCALE_DATE_FORMATS = ("mm-dd-yy", "m/d/yy h:mm", "yyyy-mm-dd h:mm:ss")
_DATE_CODES = {"yy": "%y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}

Tokens = list[str]


def format_cell_value(value: object, style: str) -> str | None:
    """Return `value` as Excel would show it, or None if the format adds nothing."""
    sections: list[Tokens] = [[]]
    for token in _TOKEN.findall(style):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if isinstance(value, date | time | timedelta):
        return None if style in _LOCALE_DATE_FORMATS else _date_or_time(value, sections[0]).strip()
    if isinstance(value, bool) or not isinstance(value, int | float) or style in ("General", "@"):
        return None
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)
    tokens, needs_sign = _section_for(number, sections[:3])
    text = _number(abs(number), tokens).strip()
    return f"-{text}" if needs_sign and re.search("[1-9]", text) else text


def _section_for(number: Decimal, sections: list[Tokens]) -> tuple[Tokens, bool]:
    """Return the format section that applies, and whether a minus sign must be added.

    Without conditions, the sections are for positive numbers, negative numbers and zero.
    """
    conditions = [_CONDITION.search("".join(tokens)) for tokens in sections]
    if not any(conditions):
        if number < 0 and len(sections) > 1:
            return sections[1], False
        if number == 0 and len(sections) > 2:
            return sections[2], False
        return sections[0], number < 0
    for tokens, condition in zip(sections, conditions, strict=True):
        if not condition or _comparison(number, Decimal(condition[2])) in condition[1]:
            return tokens, number < 0
    return ["General"], number < 0


def _comparison(number: Decimal, bound: Decimal) -> str:
    if number == bound:
        return "="
    return "<" if number < bound else ">"


def _literal(token: str) -> str:
    if token[0] == "[":  # a colour, a condition, or a currency such as [$€-407]
        return token[2:-1].partition("-")[0] if token[1:2] == "$" else ""
    if token[0] in "_*":  # padding
        return ""
    return token[1:-1] if token[0] == '"' else token.removeprefix("\\")


def _number(number: Decimal, tokens: Tokens) -> str:
    number *= 100 ** tokens.count("%")
    lowered = [token.lower() for token in tokens]
    places = [index for index, token in enumerate(tokens) if token in _DIGIT_PLACEHOLDERS]
    if not places:
        plain = f"{number.normalize():f}"
        return "".join(plain if t.lower() in ("general", "@") else _literal(t) for t in tokens)
    if "/" in tokens[places[0] :] and "?" in tokens:
        return _fraction(number, "".join(tokens))
    for mark in {"e+", "e-"}.intersection(lowered):
        at = lowered.index(mark)
        exponent = number.adjusted() if number else 0
        sign = "-" if exponent < 0 else mark[1].strip("-")
        power = _number(Decimal(abs(exponent)), tokens[at + 1 :])
        return f"{_number(number.scaleb(-exponent), tokens[:at])}E{sign}{power}"
    return _decimal(number, tokens, places)


def _decimal(number: Decimal, tokens: Tokens, places: list[int]) -> str:
    point = tokens.index(".") if "." in tokens else len(tokens)
    before = [index for index in places if index < point]
    after = [index for index in places if index > point]
    commas = [index for index, token in enumerate(tokens) if token == "," and index > places[0]]
    scaling = [index for index in commas if not before or index > before[-1]]
    number = _EXACT.quantize(number / 1000 ** len(scaling), Decimal(1).scaleb(-len(after)))
    whole, _, fraction = f"{number:f}".partition(".")
    whole = whole.lstrip("0").zfill(sum(tokens[index] == "0" for index in before))
    if len(commas) > len(scaling):
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    fraction = fraction.rstrip("0").ljust(sum(tokens[index] == "0" for index in after), "0")

    shown = [_literal(token) for token in tokens]
    for index in (*places, *commas):
        shown[index] = ""
    for index, digit in zip(after, fraction, strict=False):
        shown[index] = digit
    for index in reversed(before[1:]):  # right to left; the first takes all extra digits
        shown[index] = whole[-1:]
        whole = whole[:-1]
    first = before[0] if before else point
    shown[first] = whole + shown[first]
    return "".join(shown)


def _fraction(number: Decimal, style: str) -> str:
    top, _, bottom = style.partition("/")
    whole = int(number) if " " in top.strip() else 0
    remainder = Fraction(number) - whole
    if fixed := re.match(r"[1-9]\d*", bottom):
        numerator = round(remainder * int(fixed[0]))
        denominator = int(fixed[0])
    else:
        max_denominator = 10 ** max(1, bottom.count("?")) - 1
        numerator, denominator = remainder.limit_denominator(max_denominator).as_integer_ratio()
    if numerator in (0, denominator):
        return str(whole + numerator // denominator)
    return f"{whole or ''} {numerator}/{denominator}"


def _date_or_time(value: date | time | timedelta, tokens: Tokens) -> str:
    start = datetime(1899, 12, 30)
    if isinstance(value, timedelta):
        moment = start + value
    elif isinstance(value, time):
        moment = datetime.combine(start, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    seconds = int((moment - start).total_seconds())
    codes = [token.lower() for token in tokens]
    hour = (moment.hour % 12 or 12) if "am/pm" in codes else moment.hour
    numbers = {"y": moment.year, "m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    elapsed = {"h": seconds // 3600, "m": seconds // 60, "s": seconds}
    letters = [
        code.strip("[]")[:1] if re.fullmatch(r"\[?[ymdhs]+\]?", code) else "" for code in codes
    ]
    decimals = iter(f"{moment.microsecond:06}")
    shown = []
    for index, (code, letter) in enumerate(zip(codes, letters, strict=True)):
        # "m" means minutes after hours or before seconds, and otherwise the month.
        follows_hours = "".join(letters[:index]).endswith("h")
        precedes_seconds = "".join(letters[index:])[1:2] == "s"
        is_minutes = follows_hours or precedes_seconds
        if code in _DATE_CODES:
            shown.append(moment.strftime(_DATE_CODES[code]))
        elif letter and code[0] == "[":
            shown.append(str(elapsed.get(letter, "")).zfill(len(code) - 2))
        elif letter:
            number = moment.minute if letter == "m" and is_minutes else numbers[letter]
            shown.append(str(number).zfill(min(2, len(code))))
        else:
            shown.append(next(decimals, "0") if code == "0" else _literal(tokens[index]))
    return "".join(shown)
