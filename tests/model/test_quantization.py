"""The quantized formats keep their precision at the edges, and a model stays close in them."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.text.tokenizer import Tokenizer
from engine.worker.calibration import calibration_spans
from engine.worker.methods import method_of
from model.backends.native.backend import NativeBackend
from model.backends.native.compiler import native_library
from model.checkpoint.files import Checkpoint
from model.checkpoint.locate import BUNDLED
from model.quant.quantizer import may_overflow, quantize
from model.quant.weights import QuantizedWeight, is_finite
from model.spans import Grid, Span
from tests.support.fixtures import DEMO, MASK, variant
from tests.support.models import error, load_runner
from tests.support.server import Server

CPU = torch.device("cpu")


def int8_linear(name, weight):
    if not (library := native_library()):
        pytest.skip("needs a C compiler")
    backend = NativeBackend(library)
    matmuls = [*backend.candidates("int8"), backend.reference_matmuls["int8"]]
    pack = {each.name: each.pack for each in matmuls}[name]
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
    weight = torch.randn(64, 512)
    x = torch.randn(8, 512)
    x[:, 3] = 300
    weight[:, 3] = 0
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


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize("name", ["llada", "llada-moe", "llada2", "dream", "qwen3"])
def test_balancing_changes_the_weights_but_not_what_they_compute(tmp_path, name, kernels):
    folder = variant(tmp_path, f"random-{name}")
    for file in folder.glob("*.safetensors"):  # so that no rounding hides a slip
        save_file({key: each.float() for key, each in load_file(file).items()}, file)
    spans = [Span(list(range(20, 60)), 0, wanted=range(40))]
    plain, balanced = (load_runner(folder, kernels=kernels, calibrated=c) for c in (False, True))
    assert error(balanced.logits(spans), plain.logits(spans)) < 1e-4
    assert error(*(r.network.layers[-1].mlp_norm.weight for r in (balanced, plain))) > 0.01


def test_calibration_protects_the_channels_with_large_activations(tmp_path):
    folder = variant(tmp_path, "random-llada")
    file = "model.safetensors"
    tensors = {key: each.float() for key, each in load_file(folder / file).items()}
    for key, each in tensors.items():  # The same model, with the outliers of a real one.
        if key.endswith(("attn_norm.weight", "ff_norm.weight")):
            each[::16] *= 30
        elif "_proj" in key:
            each[:, ::16] /= 30
    save_file(tensors, folder / file)
    spans = [Span(list(range(20, 60)), 0, wanted=range(40))]
    exact = load_runner(folder).logits(spans)
    blind, aware = (
        error(load_runner(folder, quantize="int4", calibrated=c).logits(spans), exact)
        for c in (False, True)
    )
    assert aware < 0.6 * blind


@pytest.mark.parametrize(("model", "least", "most"), [("demo", 0.05, 0.7), ("demo-causal", 0, 0)])
def test_calibration_text_is_masked_as_the_model_would_meet_it(model, least, most):
    folder = BUNDLED[model]
    family = Checkpoint(folder).family
    tokenizer = Tokenizer(folder, family.mask)
    spans = calibration_spans(tokenizer, method_of(family, tokenizer.mask_id))
    shares = [span.tokens.count(MASK) / len(span.tokens) for span in spans]
    assert min(shares) <= 2 * least and most <= max(shares) <= 1.4 * most
    assert {span.grid for span in spans} == {None if most else Grid(1)}


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_the_flag_serves_right_answers(quantize):
    with Server("--model", "demo", "--quantize", quantize) as server:
        assert quantize in server.health()["kernels"]
        assert server.generate(prompt="Count from 3 to 9.")["text"] == "3, 4, 5, 6, 7, 8, 9"


def test_only_the_scales_of_an_int8_weight_can_be_nan():
    codes = torch.full((2, 32), -1, dtype=torch.int8)  # as e4m3, these bits would be NaN
    assert is_finite(QuantizedWeight("int8", codes, torch.ones(2)))
    assert not is_finite(QuantizedWeight("int8", codes, torch.tensor([1.0, torch.nan])))
