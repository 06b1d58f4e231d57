"""The quantized formats keep their precision at the edges, and a model stays close in them."""

import pytest
import torch

from model.backends.native.backend import NativeBackend
from model.backends.native.compiler import native_library
from model.quant.quantizer import may_overflow, quantize
from model.spans import Span
from tests.support.fixtures import DEMO
from tests.support.models import error, load_runner
from tests.support.server import Server

CPU = torch.device("cpu")


def int8_linear(name, weight):
    if not (library := native_library()):
        pytest.skip("needs a C compiler")
    if not (pack := dict(NativeBackend(library).candidates("int8")).get(name)):
        pytest.skip(f"this machine has no {name}")
    return pack(quantize(weight, "int8", CPU))


@pytest.mark.parametrize("kernel", ["native int8", "oneDNN int8"])
def test_int8_does_not_saturate_at_the_largest_codes(kernel):
    spike = torch.zeros(16, 64)
    spike[:, 0] = 1  # which the rotation makes flat: every code is the largest
    torch.testing.assert_close(int8_linear(kernel, spike)(spike), torch.ones(16, 16))


def test_a_row_is_coarser_only_if_its_sums_could_overflow():
    torch.manual_seed(0)
    codes = torch.randint(-63, 64, (4000, 16), dtype=torch.int8)
    fours = codes.int().view(-1, 2, 2, 2, 2)
    largest = torch.stack([side.clamp(min=0).sum((2, 4)) for side in (fours, -fours)])
    assert torch.equal(may_overflow(codes), largest.amax((0, 2, 3)) > 128)
    codes = quantize(torch.randn(500, 576), "int8", CPU).codes
    assert not may_overflow(codes).any()
    assert (codes.abs().amax(1) == 63).float().mean() > 0.7


def test_an_outlier_channel_leaves_the_others_their_precision():
    torch.manual_seed(0)
    weight, x = torch.randn(64, 512), torch.randn(8, 512)
    x[:, 3], weight[:, 3] = 300, 0
    naive = (x / (300 / 127)).round() * (300 / 127)
    assert error(naive @ weight.T, x @ weight.T) > 0.5
    assert error(int8_linear("torch int8", weight)(x), x @ weight.T) < 0.25


def test_int8_does_not_hide_a_nan():
    x = torch.ones(2, 64)
    x[1, 5] = torch.nan
    y = int8_linear("native int8", torch.ones(16, 64))(x)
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
