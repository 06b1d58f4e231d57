"""Every operation of every back end is held to torch's, whether or not it would win the timing."""

import random
from dataclasses import replace

import pytest
import torch

from model.backends.base import ExpertOutputs, Routing
from model.backends.native.backend import NativeBackend
from model.backends.torch.backend import TorchBackend, route
from model.batch import Bucket, CacheShape, Description
from model.families.architecture import Experts
from model.quant.quantizer import quantize
from model.spans import BLANK_PAGE, FIRST_PAGE, Grid, Span
from tests.support.instruction_sets import as_params, library_for
from tests.support.interpreter import needs_triton, triton_backend
from tests.support.models import error, pages

CPU = torch.device("cpu")
TORCH = TorchBackend(CPU, torch.float32)
ERRORS = {"int8": 0.03, "fp8": 0.05, "int4": 0.12}
ERRORS |= {"q4": 0.12, "q5": 0.06, "q6": 0.03, "q8": 0.008, "fp4": 0.16}
TRITON = [
    pytest.param(f"triton {n}", marks=[needs_triton, pytest.mark.sampled(one_in=9)])
    for n in ("float32", "bfloat16", "float16")
]


@pytest.fixture(scope="module", params=["torch", *as_params(), *TRITON])
def backend(request):
    if request.param == "torch":
        yield TORCH
    elif request.param.startswith("triton"):
        yield triton_backend(getattr(torch, request.param.split()[1]))
    else:
        with library_for(request.param) as library:
            yield NativeBackend(library)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(backend, *shape, scale=1):
    """Return float32 values that the back end's type holds exactly."""
    return (scale * torch.randn(shape)).to(backend.dtype).float()


def given(backend, tensor):
    return tensor.to(backend.device, backend.dtype, copy=True)


def assert_close(backend, ours, expected, atol=1e-4, rtol=1e-5):
    if backend.dtype != torch.float32:  # a few roundings of the typical value
        rtol = 2 * torch.finfo(backend.dtype).eps
        atol = rtol * expected.square().mean().sqrt().item()
    torch.testing.assert_close(ours.float().cpu(), expected, atol=atol, rtol=rtol)


def assert_near(backend, ours, expected):
    assert error(ours.float().cpu(), expected) < max(1e-3, 3 * torch.finfo(backend.dtype).eps)


def rounded_to_int8(x, size):
    """The native matmuls with groups round each `size` activations with one scale."""
    scales = [piece.abs().amax(1, keepdim=True) / 127 for piece in x.split(size, 1)]
    return torch.cat(
        [(p / s).round() * s for p, s in zip(x.split(size, 1), scales, strict=True)], 1
    )


def batch_of(spans, bucket=None, device=CPU):
    return Description(spans, CacheShape(800), bucket).on(device)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (7, 200, 799), (32, 576, 64), (101, 385, 96)]
)
def test_unquantized_matmuls(backend, stored, rows, inputs, outputs):
    weight = torch.randn(outputs, inputs).to(stored)
    x = randn(backend, rows, inputs)
    held = weight.to(backend.dtype).float()
    weight = weight.to(backend.device)
    residual = randn(backend, rows, outputs)
    expected = (x.double() @ held.double().T).float()
    x = given(backend, x)
    for _, pack, _ in backend.candidates("none"):
        linear = pack(weight)
        assert_close(backend, linear(x), expected)
        assert_close(backend, linear(x, given(backend, residual)), expected + residual)
    ids = torch.randint(outputs, (40,))
    table = backend.table(weight)
    assert torch.equal(table.rows(ids.to(backend.device)).float().cpu(), held[ids])
    assert_close(backend, table(x), expected)
    if backend.device == CPU:
        with pytest.raises(IndexError):
            table.rows(torch.tensor([outputs]))


@pytest.mark.parametrize("format_", ERRORS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 32, 16), (7, 96, 799), (32, 576, 64), (101, 1536, 48), (3, 2560, 6), (257, 160, 130)],
)
def test_quantized_matmuls(backend, format_, rows, inputs, outputs):
    if backend.name == "triton" and format_ == "int8" and rows > 100:
        inputs = 128
        rows = rows // 257 * 257 or 33  # the interpreter rounds one row at a time
    weight = torch.randn(outputs, inputs) / inputs**0.5
    x = randn(backend, rows, inputs)
    weight[0] = 0
    residual = randn(backend, rows, outputs)
    quantized = backend.quantize(weight, format_)
    plain = TORCH.reference_matmuls[format_].pack(quantize(weight, format_, CPU))(x)
    assert error(plain, x @ weight.T) < ERRORS[format_]
    if backend.name == "native" and format_ not in ("int8", "fp8"):
        rounded = rounded_to_int8(x, 256 if format_ == "int4" else 32)
        plain = TORCH.reference_matmuls[format_].pack(quantized)(rounded)
    on_a_gpu = TorchBackend(torch.device("cuda"), torch.float32).candidates(format_)
    x = given(backend, x)
    for _, pack, _ in (*backend.candidates(format_), *on_a_gpu * (backend is TORCH)):
        fast = pack(quantized)
        matmul = fast(x)
        assert_near(backend, matmul, plain)
        assert_near(backend, fast(x, given(backend, residual)), plain + residual)
        assert_near(backend, fast(x[-1:].clone()), matmul[-1:].float().cpu())
        for gelu in (False, True) if backend is not TORCH and not outputs % 2 else ():
            gated = backend.swiglu(x, fast, gelu)
            assert_near(backend, gated, TORCH.swiglu(plain, lambda x: x, gelu))


@pytest.mark.parametrize("rows", [1, 300])
def test_norm_and_swiglu(backend, rows):
    x = randn(backend, rows, 192, scale=30)
    weight = randn(backend, 192)
    normed = x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt() * weight
    assert_close(
        backend, backend.norm(given(backend, x), given(backend, weight), 1e-5), normed, 1e-5, 1.3e-6
    )
    gate, up = x.chunk(2, 1)
    assert_close(
        backend,
        backend.swiglu(given(backend, x), lambda x: x),
        gate * gate.sigmoid() * up,
        1e-5,
        1.3e-6,
    )
    expected = torch.nn.functional.gelu(gate.double() / 8, approximate="tanh").float() * up / 8
    assert_close(backend, backend.swiglu(given(backend, x / 8), lambda x: x, gelu=True), expected)


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (37, 352)])
def test_the_fused_norms_are_the_separate_ones(backend, rows, width):
    def norm(x, weight):
        return x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt() * weight

    x, branch, dense = (randn(backend, rows, width, scale=3) for _ in range(3))
    weights = randn(backend, 4, width)
    scalars = randn(backend, 2)
    residual = given(backend, x)
    normed = backend.add_and_norm(residual, given(backend, branch), given(backend, weights), 1e-5)
    x = x + norm(branch, weights[0])
    assert_near(backend, residual, x)
    for ours, weight in zip(normed, weights[1:], strict=True):
        assert_near(backend, ours, norm(x, weight))

    outputs = randn(backend, rows, 3, width)
    shares = torch.rand(rows, 3)
    kinds = torch.arange(rows) % 2
    summed = (outputs * shares[..., None]).sum(1)
    both = norm(dense, weights[0]) + norm(summed, weights[1])
    expected = (x + norm(both, weights[2])) * scalars[kinds, None]
    for routed in (
        ExpertOutputs(given(backend, outputs), shares.to(backend.device)),
        ExpertOutputs(given(backend, summed[:, None]), None),
    ):
        residual = given(backend, x)
        ours = backend.merge_branches(
            residual, given(backend, dense), routed, given(backend, weights[:3]),
            given(backend, scalars), kinds.to(backend.device), given(backend, weights[3]), 1e-5,
        )  # fmt: skip
        assert_near(backend, residual, expected)
        assert_near(backend, ours, norm(expected, weights[3]))


@needs_triton
@pytest.mark.parametrize("width", [32, 96, 512, 2304])
def test_tritons_norm_rounds_for_int8_and_hides_no_nan(width):
    backend = triton_backend(torch.float32, "int8")
    x = torch.randn(3, width)
    weight = torch.randn(width)
    x[2, 5] = torch.nan
    normed = backend.norm(given(backend, x), given(backend, weight), 1e-5)
    expected = TORCH.norm(x, weight, 1e-5)
    assert_close(backend, normed[:2], expected[:2])
    (codes, scales) = normed.rounded
    (right, right_scales) = TORCH.quantize_rows(expected, 127)
    assert (codes.cpu().int() - right)[:2].abs().max() <= 1 and not scales[2].isfinite()
    assert_near(backend, scales[:2], right_scales[:2])


def random_spans(rng):
    """Ragged spans on scattered pages. Only a span that is not kept may lack them."""
    scattered = rng.sample(pages(800), 800)
    spans = []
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
    batch = batch_of(spans)
    cos_sin = torch.rand(200, 2, (8, 16)[seed % 2])
    norms = randn(backend, (64, 96)[seed]) if seed < 2 else None
    cache = randn(backend, 2, FIRST_PAGE + 800, 32)
    qkv = randn(backend, len(batch.tokens), 6, 32, scale=30)
    expected = qkv.clone()
    stored = cache.clone()
    qkv, cache, gains = (t if t is None else given(backend, t) for t in (qkv, cache, norms))
    on_device = batch_of(spans, device=backend.device)
    backend.rope(qkv, cos_sin.to(backend.device), gains, 1e-5, on_device, cache)
    qkv = qkv.float().cpu()
    cache = cache.float().cpu()

    if norms is not None:
        expected[:, :4] = TORCH.norm(expected[:, :4], norms[:32], 1e-5)
        expected[:, 4] = TORCH.norm(expected[:, 4], norms[32:64], 1e-5)
        expected[:, 5] = TORCH.norm(expected[:, 5], norms[64:], 1e-5) if seed else expected[:, 5]
    cos, sin = cos_sin[batch.positions, None].unbind(2)
    first, second = expected[:, :5, : 2 * cos.shape[2]].chunk(2, 2)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    assert_close(backend, qkv, expected)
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


@pytest.mark.parametrize("seed", range(12))
def test_attention(backend, seed):
    bucket = Bucket(800, 800) if backend.is_capturable and seed % 4 == 0 else None
    rng = random.Random(seed)
    kv_heads = rng.randint(1, 3)
    group = rng.randint(1, 3)
    size = rng.choice([16, 64, 128])
    spans = random_spans(rng)
    window = rng.choice([0, 0, 1, 30])
    batch = batch_of(spans, bucket, backend.device)
    cache = randn(backend, 2 * kv_heads, FIRST_PAGE + 800, size)
    qkv = randn(backend, len(batch.tokens), kv_heads * (group + 2), size, scale=2)
    rows = [slice(e.row, e.row + e.stop - e.start) for e in batch.extents[:4]]
    for span in spans:
        cache[:, (span.pages or [])[span.start : span.stop]] = torch.nan  # which it must not read
    inputs = given(backend, qkv), batch, given(backend, cache), window

    output = backend.attention(*inputs)
    for span, own in zip(spans, rows, strict=True):
        expected = attend_plainly(span, qkv[own], cache, window)
        assert_close(backend, output[own], expected, rtol=1e-4)
    wanted = batch.wanted[: sum(len(span.wanted) for span in spans)]
    only_wanted = backend.attention(*inputs, only_wanted=True)
    assert_close(backend, only_wanted[wanted], output[wanted].float().cpu(), 1e-5, 1.3e-6)
    assert torch.equal(inputs[2].float().cpu().nan_to_num(), cache.nan_to_num())


@pytest.mark.parametrize(
    ("rows", "size", "window"), [(1, 80, 0), (3, 22, 0), (5, 512, 0), (32, 16, 90), (40, 256, 0)]
)
def test_attention_over_many_keys_and_large_heads(backend, rows, size, window):
    span = Span(
        [0] * rows, 700 - rows, [699], random.Random(0).sample(pages(800), 790), grid=Grid(1)
    )
    qkv = randn(backend, rows, 4, size)
    cache = randn(backend, 2, FIRST_PAGE + 800, size)
    expected = attend_plainly(span, qkv, cache, window)
    inputs = given(backend, qkv), batch_of([span], device=backend.device), given(backend, cache)
    for _ in range(2):  # the second finds the counts of the first's splits cleared
        assert_close(backend, backend.attention(*inputs, window), expected)
    inputs[0][:, :2] /= 4
    assert_close(backend, backend.attention(*inputs, window, scale=4 / size**0.5), expected)


@pytest.mark.parametrize("format_", ["none", "int8", "fp8", "int4"])
@pytest.mark.parametrize(
    ("rows", "kind"),
    [(1, "softmax"), (3, "sigmoid"), (70, "softmax"), (19, "sigmoid"), (9, "gemma")],
)
def test_routing_and_experts(backend, format_, rows, kind):
    if backend.name == "triton" and format_ == "int8":
        rows = min(rows, 5)  # the interpreter rounds one row at a time
    shape = Experts(frozenset(), 6, 3, 32, normalized=kind != "softmax")
    gelu = kind == "gemma"
    if kind == "sigmoid":
        shape = replace(shape, sigmoid=True, scale=2.5, groups=3, active_groups=2)
    x = randn(backend, rows, 64)
    router = torch.randn(6, 64) / 8
    bias, gains = (torch.randn(6) if kind == each else None for each in ("sigmoid", "gemma"))
    routed = randn(backend, rows, 64) if gelu else x
    weights, chosen = route(routed, Routing(shape, router, bias, gains))
    stacks = [randn(backend, 6 * 64, inputs, scale=1 / 8) for inputs in (64, 32)]
    gate_up, down = (TORCH.stack(quantize(stack, format_, CPU), 6) for stack in stacks)
    every = torch.stack([down[n](TORCH.swiglu(x, gate_up[n], gelu)) for n in range(6)], 1)
    expected = 1 + (every[torch.arange(rows)[:, None], chosen] * weights[..., None]).sum(1)

    routing = Routing(
        shape, *(t if t is None else t.to(backend.device) for t in (router, bias, gains)), gelu
    )
    packed = [backend.stack(quantize(stack, format_, backend.device), 6) for stack in stacks]
    x = given(backend, x)
    residual = given(backend, torch.ones(rows, 64))
    routed = given(backend, routed) if gelu else None
    ours = backend.experts(x, routing, *packed, residual.clone(), routed)
    # In 16 bits, int8's second rounding can fall another way. The native int4 rounds its inputs.
    is_exact = backend.dtype == torch.float32 and (backend.name, format_) != ("native", "int4")
    assert error(ours.float().cpu(), expected) < (1e-3 if is_exact else 0.02)
    x[0, 0] = torch.nan  # which spoils its own row alone
    spoiled = backend.experts(x, routing, *packed, residual, routed)
    assert spoiled[0].isnan().all() and torch.allclose(spoiled[1:], ours[1:], atol=1e-5)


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
