"""Opens a batch's input, detects its format, and yields its rows."""

from __future__ import annotations

import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

from api.cli.batch.reading import delimited, lines, typed
from api.cli.batch.reading.columns import Columns
from api.cli.batch.rows import Row, is_undecoded
from api.cli.options import BatchOptions
from engine import InvalidRequest

Rows = Callable[[], Iterator[Row]]  # each call iterates from the first row

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_TYPED_MAGIC = {b"PK\x03\x04": "xlsx", b"PAR1": "parquet"}
_UNSUPPORTED_MAGIC = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted workbook, or a document",
    b"\x1f\x8b": "compressed",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}


@contextmanager
def open_input(options: BatchOptions) -> Iterator[Rows]:
    name = options.input
    columns = Columns(options)
    with ExitStack() as stack:
        try:
            raw = _seekable(name, stack)
            start = raw.read(8)
            raw.seek(0)
        except OSError as error:
            raise InvalidRequest(f"cannot read {name}: {error.strerror}") from None
        for magic, what in _UNSUPPORTED_MAGIC.items():
            if start.startswith(magic):
                raise InvalidRequest(f"{name} is {what}. Save it as CSV, .xlsx or JSON Lines")
        detected = (kind for magic, kind in _TYPED_MAGIC.items() if start.startswith(magic))
        format_ = next(detected, options.format)
        if options.sheet and format_ != "xlsx":
            raise InvalidRequest(f"--sheet is for a workbook, and {name} is none")
        if format_ in _TYPED_MAGIC.values():
            yield typed.read(raw, format_, columns, options)
            return
        encoding = options.encoding or json.detect_encoding(start)
        try:
            text = stack.enter_context(io.TextIOWrapper(raw, encoding, "surrogateescape"))
            yield partial(_check_decoding, _text_rows(text, columns, options), text, options)
        except UnicodeError as error:
            raise InvalidRequest(f"{name} is not {encoding} ({error}). Check --encoding") from None


def _seekable(name: str, stack: ExitStack) -> BinaryIO:
    """Open the input. It is read more than once, so a pipe is copied to a temporary file."""
    raw = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))  # noqa: SIM115
    if not raw.seekable():
        pipe = raw
        raw = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        try:
            shutil.copyfileobj(pipe, raw)
            raw.flush()
        except OSError as error:
            with suppress(OSError):
                raw.close()
            problem = f"cannot keep the piped input in {tempfile.gettempdir()}: {error.strerror}"
            raise InvalidRequest(f"{problem}. Set TMPDIR, or give a file") from None
    raw.seek(0)
    return raw


def _text_rows(file: TextIO, columns: Columns, options: BatchOptions) -> Rows:
    head = file.read(2**16).lstrip()
    format_ = _guess_format(head, columns, options) if options.format == "auto" else options.format
    if format_ == "jsonl" and re.match(r"\[|\{\s*\n", head):
        return lines.read_document(file, columns)
    if format_ == "csv" and head:
        return delimited.read(file, columns)
    return lines.read(file, columns, is_json=format_ == "jsonl")


def _guess_format(head: str, columns: Columns, options: BatchOptions) -> str:
    if known := _FORMATS.get(Path(options.input).suffix.lower()):
        return known
    if re.match(r'(\[\s*)?\{\s*"', head):
        return "jsonl"
    first = head.partition("\n")[0]
    is_table = not delimited.is_prose(first) and delimited.find_header([first], columns)
    needs_columns = columns.template and not columns.are_in({"prompt"})
    return "csv" if is_table or needs_columns else "text"


def _check_decoding(rows: Rows, file: TextIO, options: BatchOptions) -> Iterator[Row]:
    encoding = file.encoding.removesuffix("-sig")
    problem = f"this is not {encoding}. Name the file's: --encoding cp1252, for one"
    for row in rows():
        if options.export and is_undecoded([[name, c.text] for (name, _), c in row.cells.items()]):
            raise InvalidRequest(f"line {row.line}: {problem}")
        if is_undecoded(row.fields):
            row = row._replace(error=InvalidRequest(problem, code="invalid_encoding"))
        yield row
