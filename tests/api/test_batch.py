"""`unmask batch`: what it reads, what it writes, and what it survives."""

import json
import os
import resource
import signal
import subprocess
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from api.cli.batch import running
from api.cli.batch.reading import open_input
from api.cli.batch.rows import Row, RowDefaults
from api.cli.options import BatchOptions
from engine import InvalidRequest, LLMEngine
from engine.frontend import feeder
from tests.support.server import LONG, RUN, Server, environment, wait_for

SLOW = ("--mock-delay", "0.01", "--max-batch", "8")


class Batch:
    def __init__(self, folder):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"

    def write(self, *rows):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def numbered(self, count):
        self.write(*({"prompt": f"prompt {n}"} for n in range(count)))

    def command(self, *flags):
        return [*RUN, "batch", self.input, "-o", self.output, "--mock", *flags]

    def run(self, *flags, **options):
        return subprocess.run(
            self.command(*flags), env=environment(), capture_output=True, text=True, **options
        )

    @contextmanager
    def under_way(self):
        """Gives the process once it has written a row more."""
        before = self.lines()
        with subprocess.Popen(
            self.command(*SLOW), env=environment(), stderr=subprocess.PIPE, start_new_session=True
        ) as process:
            try:
                wait_for(lambda: self.lines() > before)
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def lines(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def rows(self):
        rows = map(json.loads, self.output.read_text().splitlines())
        return [{k: v for k, v in row.items() if k not in ("timings", "nfe")} for row in rows]

    def assert_complete(self, count):
        assert [(row["row"], row["text"]) for row in self.rows()] == [
            (n + 1, f"Mock response for: 'prompt {n}'") for n in range(count)
        ]


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_input(BatchOptions(input=str(tmp_path / name), **options)) as rows:
        return list(rows())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt,top_p\n"Hé, you",0.5\nBye,\n'),
        ("a.CSV", "\ufeffsep=;\r\nPrompt ;Top P;notes;\r\nHé, you;0,5;x;\r\n;;;\r\nBye;;;"),
        ("a.csv", 'My prompts\n\n,top_p, prompt\n0,.5, "Hé, you"\n1,,Bye\n'),
        ("a.txt", "prompt\ttop_p\r\nHé, you\t5E-01\r\nBye\r\n".encode("utf-16")),
        ("a.txt", '{"prompt": "Hé, you", "top_p": 0.5}\r\n \r\n\ufeff{"prompt": "Bye"}'),
        ("a.csv", 'Prompt,\ntop_p,prompt\n.5,"Hé, you"\n,Bye\n'),
    ],
    ids=["plain", "european", "titled", "unicode-text", "joined-jsonl", "titled-prompt"],
)
def test_files_are_read_as_people_save_them(tmp_path, name, content):
    fields = [row.fields for row in read(tmp_path, name, content)]
    assert fields == [{"prompt": "Hé, you", "top_p": 0.5}, {"prompt": "Bye"}]


def test_commas_stay_in_a_lone_column_and_in_prose(tmp_path):
    prose = "Sort: mail, messages, calls"
    for name, content, options in [
        ("a.csv", f"Question\n{prose}\n", {"prompt_column": "question"}),
        ("a.txt", f"{prose}\n\n", {}),
    ]:
        (row,) = read(tmp_path, name, content, **options)
        assert row.fields == {"prompt": prose}
    assert read(tmp_path, "a.txt", "[{name}] write")[0].fields == {"prompt": "[{name}] write"}


def test_what_may_be_a_surprise_is_noted(tmp_path, capsys):
    read(tmp_path, "a.tsv", 'prompt\ttemperature\n"Hi\t1\nthere\t1\nit is 5"\t1\n')
    said = capsys.readouterr().err
    assert "set request fields: temperature" in said and "lines 2 to 4 are read as one" in said


def test_a_bad_csv_row_spoils_only_its_own_line(tmp_path):
    content = b'prompt,seed\n"open,1\nfine,2\n"two\nlines",3\na, b,4\ncaf\xe9,5\nlast,6\n'
    rows = read(tmp_path, "a.csv", content)
    assert [(row.line, row.error.code if row.error else row.fields["prompt"]) for row in rows] == [
        (2, "invalid_csv"),
        (3, "fine"),
        (4, "two\nlines"),
        (6, "invalid_csv"),
        (7, "invalid_encoding"),
        (8, "last"),
    ]
    assert read(tmp_path, "a.csv", content, encoding="cp1252")[4].fields["prompt"] == "café"


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("a.csv", "question,answer\na,b\n", "--prompt-column"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("a.xlsx", b"PK\x03\x04...", "cannot be read as xlsx"),
        ("a.parquet", b"PAR1...", "cannot be read as parquet"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, advice):
    with pytest.raises(InvalidRequest, match=advice):
        read(tmp_path, name, content)


def test_each_row_gets_its_reply_or_its_error(batch):
    chat = {"messages": [{"role": "user", "content": "hi"}], "n": 2, "max_tokens": 3}
    batch.write(
        {"prompt": "one", "id": 7, "seed": 5, "request_id": "same"},
        "",
        '{"prompt": ',
        {"promt": "typo"},
        {"prompt": "x", "max_tokens": 8192},
        {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "e", "url": "/v1/embeddings", "body": {"input": "x"}},
        {"prompt": "two", "request_id": "same"},
    )
    first = batch.run("--temperature", "0.5")
    rows = batch.rows()
    assert first.returncode == 3 and "line 4: unknown field" in first.stderr
    assert [(row["line"], row.get("text") or row["error"]["code"]) for row in rows] == [
        (1, "Mock response for: 'one'"),
        (3, "invalid_json"),
        (4, "unknown_field"),
        (5, "context_length_exceeded"),
        (6, "Mock response for:"),
        (7, "invalid_value"),
        (8, "Mock response for: 'two'"),
    ]
    assert [row.get("custom_id") for row in rows] == [7, None, None, None, "c", "e", None]
    assert (rows[0]["params"]["seed"], rows[0]["params"]["temperature"]) == (5, 0.5)
    assert len({choice["params"]["seed"] for choice in rows[4]["choices"]}) == 2
    assert batch.run("--temperature", "0.5").returncode == 3 and batch.rows() == rows


def test_an_output_of_format_1_resumes(batch):
    batch.write({"prompt": "Count from 3 to 9.", "max_tokens": 32, "temperature": 0.5}, LONG)
    batch.output.write_text(
        '{"row": 1, "line": 1, "digest": "df77a63c03399255", "text": "kept", "batch": {"version": '
        '1, "settings": {"model": "mock", "revision": null, "attention": "full", "dtype": "none", '
        '"quantize": "none", "defaults": {"max_nfe": 1}}}}\n'
    )
    assert batch.run("--max-nfe", "1").returncode == 0
    kept, new = batch.rows()
    assert (kept["text"], new["params"]["seed"]) == ("kept", 2468915676)


def test_an_output_resumes_in_its_own_type_when_auto_would_pick_another(batch):
    def run(*flags):
        command = [*RUN, "batch", batch.input, "-o", batch.output, "--model", "demo", *flags]
        return subprocess.run(command, env=environment(), capture_output=True, text=True)

    batch.write({"prompt": "Count from 3 to 9."})
    assert run("--dtype", "bfloat16").returncode == 0
    batch.write({"prompt": "Count from 3 to 9."}, {"prompt": "Count from 4 to 6."})
    assert 'with dtype "bfloat16", not "float32"' in run("--dtype", "float32").stderr
    assert run().returncode == 0 and batch.rows()[1]["text"] == "4, 5, 6"


def test_an_output_does_not_resume_with_an_edited_plugin(batch, tmp_path):
    plugin = tmp_path / "plugin.py"
    source = "import engine\nengine.register_rule('first')(lambda block: block.masked[:{}])\n"
    plugin.write_text(source.format(1))
    batch.numbered(1)
    assert batch.run("--plugin", plugin).returncode == 0
    batch.numbered(2)
    plugin.write_text(source.format(16))
    assert "was written with plugin" in batch.run("--plugin", plugin).stderr
    assert batch.lines() == 1
    plugin.write_text(source.format(1))
    assert batch.run("--plugin", plugin).returncode == 0
    batch.assert_complete(2)


def test_a_broken_run_ends_with_the_rows_of_an_unbroken_one(batch):
    batch.numbered(300)
    assert batch.run().returncode == 0
    batch.assert_complete(300)
    unbroken = batch.rows()
    assert len({row["params"]["seed"] for row in unbroken}) == 300

    batch.output.write_bytes(batch.output.read_bytes()[:40])  # torn in its first line
    with batch.under_way():
        pass
    with batch.under_way() as process:
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 130
        assert b"resumes" in (said := process.stderr.read()) and b"Traceback" not in said
    room = batch.output.stat().st_size + 5000
    full = batch.run(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert full.returncode == 1 and "cannot write" in full.stderr and batch.lines() < 300
    assert batch.run().returncode == 0
    assert batch.rows() == unbroken


def test_a_second_run_is_refused_and_a_dead_worker_costs_no_row(batch):
    batch.numbered(150)
    with batch.under_way() as process:
        children = psutil.Process(process.pid).children()
        (worker,) = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        worker.suspend()
        second = batch.run()
        worker.kill()
        assert second.returncode == 2 and "another batch is writing" in second.stderr
        assert process.wait(60) == 0 and b"was killed" in process.stderr.read()
    batch.assert_complete(150)


def test_what_is_not_this_batchs_output_is_left_as_it_is(batch):
    def refused(why, *flags):
        before = batch.output.read_bytes()
        result = batch.run(*flags)
        assert result.returncode in (1, 2) and why in result.stderr
        assert batch.output.read_bytes() == before

    batch.numbered(3)
    batch.run()
    good = batch.output.read_text() + '{"row": 4, "li'
    batch.output.write_text(good)
    refused('defaults {}, not {"top_k": 4}', "--top-k", "4")
    batch.output.write_text(good.replace('"version": 1', '"version": 2'))
    refused("Upgrade")
    batch.output.write_text(good.replace('"row": 2', '"row": 1'))
    refused("line 2 of")
    batch.output.write_text(good)
    batch.write({"prompt": "prompt 0"}, {"prompt": "another"}, {"prompt": "prompt 2"})
    refused("another input's output: its row 2")
    batch.output.write_text("my notes")
    refused("no batch's output")
    batch.output.unlink()
    batch.output.symlink_to(batch.input)
    refused("the input itself")


def test_a_mended_row_runs_again_and_the_advice_on_encodings_works(batch):
    batch.input.write_bytes(b'{"promt": "a"}\n{"prompt": "b"}\n{"prompt": "caf\xe9"}\n')
    assert "--encoding cp1252" in batch.run().stderr
    kept = batch.output.read_text().splitlines()[1]
    assert batch.run("--encoding", "cp1252").returncode == 3
    batch.input.write_bytes(batch.input.read_bytes().replace(b"promt", b"prompt"))
    assert batch.run("--encoding", "cp1252").returncode == 0
    assert [row["text"][20:-1] for row in batch.rows()] == ["a", "b", "café"]
    assert batch.output.read_text().splitlines()[1] == kept and "batch" in batch.rows()[0]


def test_a_retry_that_is_killed_loses_nothing(batch):
    def failures():
        return sum("error" in row for row in batch.rows())

    batch.numbered(400)
    assert batch.run("--mock-delay", "1", "--timeout", "0.001").returncode == 3
    assert batch.run().returncode == 3 and failures() == 400
    batch.output.chmod(0o600)
    command = batch.command("--retry-errors", *SLOW)
    with subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: failures() < 400)
        process.send_signal(signal.SIGSTOP)
        assert "another batch is writing" in batch.run().stderr
        process.kill()
    assert batch.lines() == 400 and 0 < failures() < 400
    assert batch.run("--retry-errors").returncode == 0
    batch.assert_complete(400)
    assert batch.output.stat().st_mode & 0o777 == 0o600 and len(os.listdir(batch.input.parent)) == 2


def test_a_server_can_run_the_rows_and_may_go_away(batch):
    def command(server):
        flags = ("--url", server.url, "--max-tokens", "32", "--system", "Be brief.")
        return [*RUN, "batch", batch.input, "-o", batch.output, *flags]

    def run(server, key="secret"):
        options = {"env": environment(UNMASK_API_KEY=key), "capture_output": True, "text": True}
        return subprocess.run(command(server), **options)

    batch.numbered(120)
    flags = ("--mock", "--api-key", "secret", "--max-queue", 24)
    with Server(*flags, *SLOW) as server:
        refused = run(server, "wrong")
        assert "API key" in refused.stderr and refused.returncode == 1 and not batch.lines()
        options = {"env": environment(UNMASK_API_KEY="secret"), "stderr": subprocess.PIPE}
        with subprocess.Popen(command(server), **options) as process:
            wait_for(batch.lines)
            server.worker().kill()
            wait_for(lambda: batch.lines() > 40)
            os.killpg(server.process.pid, signal.SIGKILL)
            assert process.wait(60) == 1 and b"resumes" in process.stderr.read()
    with Server(*flags) as server:
        assert run(server).returncode == 0
    batch.assert_complete(120)
    first = batch.rows()[0]
    assert (first["params"]["max_tokens"], first["usage"]["prompt_tokens"]) == (32, 6)


def test_piped_input_with_no_room_gets_one_line(batch):
    done = subprocess.run(
        [*RUN, "batch", "-", "-o", batch.output, "--mock"],
        input="a prompt\n" * 500,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "TMPDIR" in done.stderr


def test_rows_behind_a_slow_one_run_on_but_only_so_far(monkeypatch):
    monkeypatch.setattr(feeder, "WINDOW", 20)
    rows = iter([Row(1, LONG | {"max_tokens": 256}), *[Row(2, {"prompt": "x"})] * 99])
    with LLMEngine(is_mock=True, mock_delay=0.002, max_batch=4) as engine:
        with closing(running.results(engine, enumerate(rows, 1), RowDefaults())) as results:
            assert next(results)[1].line == 1
            assert not engine.has_requests()
    assert len(list(rows)) == 80


def test_a_row_that_kills_the_worker_fails_alone(monkeypatch):
    monkeypatch.setattr(feeder, "_TRIES", 1)
    rows = [Row(1, LONG | {"max_tokens": 128}), Row(2, LONG | {"prompt": "poison"})]
    with LLMEngine(is_mock=True, mock_delay=0.005) as engine:
        submit = engine.submit_request

        def submit_and_die(request_id, params):
            request = submit(request_id, params)
            if params.prompt == "poison":
                wait_for(lambda: request.status == "running" and not engine.stats()["waiting"])
                os.kill(engine.health()["worker_pid"], signal.SIGKILL)
            return request

        monkeypatch.setattr(engine, "submit_request", submit_and_die)
        (*_, innocent), (*_, guilty) = running.results(engine, enumerate(rows, 1), RowDefaults())
    assert innocent["finish_reason"] == "length" and guilty["error"]["code"] == "worker_lost"
