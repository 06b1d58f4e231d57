"""Replicas on a Ray cluster, which is on loopback alone."""

import importlib.util
import ipaddress
import os
import signal
import subprocess
import sys

import psutil
import pytest

from engine import EngineError
from engine.frontend.replicas.cluster import replica_resources
from tests.support.cluster import two_nodes
from tests.support.fixtures import ROOT
from tests.support.server import Server, environment, is_gone, plant_modules, wait_for

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
ENDLESS = {
    "prompt": "Repeat: tea",
    "max_tokens": 4000,
    "block_length": 4000,
    "ignore_eos": True,
    "cache": "none",
}


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    trap = plant_modules(folder, "torch", "tokenizers", "jinja2")
    with two_nodes() as address:
        flags = ("--replicas", 2, "--ray-address", address, "--max-batch", 8, "--device", "cpu")
        on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with Server("--model", "demo", *flags, env=on_loopback, cwd=folder) as server:
            assert not trap.exists()  # no replica imports from the working folder
            yield server
            server.process.terminate()
            assert server.process.wait(60) == 0 and "Traceback" not in server.log


@needs_ray
def test_replicas_keep_their_model_loaded(replicas):
    response = replicas.post({}, "/models/unload")
    assert response.status_code == 400 and "--replicas" in response.text
    asked = {"prompt": "Count from 3 to 5.", "stream": False, "keep_alive": 0}
    assert replicas.post(asked, "/api/generate").json()["response"] == "3, 4, 5"
    assert len(replicas.call("GET", "/api/ps").json()["models"]) == 1


@needs_ray
def test_two_replicas_share_the_load_and_give_one_engines_replies(replicas, demo, threads):
    bodies = [
        {"prompt": f"Count from {n} to {n + 20}.", "seed": n, "temperature": 0.5}
        for n in range(1, 33)
    ]
    replies = list(threads.map(lambda body: replicas.generate(**body), bodies))
    assert [r["token_ids"] for r in replies] == [demo.generate(**b)["token_ids"] for b in bodies]
    wait_for(lambda: [each["turns"] > 0 for each in replicas.health()["replicas"]] == [True, True])
    turns, passes = (replicas.metric(f"unmask_batch_size_{part}") for part in ("sum", "count"))
    assert turns > passes > 0
    assert replicas.health()["memory"]["weights_bytes"] > 0


@needs_ray
def test_every_route_works_unchanged(replicas, demo):
    chat = {"messages": [{"role": "user", "content": "Count from 3 to 9."}]}
    chunks = replicas.stream(chat, "/v1/chat/completions")
    assert (
        "".join(c["choices"][0]["delta"].get("content", "") for c in chunks)
        == "3, 4, 5, 6, 7, 8, 9"
    )
    for path, body, field in (
        ("/infill", chat | {"parts": ["3, ", {"tokens": 1}, ", 5"]}, "fills"),
        ("/score", chat | {"continuations": ["3, 4"]}, "scores"),
        ("/generate", chat | {"regex": "[0-9], [0-9]"}, "text"),
        ("/generate", chat | {"max_tokens": 100}, "error"),
    ):
        assert replicas.post(body, path).json()[field] == demo.post(body, path).json()[field]
    assert replicas.call("GET", "/v1/models").json()["data"][0]["id"] == "demo"


@needs_ray
def test_an_abort_and_a_closed_connection_reach_the_replica(replicas, threads):
    running = threads.submit(replicas.generate, **ENDLESS, request_id="aborted")
    replicas.await_status("aborted", "running")
    assert replicas.post(ENDLESS | {"request_id": "aborted"}).status_code == 400
    assert replicas.call("DELETE", "/requests/aborted").json()["status"] == "cancelled"
    assert running.result()["finish_reason"] == "abort"
    with replicas.send_only(ENDLESS | {"request_id": "dropped"}):
        replicas.await_status("dropped", "running")
    replicas.await_status("dropped", "cancelled")


@needs_ray
@pytest.mark.exhaustive
def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(replicas, threads):
    body = ENDLESS | {"max_tokens": 1000, "block_length": 1000}
    names = [f"r{n}" for n in range(4)]
    running = []
    for name in names:  # in turn, so that each goes to the replica with fewer
        running.append(threads.submit(replicas.post, body | {"request_id": name}))
        replicas.await_status(name, "running")
    victim = replicas.health()["replicas"][0]
    worker = psutil.Process(victim["worker_pid"])
    os.kill(victim["pid"], signal.SIGKILL)
    wait_for(lambda: any(future.done() for future in running))
    assert replicas.generate(prompt="Repeat: tea")["text"] == "tea"
    for name in names:
        replicas.call("DELETE", f"/requests/{name}")
    lost = [f.result().json()["error"] for f in running if f.result().status_code != 200]
    assert 0 < len(lost) < 4 and all("replica was lost" in error["message"] for error in lost)
    wait_for(lambda: is_gone(worker))
    wait_for(
        lambda: len({each["pid"] for each in replicas.health()["replicas"]} - {victim["pid"]}) == 2,
        180,
    )


@needs_ray
@pytest.mark.exhaustive
def test_its_own_cluster_stays_on_loopback_reports_a_failed_load_and_ends_with_it():
    with Server("--model", "./absent", "--replicas", 1, ready=False) as server:
        wait_for(lambda: server.health()["status"] == "failed", 180)
        assert server.health()["error"] == "./absent does not exist. Check --model"
        family = server.family()
        sockets = [c for c in psutil.net_connections("inet") if c.pid in {p.pid for p in family}]
        hosts = {
            end.ip.removeprefix("::ffff:") for c in sockets for end in (c.laddr, c.raddr) if end
        }
        assert len(sockets) > 5 and all(ipaddress.ip_address(host).is_loopback for host in hosts)
        assert not any("dashboard.py" in " ".join(p.cmdline()) for p in family if not is_gone(p))
    wait_for(lambda: all(map(is_gone, family)))


def test_without_the_extra_the_flag_says_what_to_install():
    code = "import sys; sys.modules['ray'] = None; from api.cli import main; main()"
    command = [sys.executable, "-c", code, "--mock", "--replicas", "2"]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=environment(), timeout=60
    )
    assert result.returncode == 2 and "pip install -e '.[ray]'" in result.stderr


def test_a_replica_gets_a_gpu_where_there_are_any_and_its_share_of_the_cores():
    nodes = [{"CPU": 16, "GPU": 2}, {"CPU": 64}]
    assert replica_resources(nodes, 2, wants_gpu=True) == {"num_cpus": 8, "num_gpus": 1}
    assert replica_resources(nodes, 2, wants_gpu=False) == {"num_cpus": 32, "num_gpus": 0}
    assert replica_resources([{"CPU": 2}], 3, wants_gpu=True) == {"num_cpus": 0, "num_gpus": 0}
    with pytest.raises(EngineError, match="a GPU each"):
        replica_resources(nodes, 3, wants_gpu=True)
