"""Every kernel that the real models would launch compiles for each card, and fits it."""

import functools

import pytest

from tests.support.fixtures import SHAPES
from tests.support.interpreter import needs_triton
from tests.support.tools import compile_ahead, dry_runs, needs_gxx

pytestmark = [needs_gxx, needs_triton]
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most for one block
HOT = ("_matmul", "_grouped_matmul", "_attention")


@functools.cache
def variants(dtype, models):
    common = {"layers": 2, "kernels": "triton", "dtype": dtype}
    formats = ("none", "int8", "fp8", "int4")
    # DiffusionGemma's int4 has an int8 head, and its own kernels do not depend on the format.
    pairs = [(m, how) for m in models for how in formats if m != "DiffusionGemma" or how == "int4"]
    grouped = {"q_proj": "q4", "k_proj": "q5", "v_proj": "q6", "up_proj": "fp4", "blocks": "q8"}
    in_experts = {"experts.gate_up": "fp4", "experts.down": "q6"}
    files = {"stored": grouped}, {"model": "DiffusionGemma", "stored": in_experts}
    runs = dry_runs(
        *(common | each for each in [*({"model": m, "quantize": q} for m, q in pairs), *files])
    )
    assert not any(run["compiled_while_serving"] for run in runs)
    return list({key: call for run in runs for key, call in run["variants"].items()}.values())


def check(capability, dtype, models):
    kernels = compile_ahead(capability, variants(dtype, models))
    assert {each["kernel"][0] for each in kernels} >= {*HOT, "_sample", "_rope", "_route"}
    assert [each for each in kernels if each["shared"] > 1024 * SHARED_KIB[capability]] == []
    return [each for each in kernels if each["kernel"][0] in HOT]


@pytest.mark.parametrize(
    ("capability", "dtype", "models"),
    [
        (89, "bfloat16", ("LLaDA-8B",)),
        *(
            pytest.param(capability, dtype, tuple(SHAPES), marks=pytest.mark.exhaustive)
            for dtype in ("bfloat16", "float16")
            for capability in (80, 86, 89, 90, 120)
        ),
    ],
)
def test_the_hot_kernels_spill_nothing_and_stream_into_tensor_cores(capability, dtype, models):
    hot = check(capability, dtype, models)
    assert [
        k for k in hot if k["spilled"] or not (k["tensor_cores"] and k["asynchronous_copies"])
    ] == []


@pytest.mark.exhaustive
def test_what_a_turing_card_would_launch_compiles_and_fits():
    common = {"layers": 2, "quantize": "int4", "capability": [7, 5]}
    runs = dry_runs(common, common | {"model": "DiffusionGemma"})
    kernels = compile_ahead(75, list((runs[0]["variants"] | runs[1]["variants"]).values()))
    assert max(each["shared"] for each in kernels) <= 1024 * SHARED_KIB[75]
    assert [each["spilled"] for each in kernels if each["kernel"][0] == "_matmul"] == [0]
