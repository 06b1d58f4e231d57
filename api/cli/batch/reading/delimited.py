"""Reads CSV and TSV, as spreadsheet programs save them."""

from __future__ import annotations

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TextIO

from api.cli.batch.reading.columns import Columns
from api.cli.batch.reading.tables import MAX_HEADER_LINE, Header, Record, Table, choose_header
from api.cli.batch.rows import Cell, Row
from api.cli.console import note
from api.http.bodies import MAX_BODY_BYTES
from engine.params.kinds import show

_NO_SEPARATOR = "\x1f"  # for a single-column file, whose commas may be unquoted
_ADVICE = 'Put a cell with separators or quotes in quotes, and write " as ""'
_MAX_NOTES = 5


def is_prose(line: str) -> bool:
    """Return whether a line looks like a sentence, such as "Sort: mail, messages, calls"."""
    return bool(re.search("[,;] ", line))


def find_header(lines: Sequence[str], columns: Columns) -> Header | None:
    candidates: list[Header] = []
    for number, line in enumerate(lines, 1):
        if candidates and is_prose(line):
            continue
        headers = _candidate_headers(number, line)
        matching = [header for header in headers if columns.are_in(header.names)]
        candidates += matching[:1]
    return choose_header(candidates, columns)


def _candidate_headers(number: int, line: str) -> Iterator[Header]:
    for separator in ",;\t|":
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        file_separator = separator if cells[1:] else _NO_SEPARATOR
        while cells and not cells[-1].strip():
            cells.pop()
        yield Header(number, [cell.lstrip("\ufeff").strip() for cell in cells], file_separator)


def read(file: TextIO, columns: Columns) -> Callable[[], Iterator[Row]]:
    csv.field_size_limit(MAX_BODY_BYTES)
    file.seek(0)
    top = [line[: 2**16] for line in islice(file, MAX_HEADER_LINE)]
    if not (header := find_header(top, columns)):
        splits = (candidate.names for line in top for candidate in _candidate_headers(0, line))
        nearest = max(splits, key=lambda names: len({*names} & {*columns.needed}))
        raise columns.missing(f"it begins with {show(top[0].strip())}", nearest)
    table = Table(header, columns)
    noted = set[int]()

    def rows() -> Iterator[Row]:
        file.seek(0)
        return table.rows(_records(islice(file, header.line, None), header, noted))

    return rows


def _records(lines: Iterator[str], header: Header, noted: set[int]) -> Iterator[Record]:
    """Parse the records. After a stray quote, only its line fails, and the next are reparsed."""
    to_reparse: deque[str] = deque()
    consumed: list[str] = []
    number = header.line + 1
    separator = header.separator
    width = len(header.headings)

    def feed() -> Iterator[str]:
        while line := (to_reparse.popleft() if to_reparse else next(lines, "")):
            consumed.append(line)
            yield line

    while True:
        consumed.clear()
        try:
            reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True)
            cells = [Cell(text.strip(), text) for text in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            fault = f"its quotes do not pair up ({error}). {_ADVICE}"
            yield Record(number, [Cell(consumed[0].strip(), consumed[0])], fault)
            to_reparse.extendleft(reversed(consumed[1:]))
            number += 1
            continue
        look_like_rows = consumed[1:] and all(
            line.count(separator) >= width - 1 for line in consumed
        )
        if look_like_rows and number not in noted and len(noted) < _MAX_NOTES:
            noted.add(number)
            last = number + len(consumed) - 1
            note(f"lines {number} to {last} are read as one row, since quotes enclose their ends")
        fault = f"it has {len(cells)} cells, but the header has {width}. {_ADVICE}"
        yield Record(number, cells, fault if any(cell.text for cell in cells[width:]) else "")
        number += len(consumed)
