"""Triton's kernels as a server runs them: the goldens, and what happens when one is bad."""

import json
import os
import signal
from contextlib import ExitStack

import pytest
import torch

from engine import EngineUnavailable, LLMEngine
from engine.frontend import supervisor
from model.checkpoint.files import Checkpoint
from model.errors import LoadError
from model.runtime import races, trials
from model.runtime.choices import Guard
from model.runtime.kernels import choose_kernels
from model.runtime.plan import Plan
from model.spans import Span
from tests.support.fixtures import DEMO, END, END_OF_TURN, FIXTURES, GOLDENS, RANDOM_LLADA
from tests.support.interpreter import DEVICE, needs_triton
from tests.support.models import error, load_runner
from tests.support.server import Server, ask, wait_for

pytestmark = needs_triton
FLAGS = (
    "--kernels",
    "triton",
    "--device",
    DEVICE,
    "--dtype",
    "float32",
    "--self-speculation",
    "off",
)
CASES = [
    *GOLDENS,
    *(
        case
        for name in ("dream", "llada2")
        for case in json.loads((FIXTURES / f"{name}.json").read_text())
    ),
]
ALL = pytest.mark.exhaustive


def golden_cases():
    """By default, only LLaDA's case of the fewest steps runs."""
    by_steps = sorted(CASES, key=lambda case: case["request"].get("steps", 99))
    for model in sorted({case["model"] for case in CASES}):
        for n, case in enumerate(case for case in by_steps if case["model"] == model):
            yield pytest.param(
                case, id=f"{model}-{n}", marks=[ALL] * (n > 0 or model != "random-llada")
            )


@pytest.fixture(scope="module")
def server_for():
    with ExitStack() as stack:
        servers = {}

        def start(model):
            folder = DEMO if model == "demo-llada" else FIXTURES / model
            if model not in servers:
                servers[model] = stack.enter_context(Server("--model", folder, *FLAGS))
            return servers[model]

        yield start


@pytest.mark.parametrize("case", list(golden_cases()))
def test_a_request_gives_the_published_tokens(server_for, case):
    server = server_for(case["model"])
    canvas = case["canvas"]
    health = server.health()
    assert health["kernels"] == "triton"
    assert {choice["kernel"] for choice in health["kernel_choices"]} == {"triton"}
    if not case["request"].get("ignore_eos"):
        canvas = canvas[: next((n for n, t in enumerate(canvas) if t in (END, END_OF_TURN)), None)]
    response = server.post(case["request"], timeout=600)  # the interpreter can take minutes
    assert response.json().get("token_ids") == canvas, response.text


@pytest.mark.exhaustive
def test_a_schema_and_a_score_work_beside_its_sampler(server_for, noise):
    server = server_for("random-llada")
    constrained = {
        "prompt": [9],
        "regex": "[0-9]{3}",
        "max_tokens": 4,
        "block_length": 4,
        "steps": 2,
    }
    assert server.generate(**constrained)["text"] == noise.generate(**constrained)["text"]
    scoring = {"prompt": [9], "continuations": [[8, 7]]}
    ours, theirs = (each.post(scoring, "/score").json()["scores"][0] for each in (server, noise))
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(
    ("quantize", "dtype"), [("int8", "float16"), ("fp8", "float32"), ("int4", "bfloat16")]
)
def test_a_quantized_model_is_that_of_torch(untried, quantize, dtype):
    spans = [Span([20, 30, 40], 0, range(3))]
    folder = FIXTURES / "random-qwen3"
    options = {"quantize": quantize, "calibrated": False}  # or each type would have its own codes
    ours = load_runner(folder, dtype, DEVICE, kernels="triton", **options).logits(spans)
    theirs = load_runner(folder, kernels="torch", **options).logits(spans)
    assert error(ours.float().cpu(), theirs) < (1e-4 if dtype == "float32" else 0.05)


def choose(
    monkeypatch, kernels, quantize="none", only=("rope", "swiglu", "norm"), dtype=torch.float32
):
    operations = trials.Trials.operations
    monkeypatch.setattr(
        trials.Trials,
        "operations",
        lambda self: {name: each for name, each in operations(self).items() if name in only},
    )
    monkeypatch.setattr(Plan, "is_triton", True)
    shape = Checkpoint(RANDOM_LLADA).architecture
    return choose_kernels(
        Plan(shape, False, torch.device(DEVICE), dtype, quantize=quantize, kernels=kernels), Guard()
    )


@pytest.mark.parametrize("quantize", ["int8", "fp8", "int4"])
def test_the_quantized_matmuls_pass_their_trials(monkeypatch, quantize):
    assert choose(monkeypatch, "triton", quantize, only=[quantize]).name == f"triton {quantize}"


def test_a_kernel_that_fails_or_differs_is_not_used(monkeypatch, caplog):
    from model.backends.triton import backend, norms

    norm = norms.norm
    monkeypatch.setattr(backend, "rope", lambda *_: 1 / 0)
    monkeypatch.setattr(norms, "norm", lambda *arguments: norm(*arguments) * 1.01)
    kernels = choose(monkeypatch, "auto")
    assert kernels.name == "triton, but torch for rope, norm"
    for choice, words in zip(kernels.choices[1:], ("ZeroDivisionError", "by 1.0%"), strict=True):
        assert words in choice.reason and words in caplog.text
        assert getattr(kernels.backend, choice.operation).__self__.name != "triton"
    with pytest.raises(LoadError, match=r"--kernels triton cannot run rope: triton fails \(Zero"):
        choose(monkeypatch, "triton")


def test_where_the_ptx_is_wrong_its_plain_twin_is_used(monkeypatch, caplog):
    from model.backends.triton import backend, matmuls

    run = matmuls.TritonLinear._run

    def wrong_with_ptx(self, x, y, epilogue):
        is_wrong = self.uses_ptx or hasattr(self, "is_wrong")
        self.uses_ptx = False
        if is_wrong:
            self.is_wrong = True
        return run(self, x, y, epilogue).mul_(1.5 if is_wrong else 1)

    monkeypatch.setattr(backend, "INTERPRETED", False)
    monkeypatch.setattr(matmuls.TritonLinear, "_run", wrong_with_ptx)
    kernels = choose(monkeypatch, "triton", "fp8", only=["fp8"], dtype=torch.bfloat16)
    assert [choice.kernel for choice in kernels.choices] == ["triton without PTX"]
    assert "because triton differs from torch by 50" in caplog.text


def test_a_race_takes_the_fastest_tile_that_is_right():
    tiles = {}
    seconds = {"slow": 9, "wrong": 1, "broken": 1, "fast": 5, "hardly faster": 4.99}

    def results():
        return [torch.ones(3) * {"wrong": 2, "broken": None}.get(tiles["key"], 1)]

    def race(*candidates):
        case = trials.Case(32, results, [("key", candidates)])
        races.race(case, [torch.ones(3)], 0.03, tiles, lambda _: seconds[tiles["key"]])

    race(*seconds)
    assert tiles.pop("key") == "fast"
    with pytest.raises(races.KernelCheckError, match="differs"):
        race("wrong")
    assert not tiles


CRASHING = """
import os, sys, time
if "--multiprocessing-fork" in sys.orig_argv:
    from triton.runtime.interpreter import GridExecutor
    launch = GridExecutor.__call__
    def crashing(self, *arguments, **options):
        planted = os.path.join(os.path.dirname(__file__), self.fn.__name__)
        if os.path.exists(planted):
            os.abort()
        if os.path.exists(planted + " hangs"):
            time.sleep(600)
        launch(self, *arguments, **options)
    GridExecutor.__call__ = crashing
"""


@pytest.mark.skipif(DEVICE != "cpu", reason="plants its fault in the interpreter")
def test_after_a_kernel_takes_the_worker_down_the_next_goes_without_it(tmp_path, noise):
    (tmp_path / "sitecustomize.py").write_text(CRASHING)
    (tmp_path / "_rope").touch()
    body = {"prompt": [9], "max_tokens": 4, "block_length": 4, "steps": 2}
    with Server("--model", RANDOM_LLADA, *FLAGS, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.health()["kernels"] == "triton, but torch for rope"
        assert (
            f"{signal.strsignal(signal.SIGABRT)}) while it ran the kernels for rope" in server.log
        )
        assert server.generate(**body)["token_ids"] == noise.generate(**body)["token_ids"]

        (tmp_path / "_attention").touch()  # while serving, no one kernel can be blamed
        assert server.post(body).status_code == 503
        wait_for(lambda: server.health()["status"] == "ok")
        assert "taken the last worker down" in server.health()["kernel_choices"][0]["reason"]
        assert server.generate(**body)["token_ids"] == noise.generate(**body)["token_ids"]


@pytest.mark.skipif(DEVICE != "cpu", reason="plants its fault in the interpreter")
@pytest.mark.exhaustive
def test_a_kernel_that_hangs_is_left_out_too_but_a_kill_blames_none(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(CRASHING)
    (tmp_path / "_attention hangs").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(supervisor, "COMPILE_SECONDS", 5)
    with LLMEngine(RANDOM_LLADA, device="cpu", kernels="triton", stall_timeout=5) as engine:
        os.kill(pid := engine.health()["worker_pid"], signal.SIGKILL)
        wait_for(lambda: engine.health()["worker_pid"] not in (pid, None))
        assert engine.health()["kernels"] == "triton, but torch for attention"
        (tmp_path / "_norm hangs").touch()
        with pytest.raises(EngineUnavailable, match="no progress"):
            ask(engine, prompt="hi")
        wait_for(lambda: engine.health()["status"] == "ok")
        assert engine.health()["kernels"].startswith("torch")
