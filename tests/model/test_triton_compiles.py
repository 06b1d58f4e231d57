"""What the real models would launch compiles for each card, fits it, and is not bound by issue."""

import functools

import pytest

from tests.support.fake_cuda import SHARED_KIB
from tests.support.fixtures import SHAPES
from tests.support.interpreter import needs_triton
from tests.support.tools import compile_ahead, lines_of, needs_gxx

pytestmark = [needs_gxx, needs_triton]
HOT = ("_matmul", "_grouped_matmul", "_attention")
GEFORCE = [86, 89, 120]
ONE_AS_A_RULE = [89, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in (86, 120))]
# The most instructions that a weight may take, in a tile of 32 rows.
MOST_INSTRUCTIONS = dict.fromkeys(["int4", "fp8", "q4", "q4_0", "q4_k", "q4_g128", "q8", "q8_0"], 4)
MOST_INSTRUCTIONS |= dict.fromkeys(["q5", "q5_0", "q5_k", "q6", "fp4"], 6)
MOST_INSTRUCTIONS |= dict.fromkeys(["q2", "q3", "iq4", "iq4_xs", "iq2"], 6)
MOST_MULTIPLIES = {256: 1.2, 512: 1.5}  # of attention over those that it needs, by head size


@functools.cache
def tiles_on(capability):
    return lines_of("compile_tiles", str(capability), *MOST_INSTRUCTIONS)


def spills(kernel):
    return sum(loop.get("LDL", 0) + loop.get("STL", 0) for loop in kernel["loops"])


@pytest.mark.parametrize("capability", ONE_AS_A_RULE)
def test_a_weight_takes_few_instructions_in_every_tile_of_a_step(capability):
    matmuls = [each for each in tiles_on(capability) if each["name"] == "_matmul"]
    assert {each["format"] for each in matmuls} == set(MOST_INSTRUCTIONS)
    for kernel in matmuls:
        (loop,) = kernel["loops"]  # the only one over the inputs, so it decodes the scales too
        tile = kernel["constants"]
        weights = tile["BN"] * tile["BK"]
        assert tile["BM"] == 32 and kernel["warps"] * loop["HMMA"] * 2048 == weights * 32
        each = 32 * kernel["warps"] * sum(loop.values()) / weights
        assert each <= MOST_INSTRUCTIONS[kernel["format"]] and not spills(kernel), kernel


@pytest.mark.parametrize("capability", ONE_AS_A_RULE)
def test_attention_wastes_few_multiplies_on_large_heads(capability):
    kernels = [each for each in tiles_on(capability) if each["name"] == "_attention"]
    assert {each["constants"]["SIZE"] for each in kernels} == set(MOST_MULTIPLIES)
    for kernel in kernels:
        (loop,) = kernel["loops"]
        tile = kernel["constants"]
        done = kernel["warps"] * loop["HMMA"] * 2048 * tile["SIZE"] / tile["VALUES"]
        needed = 2 * tile["BM"] * tile["BN"] * tile["SIZE"]
        assert 1 <= done / needed <= MOST_MULTIPLIES[tile["SIZE"]] and not spills(kernel), kernel


def check(capability, *settings):
    kernels = compile_ahead(capability, *({"layers": 2} | each for each in settings))
    assert {each["name"] for each in kernels} >= {*HOT, "_choose", "_rope", "_route"}
    assert [each for each in kernels if each["shared"] > 1024 * SHARED_KIB[capability]] == []
    return [each for each in kernels if each["name"] in HOT]


@pytest.mark.exhaustive
def test_diffusion_gemmas_usual_file_compiles_and_spills_nothing_in_a_main_loop():
    hot = check(89, {"model": "DiffusionGemma", "stored": "Q4_K_M"})
    assert any(kernel["rounds"] for kernel in hot)
    assert [kernel for kernel in hot if spills(kernel) or not kernel["loops"]] == []


@pytest.mark.exhaustive
def test_the_kernels_of_a_small_card_compile_and_spill_nothing_in_a_main_loop():
    stored = {"embed": "q6", "experts.gate_up": "q2", "experts": "iq4", "layers": "q3"}
    run = {"model": "DiffusionGemma", "layers": 1, "stored": stored, "offload": "experts"}
    kernels = compile_ahead(86, run)
    assert {each["name"] for each in kernels} >= {"_fetch", "_look_up", "_transposed_matmul"}
    assert [
        each for each in kernels if each["shared"] > 1024 * SHARED_KIB[86] or spills(each)
    ] == []


@pytest.mark.exhaustive
def test_the_router_that_chooses_by_blocks_compiles_and_fits():
    run = {"model": "LLaDA2.2-mini", "layers": 2}
    kernels = {each["name"]: each for each in compile_ahead(86, run)}
    assert kernels["_route_blocks"]["shared"] <= 1024 * SHARED_KIB[86]


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("capability", [80, *GEFORCE, 90])
def test_every_tile_that_is_raced_compiles_and_fits(capability, dtype):
    runs = [{"model": model, "quantize": "int4"} for model in SHAPES]
    runs += [{"model": "DiffusionGemma", "quantize": how} for how in ("none", "int8", "fp8")]
    runs += [{"model": "DiffusionGemma", "stored": each} for each in ("Q4_K_M", {"layers": "fp4"})]
    hot = check(capability, *(each | {"dtype": dtype, "every_tile": True} for each in runs))
    assert [kernel for kernel in hot if not kernel["loops"]] == []
    if capability in GEFORCE:
        assert [kernel for kernel in hot if spills(kernel)] == []


@pytest.mark.exhaustive
def test_what_a_turing_card_would_launch_compiles_and_fits():
    common = {"quantize": "fp8", "kernels": "triton"}
    check(
        75,
        common,
        common | {"model": "DiffusionGemma"},
        common | {"stored": "Q4_K_M", "quantize": "none"},
    )
