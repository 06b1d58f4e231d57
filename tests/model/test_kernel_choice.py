"""Which kernels run: by trial, by name, and on a machine that cannot compile them."""

import os

import pytest
import torch

from engine import LLMEngine
from model.backends.base import Matmul
from model.backends.native import compiler
from model.backends.native.backend import NativeBackend
from model.backends.tuning import fastest
from model.checkpoint.files import Checkpoint
from model.errors import LoadError
from model.runtime import kernels
from model.spans import Span
from tests.support.fixtures import DEMO, GOLDENS, RANDOM_LLADA
from tests.support.models import load_runner
from tests.support.server import Server, ask
from tests.support.worker import decode, job


def test_a_kernel_that_is_missing_wrong_or_unsteady_is_never_chosen():
    shape = Checkpoint(DEMO).architecture
    single = torch.float32
    backend = NativeBackend(compiler.native_library())
    candidates = [
        Matmul("missing", lambda weight: torch.ops.mkldnn.no_such_op(weight)),
        Matmul("wrong", lambda weight: backend.linear(weight * 1.01)),
        Matmul(
            "batch_dependent", lambda weight: lambda x: backend.linear(weight)(x) + 1e-4 * len(x)
        ),
    ]
    assert fastest(candidates, backend, shape, "none", single, single).name == "torch"
    candidates.append(Matmul("right", backend.linear))
    assert fastest(candidates, backend, shape, "none", single, single).name == "right"


@pytest.mark.parametrize("name", ["torch", "native"])
def test_a_named_back_end_serves_and_shows_in_health(name):
    with LLMEngine("demo", device="cpu", kernels=name) as engine:
        assert engine.health()["kernels"].partition(" ")[0] == name
        assert ask(engine, prompt="Count from 3 to 9.").text == "3, 4, 5, 6, 7, 8, 9"


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_named_back_end_is_used_even_where_it_would_lose(monkeypatch, quantize):
    monkeypatch.setattr(kernels, "fastest", lambda candidates, *_: candidates[-1])
    backend = load_runner(DEMO, kernels="native", quantize=quantize).network.backend
    assert backend.name == "native" and backend.matmuls[quantize].name.startswith("native")


def test_a_named_back_end_that_cannot_run_is_refused_with_the_cause(fresh_compiler, monkeypatch):
    with pytest.raises(LoadError, match="--kernels native runs on the CPU"):
        load_runner(DEMO, device="meta", kernels="native")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(LoadError, match="--kernels triton needs a CUDA GPU"):
        load_runner(DEMO, kernels="triton")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(LoadError, match="did not compile"):
        load_runner(DEMO, kernels="native")


@pytest.fixture
def fresh_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiler.native_library.cache_clear()
    yield
    compiler.native_library.cache_clear()


def test_a_machine_with_no_compiler_gives_the_same_tokens(fresh_compiler, monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    runner = load_runner(RANDOM_LLADA)
    case = GOLDENS[0]
    request = {k: v for k, v in case["request"].items() if k != "ignore_eos"}
    assert decode(runner, job(**request)) == case["canvas"]
    assert runner.network.backend.name == "torch"
    assert caplog.text.count("could not be compiled") == 1


@pytest.mark.exhaustive
def test_kernels_build_where_nothing_can_be_cached(fresh_compiler, tmp_path):
    (tmp_path / "unmask").write_text("a file in the folder's way")
    assert load_runner(DEMO).network.backend.name == "native"


@pytest.mark.exhaustive
def test_a_truncated_library_in_the_cache_is_rebuilt(tmp_path):
    def serve():
        with Server("--model", "demo", env={"XDG_CACHE_HOME": str(tmp_path)}) as server:
            assert server.health()["kernels"] == "native"

    serve()
    (library,) = tmp_path.glob("unmask/*.so")
    size = library.stat().st_size
    os.truncate(library, size // 2)
    serve()
    assert max(file.stat().st_size for file in tmp_path.glob("unmask/*.so")) == size


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_close_to_float32(dtype):
    spans = [Span(list(range(20, 60)), 0, wanted=range(40))]
    exact, narrow = (load_runner(DEMO, each).logits(spans).float() for each in ("float32", dtype))
    assert 0 < (narrow - exact).norm() / exact.norm() < 0.05
