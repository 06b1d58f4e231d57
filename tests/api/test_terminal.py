"""`unmask generate` and `unmask chat` work in pipes and at a terminal."""

import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from rich.console import Console

from api.cli.canvas import MASK, Canvas
from tests.support.fixtures import ROOT, variant
from tests.support.server import RUN, Server, environment, wait_for

HOSTILE = "[red]a[/b] \x1b]0;title\x07"
ENDLESS = ("--ignore-eos", "--max-tokens", "3000")


@pytest.fixture(scope="module")
def slow():
    with Server("--mock", "--mock-delay", "0.02", "--api-key", "secret") as server:
        yield server


def unmask(*words, stdin="", **variables):
    return subprocess.run(
        [*RUN, *words],
        input=stdin,
        env=environment(**variables),
        capture_output=True,
        encoding="utf-8",
        timeout=60,
    )


class Terminal:
    def __init__(self, process, descriptor):
        self.process = process
        self._descriptor = descriptor
        self.shown = b""
        self._read_to = 0

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def expect(self, text):
        def appeared():
            if select.select([self._descriptor], [], [], 0)[0]:
                self.shown += os.read(self._descriptor, 2**16)
            return self.shown.find(text.encode(), self._read_to) + 1

        self._read_to = wait_for(appeared, 30)


@contextmanager
def terminal(*words):
    ours, theirs = pty.openpty()
    variables = environment(TERM="xterm", UNMASK_API_KEY="secret", PYTHONUTF8="1")
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*RUN, *words], env=variables, **streams) as process:
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_the_command_line_imports_nothing_heavy():
    code = (
        "import sys; sys.modules.update(flask=None, rich=None, torch=None)\n"
        "from api.cli import main; main(['generate', '--help'])"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "--entropy-bound" in result.stdout


def test_the_version_and_the_commands_are_listed(mock):
    assert unmask("--version").stdout == f"unmask {mock.health()['version']}\n"
    listed = re.findall(r"^    (\w+)", unmask("--help").stdout, re.MULTILINE)
    assert listed == "serve ps chat generate batch bench pull list quantize proposer".split()


def test_reasoning_goes_to_standard_error():
    result = unmask(
        "generate", "a", "--mock", "--chat-template-kwargs", '{"enable_thinking": true}'
    )
    assert (result.stdout, result.stderr) == ("Mock response for: 'a'\n", "Mock reasoning.\n")


def test_a_notice_is_printed_once_though_the_worker_starts_again(tmp_path):
    model = variant(tmp_path, "random-llada2", "unnamed")
    with Server("--model", model, "--device", "cpu") as server:
        server.worker().kill()
        wait_for(lambda: server.log.count("is ready") == 2)
        assert server.log.count("2.0 is assumed") == 1
    flags = ("--model", "demo-causal", "--self-speculation", "4", "--max-tokens", "1")
    assert unmask("generate", "a", *flags).stderr.count("--self-speculation does not apply") == 1


def test_a_pipe_gets_the_answer_exactly_and_nothing_else():
    result = unmask("generate", "Say", "-", "--mock", stdin=f"é {HOSTILE}\n", LC_ALL="C")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"Mock response for: 'Say é {HOSTILE}'\n"


def test_decoding_flags_reach_the_server(mock):
    flags = ("--stop", ", b", "--stop", "z", "--top-k", "3", "--json")
    reply = json.loads(unmask("generate", "--url", f"{mock.url}/v1", *flags, stdin="a, b").stdout)
    assert reply["text"] == "Mock response for: 'a"
    assert (reply["params"]["stop"], reply["params"]["top_k"]) == ([", b", "z"], 3)


def test_failures_name_their_cause(slow):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        absent = f"http://127.0.0.1:{unused.getsockname()[1]}"
        keyed = ("--url", slow.url, "--api-key", "secret")
        for flags, status, cause in [
            (("--url", absent), 1, f"no answer from {absent}"),
            (("--url", slow.url), 2, "UNMASK_API_KEY"),
            ((*keyed, "--threshold", "1", "--factor", "1"), 2, "not both"),
            (("--mock", "--top-p", "2"), 2, "--top-p must be"),
        ]:
            result = unmask("generate", "hi", *flags)
            assert (result.returncode, result.stdout) == (status, "")
            assert cause in result.stderr and result.stderr.count("\n") == 1


def test_a_closed_pipe_ends_the_request_quietly(slow):
    aborted = slow.log.count(": abort")
    command = [*RUN, "generate", "word " * 1000, "--url", slow.url, "--api-key", "secret"]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.read(4) == b"Mock"
        process.stdout.close()
        assert (process.wait(30), process.stderr.read()) == (141, b"")
    wait_for(lambda: slow.log.count(": abort") > aborted)


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_models_text_cannot_drive_the_terminal(command, mock):
    words = ["generate", HOSTILE] if command == "generate" else ["chat"]
    ours, theirs = pty.openpty()
    subprocess.run(
        [*RUN, *words, "--url", mock.url],
        input=HOSTILE.encode(),
        stdout=theirs,
        env=environment(TERM="xterm"),
        check=True,
    )
    shown = os.read(ours, 2**16)
    os.close(ours)
    os.close(theirs)
    assert rb"[red]a[/b] \x1b]0;title\x07" in shown and b"\x1b]" not in shown


def test_chat_remembers_until_it_is_cleared():
    # Each turn takes over a third of the mock's context, twice: as question and as answer.
    turn = "word " * 1400 + "\n"
    flags = ("chat", "--mock", "--block-length", "512", "--steps", "1")
    assert unmask(*flags, stdin=f"{turn}/clear\n{turn}").stdout.count("Mock response") == 2
    full = unmask(*flags, stdin=turn * 2)
    assert full.stdout.count("Mock response") == 1
    assert full.returncode == 2 and "leaves no room" in full.stderr


def test_ctrl_c_stops_the_answer_and_not_the_chat(slow):
    aborted = slow.log.count(": abort")
    with terminal("chat", "--url", slow.url, *ENDLESS) as chat:
        for count in (1, 2):
            chat.expect("> ")
            chat.type("hello\n")
            chat.expect("response")
            chat.expect(MASK)
            chat.process.send_signal(signal.SIGINT)
            chat.expect("Stopped.")
            wait_for(lambda count=count: slow.log.count(": abort") == aborted + count)
        chat.expect("> ")
        chat.type("/exit\n")
        assert chat.process.wait(30) == 0


def test_a_canvas_taller_than_the_screen_shows_its_end():
    canvas = Canvas()
    screen = Console(width=20, height=5)
    canvas.tokens = [{"text": f"{n}\n", "confidence": 1.0, "step": n} for n in range(9)]
    canvas.tokens.append({"text": None, "confidence": None, "step": None})
    with screen.capture() as capture:
        screen.print(canvas)
    assert capture.get().split() == ["7", "8", MASK]
