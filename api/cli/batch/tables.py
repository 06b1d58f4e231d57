"""This module reads CSV as spreadsheets save it. Columns are named after a request's fields."""

from __future__ import annotations

import csv
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TextIO

from api.cli.batch.rows import LABELS, Row
from api.cli.console import note
from api.cli.options import BatchOptions
from api.http.bodies import MAX_BODY_BYTES
from engine import InvalidRequest
from engine.params.fields import FIELDS
from engine.params.kinds import show

_HEADER_WITHIN = 20  # lines; a title or an export's details may stand above it
_NO_SEPARATOR = "\x1f"  # for one column, whose commas a spreadsheet need not have quoted
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,\d\d?")  # 1,000 may be a thousand, and is refused


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def find_header(lines: Iterable[str], prompt_column: str) -> Header | None:
    """Find the first line that names the prompts' column, and the separator that it uses."""
    wanted = _field_name(prompt_column)
    markers = {wanted, "messages"} if wanted == "prompt" else {wanted}
    for number, line in enumerate(lines, 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [_field_name(cell) for cell in cells]
            if markers.intersection(names):
                return Header(number, separator if names[1:] else _NO_SEPARATOR, names)
    return None


class Table:
    def __init__(self, file: TextIO, options: BatchOptions) -> None:
        csv.field_size_limit(MAX_BODY_BYTES)
        top = [line[: 2**16] for line in islice(file, _HEADER_WITHIN)]
        if not (header := find_header(top, options.prompt_column)):
            raise InvalidRequest(
                f"{options.input} has no column named {options.prompt_column}: it begins with "
                f"{show(top[0].strip())}. Name the column with --prompt-column, or, if each line "
                "is a prompt, pass --format text"
            )
        self._header, self._may_warn, names = header, True, list(header.names)
        while not names[-1]:
            names.pop()
        known = {name: name for name in (*FIELDS, *LABELS) if name != "prompt"}
        known[_field_name(options.prompt_column)] = "prompt"
        self._fields = [known.get(name) for name in names]
        if twice := next((name for name in known if names.count(name) > 1), None):
            raise InvalidRequest(f"{options.input} has two columns named {twice}. Remove one")
        if header.line > 1:
            note(f"the header is on line {header.line}; what stands above it is not read")
        if unused := [name for name in names if name and name not in known]:
            note(f"these columns are no request fields, and are not read: {', '.join(unused)}")

    def rows(self, file: TextIO) -> Iterator[Row]:
        lines = islice(file, self._header.line, None)
        for line, cells, problem in _records(lines, self._header.separator, self._header.line + 1):
            cells = [cell.strip() for cell in cells]
            if "".join(cells) in ("", "```"):  # the fence of a table copied from a chat
                continue
            if any(cells[len(self._fields) :]):
                problem = f"it has {len(cells)} cells, but the header has {len(self._fields)}"
            if problem:
                advice = 'Put a cell with separators or quotes in quotes, and write " as ""'
                error = InvalidRequest(f"{problem}. {advice}", code="invalid_csv")
                yield Row(line, {"unread": cells}, error)
            else:
                pairs = zip(self._fields, cells, strict=False)
                fields = {name: _value(name, cell) for name, cell in pairs if name and cell}
                if self._may_warn and cells[1:] and _TOTAL.fullmatch(fields.get("prompt", "")):
                    self._may_warn = False
                    note(f"line {line} looks like a row of totals, but is run as a prompt")
                yield Row(line, fields)


def _records(
    lines: Iterator[str], separator: str, number: int
) -> Iterator[tuple[int, list[str], str | None]]:
    """Give each record's line number, cells and fault. A stray quote spoils only its own line."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(lines, "")):
            taken.append(line)
            yield line

    while True:
        taken.clear()
        try:
            reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True)
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, taken[:1], f"its quotes do not pair up ({error})"
            again.extendleft(reversed(taken[1:]))
            number += 1
        else:
            yield number, cells, None
            number += len(taken)


def _field_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.lstrip("\ufeff").strip().lower())


def _value(name: str, cell: str) -> Any:
    """Convert a cell to its field's type, or leave it as text for the field's check to refuse."""
    if name == "prompt" or name in LABELS:
        return cell
    kind = FIELDS[name]["kind"]
    match kind.schema.get("type"):
        case "number" | "integer":
            plain = cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
            for convert in (int, float):
                with suppress(ValueError):
                    return convert(plain)
        case "boolean" | "string":
            return kind.parse(cell)
        case _ if cell[0] in "[{":
            with suppress(ValueError, RecursionError):
                return json.loads(cell)
    return cell
