"""Reads Excel workbooks and Parquet files, whose cells have types."""

from __future__ import annotations

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from api.cli.batch.reading.columns import Columns
from api.cli.batch.reading.number_formats import format_cell_value
from api.cli.batch.reading.tables import MAX_HEADER_LINE, Header, Record, Table, choose_header
from api.cli.batch.rows import Cell, Row
from api.cli.console import note
from api.cli.options import BatchOptions
from engine import EngineError, InvalidRequest

# Limits for a workbook, which is loaded into memory whole.
_MAX_BYTES = 2**28
_MAX_CELLS = 5_000_000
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
    except Exception as error:  # these libraries may raise anything on a corrupt file
        problem = f"{name} cannot be read as {format_} ({str(error)[:200]})"
        raise InvalidRequest(f"{problem}. {_SAVE_AS_CSV}, or get it again") from None


def _parquet(file: BinaryIO, columns: Columns) -> tuple[Header, Callable[[], Iterator[Record]]]:
    from pyarrow import parquet

    source = parquet.ParquetFile(file)
    header = Header(0, source.schema_arrow.names)
    if not columns.are_in(header.names):
        raise columns.missing(f"it has {', '.join(header.headings)[:200]}", header.names)

    def values(column: Any) -> list[Any]:
        # Widen float32 by way of its text, or 0.1 would become 0.10000000149.
        is_float32 = str(column.type) == "float"
        return (column.cast("string").cast("double") if is_float32 else column).to_pylist()

    def records() -> Iterator[Record]:
        batches = source.iter_batches(1024)
        rows = (row for batch in batches for row in zip(*map(values, batch.columns), strict=True))
        return (Record(line, list(map(Cell.of, row))) for line, row in enumerate(rows, 1))

    return header, records


def _workbook(
    file: BinaryIO, columns: Columns, sheet_name: str | None
) -> tuple[Header, Callable[[], Iterator[Record]]]:
    import openpyxl

    if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > _MAX_BYTES:
        raise InvalidRequest(f"{columns.source} unpacks to over 256 MiB. {_SAVE_AS_CSV}")
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it skips
        book = openpyxl.load_workbook(file, data_only=True)
        formulas = openpyxl.load_workbook(file, data_only=False)
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if sheet_name:
        sheets = [sheet for sheet in book if sheet.title.lower() == sheet_name.lower()]
        if not sheets:
            raise InvalidRequest(f"--sheet must be one of: {', '.join(book.sheetnames)}")
    tops = [_headers(sheet) for sheet in sheets]
    for sheet, top in zip(sheets, tops, strict=True):
        if header := choose_header(top, columns):
            if len(sheets) > 1:
                note(f"only the sheet {sheet.title} is read; --sheet names another")
            records = _sheet(sheet, formulas[sheet.title], header, columns.source)
            return header, records.__iter__
    candidates = (candidate for top in tops for candidate in top)
    widest = max(candidates, key=lambda candidate: sum(map(bool, candidate.names)))
    raise columns.missing(f"it has {', '.join(filter(None, widest.headings))[:200]}", widest.names)


def _headers(sheet: Any) -> list[Header]:
    rows = sheet.iter_rows(max_row=MAX_HEADER_LINE)
    return [Header(line, [_cell(cell).text for cell in row]) for line, row in enumerate(rows, 1)]


def _sheet(sheet: Any, formulas: Any, header: Header, name: str) -> list[Record]:
    if sheet.max_row * sheet.max_column > _MAX_CELLS:
        raise InvalidRequest(f"{name} has over {_MAX_CELLS} cells in use. {_SAVE_AS_CSV}")
    first = header.line + 1
    rows = {
        line: [_cell(cell, formulas.cell(line, cell.column)) for cell in row]
        for line, row in enumerate(sheet.iter_rows(min_row=first), first)
    }
    for area in sheet.merged_cells.ranges:  # copy a merged cell into every row that it spans
        if area.min_row < first:
            continue
        for line in range(area.min_row + 1, area.max_row + 1):
            rows[line][area.min_col - 1] = rows[area.min_row][area.min_col - 1]
    if hidden := sum(row.hidden for row in sheet.row_dimensions.values()):
        note(f"{hidden} rows are hidden or filtered out, and are run too")
    return [Record(line, cells) for line, cells in rows.items()]


def _cell(cell: Any, formula: Any = None) -> Cell:
    from openpyxl.utils.escape import unescape

    value = cell.value
    style = cell.number_format
    result = Cell.of(unescape(value) if isinstance(value, str) else value)._replace(style=style)
    if cell.data_type == "e":
        return result._replace(fault=f"has the error {value}")
    if value is None and formula and formula.data_type == "f" and cell.data_type != "str":
        return result._replace(fault="is a formula with no saved value. Open and save the workbook")
    result = result._replace(shown=format_cell_value(value, style) or None)
    if type(value) in (int, float):  # percentages and zero-padding change the meaning
        if "%" in re.sub(r'"[^"]*"|\\.', "", style):  # an unquoted % multiplies by 100
            return result._replace(text=f"{value * 100:.15g}%")
        if re.fullmatch("0+", style) and result.text.isdigit():
            return result._replace(text=result.text.zfill(len(style)))
    return result
