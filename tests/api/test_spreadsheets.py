"""`unmask batch` goes from a template over columns to an export that a spreadsheet opens."""

import csv
import json
import os
import signal
import subprocess
from datetime import datetime

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from api.cli.batch.reading import open_input
from api.cli.options import BatchOptions
from engine import InvalidRequest
from tests.support.schemas import record
from tests.support.server import RUN, environment, wait_for


def workbook(path, *rows, change=lambda sheet: None):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("data")
    for row in rows:
        sheet.append(row)
    change(sheet)
    book.save(path)
    return path


def prompts(path, template, **options):
    with open_input(BatchOptions(input=str(path), template=template, **options)) as rows:
        return [str(row.error) if row.error else row.fields for row in rows()]


def batch(*flags):
    command = [*RUN, "batch", "--mock", *flags]
    return subprocess.run(command, env=environment(), capture_output=True, text=True)


def values(path):
    return list(openpyxl.load_workbook(path).active.values)


def test_every_format_gives_the_same_prompts_and_its_columns_are_only_data(tmp_path):
    table = {"Product Name": ["Tea {x}", "Öl"], "temperature": [80.0, None], "id": ["a", "b"]}
    parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    workbook(tmp_path / "a.xlsx", ["Stock"], [], list(table), *zip(*table.values(), strict=True))
    (tmp_path / "a.txt").write_text("Product Name;temperature;id\nTea {x};80;a\nÖl;;b\n")
    rows = (dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for path in tmp_path.iterdir():
        assert prompts(path, '{product name} at {temperature} as {"a": {"b": 1}} {{c}}') == [
            {"prompt": 'Tea {x} at 80 as {"a": {"b": 1}} {c}', "id": "a"},
            {"prompt": 'Öl at  as {"a": {"b": 1}} {c}', "id": "b"},
        ], path
        with pytest.raises(InvalidRequest, match="no column named colour"):
            prompts(path, "{colour}")
    with pytest.raises(InvalidRequest, match="names no column"):
        prompts(path, "{{id}}")


def test_a_cell_is_read_as_the_sheet_shows_it_or_its_row_is_refused(tmp_path):
    def change(sheet):
        sheet["B2"].number_format = "0%"
        sheet["B3"].number_format = "00000"
        sheet.merge_cells("A2:A3")

    cells = [0.07, 123, datetime(2024, 2, 1), 0.1 + 0.2, "a_x000D_\nb", "=1+1", "#N/A"]
    rows = [["group", "value"], *(["g" * (n != 1) or None, c] for n, c in enumerate(cells))]
    path = workbook(tmp_path / "a.xlsx", *rows, change=change)
    *good, formula, error = prompts(path, "{group} {value}")
    assert [each["prompt"][2:] for each in good] == ["7%", "00123", "2024-02-01", "0.3", "a\r\nb"]
    assert "no saved value" in formula and "#N/A" in error
    with pytest.raises(InvalidRequest, match="one of: Sheet, data"):
        prompts(path, "{value}", sheet="other")


def test_a_workbook_of_1000_rows_is_exported_by_one_command_that_is_killed_twice(tmp_path):
    rows = [(f"title {n}", n / 4, datetime(2024, 1, 1 + n % 28)) for n in range(1000)]
    source = workbook(tmp_path / "in.xlsx", ("Title", "Price", "Day"), *rows)
    target = tmp_path / "out.xlsx"
    output = tmp_path / "out.xlsx.jsonl"
    flags = [source, "--template", "Sum up {title}", "--export", target, "--mock-delay", "0.01"]
    for lines in (100, 400):
        options = {"stderr": subprocess.DEVNULL, "start_new_session": True, "env": environment()}
        with subprocess.Popen([*RUN, "batch", "--mock", *flags], **options) as process:
            wait_for(lambda n=lines: output.exists() and output.read_bytes().count(b"\n") > n)
            os.killpg(process.pid, signal.SIGKILL)
        assert not target.exists()
    assert batch(*flags).returncode == 0
    answered = [(*row, f"Mock response for: 'Sum up {row[0]}'") for row in rows]
    assert values(target) == [("Title", "Price", "Day", "text"), *answered]


def test_a_schemas_fields_get_columns_and_no_text_becomes_a_formula(tmp_path):
    fields = {"name": "=1+1\x07", "age": -5, "big": 10**20, "tags": ["a"]}
    schema = record(**{name: {"const": value} for name, value in fields.items()})
    (tmp_path / "schema.json").write_text(json.dumps(schema), "utf-8-sig")
    (tmp_path / "in.csv").write_text("text,name\n@home,007\n,x\n")
    flags = [tmp_path / "in.csv", "--template", "{text}", "-o", tmp_path / "answers.csv"]
    flags += ["--json-schema", tmp_path / "schema.json"]
    for name in ("out.xlsx", "out.csv"):
        done = batch(*flags, "--export", tmp_path / name)
        assert done.returncode == 3 and "use --export" in done.stderr
    header, first, failed = values(tmp_path / "out.xlsx")
    assert header == ("text", "name", "answer_text", "answer_name", "age", "big", "tags", "error")
    assert first[:2] + first[3:7] == ("@home", "007", "=1+1_x0007_", -5, str(10**20), '["a"]')
    assert json.loads(first[2]) == fields and "empty" in failed[-1]
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["D2"].data_type == "s"
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        _, first, _ = csv.reader(file)
    assert (first[0], first[3], first[4]) == ("'@home", "'=1+1\x07", "-5")


def test_a_retry_rewrites_an_export_unless_an_answer_was_typed_into_it(tmp_path):
    source, target = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text("prompt,top_k\na,1\nb,many\n")
    assert batch(source, "--export", target).returncode == 3
    exported = target.read_bytes()
    source.write_text("prompt,top_k\na,1\nb,2\n")
    for edited in (exported.replace(b"many,,", b"many,mine,"), exported.replace(b"Mock", b"My")):
        target.write_bytes(edited)
        assert "has been edited" in batch(source, "--export", target).stderr
        assert target.read_bytes() == edited
    target.write_bytes(exported)
    assert batch(source, "--export", target).returncode == 0
    assert target.read_text("utf-8-sig").splitlines() == [
        "prompt,top_k,text",
        "a,1,Mock response for: 'a'",
        "b,2,Mock response for: 'b'",
    ]


def test_what_would_fail_at_the_end_is_refused_at_the_start(tmp_path):
    source = tmp_path / "in.csv"
    source.write_bytes(b"prompt,notes\na,caf\xe9\n")
    for flags, cause in [
        (["--export", tmp_path / "a.xlsx"], "--encoding"),
        (["--export", source, "--encoding", "cp1252"], "the input itself"),
        (["--export", tmp_path / "a.pdf", "--encoding", "cp1252"], "must end in"),
        (["-o", tmp_path / "a.jsonl", "--json-schema", '{"type": "text"}'], "--json-schema"),
    ]:
        done = batch(source, *flags)
        assert done.returncode == 2 and cause in done.stderr
    assert os.listdir(tmp_path) == ["in.csv"]
