"""Triton's matmuls and attention, in every layout and in the tiles that a card races."""

import random

import pytest
import torch

from model.backends.base import Routing
from model.backends.layouts import layout_of, packed_row_bytes
from model.backends.torch.backend import TorchBackend, route
from model.batch import Bucket, CacheShape, Description
from model.families.architecture import Experts
from model.quant.groups import GROUPED
from model.quant.quantizer import quantize
from model.quant.weights import QuantizedWeight, dequantize
from model.spans import FIRST_PAGE, Grid, Span
from tests.support.interpreter import DEVICE, needs_triton, triton_backend
from tests.support.models import error, pages

pytestmark = needs_triton
CPU = torch.device("cpu")
TORCH = TorchBackend(CPU, torch.float32)
WITH_GROUPS = ["int4", *GROUPED]
PACKED = ["fp8", *WITH_GROUPS]
SIXTEEN_BITS = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def card_tiles(monkeypatch):
    """The interpreter takes the tiles of a GeForce card, in place of its own huge ones."""
    monkeypatch.setattr("model.backends.triton.tiles.INTERPRETED", False)


def each_tile(backend, choices):
    """Use each tile in turn, on a GPU. The interpreter has time for the first and the last."""
    ((key, tiles),) = choices
    for tile in tiles if DEVICE == "cuda" else {tiles[0], tiles[-1]}:
        backend.card.tiles[key] = tile
        yield tile


def with_every_code(format_, inputs=256):
    """Return a weight in which every code occurs, in every place of a group."""
    weight = quantize(torch.randn(256, inputs), format_, CPU)
    codes = (torch.arange(256)[:, None] + 37 * torch.arange(weight.codes.shape[1])).to(torch.uint8)
    if format_ == "fp8":
        codes[codes & 127 == 127] = 0  # e4m3's NaN
    return QuantizedWeight.of(format_, [codes, *weight.fields[1:]])


@pytest.mark.parametrize("dtype", [torch.float32, *SIXTEEN_BITS], ids=str)
@pytest.mark.parametrize("format_", PACKED)
def test_every_code_is_widened_to_the_files_own_value(format_, dtype):
    backend = triton_backend(dtype)
    weight = with_every_code(format_)
    identity = torch.eye(256, dtype=dtype, device=DEVICE)
    ours = backend.linear(weight.to(DEVICE))(identity).float().cpu().T
    expected = dequantize(weight, torch.float32)
    # The scale, the offset and the result are each rounded once. fp8 has only the last.
    largest = expected.abs()
    if format_ != "fp8":
        largest = largest.unflatten(1, (-1, 32)).amax(2).repeat_interleave(32, 1)
    roundings = 1 if format_ == "fp8" else 4
    assert (
        (ours - expected).abs() <= roundings * torch.finfo(dtype).eps / 2 * largest + 1e-7
    ).all()


@pytest.mark.skipif(DEVICE != "cuda", reason="the interpreter runs no PTX")
@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
@pytest.mark.parametrize("format_", PACKED)
def test_the_ptx_gives_the_bits_of_its_plain_twin(format_, dtype):
    weight = with_every_code(format_).to(DEVICE)
    identity = torch.eye(256, dtype=dtype, device=DEVICE)
    ours, plain = (triton_backend(dtype, allows_ptx=each).linear(weight) for each in (True, False))
    assert torch.equal(ours(identity), plain(identity))


def rounded_in_groups(x):
    groups = x.unflatten(1, (-1, 32))
    scales = groups.abs().amax(2, keepdim=True) / 127
    return ((groups / scales).round() * scales).flatten(1)


@pytest.mark.parametrize("format_", WITH_GROUPS)
def test_int8_activations_meet_the_files_own_values(format_):
    backend = triton_backend(torch.bfloat16, rounds=True)
    weight = with_every_code(format_)
    linear = backend.linear(weight.to(DEVICE))
    x = torch.randn(40, 256).bfloat16()
    x[:, 7] *= 30  # an outlier, which must cost only its own group any precision
    ((key, tiles),) = linear.choices(40)
    backend.card.tiles[key] = next(tile for tile in tiles if tile.rounds)
    wide = dequantize(weight, torch.float32)
    ours = linear(x.to(DEVICE)).float().cpu()
    assert error(ours, rounded_in_groups(x.float()) @ wide.T) < 0.004
    x[3, 100] = torch.nan
    assert linear(x.to(DEVICE)).isnan().all(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize(
    ("format_", "outputs", "rows"),
    [("q6", 640, 40), ("q8_0", 640, 130), ("q4_k", 203, 40), ("q3", 640, 5), ("none", 203, 5)],
)
def test_a_head_is_also_the_embedding_and_its_own_transpose(format_, outputs, rows):
    backend = triton_backend(torch.bfloat16, rounds=True)
    weight = quantize(torch.randn(outputs, 288 if outputs == 203 else 256), format_, CPU)
    table = backend.table(weight.to(DEVICE))
    wide = dequantize(weight, torch.float32)
    ids = torch.tensor([0, 7, 8, outputs // 2 - 1, outputs // 2, outputs // 2 + 1, outputs - 1])
    torch.testing.assert_close(table.rows(ids.to(DEVICE)).cpu(), wide[ids].bfloat16())
    probabilities = (3 * torch.randn(rows, outputs)).softmax(1).bfloat16()
    choices = table.transposed_choices(rows)
    for tile in each_tile(backend, choices) if choices else [None]:
        ours = table.transposed(probabilities.to(DEVICE)).float().cpu()
        assert error(ours, probabilities.float() @ wide) < 0.012, tile


def test_every_kernel_that_feeds_a_matmul_rounds_as_the_separate_one_does():
    from model.backends.triton.activations import round_groups

    backend = triton_backend(torch.bfloat16, rounds=True)
    x, weights = (torch.randn(rows, 96).to(DEVICE, torch.bfloat16) for rows in (40, 4))
    gate_up = backend.linear(quantize(torch.randn(192, 96) / 10, "q4", CPU).to(DEVICE))
    qkv, cache = (torch.randn(*size, 32).to(DEVICE, torch.bfloat16) for size in ((40, 4), (2, 2)))
    batch = Description([Span([0] * 40, 0, [0])], CacheShape(0)).on(backend.device)
    for y in (
        backend.norm(x, weights[0], 1e-5),
        *backend.add_and_norm(x.clone(), x, weights, 1e-5),
        backend.swiglu(x, gate_up),
        backend.attention(qkv, batch, cache),
    ):
        codes, pairs = y.rounded
        right_codes, right_pairs = round_groups(y.clone(), backend.card, 40)
        assert (codes.int() - right_codes).abs().max() <= 1  # these began from 16 bits
        torch.testing.assert_close(pairs[..., 0], right_pairs[..., 0], atol=0, rtol=0.005)
        assert torch.equal(pairs[..., 1], codes.unflatten(1, (-1, 32)).sum(2).float())


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("rows", [9, 32, 50, 130])
@pytest.mark.parametrize(
    "format_", ["none", "int8", "fp8", "int4", "q4_k", "q5_0", "q6", "q8_0", "fp4"]
)
def test_each_dense_tile_with_each_ending(card_tiles, format_, rows):
    backend = triton_backend(torch.bfloat16, rounds=True)
    inputs = 1024 if DEVICE == "cuda" or rows < 50 else 512
    if format_ == "int8" and DEVICE != "cuda":
        rows = min(rows, 9)  # the interpreter rounds one row at a time
    weight = quantize(torch.randn(192, inputs).bfloat16() / 32, format_, CPU)
    x = torch.randn(rows, inputs).bfloat16()
    residual = torch.randn(rows, 192).bfloat16()
    expected = TORCH.linear(weight)(x.float())
    linear = backend.linear(weight.to(DEVICE))
    x = x.to(DEVICE)
    for tile in each_tile(backend, linear.choices(rows)):
        wider = x.new_zeros(rows, 256)
        backend.matmul_into(linear, x, wider[:, 16:208])
        assert not wider[:, :16].any() and not wider[:, 208:].any()
        for ours, right in [
            (wider[:, 16:208], expected),
            (linear(x, residual.to(DEVICE, copy=True)), expected + residual),
            (backend.swiglu(x, linear, gelu=True), TORCH.swiglu(expected, lambda y: y, gelu=True)),
        ]:
            assert error(ours.float().cpu(), right) < (0.015 if tile.rounds else 0.01), tile
        assert torch.equal(linear(x), wider[:, 16:208])  # the splits' counts were cleared


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("format_", ["none", "fp8", "q4_k", "q8_0"])
def test_each_expert_tile_with_any_number_of_rows_and_with_padding(card_tiles, format_):
    backend = triton_backend(torch.bfloat16, rounds=True)
    counts = [0, 1, 16, 17, 33, 85]
    chosen = torch.arange(6).repeat_interleave(torch.tensor(counts))[torch.randperm(152)]
    routed = torch.eye(64)[[*chosen, *[0] * 8]]  # expert 0 has only the padding
    routing = Routing(Experts(frozenset(), 6, 1, 64), 3 * torch.eye(6, 64))
    stacks = [quantize(torch.randn(6 * n, 64).bfloat16() / 8, format_, CPU) for n in (128, 64)]
    x = torch.randn(160, 64).bfloat16()
    plain = [TORCH.stack(each, 6) for each in stacks]
    expected = TORCH.experts(x.float(), routing, *plain, torch.zeros(160, 64), routed)[:152]
    assert route(routed, routing)[1][:152, 0].tolist() == chosen.tolist()

    from model.backends.triton.routing import route as route_on_device

    routing = routing._replace(router=routing.router.to(DEVICE))
    gate_up, down = (backend.stack(each.to(DEVICE), 6) for each in stacks)
    x, routed, live = x.to(DEVICE), routed.to(DEVICE, x.dtype), torch.tensor([152], device=DEVICE)
    assert route_on_device(routed, routing, live, None, backend.card).counts.tolist() == counts
    tiles = (each_tile(backend, stack.choices(160, 1 / 6)) for stack in (gate_up, down))
    for tile, _ in zip(*tiles, strict=True):
        ours = backend.experts(x, routing, gate_up, down, torch.zeros_like(x), routed, live)
        assert error(ours[:152].float().cpu(), expected) < 0.02, tile


@pytest.mark.parametrize(("size", "window"), [(128, 0), (256, 150), (512, 0)])
def test_each_attention_tile_on_a_mixed_batch_with_its_keys_split(card_tiles, size, window):
    backend = triton_backend(torch.bfloat16, rounds=True)
    table = random.Random(0).sample(pages(400), 400)
    spans = [
        Span([0] * 35, 265, [299], table[:300], grid=Grid(4)),
        Span([0] * 3, 390, [390], table),
    ]
    qkv = torch.randn(38, 4, size).bfloat16()
    cache = torch.randn(2, FIRST_PAGE + 400, size).bfloat16()
    plain = Description(spans, CacheShape(400)).on(CPU)
    expected = TORCH.attention(qkv.float(), plain, cache.float(), window)
    batch = Description(spans, CacheShape(400), Bucket(48, 2)).on(backend.device)
    qkv = torch.cat([qkv, torch.full((10, 4, size), torch.nan, dtype=qkv.dtype)]).to(DEVICE)
    for tile in each_tile(backend, backend.attention_choices(qkv, cache)):
        ours = backend.attention(qkv, batch, cache.to(DEVICE), window)[:38]
        assert error(ours.float().cpu(), expected) < 0.006, tile


def test_attention_takes_more_spans_than_one_launch_does(monkeypatch):
    import triton.language as tl

    monkeypatch.setattr("model.backends.triton.attention._SPANS", tl.constexpr(2))
    if DEVICE == "cuda":  # where a compiled kernel has its own copy of that constant
        monkeypatch.undo()
    spans = [Span([0] * (1 + n % 3), 0, [0]) for n in range(300 if DEVICE == "cuda" else 5)]
    description = Description(spans, CacheShape(0))
    backend = triton_backend(torch.float32)
    qkv = torch.randn(len(description.on(CPU).tokens), 3, 16)
    cache = torch.zeros(2, FIRST_PAGE, 16)
    ours = backend.attention(qkv.to(DEVICE), description.on(backend.device), cache.to(DEVICE))
    assert error(ours.cpu(), TORCH.attention(qkv, description.on(CPU), cache)) < 1e-5


# The bits of a weight in the smallest file that is read as each format.
FILE_BITS = {"q4_0": 4.5, "q4": 5, "q4_k": 4.5, "q5_0": 5.5, "q5": 6, "q5_k": 5.5, "q6": 6.5625}
FILE_BITS |= {"q8_0": 8.5, "fp4": 4.5, "int4": 5, "fp8": 8, "int8": 8}
FILE_BITS |= {"q2": 2.625, "q3": 3.4375, "iq4": 4.5, "iq4_xs": 4.25}
FILE_BITS |= {
    "q4_g64": 4.25,
    "q4_g128": 4.125,
    "q4_g256": 4 + 16 / 2816,
    "q8_g128": 8.125,
    "q8_g256": 8,
}


@pytest.mark.parametrize("format_", FILE_BITS)
def test_a_packed_matrix_takes_little_more_than_its_file(format_):
    from model.backends.triton.packing import pack

    is_by_256 = (
        format_ in ("q2", "q3", "q4_k", "q5_k", "q6", "iq4_xs") or layout_of(format_).span > 64
    )
    # These are the shapes of DiffusionGemma's experts, whose inputs are no multiple of 128.
    for outputs, inputs in [(1408, 2816)] if is_by_256 else [(1408, 2816), (2816, 704)]:
        weight = quantize(torch.randn(1, inputs), format_, CPU)[torch.zeros(outputs, dtype=int)]
        held = sum(each.nbytes for each in pack(weight, torch.bfloat16).planes if each is not None)
        assert held == outputs * packed_row_bytes(format_, inputs, itemsize=2)
        assert held <= 1.06 * outputs * inputs * FILE_BITS[format_] / 8
