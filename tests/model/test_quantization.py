"""Quantized products: each kernel against the plain one, and the plain one against the truth."""

import json
import subprocess
from functools import partial

import pytest
import torch

from model.kernels import native_linear, quantized
from model.kernels.compiler import native_library
from model.spans import Span
from tests.support.fixtures import DEMO
from tests.support.models import error, load_runner
from tests.support.server import RUN, Server, environment

SHAPES = [(1, 32, 16), (7, 96, 799), (32, 576, 64), (101, 1536, 48)]


def native(function):
    library = native_library()
    if not hasattr(library, function):
        pytest.skip(f"native.c has no {function} on this machine")
    return library


KERNELS = {
    "native int8": (
        quantized.Int8Linear,
        lambda w: native_linear.NativeInt8Linear(native("linear_int8"), w),
    ),
    "oneDNN int8": (quantized.Int8Linear, quantized.OneDnnInt8Linear),
    "cuBLAS int8, on the CPU": (quantized.Int8Linear, quantized.CublasInt8Linear),
    "native int4": (
        quantized.Int4Linear,
        lambda w: native_linear.NativeLinear(native("linear"), w, int4=True),
    ),
    "tinygemm int4": (
        quantized.Int4Linear,
        partial(quantized.TinyGemmInt4Linear, dtype=torch.float32),
    ),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_a_kernel_agrees_with_the_plain_product(kernel, rows, inputs, outputs):
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs), torch.randn(rows, inputs)
    weight[0], residual = 0, torch.randn(rows, outputs)
    plain, fast = (make(weight) for make in KERNELS[kernel])
    assert error(fast(x), plain(x)) < 1e-3
    assert error(fast(x, residual.clone()), plain(x) + residual) < 1e-3
    assert error(plain(x), x @ weight.T) < (0.03 if "int8" in kernel else 0.12)
    assert error(fast(x[-1:]), fast(x)[-1:]) < 1e-3


@pytest.mark.parametrize("kernel", ["native int8", "oneDNN int8"])
def test_int8_does_not_saturate_at_the_largest_codes(kernel):
    spike = torch.zeros(16, 64)
    spike[:, 0] = 1  # which the rotation makes flat: every code is the largest
    torch.testing.assert_close(KERNELS[kernel][1](spike)(spike), torch.ones(16, 16))


def test_a_row_is_coarser_only_if_its_sums_could_overflow():
    torch.manual_seed(0)
    codes = torch.randint(-63, 64, (4000, 16), dtype=torch.int8)
    fours = codes.int().view(-1, 2, 2, 2, 2)
    largest = torch.stack([side.clamp(min=0).sum((2, 4)) for side in (fours, -fours)])
    assert torch.equal(quantized._may_overflow(codes), largest.amax((0, 2, 3)) > 128)
    codes, _ = quantized.to_int8(torch.randn(500, 576))
    assert not quantized._may_overflow(codes).any()
    assert (codes.abs().amax(1) == 63).float().mean() > 0.7


def test_an_outlier_channel_leaves_the_others_their_precision():
    torch.manual_seed(0)
    weight, x = torch.randn(64, 512), torch.randn(8, 512)
    x[:, 3], weight[:, 3] = 300, 0
    naive = (x / (300 / 127)).round() * (300 / 127)
    assert error(naive @ weight.T, x @ weight.T) > 0.5
    assert error(quantized.Int8Linear(weight)(x), x @ weight.T) < 0.25


def test_int8_does_not_hide_a_nan():
    x = torch.ones(2, 64)
    x[1, 5] = torch.nan
    y = KERNELS["native int8"][1](torch.ones(16, 64))(x)
    assert y[0].isfinite().all() and y[1].isnan().all()


@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.08), ("int4", 0.3)])
@pytest.mark.parametrize("options", [{}, {"eager": True}, {"dtype": "bfloat16"}], ids=str)
def test_a_quantized_model_stays_close(quantize, most, options):
    spans = [Span(list(range(20, 60)), 0, wanted=range(40))]
    ours = load_runner(DEMO, quantize=quantize, **options).logits(spans)
    assert 0 < error(ours.float(), load_runner(DEMO).logits(spans)) < most


def test_the_flag_serves_right_answers():
    with Server("--model", "demo", "--quantize", "int8") as server:
        assert "int8" in server.health()["kernels"]
        assert server.generate(prompt="Count from 3 to 9.")["text"] == "3, 4, 5, 6, 7, 8, 9"


def test_bench_sets_each_setting_beside_the_baseline():
    flags = "bench --model demo --quantize int4 --max-tokens 32 --runs 1 --json"
    done = subprocess.run(
        [*RUN, *flags.split()], env=environment(), capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    baseline, *ours = json.loads(done.stdout)["results"]
    assert baseline["setting"].startswith("baseline") and baseline["passes"] == 32
    assert [row["setting"].partition(",")[0] for row in ours] == ["int4"] * 3
    assert all(row["speedup"] == baseline["seconds"] / row["seconds"] for row in ours)
