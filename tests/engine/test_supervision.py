"""Workers that die, freeze or cannot load."""

import logging
import shutil
import signal
import textwrap
import time
from contextlib import suppress

import psutil
import pytest

from engine import EngineUnavailable, LLMEngine, RequestTimeout, SamplingParams
from engine.frontend.supervisor import Supervisor
from tests.support.fixtures import DEMO
from tests.support.server import LONG, Server, is_gone, wait_for

HELLO = SamplingParams(prompt="hello")


def worker_of(server):
    # To psutil, no pid means this process.
    return psutil.Process(wait_for(lambda: server.health()["worker_pid"]))


def await_replacement(server, worker):
    wait_for(lambda: server.health()["worker_pid"] not in (worker.pid, None))
    assert is_gone(worker)


def sabotage(tmp_path, monkeypatch, code):
    """Have every worker run `code` as it starts, with `mock` and `entry` imported."""
    preamble = "import sys\nif '--multiprocessing-fork' in sys.argv:\n"
    body = "from engine.worker import entry, mock\n" + textwrap.dedent(code)
    (tmp_path / "sitecustomize.py").write_text(preamble + textwrap.indent(body, "    "))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{DEMO.parents[2]}")


def test_each_of_twenty_killed_workers_is_replaced_and_nothing_leaks():
    with LLMEngine(is_mock=True) as engine:
        sizes = []
        for _ in range(20):
            worker = worker_of(engine)
            worker.kill()
            await_replacement(engine, worker)
            assert engine.submit_request(None, HELLO).result(60).finish_reason == "stop"
            sizes.append(psutil.Process().num_fds() + psutil.Process().num_threads())
        assert engine.stats()["restarts"] == 20
        assert min(sizes[-5:]) <= max(sizes[:5])


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_worker_fails_its_running_request_and_hands_on_the_waiting_one(threads, fate):
    with Server("--mock", "--mock-delay", 0.01, "--max-batch", 1, "--stall-timeout", 1) as server:
        running = threads.submit(server.post, LONG | {"block_length": 2048, "request_id": "a"})
        server.await_status("a", "running")
        waiting = threads.submit(server.generate, prompt="later", request_id="b")
        server.await_status("b", "waiting")
        worker = worker_of(server)
        worker.send_signal(fate)
        assert running.result().status_code == 503
        cause = "SIGKILL" if fate == signal.SIGKILL else "no progress"
        assert cause in running.result().json()["error"]["message"]
        assert server.health()["worker_pid"] != worker.pid
        assert waiting.result()["text"] == "Mock response for: 'later'"
        assert is_gone(worker) and server.metric("unmask_worker_restarts_total") == 1


def test_a_frozen_worker_is_noticed_though_every_request_gives_up_first():
    with LLMEngine(is_mock=True, timeout=0.3, stall_timeout=1) as engine:
        worker_of(engine).suspend()

        def replaced_after_one_more():
            with suppress(RequestTimeout, EngineUnavailable):
                engine.submit_request(None, HELLO).result(60)
            time.sleep(0.15)  # idle for longer than the supervisor's poll
            return engine.stats()["restarts"]

        assert wait_for(replaced_after_one_more, 30) == 1


def test_a_slow_worker_and_an_idle_one_are_left_alone():
    with LLMEngine(is_mock=True, mock_delay=0.2, stall_timeout=1.5) as engine:
        params = SamplingParams(prompt="slow", max_tokens=12, block_length=12, ignore_eos=True)
        assert engine.submit_request(None, params).result().nfe == 12
        with pytest.raises(psutil.TimeoutExpired):
            worker_of(engine).wait(2)
        assert engine.stats()["restarts"] == 0


def test_a_suspended_machine_is_not_a_stall(threads):
    with Server("--mock", "--mock-delay", 0.02, "--stall-timeout", 1.5) as server:
        pending = threads.submit(server.generate, prompt="hi", ignore_eos=True, request_id="a")
        server.await_status("a", "running")
        family = server.family()
        for process in family:
            process.suspend()
        with pytest.raises(psutil.TimeoutExpired):
            family[-1].wait(2.5)
        for process in family:
            process.resume()
        assert pending.result()["nfe"] == 128


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_a_worker_lost_in_the_middle_of_a_message_blocks_nobody(tmp_path, monkeypatch, fate):
    code = f"""
        import os, signal
        from multiprocessing.queues import SimpleQueue
        def put(self, message, put=SimpleQueue.put):
            if any(event.key == 0 for event in getattr(message, "events", ())):
                self._wlock.acquire()
                os.write(self._writer.fileno(), b"\\0\\0\\1\\0half")
                os.kill(os.getpid(), signal.{fate})
            put(self, message)
        SimpleQueue.put = put
    """
    sabotage(tmp_path, monkeypatch, code)
    with LLMEngine(is_mock=True, stall_timeout=1) as engine:
        with pytest.raises(EngineUnavailable):
            engine.submit_request(None, HELLO).result(60)
        engine.wait_until_ready()
        assert engine.submit_request(None, HELLO).result(60).finish_reason == "stop"


def test_a_poisoned_device_replaces_the_worker_and_its_traceback_is_logged_once(
    tmp_path, monkeypatch, caplog, capfd
):
    code = """
        def sticky(self):
            raise RuntimeError("an illegal memory access")
        def run(self, spans, run=mock.MockRunner.run):
            if spans[0].tokens[0] == 666:
                mock.MockRunner.check_device = sticky
                raise RuntimeError("the first failure")
            return run(self, spans)
        mock.MockRunner.run = run
    """
    sabotage(tmp_path, monkeypatch, code)
    with LLMEngine(is_mock=True) as engine:
        worker = worker_of(engine)
        with pytest.raises(EngineUnavailable):
            engine.submit_request(None, SamplingParams(prompt=[666])).result(60)
        await_replacement(engine, worker)
        assert engine.submit_request(None, HELLO).result(60).finish_reason == "stop"
    (record,) = [r for r in caplog.records if "illegal memory access" in r.getMessage()]
    assert "Traceback" in record.getMessage() and record.process == worker.pid
    assert record.levelno == logging.ERROR and capfd.readouterr().err == ""


def test_health_says_loading_then_failed_and_a_later_try_succeeds(tmp_path):
    folder = shutil.copytree(DEMO, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"truncated")
    with Server("--model", folder, ready=False) as server:
        for status, words in (
            ("loading", "is loading"),
            ("failed", "model.safetensors is truncated"),
        ):
            wait_for(lambda status=status: server.health()["status"] == status)
            health = server.call("GET", "/health")
            response = server.post({"prompt": "hi"})
            assert (health.status_code, response.status_code) == (503, 503)
            assert not health.json()["model_loaded"] and health.json()["error"]
            assert words in response.json()["error"]["message"]
        shutil.copy(DEMO / "model.safetensors", tmp_path / "whole")
        (tmp_path / "whole").replace(folder / "model.safetensors")
        wait_for(lambda: server.health()["status"] == "ok")
        assert server.generate(prompt="Count from 1 to 3.")["text"] == "1, 2, 3"
        assert server.log.count("cannot load the model") == 1


def test_restarts_back_off_while_no_worker_serves(monkeypatch):
    monkeypatch.setattr("engine.frontend.supervisor.FIRST_RESTART_SECONDS", 0.25)
    with LLMEngine(is_mock=True) as engine:
        born = []
        for _ in range(5):
            worker = worker_of(engine)
            born.append(worker.create_time())
            worker.kill()
            wait_for(lambda: not engine.ready_event.is_set())
            assert engine.health()["status"] == "restarting"
            if len(born) < 5:
                await_replacement(engine, worker)
    assert born[4] - born[3] > 1.9  # 0.25, 0.5, 1, 2: a slow machine only adds to it


def test_health_and_the_ready_line_give_the_memory_once_it_is_known(caplog):
    caplog.set_level(logging.INFO, "unmask")
    engine = LLMEngine("demo", device="cpu")
    assert engine.health()["memory"] is None
    with engine:
        info = engine.model_info
        memory = engine.health()["memory"]
    assert memory == {"weights_bytes": info.weight_bytes, "cache_bytes": info.cache_bytes}
    assert info.weight_bytes and f"weights: {info.weight_bytes / 1e6:.1f} MB" in caplog.text


def test_a_fault_while_a_load_is_watched_is_reported_and_leaves_no_worker(monkeypatch):
    workers = []

    def fail(_, worker, evictor=None):
        workers.append(psutil.Process(worker.pid))
        raise ImportError("no psutil")

    monkeypatch.setattr(Supervisor, "_watch", fail)
    with pytest.raises(EngineUnavailable, match="no psutil"), LLMEngine(is_mock=True) as engine:
        engine.generate([HELLO])
    assert workers and all(map(is_gone, workers))
