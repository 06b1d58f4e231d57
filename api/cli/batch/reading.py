"""This module opens a batch's input, finds its format, and reads JSON Lines and plain text."""

from __future__ import annotations

import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from api.cli.batch.rows import Json, Row
from api.cli.batch.tables import Table, find_header
from api.cli.options import BatchOptions
from engine import InvalidRequest
from engine.params.kinds import show, without_conflicts

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook, document or zip file",
    b"\xd0\xcf\x11\xe0": "a workbook or document",
    b"\x1f\x8b": "compressed",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # how `surrogateescape` keeps a byte


class Input:
    """An input gives its rows from the start each time that it is iterated."""

    def __init__(self, file: TextIO, options: BatchOptions) -> None:
        self._file, self._name = file, options.input
        head = file.read(2**16).lstrip()
        self._format = _guess_format(head, options) if options.format == "auto" else options.format
        if self._format == "jsonl" and re.match(r"\[|\{\s*\n", head):
            each = ".[]" if head[0] == "[" else "."
            raise InvalidRequest(
                f"{self._name} is JSON, but not one object on each line. "
                f"Convert it with: jq -c '{each}'"
            )
        file.seek(0)
        self._table = Table(file, options) if self._format == "csv" and head else None

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        for row in self._table.rows(self._file) if self._table else self._lines():
            if _UNDECODED.search(json.dumps(row.fields, ensure_ascii=False)):
                encoding = self._file.encoding.removesuffix("-sig")
                problem = f"this is not {encoding}. Name the file's: --encoding cp1252, for one"
                row = Row(row.line, row.fields, InvalidRequest(problem, code="invalid_encoding"))
            yield row

    def _lines(self) -> Iterator[Row]:
        for number, line in enumerate(self._file, 1):
            # Files that were joined have a byte-order mark at each seam.
            if not (line := line.lstrip("\ufeff").strip()):
                continue
            try:
                row = Row(number, _object(line) if self._format == "jsonl" else {"prompt": line})
            except InvalidRequest as error:
                row = Row(number, {"unread": line}, error)
            yield row


@contextmanager
def open_input(options: BatchOptions) -> Iterator[Input]:
    name = options.input
    with ExitStack() as stack:
        try:
            raw: BinaryIO = (
                sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            )
            if not raw.seekable():  # the rows are read twice: to count them, and to run them
                pipe, raw = raw, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, raw)
            raw.seek(0)
            start = raw.read(8)
            raw.seek(0)
        except OSError as error:
            raise InvalidRequest(f"cannot read {name}: {error.strerror}") from None
        for magic, what in _NOT_TEXT.items():
            if start.startswith(magic):
                raise InvalidRequest(f"{name} is {what}. Save it as CSV, JSON Lines or plain text")
        encoding = options.encoding or json.detect_encoding(start)
        try:
            text = stack.enter_context(io.TextIOWrapper(raw, encoding, "surrogateescape"))
            yield Input(text, options)
        except UnicodeError as error:
            raise InvalidRequest(f"{name} is not {encoding} ({error}). Check --encoding") from None


def _guess_format(head: str, options: BatchOptions) -> str:
    if known := _FORMATS.get(Path(options.input).suffix.lower()):
        return known
    if re.match(r'\{\s*"|\[\s*\{', head):
        return "jsonl"
    first = head.partition("\n")[0]
    is_prose = re.search("[,;] ", first)  # such as "Sort: mail, messages, calls"
    return "csv" if not is_prose and find_header([first], options.prompt_column) else "text"


def _object(line: str) -> Json:
    try:
        value = json.loads(line, object_pairs_hook=without_conflicts)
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
