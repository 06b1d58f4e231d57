"""This module reads workbooks and Parquet files, whose cells have types."""

from __future__ import annotations

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from api.cli.batch.reading.columns import Columns
from api.cli.batch.reading.number_formats import as_shown
from api.cli.batch.reading.tables import HEADER_WITHIN, Header, Record, Table, choose_header
from api.cli.batch.rows import Cell, Row
from api.cli.console import note
from api.cli.options import BatchOptions
from engine import EngineError, InvalidRequest

_MOST_BYTES, _MOST_CELLS = 2**28, 5_000_000  # of a workbook, which is read whole
_SAVE_AS_CSV = "Save it as CSV"


def read(
    file: BinaryIO, format_: str, columns: Columns, options: BatchOptions
) -> Callable[[], Iterator[Row]]:
    with _reading(options.input, format_):
        if format_ == "xlsx":
            header, records = _workbook(file, columns, options.sheet)
        else:
            header, records = _parquet(file, columns)
    table = Table(header, columns)

    def rows() -> Iterator[Row]:
        with _reading(options.input, format_):
            yield from table.rows(records())

    return rows


@contextmanager
def _reading(name: str, format_: str) -> Iterator[None]:
    try:
        yield
    except EngineError:
        raise
    except Exception as error:  # a damaged file makes these libraries raise anything
        problem = f"{name} cannot be read as {format_} ({str(error)[:200]})"
        raise InvalidRequest(f"{problem}. {_SAVE_AS_CSV}, or get it again") from None


def _parquet(file: BinaryIO, columns: Columns) -> tuple[Header, Callable[[], Iterator[Record]]]:
    from pyarrow import parquet

    source = parquet.ParquetFile(file)
    header = Header(0, source.schema_arrow.names)
    if not columns.are_in(header.names):
        raise columns.missing(f"it has {', '.join(header.headings)[:200]}", header.names)

    def values(column: Any) -> list[Any]:
        is_single = str(column.type) == "float"  # whose 0.1 would become 0.10000000149
        return (column.cast("string").cast("double") if is_single else column).to_pylist()

    def records() -> Iterator[Record]:
        batches = source.iter_batches(1024)
        rows = (row for each in batches for row in zip(*map(values, each.columns), strict=True))
        return (Record(line, list(map(Cell.of, row))) for line, row in enumerate(rows, 1))

    return header, records


def _workbook(
    file: BinaryIO, columns: Columns, wanted: str | None
) -> tuple[Header, Callable[[], Iterator[Record]]]:
    import openpyxl

    if sum(each.file_size for each in zipfile.ZipFile(file).infolist()) > _MOST_BYTES:
        raise InvalidRequest(f"{columns.source} unpacks to over 256 MiB. {_SAVE_AS_CSV}")
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it skips
        book, formulas = (openpyxl.load_workbook(file, data_only=only) for only in (True, False))
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if wanted and not (sheets := [s for s in book if s.title.lower() == wanted.lower()]):
        raise InvalidRequest(f"--sheet must be one of: {', '.join(book.sheetnames)}")
    tops = [_headers(sheet) for sheet in sheets]
    for sheet, top in zip(sheets, tops, strict=True):
        if header := choose_header(top, columns):
            if len(sheets) > 1:
                note(f"only the sheet {sheet.title} is read; --sheet names another")
            return header, _sheet(sheet, formulas[sheet.title], header, columns.source).__iter__
    widest = max((each for top in tops for each in top), key=lambda h: sum(map(bool, h.names)))
    raise columns.missing(f"it has {', '.join(filter(None, widest.headings))[:200]}", widest.names)


def _headers(sheet: Any) -> list[Header]:
    rows = sheet.iter_rows(max_row=HEADER_WITHIN)
    return [Header(line, [_cell(each).text for each in row]) for line, row in enumerate(rows, 1)]


def _sheet(sheet: Any, formulas: Any, header: Header, name: str) -> list[Record]:
    if sheet.max_row * sheet.max_column > _MOST_CELLS:
        raise InvalidRequest(f"{name} has over {_MOST_CELLS} cells in use. {_SAVE_AS_CSV}")
    first = header.line + 1
    rows = {
        line: [_cell(cell, formulas.cell(line, cell.column)) for cell in row]
        for line, row in enumerate(sheet.iter_rows(min_row=first), first)
    }
    for area in sheet.merged_cells.ranges:  # a cell that spans rows belongs to each of them
        for line in range(area.min_row + 1, area.max_row + 1) if area.min_row >= first else ():
            rows[line][area.min_col - 1] = rows[area.min_row][area.min_col - 1]
    if hidden := sum(each.hidden for each in sheet.row_dimensions.values()):
        note(f"{hidden} rows are hidden or filtered out, and are run too")
    return [Record(*each) for each in rows.items()]


def _cell(cell: Any, written: Any = None) -> Cell:
    from openpyxl.utils.escape import unescape

    value, style = cell.value, cell.number_format
    own = Cell.of(unescape(value) if isinstance(value, str) else value)._replace(style=style)
    if cell.data_type == "e":
        return own._replace(fault=f"has the error {value}")
    if value is None and written and written.data_type == "f" and cell.data_type != "str":
        return own._replace(fault="is a formula with no saved value. Open and save the workbook")
    own = own._replace(shown=as_shown(value, style) or None)
    if type(value) in (int, float):  # for which the bare number would say something else
        if "%" in re.sub(r'"[^"]*"|\\.', "", style):  # which multiplies, unless it is quoted
            return own._replace(text=f"{value * 100:.15g}%")
        if re.fullmatch("0+", style) and own.text.isdigit():
            return own._replace(text=own.text.zfill(len(style)))
    return own
