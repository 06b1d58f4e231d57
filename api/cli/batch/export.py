"""An export has the input's columns and the answers, for a spreadsheet. Its text stays text."""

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
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

from api.cli.batch.files import replacing, writing
from api.cli.batch.reading.columns import plain_name
from api.cli.batch.rows import Cell, Json, Key, Row, keyed
from api.cli.console import note
from api.cli.options import BatchOptions
from engine import InvalidRequest

Answered = Callable[[], Iterator[tuple[Row, Json]]]  # each row with its record, from the start
Lines = Iterator[Sequence[Cell]]
Cells = dict[Any, Any]

SUFFIXES = (".csv", ".tsv", ".xlsx")
_EMPTY, _LAST = Cell("", None), ("reasoning", "tool_calls", "finish_reason", "error")
_FORMULA, _NUMBER = re.compile(r"\s*[=+@-]"), re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?%?", re.I)
# What XML cannot hold, and text that would pass for the escape of such a character.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MOST_ROWS, _LONGEST_CELL = 2**20 - 1, 32767  # in Excel


def check_target(options: BatchOptions, output: str, total: int) -> None:
    """Refuse now what would otherwise fail after the last row."""
    path = Path(options.export or "")
    if path.suffix.lower() not in SUFFIXES:
        raise InvalidRequest(f"--export must end in {', '.join(SUFFIXES)}")
    for other, what in ((options.input, "the input itself"), (output, "-o too")):
        are_there = path.exists() and os.path.exists(other)
        if path.resolve() == Path(other).resolve() or (are_there and path.samefile(other)):
            raise InvalidRequest(f"{path} is {what}. Choose another --export")
    if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
        raise InvalidRequest(f"cannot write {path}: it must be a file in a folder that is writable")
    if path.suffix.lower() == ".xlsx" and total > _MOST_ROWS:
        raise InvalidRequest(f"a sheet holds {_MOST_ROWS} rows. Export to .csv")


def require_ours(path: str, answered: Answered, schema: Json | None) -> None:
    """Refuse a file that holds anything which this batch's own export would not."""
    if not os.path.exists(path) or not os.path.getsize(path):
        return
    suffix = Path(path).suffix.lower()
    with writing(tempfile.gettempdir()), tempfile.NamedTemporaryFile(suffix=suffix) as ours:
        with redirect_stderr(io.StringIO()):  # the export itself gives these notes
            _write(Path(ours.name), suffix, _lines(answered, schema))
        try:
            pairs = zip_longest(_read_back(Path(path)), _read_back(Path(ours.name)))
            is_ours = all(starmap(_is_kept, pairs))
        except Exception:  # a stranger's file makes the readers raise anything
            is_ours = False
    if not is_ours:
        raise InvalidRequest(
            f"{path} exists, and is not this batch's export or has been edited since. "
            "Choose another --export, or delete it"
        )


def _read_back(path: Path) -> Iterator[Cells]:
    """Yield each row's filled cells, by their column."""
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


def _is_kept(theirs: Cells | None, ours: Cells | None) -> bool:
    """A row that failed may since have been mended, or run again."""
    if theirs is None or ours is None:
        return theirs is None
    has_failed = any(re.fullmatch("(answer_)*error", str(heading)) for heading, _ in theirs)
    return theirs == ours or (has_failed and ("text", 0) not in theirs)


def export(path: str, answered: Answered, schema: Json | None) -> None:
    require_ours(path, answered, schema)  # again, since a batch may run for hours
    with replacing(path) as draft:
        _write(draft, Path(path).suffix.lower(), _lines(answered, schema))


def _write(path: Path, suffix: str, lines: Lines) -> None:
    if suffix == ".xlsx":
        _write_workbook(path, lines)
    else:
        _write_delimited(path, lines, _separator(suffix))


def _separator(suffix: str) -> str:
    return "\t" if suffix == ".tsv" else ","


def _lines(answered: Answered, schema: Json | None) -> Lines:
    properties = (schema or {}).get("properties")
    own: dict[Key, None] = {}
    added = {("text", 0): None} | {(name, 1): None for name in properties or ()}
    for row, record in answered():
        own |= {key: None for key, cell in row.cells.items() if key[0] or cell.text}
        added |= dict.fromkeys(_answer(record, schema is not None))
    order = sorted(added, key=lambda key: _LAST.index(key[0]) + 1 if key[1] == 2 else 0)
    yield list(map(Cell.of, _headings([name for name, _ in own], [name for name, _ in order])))
    for row, record in answered():
        answer = _answer(record, schema is not None)
        yield [row.cells.get(k, _EMPTY) for k in own] + [Cell.of(answer.get(k)) for k in order]


def _answer(record: Json, has_schema: bool) -> dict[Key, Any]:
    """A key's number keeps a schema's fields apart from ours of the same name."""
    answer: dict[Key, Any] = {("text", 0): record.get("text")}
    answer |= {(f"text_{n}", 0): c["text"] for n, c in enumerate(record.get("choices", ())[1:], 2)}
    if has_schema and record.get("text", "").startswith("{"):
        with suppress(ValueError):  # the row had a regex of its own
            answer |= {(name, 1): value for name, value in json.loads(record["text"]).items()}
    rest = record | {"error": record.get("error", {}).get("message")}
    return answer | {
        (name, 2): rest[name] for name in _LAST if rest.get(name) not in (None, "stop")
    }


def _headings(own: list[str], added: list[str]) -> list[str]:
    headings = list(own)
    for name in added:
        heading = name
        while plain_name(heading) in map(plain_name, headings):
            heading = f"answer_{heading}"
        if heading != name:
            note(f"there is a column named {name} already, so the new one is {heading}")
        headings.append(heading)
    return headings


def _write_delimited(path: Path, lines: Lines, separator: str) -> None:
    def inert(cell: Cell) -> str:
        text = cell.unstripped
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    # Excel takes a file with no byte-order mark for the system's own encoding.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(map(inert, line) for line in lines)


def _write_workbook(path: Path, lines: Lines) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Font

    book = Workbook(write_only=True)
    sheet = book.create_sheet("answers")
    sheet.freeze_panes = "A2"

    def written(cell: Cell, line: int) -> Any:
        if cell.value is None or _has_a_type(cell.value):
            typed = WriteOnlyCell(sheet, cell.value)
            if cell.style != "General":
                typed.number_format = cell.style
            return typed
        text = _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", cell.unstripped)
        if len(text) > _LONGEST_CELL:
            note(f"a cell in row {line} is cut to the {_LONGEST_CELL} characters that Excel holds")
            text = text[: _LONGEST_CELL - 5] + "[cut]"
        plain = WriteOnlyCell(sheet, text.encode(errors="backslashreplace").decode())
        plain.data_type = "s"  # even if it begins with =
        if line == 1:
            plain.font = Font(bold=True)
        return plain

    for line, cells in enumerate(lines, 1):
        sheet.append([written(cell, line) for cell in cells])
    book.save(path)


def _has_a_type(value: Any) -> bool:
    """Excel keeps 15 digits of a number, and no time zone."""
    if isinstance(value, int | Decimal):
        return len(str(value).lstrip("-").replace(".", "")) <= 15
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, date | time | timedelta) and not getattr(value, "tzinfo", None)
