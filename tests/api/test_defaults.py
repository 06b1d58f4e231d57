"""Under default settings nothing is lost, mixed or overwritten in silence."""

import json
import os
import shutil
import subprocess
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
import torch
from safetensors.torch import load_file, save_file

from api.cli.batch.reading.number_formats import format_cell_value
from engine import EngineUnavailable, LLMEngine
from engine.frontend.requests import details
from model.checkpoint import fingerprint
from model.sizes import as_size
from tests.api.test_spreadsheets import batch, workbook
from tests.support.families import parrot
from tests.support.fixtures import FIXTURES, QWEN, variant
from tests.support.server import RUN, Server, ask, environment, wait_for

TORCH = ("--device", "cpu", "--kernels", "torch")


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def retrain(folder):
    rewrite(folder, lambda tensors: tensors["model.norm.weight"].neg_())


def texts(output):
    return [json.loads(line)["text"] for line in output.read_text().splitlines()]


@pytest.mark.parametrize("model", ["random-llada2", "random-dream"])
def test_a_cold_temperature_does_not_make_every_position_look_sure(model):
    with LLMEngine(FIXTURES / model, device="cpu", self_speculation="off") as engine:
        fields = {"prompt": [9, 8, 7], "max_tokens": 32, "threshold": 0.9, "ignore_eos": True}
        greedy = ask(engine, **fields, temperature=0)
        cold = ask(engine, **fields, temperature=1e-4, seed=0)
        tempered = ask(engine, **fields, temperature=1e-4, seed=0, confidence="tempered")
    assert (cold.token_ids, cold.nfe) == (greedy.token_ids, greedy.nfe)
    assert tempered.nfe < greedy.nfe / 4


def test_neither_a_batch_nor_a_server_mixes_two_models_answers(tmp_path):
    model = variant(tmp_path, QWEN)
    rows = tmp_path / "rows.txt"
    output = tmp_path / "out.jsonl"

    def run(count, *flags):
        rows.write_text("a\n" * count)
        command = [*RUN, "batch", rows, "-o", output, "--max-tokens", "2", *flags]
        return subprocess.run(command, env=environment(), capture_output=True, text=True)

    with Server("--model", model, *TORCH) as server:
        assert run(1, "--model", model, *TORCH).returncode == 0
        before = server.generate(prompt="a", max_tokens=8)["token_ids"]
        retrain(model)
        assert "have changed since" in run(2, "--model", model, *TORCH).stderr
        assert server.generate(prompt="a", max_tokens=8)["token_ids"] == before
        server.worker().kill()
        wait_for(lambda: "have changed since" in str(server.health().get("error")))
        shutil.copy(QWEN / "model.safetensors", model)
        wait_for(lambda: server.health()["status"] == "ok")
        assert server.generate(prompt="a", max_tokens=8)["token_ids"] == before


def test_a_fingerprint_follows_the_bytes_and_not_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "_PIECE_BYTES", 100)
    file = tmp_path / "weights"
    file.write_bytes(bytes(1000))
    first = fingerprint.fingerprint([file])
    assert fingerprint.fingerprint([shutil.copy(file, tmp_path / "copy")]) == first
    status = file.stat()
    wait_for(lambda: file.write_bytes(bytes(999) + b"1") and file.stat().st_ctime > status.st_ctime)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint.fingerprint([file]) != first


def test_a_weight_that_is_nan_is_named(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    rewrite(folder := variant(tmp_path, QWEN), lambda tensors: tensors[name][3].fill_(torch.nan))
    with pytest.raises(EngineUnavailable, match=f"{name} in .* holds NaN"):
        with LLMEngine(folder, device="cpu", kernels="torch"):
            pass


def test_a_full_disk_and_a_small_size_are_put_plainly():
    with open("/dev/full", "w") as full:
        command = [*RUN, "generate", "--mock", "hi"]
        done = subprocess.run(command, env=environment(), stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1 and done.stderr.endswith(b"No space left on device\n")
    assert b"Traceback" not in done.stderr
    assert list(map(as_size, [4e4, 2.5e6, 16.8e9])) == ["40 kB", "2.5 MB", "16.8 GB"]


@pytest.mark.parametrize("name", ["keep.csv", "keep.xlsx"])
def test_an_export_replaces_only_its_own_earlier_self(tmp_path, name):
    rows = tmp_path / "rows.jsonl"
    target = tmp_path / name
    rows.write_text('{"prompt": "a"}\n{"prompt": 7}\n')

    def write_theirs(*lines):
        if name.endswith(".csv"):
            target.write_text("".join(",".join(line) + "\n" for line in lines))
        else:
            book = openpyxl.Workbook()
            for line in lines:
                book.active.append(line)
            book.save(target)
        return target.read_bytes()

    theirs = write_theirs(["prompt", "text"], ["a", "My own notes"])
    assert "is not this batch's export" in batch(rows, "--export", target).stderr
    assert target.read_bytes() == theirs
    target.unlink()
    assert batch(rows, "--export", target).returncode == 3
    rows.write_text('{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": "c"}\n')  # mended, and longer
    assert batch(rows, "--export", target).returncode == 0
    edited = write_theirs(["prompt", "text", "verdict"], ["a", "Mock response for: 'a'", "good"])
    assert batch(rows, "--export", target).returncode == 2 and target.read_bytes() == edited


def test_an_inputs_own_text_and_error_columns_are_not_taken_for_ours(tmp_path):
    rows = tmp_path / "rows.csv"
    target = tmp_path / "out.csv"
    arguments = (rows, "--prompt-column", "text", "--export", target)
    good = "text,error,label,max_tokens\na,E1,unchecked,64\n"
    rows.write_text(good + "typo,,,many\n")
    assert batch(*arguments).returncode == 3
    rows.write_text(good + "b,,,64\n")
    assert batch(*arguments).returncode == 0 and "Mock response for: 'b'" in target.read_text()
    target.write_bytes(target.read_bytes().replace(b"unchecked", b"checked"))
    assert batch(*arguments).returncode == 2 and "unchecked" not in target.read_text()


@pytest.mark.parametrize(
    ("value", "style", "shown"),
    [
        (12.5, '"€"#,##0.00', "€12.50"),
        (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
        (-1234.567, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$(1,234.57)"),
        (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$-"),
        (-5, "$0.00", "-$5.00"),
        (-5, "0;[Red]0", "5"),
        (2.675, "0.00", "2.68"),
        (0.5, "#.##", ".5"),
        (0.12345, "0.0%", "12.3%"),
        (3, '0.0 "kg"', "3.0 kg"),
        (3, 'General" m"', "3 m"),
        (1234567, '0.0,,"M"', "1.2M"),
        (501, "00000", "00501"),
        (5551234567, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "(555) 123-4567"),
        (12345.678, "0.00E+00", "1.23E+04"),
        (1.75, "# ?/?", "1 3/4"),
        (12.5, "General", None),
        (date(2024, 3, 1), "mmm-yy", "Mar-24"),
        (datetime(2024, 3, 1, 15, 5), "dd/mm/yyyy h:mm AM/PM", "01/03/2024 3:05 PM"),
        (datetime(2024, 3, 1), "mm-dd-yy", None),
        (time(0, 7, 9), "mm:ss", "07:09"),
        (timedelta(hours=37, minutes=30), "[h]:mm", "37:30"),
    ],
)
def test_a_cell_is_shown_as_its_number_format_says(value, style, shown):
    assert format_cell_value(value, style) == shown


def test_a_prompt_has_the_shown_cell_and_the_digest_does_not_depend_on_that(tmp_path):
    def in_euros(sheet):
        sheet["A2"].number_format = '"€"0.00'

    for name, change in (("bare", lambda _: None), ("euros", in_euros)):
        book = workbook(tmp_path / f"{name}.xlsx", ["price"], [12.5], change=change)
        batch(book, "-o", tmp_path / name, "--template", "At {price}.")
    bare, euros = (json.loads((tmp_path / name).read_text()) for name in ("bare", "euros"))
    assert "At 12.5." in bare["text"] and "At €12.50." in euros["text"]
    assert bare["digest"] == euros["digest"]


@pytest.mark.parametrize(
    "content",
    [
        '[{"prompt": "a"}, {"prompt": "é"}]',
        '\ufeff[\r\n {\r\n  "prompt": "a"\r\n },\r\n {\r\n  "prompt": "é"\r\n }\r\n]\r\n',
        '{\n "prompt": "a"\n}\n{\n "prompt": "é"\n}\n',
        '["a", "é"]',
    ],
)
def test_a_json_array_is_read(tmp_path, content):
    (tmp_path / "prompts.json").write_bytes(content.encode())
    assert batch(tmp_path / "prompts.json", "-o", tmp_path / "out").returncode == 0
    assert texts(tmp_path / "out") == [f"Mock response for: '{each}'" for each in "aé"]


@pytest.mark.parametrize("content", ['[{"prompt": "a"}, {"prom', '[{"prompt": "a"},'])
def test_a_json_array_that_was_cut_is_refused(tmp_path, content):
    (tmp_path / "prompts.json").write_text(content)
    assert "not valid JSON" in batch(tmp_path / "prompts.json", "-o", tmp_path / "out").stderr


def test_a_repeated_flag_adds_to_a_list_or_an_object():
    flags = ["--default-params", '{"top_k": 3}', "--default-params", '{"top_p": 0.5}']
    flags += ["--stop-token-ids", "7", "--stop-token-ids", "8,9"]
    command = [*RUN, "generate", "--mock", "--json", "hi", *flags]
    params = json.loads(subprocess.check_output(command, env=environment()))["params"]
    assert (params["top_k"], params["top_p"], params["stop_token_ids"]) == (3, 0.5, [7, 8, 9])


@pytest.mark.parametrize("method", ["diffusion", "renoising", "causal"])
def test_a_stream_of_changes_shows_what_whole_snapshots_do_at_a_linear_cost(method, monkeypatch):
    spelled = []
    spell = details.spell
    monkeypatch.setattr(details, "spell", lambda c, d: spelled.append(len(c)) or spell(c, d))

    def snapshots(mode, repeats):
        spelled.clear()
        fields = {"stream_mode": mode, "token_details": True, "max_tokens": 2048}
        return parrot("plain").say("Tea 世界👋. " * repeats, method, prompt="a", **fields)[0]

    canvas = []
    for whole, changes in zip(
        snapshots("denoise", 6), snapshots("denoise_changes", 6), strict=True
    ):
        canvas[changes.token_offset :] = changes.tokens
        assert canvas == whole.tokens
    short = sum(spelled)
    snapshots("denoise_changes", 60)
    assert sum(spelled) < 12 * short
