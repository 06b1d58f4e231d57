"""Exports the input's columns and the answers to a spreadsheet. Text never becomes a formula."""

from __future__ import annotations

import csv
import io
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr, suppress
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import zip_longest
from pathlib import Path
from typing import Any

from api.cli.batch.files import replacing, writing
from api.cli.batch.reading.columns import plain_name
from api.cli.batch.rows import Cell, Json, Key, Row, keyed
from api.cli.console import note
from api.cli.options import BatchOptions
from engine import InvalidRequest

Answered = Callable[[], Iterator[tuple[Row, Json]]]  # each call iterates over all (row, record)
Lines = Iterator[Sequence[Cell]]
Cells = dict[Any, Any]

SUFFIXES = (".csv", ".tsv", ".xlsx")
_EMPTY = Cell("", None)
_TRAILING_COLUMNS = ("reasoning", "tool_calls", "finish_reason", "error")
# An answer column's key is (name, group), so a schema's property may share a name with ours.
_TEXT_GROUP = 0
_SCHEMA_GROUP = 1
_TRAILING_GROUP = 2
_FORMULA = re.compile(r"\s*[=+@-]")
_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?%?", re.I)
# Characters that XML cannot hold, and text that looks like Excel's _xHHHH_ escape for them.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
# Excel's limits. The header takes one row.
_MAX_ROWS = 2**20 - 1
_MAX_CELL_LENGTH = 32767


def check_target(options: BatchOptions, output: str, total: int) -> None:
    """Validate `--export` up front, so that it does not fail after the last row."""
    path = Path(options.export or "")
    if path.suffix.lower() not in SUFFIXES:
        raise InvalidRequest(f"--export must end in {', '.join(SUFFIXES)}")
    for other, what in ((options.input, "the input itself"), (output, "-o too")):
        both_exist = path.exists() and os.path.exists(other)
        if path.resolve() == Path(other).resolve() or (both_exist and path.samefile(other)):
            raise InvalidRequest(f"{path} is {what}. Choose another --export")
    if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
        raise InvalidRequest(f"cannot write {path}: it must be a file in a folder that is writable")
    if path.suffix.lower() == ".xlsx" and total > _MAX_ROWS:
        raise InvalidRequest(f"a sheet holds {_MAX_ROWS} rows. Export to .csv")


def check_overwrite(path: str, answered: Answered, schema: Json | None) -> None:
    """Refuse to overwrite a file that has any content which this batch's export would lose."""
    if not os.path.exists(path) or not os.path.getsize(path):
        return
    suffix = Path(path).suffix.lower()
    with writing(tempfile.gettempdir()), tempfile.NamedTemporaryFile(suffix=suffix) as ours:
        with redirect_stderr(io.StringIO()):  # the real export prints these notes
            _write(Path(ours.name), suffix, _lines(answered, schema))
        input_keys = {key for row, _ in answered() for key in row.cells}
        try:
            pairs = zip_longest(_read_back(Path(path)), _read_back(Path(ours.name)))
            is_ours = all(_is_safe_to_replace(*pair, input_keys) for pair in pairs)
        except Exception:  # the parsers may raise anything on an arbitrary file
            is_ours = False
    if not is_ours:
        raise InvalidRequest(
            f"{path} exists, and is not this batch's export or has been edited since. "
            "Choose another --export, or delete it"
        )


def _read_back(path: Path) -> Iterator[Cells]:
    """Yield each row's non-empty cells, by column."""
    from openpyxl import load_workbook

    if path.suffix.lower() == ".xlsx":
        (sheet,) = load_workbook(path).worksheets
        headings, *rows = sheet.values
    else:
        csv.field_size_limit(2**31 - 1)
        with path.open(encoding="utf-8-sig", newline="") as file:
            headings, *rows = csv.reader(file, delimiter=_separator(path.suffix.lower()))
    if not rows:
        raise ValueError("an export has rows")
    for row in rows:
        cells = zip_longest(keyed(headings), row)
        yield {key: value for key, value in cells if value not in (None, "")}


def _is_safe_to_replace(
    existing: Cells | None, expected: Cells | None, input_keys: set[Key]
) -> bool:
    """An existing row must match, unless it had failed: it may have been fixed or retried."""
    if existing is None or expected is None:
        return existing is None
    added = existing.keys() - input_keys  # the input may have its own "text" and "error" columns
    has_failed = any(re.fullmatch("(answer_)*error", str(heading)) for heading, _ in added)
    texts = [key for key in added if re.fullmatch("(answer_)*text", str(key[0]))]
    has_typed_answer = any(existing[key] != expected.get(key) for key in texts)
    return existing == expected or (has_failed and not has_typed_answer)


def export(path: str, answered: Answered, schema: Json | None) -> None:
    check_overwrite(path, answered, schema)  # again, since a batch may run for hours
    with replacing(path) as temporary:
        _write(temporary, Path(path).suffix.lower(), _lines(answered, schema))


def _write(path: Path, suffix: str, lines: Lines) -> None:
    if suffix == ".xlsx":
        _write_workbook(path, lines)
    else:
        _write_delimited(path, lines, _separator(suffix))


def _separator(suffix: str) -> str:
    return "\t" if suffix == ".tsv" else ","


def _lines(answered: Answered, schema: Json | None) -> Lines:
    properties = (schema or {}).get("properties")
    # These dicts are ordered sets of column keys.
    input_keys: dict[Key, None] = {}
    added = {("text", _TEXT_GROUP): None}
    added |= {(name, _SCHEMA_GROUP): None for name in properties or ()}
    for row, record in answered():
        input_keys |= {key: None for key, cell in row.cells.items() if key[0] or cell.text}
        added |= dict.fromkeys(_answer(record, schema is not None))
    answer_keys = sorted(added, key=_column_rank)
    headings = _headings([name for name, _ in input_keys], [name for name, _ in answer_keys])
    yield list(map(Cell.of, headings))
    for row, record in answered():
        answer = _answer(record, schema is not None)
        input_cells = [row.cells.get(key, _EMPTY) for key in input_keys]
        yield input_cells + [Cell.of(answer.get(key)) for key in answer_keys]


def _column_rank(key: Key) -> int:
    name, group = key
    return _TRAILING_COLUMNS.index(name) + 1 if group == _TRAILING_GROUP else 0


def _answer(record: Json, has_schema: bool) -> dict[Key, Any]:
    """Return the values of a record's answer columns."""
    answer: dict[Key, Any] = {("text", _TEXT_GROUP): record.get("text")}
    for number, choice in enumerate(record.get("choices", ())[1:], 2):
        answer[f"text_{number}", _TEXT_GROUP] = choice["text"]
    if has_schema and record.get("text", "").startswith("{"):
        with suppress(ValueError):  # not JSON, because the row had its own regex
            properties = json.loads(record["text"])
            answer |= {(name, _SCHEMA_GROUP): value for name, value in properties.items()}
    values = record | {"error": record.get("error", {}).get("message")}
    for name in _TRAILING_COLUMNS:
        if values.get(name) not in (None, "stop"):
            answer[name, _TRAILING_GROUP] = values[name]
    return answer


def _headings(input_headings: list[str], added: list[str]) -> list[str]:
    headings = list(input_headings)
    for name in added:
        heading = name
        while plain_name(heading) in map(plain_name, headings):
            heading = f"answer_{heading}"
        if heading != name:
            note(f"there is a column named {name} already, so the new one is {heading}")
        headings.append(heading)
    return headings


def _write_delimited(path: Path, lines: Lines, separator: str) -> None:
    def escape_formula(cell: Cell) -> str:
        text = cell.unstripped
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    # Without a byte-order mark, Excel assumes the system's legacy encoding.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(map(escape_formula, line) for line in lines)


def _write_workbook(path: Path, lines: Lines) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Font

    book = Workbook(write_only=True)
    sheet = book.create_sheet("answers")
    sheet.freeze_panes = "A2"

    def to_excel_cell(cell: Cell, line: int) -> Any:
        if cell.value is None or _fits_excel_type(cell.value):
            typed = WriteOnlyCell(sheet, cell.value)
            if cell.style != "General":
                typed.number_format = cell.style
            return typed
        text = _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", cell.unstripped)
        if len(text) > _MAX_CELL_LENGTH:
            note(
                f"a cell in row {line} is cut to the {_MAX_CELL_LENGTH} characters that Excel holds"
            )
            text = text[: _MAX_CELL_LENGTH - 5] + "[cut]"
        plain = WriteOnlyCell(sheet, text.encode(errors="backslashreplace").decode())
        plain.data_type = "s"  # a string, even if it begins with =
        if line == 1:
            plain.font = Font(bold=True)
        return plain

    for line, cells in enumerate(lines, 1):
        sheet.append([to_excel_cell(cell, line) for cell in cells])
    book.save(path)


def _fits_excel_type(value: Any) -> bool:
    """Return whether Excel can store this as a number or date: 15 digits, and no time zone."""
    if isinstance(value, int | Decimal):
        return len(str(value).lstrip("-").replace(".", "")) <= 15
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, date | time | timedelta) and not getattr(value, "tzinfo", None)
