"""All that was released still works. Additions pass; whatever is gone or has changed fails.

`fixtures/released` was recorded from the first release. A null there stands for any value.
"""

import inspect
import json
import re
import subprocess
from contextlib import suppress

import pytest

import api
import engine
from api.cli import main
from tests.support.fixtures import FIXTURES
from tests.support.server import RUN, Server, environment

FOLDER = FIXTURES / "released"
RELEASED = json.loads((FOLDER / "surface.json").read_text())
EXACT = ("--device", "cpu", "--dtype", "float32")
# Self-speculation follows the machine's timing, and would change each reply's `nfe`.
SERVERS = {
    "demo": ("--model", "demo", "--self-speculation", "off"),
    "causal": ("--model", "demo-causal"),
    "drafted": ("--model", "demo-causal", "--draft", "demo", "--draft-length", 7),
    "llada2": ("--model", FIXTURES / "random-llada2", "--self-speculation", "off"),
    "mock": ("--mock", "--self-speculation", "off"),
}


def losses(old, new, where=""):
    """List what `old` has that is gone from `new`, or differs there."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{where}/{key} is gone" for key in old if key not in new]
        kept = (key for key in old if key in new)
        return gone + [
            loss for key in kept for loss in losses(old[key], new[key], f"{where}/{key}")
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return losses(dict(enumerate(old)), dict(enumerate(new)), where)
    expected = pytest.approx(old, rel=1e-3, abs=1e-3) if isinstance(old, float) else old
    return [] if old is None or new == expected else [f"{where} was {old!r}, and is {new!r}"]


def test_a_loss_is_found_and_an_addition_is_not():
    old = {"gone": None, "any": None, "list": [1, 0.5], "short": [1]}
    new = {"any": 7, "list": [2, 0.5001], "short": [], "added": 1}
    assert [loss.split()[0] for loss in losses(old, new)] == ["/gone", "/list/0", "/short"]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = re.findall(r"^ +(?:-\w(?: \w+)?, )?(--[a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    assert losses(RELEASED["flags"][command], dict.fromkeys(flags)) == []


def test_python_names_and_their_arguments():
    names = {}
    for module in (engine, api):
        for name in module.__all__:
            value = getattr(module, name)
            for member, thing in [("", value), *inspect.getmembers(value)]:
                names[f"{name}.{member}"] = {}
                with suppress(TypeError, ValueError):  # it is not callable
                    names[f"{name}.{member}"] = dict(inspect.signature(thing).parameters)
    assert losses(RELEASED["python"], names) == []


def test_routes_and_metrics(mock):
    assert losses(RELEASED["routes"], mock.call("GET", "/openapi.json").json()["paths"]) == []
    mock.generate(prompt="Some metrics appear only after a request.")
    metrics = re.findall(r"^# TYPE (\w+)", mock.call("GET", "/metrics").text, re.MULTILINE)
    assert losses(RELEASED["metrics"], dict.fromkeys(metrics)) == []


@pytest.mark.parametrize("name", sorted({call.split()[0] for call in RELEASED["replies"]}))
def test_replies(name):
    old = {call: reply for call, reply in RELEASED["replies"].items() if call.split()[0] == name}
    new = {}
    with Server(*SERVERS[name], *EXACT) as server:
        for call in old:
            _, _, path, body = call.split(" ", 3)
            body = json.loads(body)
            response = server.call("POST" if body else "GET", path, json=body)
            new[call] = [response.status_code, response.json()]
    assert losses(old, new) == []


def test_a_batch_output_that_was_cut_off_mid_line_resumes(tmp_path):
    lines = (FOLDER / "batch-1.jsonl").read_text().splitlines(keepends=True)
    output = tmp_path / "answers.jsonl"
    output.write_text("".join(lines[:3]) + lines[3][:25])
    command = [*RUN, "batch", FOLDER / "batch-1.csv", "-o", output, "--model", "demo", *EXACT]
    done = subprocess.run(command, env=environment(), capture_output=True, timeout=120)
    resumed = output.read_text().splitlines(keepends=True)
    assert resumed[:3] == lines[:3]
    rows = [{"text": None} | json.loads(line) for line in resumed]  # a failed row has no text
    assert losses(RELEASED["batch"], {"status": done.returncode, "rows": rows}) == [], done.stderr
