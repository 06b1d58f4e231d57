"""Starting and stopping: the command line, gunicorn, signals and Python scripts."""

import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from engine import EngineUnavailable, InvalidRequest, LLMEngine, SamplingParams
from tests.support.fixtures import ROOT
from tests.support.server import (
    GUNICORN,
    LONG,
    RUN,
    Server,
    environment,
    has_torch,
    is_gone,
    plant_modules,
    wait_for,
)

APP = "api:create_app()"


def run(*command, cwd=ROOT, **variables):
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_only_a_real_models_worker_holds_torch(demo, mock):
    demo.generate(prompt="with <|eot_id|> in it")
    assert [p.pid for p in demo.family() if has_torch(p)] == [demo.health()["worker_pid"]]
    assert not any(map(has_torch, mock.family()))


def test_the_mock_needs_only_the_packages_that_the_docs_install(tmp_path):
    listed = re.search("pip install (flask .*)", (ROOT / "docs" / "api.md").read_text())[1].split()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = [requirement.partition(">")[0] for requirement in project["dependencies"]]
    others = {name.replace("-", "_") for name in {*required} - {*listed}}
    absent = [
        module
        for module, packages in importlib.metadata.packages_distributions().items()
        if others & {package.lower().replace("-", "_") for package in packages}
    ]
    assert {"torch", "psutil"} <= {*absent}
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules |= dict.fromkeys({absent})"
    )
    with Server("--mock", env={"PYTHONPATH": f"{tmp_path}:{ROOT}"}) as server:
        assert server.generate(prompt="hi")["text"] == "Mock response for: 'hi'"
        assert server.generate(prompt="hi", json_schema={"const": 7})["text"] == "7"
        assert "Traceback" not in server.log


def test_a_script_with_no_guard_runs_beside_a_model_py_of_its_own(tmp_path):
    (tmp_path / "model.py").write_text("NAME = 'mine'")
    example = (ROOT / "docs" / "python.md").read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "script.py").write_text(f"import model\nprint(model.NAME)\n{example}")
    result = run(sys.executable, "script.py", cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert (result.stdout, result.returncode) == ("mine\n3, 4, 5, 6, 7, 8, 9\n", 0), result.stderr


def test_no_child_imports_from_the_working_folder(tmp_path):
    trap = plant_modules(tmp_path, "signal", "re", "socket", "numpy", "model")
    result = run(*RUN, "generate", "--mock", "hi", cwd=tmp_path)
    assert result.returncode == 0 and result.stdout and not trap.exists(), result.stderr


def test_nor_does_one_whose_parent_has_that_folder_on_its_path(tmp_path):
    """Only the worker needs these modules."""
    trap = plant_modules(tmp_path, "torch", "sympy")
    code = """
import engine
with engine.LLMEngine("demo", device="cpu") as llm:
    asked = engine.SamplingParams(prompt="Count from 3 to 9.", regex="3, 4")
    print(llm.generate([asked])[0].text)
"""
    result = run(sys.executable, "-c", code, cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert result.stdout == "3, 4\n" and not trap.exists(), result.stderr


def test_a_script_that_forgets_to_stop_still_exits_cleanly():
    code = "import engine; e = engine.LLMEngine(is_mock=True); e.start(); e.ready_event.wait()"
    code += "; print(e.health()['worker_pid'])"
    result = run(sys.executable, "-c", code)
    assert (result.returncode, result.stderr) == (0, "") and not psutil.pid_exists(
        int(result.stdout)
    )


def test_entering_raises_if_the_load_fails_and_a_stopped_engine_can_start_again():
    with pytest.raises(EngineUnavailable, match="does not exist"), LLMEngine("./nowhere"):
        pass
    engine = LLMEngine(is_mock=True)
    for _ in range(2):
        with pytest.raises(EngineUnavailable, match="stopped"):
            engine.submit_request("a", SamplingParams(prompt="hi"))
        with engine:
            assert engine.submit_request("a", SamplingParams(prompt="hi")).result().id == "a"
    with pytest.raises(InvalidRequest, match="dtype"):
        LLMEngine(dtype="float64")


def test_stopping_a_frozen_worker_is_forced_and_ends_its_requests():
    with LLMEngine(is_mock=True) as engine:
        worker = psutil.Process(engine.health()["worker_pid"])
        worker.suspend()
        request = engine.submit_request(None, SamplingParams(prompt="hi"))
    assert is_gone(worker) and not engine.ready_event.is_set()
    with pytest.raises(EngineUnavailable, match="shut down"):
        request.result()


@pytest.mark.parametrize("state", ["idle", "decoding", "loading"])
@pytest.mark.parametrize("how", ["ctrl-c", "sigterm", "kill the master", "kill the parent"])
def test_no_process_is_left_behind(how, state):
    flags = ["--model", "demo"] if state == "loading" else ["--mock", "--mock-delay", 600]
    drain = 0.5 if how == "sigterm" else 600
    with Server(*flags, "--drain-timeout", drain, ready=state != "loading") as server:
        wait_for(lambda: len(server.family()) == 4)  # with multiprocessing's resource tracker
        master, parent, *_ = family = server.family()
        with server.send_only(LONG | {"request_id": "a"} if state == "decoding" else {}):
            if state == "decoding":
                server.await_status("a", "running")
            if how == "ctrl-c":
                os.killpg(master.pid, signal.SIGINT)
            elif how == "sigterm":
                master.terminate()
            elif how == "kill the master":
                master.kill()
            else:
                parent.kill()
                family.remove(master)  # which starts another parent
            wait_for(lambda: all(map(is_gone, family)), 20)
        if how in ("ctrl-c", "sigterm"):
            assert server.process.wait() == 0
            assert "Traceback" not in server.log and "leaked" not in server.log


def test_sigterm_to_the_whole_group_lets_a_running_request_finish(threads):
    with Server("--mock", "--mock-delay", 0.01) as server:
        pending = threads.submit(server.generate, prompt="hi", ignore_eos=True, request_id="a")
        server.await_status("a", "running")
        os.killpg(server.process.pid, signal.SIGTERM)
        assert pending.result()["nfe"] == 128
        assert server.process.wait(30) == 0


def test_a_port_in_use_gets_one_line(mock):
    result = run(*RUN, "--port", mock.port)
    assert result.returncode == 1 and result.stdout == ""
    assert (
        result.stderr
        == f"unmask: port {mock.port} on 127.0.0.1 is already in use. Choose another with --port\n"
    )


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (["--port", "eighty"], {}, "--port must be a whole number"),
        (["serve", "--device", "gpu"], {}, "--device must be auto, cpu"),
        ([], {"UNMASK_TIMEOUT": "0"}, "UNMASK_TIMEOUT must be a number above 0"),
        (
            ["--default-params", "{temperature: 1}"],
            {},
            "--default-params: it must be a JSON object",
        ),
        (["--default-params", '{"treshold": 1}'], {}, "did you mean threshold?"),
        (["--api-key", ""], {}, "--api-key must be"),
    ],
)
def test_a_bad_flag_or_variable_is_named_in_one_line(flags, variables, words):
    result = run(*RUN, *flags, **variables)
    assert result.returncode == 2 and words in result.stderr and result.stderr.count("\n") == 1


def test_plain_gunicorn_serves_a_request_that_outlasts_its_timeout():
    env = {"UNMASK_MOCK": "1", "UNMASK_MOCK_DELAY": "0.04"}
    with Server("--timeout", 3, APP, command=GUNICORN, env=env) as server:
        assert server.generate(prompt="hi", ignore_eos=True)["timings"]["generate_s"] > 5
        assert "WORKER TIMEOUT" not in server.log


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--preload"], "--preload"), (["--workers", 2], "--workers"), (["-c", "empty"], "a sync")],
)
def test_gunicorn_set_ups_that_cannot_work_are_refused_by_name(flags, words, tmp_path):
    Path(empty := tmp_path / "empty.py").write_text("control_socket_disable = True")
    flags = [empty if flag == "empty" else flag for flag in flags]
    result = run(*GUNICORN, "--bind", "127.0.0.1:0", *flags, APP, UNMASK_MOCK="1")
    assert result.returncode != 0 and words in result.stderr
