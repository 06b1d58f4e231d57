"""Several models on one port: loading on demand, eviction, idleness, and telling them apart."""

import math
import threading

import ollama
import psutil
import pytest

from api.cli import main
from api.http.keep_alive import KEEP_ALIVE
from engine import EngineUnavailable, LLMEngine
from tests.support.fixtures import RANDOM_LLADA
from tests.support.server import LONG, Server, ask, has_torch, is_gone, wait_for

HI = {"prompt": "hi"}
CHAT = {"messages": [{"role": "user", "content": "hi"}]}
# Any two of a, b and c fit. `whole` fits alone, and `huge` never does.
MODELS = """
[a]
[b]
default-params = { max_tokens = 2, block_length = 2 }
["org/c:1.5"]
[whole]
mock_size = 100
[huge]
mock-size = 101
"""
C = "org/c:1.5"
SEES_NO_MEMORY_BESIDE_ANOTHER_WORKER = """
import psutil, engine
from model.runtime import hardware
engine.register_rule("first")(lambda block: block.masked[:1])

def free_bytes(device):
    children = psutil.Process().parent().children()
    workers = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
    return 0 if len(workers) > 1 else 2**30

hardware.free_bytes = free_bytes
"""
FREEZES_ONCE = """
import os, pathlib, signal, engine
engine.register_rule("first")(lambda block: block.masked[:1])
if (flag := pathlib.Path(__file__).with_name("freeze")).exists():
    flag.unlink()
    os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    file = tmp_path_factory.mktemp("models") / "models.toml"
    file.write_text(MODELS)
    flags = ("--mock", "--mock-size", 40, "--mock-delay", 0.005, "--evict-after", 0.3)
    with Server("--models", file, *flags) as server:
        yield server


@pytest.fixture
def server(shared):
    """Only a and b are loaded, and a is the less recently used."""
    for name in (C, "whole"):
        shared.post({"model": name}, "/models/unload")
    for name in "ab":
        shared.generate(**HI, model=name)
    return shared


def states(server):
    return {
        model["id"]: model["state"] for model in server.call("GET", "/v1/models").json()["data"]
    }


def health_of(server, name):
    return server.call("GET", "/health", params={"model": name}).json()


def pid_of(server, name):
    return health_of(server, name)["worker_pid"]


def occupy(server, name):
    """Start a request that runs until its connection is closed."""
    connection = server.send_only(
        LONG | {"model": name, "request_id": f"on-{name}", "max_tokens": 4064}
    )
    server.await_status(f"on-{name}", "running")
    return connection


def test_only_the_first_model_loads_at_the_start(shared):
    assert states(shared) == {"a": "loaded"} | dict.fromkeys(["b", C, "whole", "huge"], "unloaded")
    assert shared.generate(**HI)["model"] == "a"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", HI),
        ("/infill", {"parts": ["a", {"tokens": 1}]}),
        ("/score", HI | {"continuations": ["a"], "samples": 1}),
        ("/v1/chat/completions", CHAT),
        ("/v1/completions", HI),
        ("/v1/responses", {"input": "hi"}),
        ("/v1/messages", CHAT | {"max_tokens": 8}),
        ("/api/chat", CHAT | {"stream": False}),
        ("/api/generate", HI | {"stream": False}),
        ("/models/load", {}),
        ("/api/show", {}),
        ("/v1/messages/count_tokens", CHAT),
        ("/tokenize", HI),
        ("/detokenize", {"tokens": [1]}),
    ],
)
def test_every_route_picks_its_model_and_lists_them_for_an_unknown_name(shared, path, body):
    response = shared.post(body | {"model": "b"}, path)
    assert response.status_code == 200 and response.json().get("model", "b") == "b"
    response = shared.post(body | {"model": "demo"}, path)
    assert response.status_code == 404 and f"a, b, {C}, whole, huge" in response.text


def test_a_model_has_the_flags_of_its_table(server):
    assert server.generate(**HI, model="b:latest", open_ended=True)["text"] == "Mock response"
    assert server.generate(**HI, model="a", open_ended=True)["text"] == "Mock response for: 'hi'"
    assert health_of(server, "b")["defaults"]["max_tokens"] == 2


def test_the_least_recently_used_model_makes_room(server):
    evicted = psutil.Process(pid_of(server, "b"))
    kept = pid_of(server, "a")
    server.generate(**HI, model="a")
    assert server.generate(**HI, model=C)["model"] == C
    assert is_gone(evicted) and pid_of(server, "a") == kept
    assert health_of(server, "b")["status"] == "ok" and states(server)["b"] == "unloaded"


def test_an_idle_model_leaves_before_a_busy_one(server):
    with occupy(server, "a"):
        server.generate(**HI, model="b")
        server.generate(**HI, model=C)
        assert server.status_of("on-a") == "running" and states(server)["b"] == "unloaded"


def test_a_busy_model_drains_and_its_later_requests_wait(server, threads):
    with occupy(server, "a"):
        starving = threads.submit(server.generate, **HI, model="whole")
        wait_for(lambda: states(server)["a"] == "draining")
        later = threads.submit(server.generate, **HI, model="a", request_id="later")
        aborted = threads.submit(server.post, HI | {"model": "a", "request_id": "aborted"})
        server.await_status("later", "waiting")
        server.await_status("aborted", "waiting")
        assert server.call("DELETE", "/requests/aborted").json()["status"] == "cancelled"
        assert aborted.result().json()["error"]["code"] == "aborted"
        assert server.status_of("on-a") == "running" and not starving.done()
    assert (starving.result()["model"], later.result()["model"]) == ("whole", "a")


def test_a_model_stays_if_the_request_that_it_drains_for_is_gone(server):
    pid = pid_of(server, "a")
    with occupy(server, "a"):
        with server.send_only(HI | {"model": "whole"}):
            wait_for(lambda: states(server)["a"] == "draining")
        assert server.generate(**HI, model="a") and pid_of(server, "a") == pid


def test_no_model_starves_behind_one_that_is_never_idle(server, threads):
    is_over = threading.Event()

    def keep_busy():
        while not is_over.is_set():
            assert server.generate(**HI, model="a", max_tokens=32, ignore_eos=True)["nfe"] == 32

    busy = [threads.submit(keep_busy) for _ in range(3)]
    try:
        assert server.generate(**HI, model="whole")["model"] == "whole"
    finally:
        is_over.set()
    assert [client.result() for client in busy] == [None] * 3


def test_a_failure_or_a_crash_does_not_touch_the_others(server):
    pid = pid_of(server, "b")
    response = server.post(HI | {"model": "huge"})
    assert response.status_code == 503 and "not enough memory" in response.text
    assert server.call("GET", "/health?model=huge").status_code == 503
    with occupy(server, "b"):
        psutil.Process(pid_of(server, "a")).kill()
        wait_for(lambda: server.metric("unmask_worker_restarts_total", model="a") == 1)
        assert server.call("GET", "/health").status_code == 200
        assert server.generate(**HI, model="a")["model"] == "a"
        assert server.status_of("on-b") == "running" and pid_of(server, "b") == pid


def test_an_unload_waits_for_the_running_request(server, threads):
    worker = psutil.Process(pid_of(server, "a"))
    with occupy(server, "a"):
        unloading = threads.submit(server.post, {"model": "a"}, "/models/unload")
        wait_for(lambda: states(server)["a"] == "draining")
        assert server.status_of("on-a") == "running" and not unloading.done()
    assert unloading.result().json() == {"success": True, "model": "a"} and is_gone(worker)


def test_keep_alive(server):
    with ollama.Client(server.url) as client:
        assert client.generate("b", keep_alive=0).done_reason == "unload"
        assert [model.model for model in client.ps().models] == ["a:latest"]
        assert client.chat("b", keep_alive="1h").done_reason == "load"
        assert 3000 < server.call("GET", "/v1/models/b").json()["unloads_in"] <= 3600
        assert client.generate("b", "hi", keep_alive="50ms").response
        wait_for(lambda: states(server)["b"] == "unloaded")


def test_durations_are_read_as_ollama_writes_them():
    values = [0, "0", 1.5, "1h2m3.5s", "250ms", -1, "-1m"]
    seconds = [KEEP_ALIVE.check("keep_alive", value) for value in values]
    assert seconds == [0, 0, 1.5, 3723.5, 0.25, math.inf, math.inf]


def test_health_metrics_logs_and_ps_tell_the_models_apart(server, capsys):
    def served(name):
        return server.metric("unmask_requests_total", model=name, outcome="stop")

    before = served("a"), served(C)
    server.generate(**HI, model="a", request_id="told-apart")
    assert (served("a"), served(C)) == (before[0] + 1, before[1])
    assert [server.metric("unmask_model_loaded", model=name) for name in ("b", C)] == [1, 0]
    assert "[a] request told-apart" in server.log
    assert {m["model"]: m["state"] for m in server.health()["models"]} == states(server)
    main(["ps", "--url", server.url])
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert rows[:4] == [["NAME", "STATE"], ["a", "loaded"], ["b", "loaded"], [C, "unloaded"]]


def test_a_command_chooses_its_model_on_a_server(server, capsys):
    server.post({"model": "b"}, "/models/unload")
    main(["generate", "--url", server.url, "--model", "b", "hi"])
    printed = capsys.readouterr()
    assert printed.out == "Mock response\n" and "--model" not in printed.err


def test_one_idle_model_holds_no_process_and_is_still_ready():
    with Server("--model", RANDOM_LLADA, "--device", "cpu", "--idle-timeout", 0.5) as server:
        first = server.generate(**HI, max_tokens=32)
        loaded = server.health()
        wait_for(lambda: states(server) == {str(RANDOM_LLADA): "unloaded"})
        assert not any(map(has_torch, server.family()))
        response = server.call("GET", "/health")
        assert response.status_code == 200 and server.metric("unmask_ready") == 1
        assert response.json() == loaded | {"model_loaded": False, "worker_pid": None}
        assert server.post(HI, "/tokenize").json()["count"] and not server.health()["model_loaded"]
        again = server.generate(**HI, max_tokens=32, model="any")
        assert again["full_token_ids"] == first["full_token_ids"]
        assert server.metric("unmask_worker_restarts_total") == 0


def test_a_real_model_is_planned_again_in_the_same_process_once_there_is_room(tmp_path):
    (tmp_path / "crowded.py").write_text(SEES_NO_MEMORY_BESIDE_ANOTHER_WORKER)
    (tmp_path / "models.toml").write_text(
        "[echo]\nmock = true\n[counter]\nmodel = 'demo'\nplugin = ['crowded.py']"
    )
    with Server("--models", tmp_path / "models.toml", "--device", "cpu") as server:
        reply = server.generate(prompt="Count from 3 to 5.", model="counter")
        assert (reply["model"], reply["text"]) == ("counter", "3, 4, 5")
        assert states(server) == {"echo": "unloaded", "counter": "loaded"}
        assert "cannot load" not in server.log


def test_a_load_that_freezes_is_given_up_and_tried_again(tmp_path):
    plugin = tmp_path / "freezing.py"
    plugin.write_text(FREEZES_ONCE)
    with LLMEngine(is_mock=True, plugin=plugin, stall_timeout=0.3) as engine:
        engine.unload()
        (tmp_path / "freeze").touch()
        with pytest.raises(EngineUnavailable, match="no progress"):
            ask(engine, prompt="hi")
        assert engine.health()["status"] == "failed"
        wait_for(engine.ready_event.is_set)
        assert ask(engine, prompt="hi").text == "Mock response for: 'hi'"


def test_an_engine_in_python_unloads_and_comes_back():
    with LLMEngine(is_mock=True, idle_timeout=0.1) as engine:
        wait_for(lambda: not engine.health()["model_loaded"])
        assert engine.ready_event.is_set()
        assert ask(engine, prompt="hi").text == "Mock response for: 'hi'"


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("[a]\nquantise = 'int4'", [], "Did you mean quantize?"),
        ("[a]\ndtype = 'float64'", [], "dtype must be one of"),
        ("[qwen2.5]", [], 'Quote a name that has a dot: ["qwen2.5"]'),
        ("model = 'demo'", [], "must be under its model's name"),
        ("[a", [], "cannot read"),
        ("", [], "names no model"),
        ("[a]\n[b]", ["--replicas", "2"], "--replicas serves one model"),
        ("[a]", ["--replicas", "2", "--idle-timeout", "5"], "Leave out --idle-timeout"),
        ("[a]", ["--model", "b", "--model", "b"], "--model b is given twice"),
    ],
)
def test_a_bad_set_of_models_is_refused_in_one_line(text, flags, words, tmp_path, capsys):
    (tmp_path / "models.toml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "--models", str(tmp_path / "models.toml"), *flags])
    error = capsys.readouterr().err
    assert words in error and error.count("\n") == 1
