"""What only the native back end promises: steady rows, its sampler, and its share of the host."""

import math
import os
import random
import subprocess

import pytest
import torch

from model.backends.base import Routing
from model.backends.layouts import native_row_bytes
from model.backends.native import compiler
from model.backends.native.backend import NativeBackend
from model.backends.native.matmuls import BatchInvariantOneDnnLinear
from model.backends.torch.backend import TorchBackend
from model.backends.torch.sampler import RowSampling, TorchSampler
from model.batch import CacheShape, Description
from model.families.architecture import Experts
from model.quant.groups import GROUPED
from model.quant.quantizer import quantize
from model.quant.weights import QuantizedWeight, dequantize
from model.runtime import quotas
from model.sampling import Head
from model.spans import FIRST_PAGE, Grid, Sampling, Span
from tests.support.fixtures import DEMO
from tests.support.instruction_sets import INSTRUCTION_SETS, X86, as_params, library_for
from tests.support.models import error, load_runner, pages
from tests.support.server import Server

BASES = sorted({each.base for each in GROUPED.values()})
CPU = torch.device("cpu")
TYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(scope="module", params=as_params())
def library(request):
    with library_for(request.param) as library:
        yield library


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.skipif("SSE2" not in INSTRUCTION_SETS, reason="needs an x86 compiler")
@pytest.mark.parametrize("name", ["AVX-VNNI", "AVX-512", "AVX-512 VNNI BF16"])
@pytest.mark.exhaustive
def test_the_real_intrinsics_compile(name):
    flags = [*X86[name][1].split(), "-O1", "-fopenmp", "-Werror=implicit-function-declaration"]
    subprocess.run(["cc", *flags, "-c", compiler.SOURCE, "-o", os.devnull], check=True)


@pytest.mark.parametrize("kind", [*TYPES, "int8", "fp8", "int4", *BASES], ids=str)
def test_a_row_has_the_same_bits_in_a_tile_of_any_height(library, kind):
    backend = NativeBackend(library, kind if kind in TYPES else torch.float32)
    weight = torch.randn(70, 1056) / 32
    x = torch.randn(131, 1056)
    packed = weight if kind in TYPES else backend.quantize(weight, kind)
    linear = backend.linear(packed)
    whole = linear(x)
    gated = backend.swiglu(x, linear)
    held = dequantize(packed, torch.float32) if kind in GROUPED else weight
    assert error(whole, x @ held.T) < (0.01 if kind in TYPES or kind in GROUPED else 0.11)
    assert torch.equal(gated, backend.swiglu(whole, lambda x: x))
    for rows in (*range(1, 10), 13, 32):
        assert torch.equal(linear(x[-rows:]), whole[-rows:]), rows


@pytest.mark.parametrize("formats", [("none", "none"), ("int4", "int4"), ("q4", "q8")])
def test_experts_give_a_row_the_same_bits_in_any_batch(library, formats):
    backend = NativeBackend(library)
    x = torch.randn(300, 64)
    routing = Routing(Experts(frozenset(), 3, 2, 32), torch.randn(3, 64), None)
    weights = [backend.quantize(torch.randn(192, 64 >> n), formats[n]) for n in (0, 1)]
    stacks = [backend.stack(each, 3) for each in weights]
    plain = TorchBackend(CPU, torch.float32)
    whole = backend.experts(x, routing, *stacks, torch.zeros(300, 64))
    expected = plain.experts(x, routing, *(plain.stack(w, 3) for w in weights), 0 * x)
    assert error(whole, expected) < 0.02
    assert torch.equal(backend.experts(x[-2:], routing, *stacks, torch.zeros(2, 64)), whole[-2:])


def test_int4_is_exact_at_the_largest_codes_and_hides_no_nan(library):
    codes = torch.full((16, 256), 0xFF, dtype=torch.uint8)
    ones = torch.ones(16, 16).bfloat16()
    linear = NativeBackend(library).linear(QuantizedWeight("int4", codes, ones, 0 * ones))
    x = torch.tensor([[127.0], [-127.0], [1.0]]).repeat(2, 512)
    x[2, 300] = math.nan
    x[5, 0] = math.inf
    for y in (linear(x)[:3], linear(x[3:])):
        assert y[:2, 0].tolist() == [7 * 127 * 512, -7 * 127 * 512] and y[2].isnan().all()


@pytest.mark.parametrize("format_", GROUPED)
def test_groups_are_exact_at_the_largest_codes_and_can_be_read_back(library, format_):
    backend = NativeBackend(library)
    inputs = 256 + max(32, GROUPED[format_].span)
    x = torch.tensor([[127.0], [-127.0], [1.0]]).repeat(2, inputs)
    weight = backend.quantize(torch.randn(37, inputs), format_)
    weight.codes[:2] = torch.tensor([[0xFF], [0x77]], dtype=torch.uint8)
    weight.factors[:, 1] *= 4
    table = backend.table(weight)
    wide = dequantize(weight, torch.float32)
    x[2, 260] = math.nan
    torch.testing.assert_close(table.rows(torch.arange(37)), wide)
    assert table.packed.nbytes in [n * native_row_bytes(format_, inputs) for n in (40, 48, 64)]
    for y in (table(x), table(x[:3])):
        assert error(y[:2], x[:2] @ wide.T) < 1e-5 and y[2].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_every_narrow_value_is_widened_exactly(library, dtype):
    backend = NativeBackend(library)
    if dtype.itemsize == 1:
        codes = torch.arange(256, dtype=torch.uint8)
        weight = QuantizedWeight("fp8", codes[:, None].repeat(1, 32), torch.ones(256))
        ours = backend.linear(weight)(torch.eye(32)[5:6])[0]
        values = codes.view(dtype).float()
    else:
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)
        ours = backend.table(values).rows(torch.arange(256))
        values = values.float()
    assert torch.equal(ours.isfinite(), finite := values.isfinite())
    assert torch.equal(ours[finite], values[finite])


@pytest.mark.parametrize("dtype", TYPES[1:])
@pytest.mark.parametrize("size", [6, 64])
def test_a_narrow_cache_rounds_as_torch_does_and_reads_back_the_same(library, dtype, size):
    backend = NativeBackend(library)
    rows = 40
    cache = torch.zeros(2, FIRST_PAGE + rows, size, dtype=dtype)
    qkv = torch.randn(rows, 3, size)
    qkv[:, 2] *= 10.0 ** torch.linspace(-9, 3, size)
    qkv[0, 2, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-11])  # ties, in one type each
    expected = qkv[:, 1:].to(dtype)
    unturned = torch.tensor([[1.0], [0.0]]).repeat(rows, 1, 1)

    def attend(start):
        span = Span([0] * (rows - start), start, [rows - 1], pages(rows), not start, Grid(1))
        batch = Description([span], CacheShape(rows)).on(CPU)
        own = qkv[start:].clone()
        backend.rope(own, unturned, None, 0, batch, cache)
        return backend.attention(own, batch, cache)

    whole = attend(0)
    assert torch.equal(cache[:, FIRST_PAGE:], expected.transpose(0, 1))
    assert torch.equal(attend(37), whole[37:])
    qkv[0, 2, :2] = torch.tensor([math.nan, 1e5 if dtype == torch.float16 else math.inf])
    assert not attend(0)[0, :2].isfinite().any()


def test_int4_weights_are_as_good_as_torchs_and_better_where_it_matters(library):
    weight = torch.randn(37, 128)
    importance = torch.rand(128) ** 4 + 0.01
    weight[0] = 0
    weight[1, :32] = 3
    weight[2, 0] = 10

    def loss(quantized):
        return ((dequantize(quantized, torch.float32) - weight).square() * importance).sum().item()

    ours = NativeBackend(library).quantize(weight, "int4", importance)
    assert loss(ours) == pytest.approx(loss(quantize(weight, "int4", CPU, importance)), rel=0.01)
    assert loss(ours) < 0.85 * loss(quantize(weight, "int4", CPU))
    assert dequantize(ours, torch.float32)[0].abs().max() < 1e-20
    weight[5, 40] = math.nan
    assert dequantize(NativeBackend(library).quantize(weight, "int4"), torch.float32)[5, 40].isnan()


@pytest.mark.parametrize("size", [5, 799, 4500])
def test_the_sampler_gives_torchs_tokens_and_measures(library, size):
    rng = random.Random(size)
    rows = []
    for position in range(150):
        sampling = Sampling(
            rng.choice([0, 0, 1e-300, 0.3, 1.0, 2.0]),
            rng.choice([1.0, 1.0, 0.0, 0.5, 0.9]),
            rng.choice([0, 0, 1, 3, 40, 10**6]),
            rng.getrandbits(63),
            rng.random() < 0.5,
            rng.choice([None, "entropy", "margin"]),
        )
        rows.append(
            RowSampling(sampling, position, rng.randrange(9), rng.choice([None, 1, size - 1]))
        )
    logits = 3 * torch.randn(len(rows), size)
    logits[::7, 1] = 15
    logits[1::7, 2] = -torch.inf
    logits[2::7, 4] = 20  # the first is banned
    expected = TorchSampler(Head(size, [1, 3]), CPU).draw(logits.clone(), rows, 0.0)
    ours = NativeBackend(library).sampler(Head(size, [1, 3]), 0).draw(logits, rows, 0.0)
    assert torch.equal(ours[:, 0], expected[:, 0])
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("size", [5, 799, 4500])
def test_the_capped_sampler_gives_torchs_draws_and_leaves_probabilities(library, size):
    rng = random.Random(size)
    rows = []
    for position in range(60):
        filters = rng.choice([0, 0.5, 1.0]), rng.choice([1.0, 1.0, 0.9]), rng.choice([0, 0, 3])
        sampling = Sampling(*filters, position, False, "entropy", rng.choice([0.4, 0.8]))
        rows.append(RowSampling(sampling, position, 1))
    logits = torch.randn(len(rows), size) * torch.logspace(-1, 1.3, len(rows))[:, None]
    logits[::7, 1] = 25
    logits[-1, 2] = math.nan  # the first is banned
    z = (
        30
        * (logits / 30).tanh()
        / torch.tensor([[row.sampling.schedule_temperature] for row in rows])
    )
    head = Head(size, [1, 3], 30.0, is_self_conditioning=True)
    expected = TorchSampler(head, CPU).draw(left := logits.clone(), rows, 30.0)[:-1]
    ours = NativeBackend(library).sampler(head, 0).draw(logits, rows, 30.0)
    assert torch.equal(ours[:-1, ::4], expected[:, ::4]) and ours[-1, 1].isnan()
    assert not torch.equal(expected[:, 0], expected[:, 4])
    torch.testing.assert_close(ours[:-1], expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close([logits[:-1], left[:-1]], [z.softmax(1)[:-1]] * 2, atol=1e-5, rtol=0)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, 0.9, 2, tempered=True)])
def test_the_sampler_keeps_small_odds_and_shows_a_nan(library, sampling):
    logits = torch.tensor([[30.0, 0], [1, math.nan], [math.nan] * 2, [math.inf, 0], [2, 2]])
    out = (
        NativeBackend(library)
        .sampler(Head(2), 0)
        .draw(logits, [RowSampling(sampling, 0, 0)] * 5, 0.0)
    )
    assert out[1:4, 1].isnan().all() and set(out[:, 0].tolist()) <= {0, 1}
    if not sampling.temperature:
        assert out[0, 1] == pytest.approx(math.exp(-30), rel=1e-4, abs=0) and out[4, 0] == 0


def test_onednn_in_bfloat16_gives_a_row_the_same_bits_in_any_batch(monkeypatch):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # then its float32 kernel stands in
        pack = torch.ops.mkldnn._reorder_linear_weight
        run = torch.ops.mkldnn._linear_pointwise
        monkeypatch.setattr(torch.ops.mkldnn, pack.__name__, lambda w, n: pack(w.float(), n))
        monkeypatch.setattr(torch.ops.mkldnn, run.__name__, lambda x, *rest: run(x.float(), *rest))
    weight = torch.randn(96, 512)
    x = torch.randn(70, 512)
    linear = BatchInvariantOneDnnLinear(weight)
    assert error(linear(x), x @ weight.T) < 0.01
    assert torch.equal(linear(x[-1:]), linear(x)[-1:])


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "int8"}, {"quantize": "int4"}],
    ids=str,
)
def test_logits_have_the_same_bits_alone_in_a_batch_after_a_prefix_and_on_any_threads(options):
    runner = load_runner(DEMO, **options)
    tokens = range(20, 150)
    threads = torch.get_num_threads()

    def span(start, stop, first_page=0):
        wanted = range(max(start, 120), stop)
        return Span(tokens[start:stop], start, wanted, pages(stop, first_page), True, Grid(1))

    alone = runner.logits([span(0, 130)])
    assert torch.equal(runner.logits([span(0, 123, 200), span(0, 130, 400)])[3:], alone)
    assert torch.equal(runner.logits([span(97, 130)]), alone)
    assert torch.equal(torch.cat([runner.logits([span(n, n + 1)]) for n in range(120, 130)]), alone)
    try:
        torch.set_num_threads(threads + 5)
        assert torch.equal(load_runner(DEMO, **options).logits([span(0, 130)]), alone)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 3),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_cores_are_those_of_the_affinity_and_the_quota(tmp_path, monkeypatch, files, cores):
    siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    for name, text in (files | siblings | {"own": "0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, path in {"_CGROUP": "", "_CPUS": "", "_OWN_CGROUP": "own"}.items():
        monkeypatch.setattr(quotas, name, tmp_path / path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 1, 2}, raising=False)
    assert quotas.usable_cores() == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize(("variable", "threads"), [("", 1), ("2", 2)])
def test_the_worker_keeps_to_its_affinity_unless_it_is_told_a_number(variable, threads):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with Server("--model", "demo", env={"OMP_NUM_THREADS": variable}) as server:
            assert server.health()["threads"] == threads
    finally:
        os.sched_setaffinity(0, allowed)
