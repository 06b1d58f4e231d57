"""Reads JSON Lines and plain text (one row per line), and JSON arrays."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import TextIO

from api.cli.batch.reading.columns import Columns, plain_name
from api.cli.batch.rows import Cell, Json, Row
from engine import InvalidRequest
from engine.params.kinds import reject_conflicting_keys, show

_VALUE_START = re.compile(r"[^\s,]")


def read(file: TextIO, columns: Columns, is_json: bool) -> Callable[[], Iterator[Row]]:
    def rows() -> Iterator[Row]:
        file.seek(0)
        for number, line in enumerate(file, 1):
            # Concatenated files have a byte-order mark at the start of each part.
            if line := line.lstrip("\ufeff").strip():
                yield _row(number, line, columns, is_json)

    return _check_template_columns(rows, columns)


def read_document(file: TextIO, columns: Columns) -> Callable[[], Iterator[Row]]:
    """Read the items of an array, or objects that follow each other and may span lines."""
    file.seek(0)
    text = file.read().lstrip("\ufeff")
    found: list[tuple[int, str]] = []  # each row's line and JSON
    decoder = json.JSONDecoder()
    is_array = text.lstrip().startswith("[")
    stop = text.index("[") + 1 if is_array else 0
    line = 1
    last_start = 0
    while (start := _next_value(text, stop)) < len(text):
        if is_array and text[start] == "]" and not text[start + 1 :].strip():
            is_array = False
            break
        try:
            value, stop = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{columns.source} is not valid JSON: {error}") from None
        line += text.count("\n", last_start, start)
        last_start = start
        source = text[start:stop]
        found.append((line, f'{{"prompt": {source}}}' if isinstance(value, str) else source))
    if is_array:
        raise InvalidRequest(f"{columns.source} is not valid JSON: its array is never closed")

    def rows() -> Iterator[Row]:
        return (_row(number, source, columns, is_json=True) for number, source in found)

    return _check_template_columns(rows, columns)


def _next_value(text: str, start: int) -> int:
    found = _VALUE_START.search(text, start)
    return found.start() if found else len(text)


def _check_template_columns(
    rows: Callable[[], Iterator[Row]], columns: Columns
) -> Callable[[], Iterator[Row]]:
    if not columns.template:
        return rows
    first = next((row for row in rows() if ("unread", 0) not in row.cells), None)
    names = [plain_name(name) for name, _ in first.cells] if first else []
    if first and set(names).isdisjoint(columns.needed):
        raise columns.missing(f"its first row has {', '.join(names)[:200]}", names)
    return rows


def _row(number: int, line: str, columns: Columns, is_json: bool) -> Row:
    cells = {("unread", 0): Cell.of(line)}
    try:
        values = _object(line) if is_json else {"prompt": line}
        cells = {(name, 0): Cell.of(value) for name, value in values.items()}
        if columns.template:
            absent = dict.fromkeys(columns.needed, Cell("", None, fault="is missing"))
            present = {plain_name(name): cell for (name, _), cell in cells.items()}
            values = columns.fields(absent | present)
        return Row(number, values, cells=cells)
    except InvalidRequest as error:
        return Row(number, {"unread": line}, error, cells)


def _object(line: str) -> Json:
    try:
        value = json.loads(line, object_pairs_hook=reject_conflicting_keys)
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON: {error.msg} (column {error.colno})"
    except InvalidRequest:
        raise
    except (ValueError, RecursionError):
        problem = "is nested too deeply, or has a number of thousands of digits"
    else:
        if isinstance(value, dict):
            return value
        problem = f'must be an object like {{"prompt": "Hello"}}, not {show(value)}'
    raise InvalidRequest(f"the row {problem}", code="invalid_json")
