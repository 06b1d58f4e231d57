"""Every fast kernel against the plain one."""

import platform
import random
import shutil

import pytest
import torch

from model.checkpoint import Checkpoint
from model.kernels import compiler
from model.kernels.native import NativeKernels
from model.kernels.native_linear import NativeLinear
from model.kernels.plain import Kernels, Linear
from model.kernels.tuning import fastest
from model.spans import Grid, Span
from tests.support.fixtures import DEMO, GOLDENS, RANDOM_LLADA
from tests.support.models import load_runner
from tests.support.worker import decode, job

# The host's own build, and on x86 the other vector widths, emulated with narrower instructions.
TARGETS = ["-march=native"] + (
    ["-march=x86-64", "-DLANES=16"] if platform.machine() == "x86_64" else []
)
PLAIN = Kernels()


@pytest.fixture(params=TARGETS)
def library(request):
    torch.manual_seed(0)
    if not shutil.which("cc") or platform.system() != "Linux":
        pytest.skip("needs a C compiler with OpenMP")
    return compiler.native_library(request.param)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (7, 200, 799), (32, 576, 64), (101, 385, 96)]
)
def test_linear(library, stored, rows, inputs, outputs):
    weight, x = torch.randn(outputs, inputs).to(stored), torch.randn(rows, inputs)
    residual, linear = torch.randn(rows, outputs), NativeLinear(library, weight)
    expected = (x.double() @ weight.double().T).float()
    torch.testing.assert_close(linear(x), expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(
        linear(x, residual.clone()), expected + residual, atol=1e-4, rtol=1e-5
    )
    assert torch.equal(linear(x[-1:]), linear(x)[-1:])  # a row does not depend on its batch


@pytest.mark.parametrize("rows", [1, 300])
def test_norm_rotation_and_swiglu(library, rows):
    native, x, weight = NativeKernels(library), torch.randn(rows, 192) * 30, torch.randn(192)
    torch.testing.assert_close(native.norm(x, weight, 1e-5), PLAIN.norm(x, weight, 1e-5))
    torch.testing.assert_close(native.swiglu(x), PLAIN.swiglu(x))
    ours, plain, turns = x.view(rows, 6, 32).clone(), x.view(rows, 6, 32), torch.rand(rows, 2, 8)
    native.norm_heads(ours, weight[:64], 4, 1, 1e-5)
    PLAIN.norm_heads(plain, weight[:64], 4, 1, 1e-5)
    native.rotate(ours, turns, 4)
    PLAIN.rotate(plain, turns, 4)
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("seed", range(12))
def test_attention(library, seed):
    rng = random.Random(seed)
    kv_heads, group, size = rng.randint(1, 3), rng.randint(1, 3), rng.choice([16, 64, 128])
    spans = []
    for first in range(0, 800, 200):
        keys = rng.randint(1, 200)
        count = rng.randint(1, keys)
        slots = rng.choice([range(first, first + keys), range(first, first + keys), None])
        start = rng.randint(0, keys - count) if slots else 0
        spans.append(
            Span(
                [0] * count,
                start,
                [],
                slots,
                rng.random() < 0.5,
                rng.choice([None, None, Grid(1), Grid(4), Grid(8, 3)]),
            )
        )
    qkv = 2 * torch.randn(sum(len(span.tokens) for span in spans), kv_heads * (group + 2), size)
    ours = torch.randn(3, 2 * kv_heads, 800, size)
    plain = ours.clone()
    mixed = NativeKernels(library).attention(spans, ours)(1, qkv)
    torch.testing.assert_close(mixed, PLAIN.attention(spans, plain)(1, qkv), atol=1e-4, rtol=1e-4)
    for span in spans:
        if span.slots and not span.keep:  # its own slots may hold anything
            own = span.slots[span.start : span.start + len(span.tokens)]
            ours[1, :, own], plain[1, :, own] = 0, 0
    assert torch.equal(ours, plain)


def test_a_span_outside_the_pool_never_reaches_c(library):
    with pytest.raises(ValueError, match="outside"):
        NativeKernels(library).attention([Span([0], 0, [], range(8, 9))], torch.zeros(1, 2, 8, 16))


def test_a_kernel_that_is_missing_or_wrong_is_never_chosen():
    def missing(weight):
        return torch.ops.mkldnn.no_such_op(weight)

    def wrong(weight):
        return Linear(weight * 1.01)

    shape, single = Checkpoint(DEMO).architecture, torch.float32
    assert fastest([missing, wrong, Linear], shape, single, single, torch.device("cpu")) is Linear


@pytest.fixture
def fresh_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiler.native_library.cache_clear()
    yield
    compiler.native_library.cache_clear()


def test_a_machine_with_no_compiler_gives_the_same_tokens(fresh_compiler, monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    runner, case = load_runner(RANDOM_LLADA), GOLDENS[0]
    request = {k: v for k, v in case["request"].items() if k != "ignore_eos"}
    assert decode(runner, job(**request)) == case["canvas"]
    assert runner.model.kernels.name == "torch"
    assert caplog.text.count("could not be compiled") == 1


def test_kernels_build_where_nothing_can_be_cached(library, fresh_compiler, tmp_path):
    (tmp_path / "unmask").write_text("a file in the folder's way")
    assert compiler.native_library("-march=native").panel_width() in (8, 16, 32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_close_to_float32(dtype):
    spans = [Span(list(range(20, 60)), 0, wanted=range(40))]
    exact, narrow = (load_runner(DEMO, each).logits(spans).float() for each in ("float32", dtype))
    assert 0 < (narrow - exact).norm() / exact.norm() < 0.05
