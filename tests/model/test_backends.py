"""Every operation of every back end is held to torch's, whether or not it would win the timing."""

import platform
import random
import shutil
from dataclasses import replace

import pytest
import torch

from model.backends.native.backend import NativeBackend
from model.backends.native.compiler import native_library
from model.backends.torch.backend import TorchBackend
from model.batch import Description, Padding
from model.families.architecture import Experts
from model.quant.quantizer import quantize
from model.spans import BLANK_PAGE, FIRST_PAGE, Grid, Span
from tests.support.models import error, pages

CPU = torch.device("cpu")
TORCH = TorchBackend(CPU, torch.float32)
# The host's own build, and on x86 the other vector widths, emulated with narrower instructions.
TARGETS = ["-march=native", *["-march=x86-64", "-DLANES=16"] * (platform.machine() == "x86_64")]


@pytest.fixture(params=["torch", *TARGETS])
def backend(request):
    torch.manual_seed(0)
    if request.param == "torch":
        return TORCH
    if not shutil.which("cc") or platform.system() != "Linux":
        pytest.skip("needs a C compiler with OpenMP")
    return NativeBackend(native_library(request.param))


def batch_of(spans, padding=None):
    description = Description(spans, 800, padding)
    return description.batch(description.values)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (7, 200, 799), (32, 576, 64), (101, 385, 96)]
)
def test_unquantized_products(backend, stored, rows, inputs, outputs):
    weight, x = torch.randn(outputs, inputs).to(stored), torch.randn(rows, inputs)
    residual, expected = torch.randn(rows, outputs), (x.double() @ weight.double().T).float()
    for name, pack in backend.candidates("none"):
        linear = pack(weight)
        torch.testing.assert_close(linear(x), expected, atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(
            linear(x, residual.clone()), expected + residual, atol=1e-4, rtol=1e-5
        )
        if name == "native":  # a row does not depend on its batch
            assert torch.equal(linear(x[-1:]), linear(x)[-1:])
    ids, table = torch.randint(outputs, (40,)), backend.table(weight)
    assert torch.equal(table.rows(ids), weight[ids].float())
    torch.testing.assert_close(table(x), expected, atol=1e-4, rtol=1e-5)
    with pytest.raises(IndexError):
        table.rows(torch.tensor([outputs]))


@pytest.mark.parametrize("format_", ["int8", "int4"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 32, 16), (7, 96, 799), (32, 576, 64), (101, 1536, 48)]
)
def test_quantized_products(backend, format_, rows, inputs, outputs):
    weight, x = torch.randn(outputs, inputs), torch.randn(rows, inputs)
    weight[0], residual = 0, torch.randn(rows, outputs)
    quantized = quantize(weight, format_, CPU, backend.quantize_rows)
    plain = TORCH.plain_products[format_].pack(quantize(weight, format_, CPU))(x)
    assert error(plain, x @ weight.T) < (0.03 if format_ == "int8" else 0.12)
    on_a_gpu = TorchBackend(torch.device("cuda"), torch.float32).candidates(format_)
    for _, pack in (*backend.candidates(format_), *on_a_gpu):
        fast = pack(quantized)
        assert error(fast(x), plain) < 1e-3
        assert error(fast(x, residual.clone()), plain + residual) < 1e-3
        assert error(fast(x[-1:]), fast(x)[-1:]) < 1e-3


@pytest.mark.parametrize("rows", [1, 300])
def test_norm_and_swiglu(backend, rows):
    x, weight = torch.randn(rows, 192) * 30, torch.randn(192)
    normed = x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt() * weight
    torch.testing.assert_close(backend.norm(x, weight, 1e-5), normed)
    gate, up = x.chunk(2, 1)
    torch.testing.assert_close(backend.swiglu(x, lambda x: x), gate * gate.sigmoid() * up)


def random_spans(rng):
    """Ragged spans on scattered pages. Only a span that is not kept may lack them."""
    scattered, spans = rng.sample(pages(800), 800), []
    for first in range(0, 800, 200):
        keys = rng.randint(1, 200)
        count = rng.randint(1, keys)
        table = rng.choice([scattered[first : first + keys]] * 2 + [None])
        start = rng.randint(0, keys - count) if table else 0
        wanted = sorted(rng.sample(range(start, start + count), rng.randint(1, count)))
        grid = rng.choice([None, None, Grid(1), Grid(4), Grid(8, 3)])
        spans.append(Span([0] * count, start, wanted, table, rng.random() < 0.5, grid))
    return spans


@pytest.mark.parametrize("seed", range(4))
def test_rope_and_the_store(backend, seed):
    spans = random_spans(random.Random(seed))
    batch, cos_sin = batch_of(spans), torch.rand(200, 2, (8, 16)[seed % 2])
    norms, cache = torch.randn(64) if seed < 2 else None, torch.randn(2, FIRST_PAGE + 800, 32)
    qkv = torch.randn(len(batch.tokens), 6, 32) * 30
    expected, stored = qkv.clone(), cache.clone()
    backend.rope(qkv, cos_sin, norms, 1e-5, batch, cache)

    if norms is not None:
        expected[:, :4] = TORCH.norm(expected[:, :4], norms[:32], 1e-5)
        expected[:, 4] = TORCH.norm(expected[:, 4], norms[32:], 1e-5)
    cos, sin = cos_sin[batch.positions, None].unbind(2)
    first, second = expected[:, :5, : 2 * cos.shape[2]].chunk(2, 2)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    torch.testing.assert_close(qkv, expected, atol=1e-4, rtol=1e-5)
    for span, own in zip(spans, qkv.split([len(span.tokens) for span in spans]), strict=True):
        if span.keep and span.pages:
            stored[:, span.pages[span.start : span.stop]] = own[:, 4:].transpose(0, 1)
    assert torch.equal(cache[:, FIRST_PAGE:], stored[:, FIRST_PAGE:])
    assert torch.equal(cache[:, BLANK_PAGE], stored[:, BLANK_PAGE])


def attend_plainly(span, qkv, cache, window):
    kv_heads = len(cache) // 2
    kv = cache[:, span.pages or [BLANK_PAGE] * span.keys].double()
    kv[:, span.start : span.stop] = qkv[:, -2 * kv_heads :].transpose(0, 1)
    queries = qkv[:, : -2 * kv_heads].transpose(0, 1).double()
    keys, values = kv.repeat_interleave(len(queries) // kv_heads, 0).chunk(2)
    scores = queries @ keys.transpose(1, 2) / qkv.shape[2] ** 0.5
    for row, at in enumerate(range(span.start, span.stop)):
        if span.grid:
            scores[:, row, span.grid.ceiling(at + 1) :] = -torch.inf
        if window:
            block = span.grid.floor(at) if span.grid else span.start
            scores[:, row, : max(0, block - window + 1)] = -torch.inf
    return (scores.softmax(2) @ values).transpose(0, 1).flatten(1).float()


@pytest.mark.parametrize("padding", [None, Padding(5, 200, 256)], ids=["ragged", "padded"])
@pytest.mark.parametrize("seed", range(12))
def test_attention(backend, seed, padding):
    rng = random.Random(seed)
    kv_heads, group, size = rng.randint(1, 3), rng.randint(1, 3), rng.choice([16, 64, 128])
    spans, window = random_spans(rng), rng.choice([0, 0, 1, 30])
    batch, cache = batch_of(spans, padding), torch.randn(2 * kv_heads, FIRST_PAGE + 800, size)
    qkv = 2 * torch.randn(len(batch.tokens), kv_heads * (group + 2), size)
    rows = [slice(e.row, e.row + e.stop - e.start) for e in batch.extents[:4]]
    for span, own, extent in zip(spans, rows, batch.extents, strict=False):
        qkv[own.stop : extent.row + extent.rows] = qkv[own.stop - 1]
        cache[:, (span.pages or [])[span.start : span.stop]] = torch.nan  # which it must not read
    before = cache.clone()

    output = backend.attention(qkv, batch, cache, window)
    for span, own in zip(spans, rows, strict=True):
        expected = attend_plainly(span, qkv[own], cache, window)
        torch.testing.assert_close(output[own], expected, atol=1e-4, rtol=1e-4)
    wanted = batch.wanted[: sum(len(span.wanted) for span in spans)]
    only_wanted = backend.attention(qkv, batch, cache, window, only_wanted=True)
    torch.testing.assert_close(only_wanted[wanted], output[wanted])
    assert torch.equal(cache.nan_to_num(), before.nan_to_num())


@pytest.mark.parametrize("format_", ["none", "int8", "int4"])
@pytest.mark.parametrize("sigmoid", [False, True])
def test_routing_and_experts(backend, format_, sigmoid):
    shape = Experts(frozenset(), 8, 3, 32)
    shape = replace(shape, sigmoid=True, scale=2.5, groups=4, active_groups=2) if sigmoid else shape
    x, router, bias = (
        torch.randn(19, 64),
        torch.randn(8, 64) / 8,
        torch.randn(8) if sigmoid else None,
    )
    weights, chosen = backend.route(x, router, bias, shape)
    torch.testing.assert_close((weights, chosen.long()), tuple(TORCH.route(x, router, bias, shape)))

    stacks = [quantize(torch.randn(8 * 64, inputs) / 8, format_, CPU) for inputs in (64, 32)]
    gate_up, down = (TORCH.linears(stack, 8) for stack in stacks)
    every = torch.stack([down[n](TORCH.swiglu(x, gate_up[n])) for n in range(8)], 1)
    expected = 1 + (every[torch.arange(19)[:, None], chosen] * weights[..., None]).sum(1)
    packed = (backend.linears(stack, 8) for stack in stacks)
    assert error(backend.experts(x, *packed, weights, chosen, torch.ones(19, 64)), expected) < 1e-3


@pytest.mark.parametrize(
    "span",
    [
        Span([0], 0, [], pages(1, 800)),
        Span([0], 0, [], [-1]),
        Span([0, 0], 0, [], pages(1)),
        Span([0], 3, [2], pages(4)),
    ],
)
def test_a_span_outside_its_pages_or_the_cache_never_reaches_a_kernel(span):
    with pytest.raises(ValueError, match="outside"):
        batch_of([span])
