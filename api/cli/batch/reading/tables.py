"""Turns a header and the records below it into rows, for any tabular format."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from api.cli.batch.reading.columns import Columns, plain_name
from api.cli.batch.rows import LABELS, Cell, Row, keyed
from api.cli.console import note
from engine import InvalidRequest

MAX_HEADER_LINE = 20  # a title or other details may come before the header
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)


class Header(NamedTuple):
    line: int
    headings: Sequence[str]
    separator: str = ""

    @property
    def names(self) -> list[str]:
        return list(map(plain_name, self.headings))


class Record(NamedTuple):
    line: int
    cells: Sequence[Cell]
    fault: str = ""


def choose_header(candidates: Iterable[Header], columns: Columns) -> Header | None:
    """Return the first candidate with the needed columns.

    Prefer one with several cells, since a single cell may be only a title.
    """
    matching = [header for header in candidates if columns.are_in(header.names)]
    wide = (header for header in matching if sum(map(bool, header.names)) > 1)
    return next(wide, matching[0] if matching else None)


class Table:
    def __init__(self, header: Header, columns: Columns) -> None:
        self._columns = columns
        self._names = header.names
        self._keys = keyed(header.headings)
        self._may_warn = True
        names = [name for name in header.names if name]
        if duplicate := next((name for name in columns.read if names.count(name) > 1), None):
            raise InvalidRequest(f"{columns.source} has two columns named {duplicate}. Remove one")
        if header.line > 1:
            note(f"the header is on line {header.line}; what stands above it is not read")
        if columns.template:
            return
        settings = columns.read - {*columns.needed, *LABELS, "messages"}
        if found := [name for name in names if name in settings]:
            note(f"these columns set request fields: {', '.join(found)}. With --template none do")
        if unused := [name for name in names if name not in columns.read]:
            note(f"these columns are no request fields, and are not read: {', '.join(unused)}")

    def rows(self, records: Iterable[Record]) -> Iterator[Row]:
        for line, cells, fault in records:
            texts = [cell.text for cell in cells]
            # Skip blank rows, and the code fence of a table that was pasted from a chat.
            if "".join(texts) in ("", "```") and not any(cell.fault for cell in cells):
                continue
            by_key = dict(zip(self._keys, cells, strict=False))
            by_name = dict(zip(self._names, cells, strict=False))
            try:
                if fault:
                    raise InvalidRequest(fault, code="invalid_csv")
                fields = self._columns.fields(by_name)
            except InvalidRequest as error:
                yield Row(line, {"unread": texts}, error, by_key)
                continue
            words = fields.get("prompt", ""), next(filter(None, texts), "")
            if self._may_warn and cells[1:] and any(map(_TOTAL.fullmatch, words)):
                self._may_warn = False
                note(f"line {line} looks like a row of totals, but is run as a prompt")
            yield Row(line, fields, cells=by_key, shown_prompt=self._columns.shown_prompt(by_name))
