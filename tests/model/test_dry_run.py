"""The user's own set-up, LLaDA-8B on one CUDA card, and other real shapes, on fake tensors."""

import pytest

from tests.support.interpreter import needs_triton
from tests.support.tools import dry_runs, needs_gxx

pytestmark = [needs_gxx, needs_triton]
CARDS = {"none": (24, 4096), "int8": (12, 3000), "fp8": (12, 3000), "int4": (6.9, 1700)}

FILES = ["GGUF", "gemma in GGUF", "NVFP4", "FP8", "saved", "other types", "gemma in other types"]
OTHER_TYPES = {"q_proj": "q4_0", "k_proj": "q5_k", "v_proj": "q8_g128", "gate_up": "q4_g64"}
OTHER_TYPES |= {"down_proj": "q5", "blocks": "q4", "layers": "q8"}
GEMMAS = ["gemma in none", "gemma in int8", "gemma in fp8"]
OFFLOADED = {"gemma on 15 GB": 15, "gemma on 11 GB": 11, "gemma on 7 GB": 7}
SLOW = (
    *OFFLOADED,
    "torch",
    "fp8",
    "int8",
    "experts in int8",
    "gemma",
    "GGUF",
    *FILES[-2:],
    *GEMMAS,
)


def cases(*names):
    return [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in SLOW)) for name in names]


@pytest.fixture(scope="module")
def runs(pytestconfig):
    """One process makes them all, because most of a run's time is its start."""
    eight_b = {
        how: {"gigabytes": card[0], "quantize": how, "whole_requests": how == "none"}
        for how, card in CARDS.items()
    }
    small = {"layers": 2}
    experts = {"model": "LLaDA2-mini", "layers": 3, "kernels": "triton"}
    gemma = small | {"model": "DiffusionGemma", "kernels": "triton"}
    settings = eight_b | {
        "torch": eight_b["int4"] | {"kernels": "torch"},
        "Turing": small | {"quantize": "int4", "capability": [7, 5]},
        "Turing, torch": small | {"quantize": "int4", "capability": [7, 5], "kernels": "torch"},
        "experts": experts,
        "experts in int8": experts | {"quantize": "int8"},
        "gemma": {
            "model": "DiffusionGemma",
            "gigabytes": 24,
            "quantize": "int4",
            "kernels": "triton",
        },
        "GGUF": {"gigabytes": 6.9, "stored": "Q4_K_M"},
        "gemma in GGUF": {"model": "DiffusionGemma", "stored": "Q4_K_M", "gigabytes": 20.5},
        **{
            name: {"model": "DiffusionGemma", "stored": "Q4_K_M", "gigabytes": gigabytes}
            for name, gigabytes in OFFLOADED.items()
        },
        "all offloaded": gemma | {"stored": "Q4_K_M", "offload": "experts", "few_graphs": True},
        "other types": small | {"stored": OTHER_TYPES},
        "gemma in other types": gemma | {"stored": OTHER_TYPES},
        **{name: gemma | {"quantize": name.split()[-1]} for name in GEMMAS},
        "NVFP4": gemma | {"stored": {"layers": "fp4"}},
        "FP8": gemma | {"stored": {"layers": "fp8"}},
        "saved": small | {"stored": {"blocks": "int4", "ff_out": "int8"}},
        "too large": {"gigabytes": 12},
        "too large in int4": {"gigabytes": 5.5, "quantize": "int4"},
        "too much cache": {"gigabytes": 24, "cache_tokens": 20_000},
    }
    if not pytestconfig.getoption("--exhaustive"):
        settings = {name: each for name, each in settings.items() if name not in SLOW}
    return dict(zip(settings, dry_runs(*settings.values()), strict=True))


@pytest.mark.parametrize("name", cases(*CARDS, "torch"))
def test_llada_8b_starts_and_serves_inside_the_card(runs, name):
    run = runs[name]
    (gigabytes, least_cache) = CARDS.get(name, CARDS["int4"])
    assert (run["dtype"], run["served"]) == ("bfloat16", 9)
    assert run["cache_tokens"] >= least_cache
    assert run["streams"] == (1 if name == "torch" else 2)  # the default, and one for all captures
    # The plan is true: it counts the weights and the graphs, and its reserve is left over.
    assert abs(run["unaccounted_bytes"]) < 0.005 * run["weight_bytes"]
    assert run["graph_bytes"][0] <= run["graph_bytes"][1]
    assert run["most_bytes"] < gigabytes * 1e9 - 300e6


@pytest.mark.parametrize(
    "name",
    cases(
        *CARDS, "Turing", "experts", "experts in int8", "gemma", *GEMMAS, *FILES, "all offloaded"
    ),
)
def test_a_tick_is_one_upload_one_graph_and_one_copy_back_and_compiles_nothing(runs, name):
    has_large_graphs = runs[name]["graph_rows"] >= 512  # a full card keeps only those of a step
    assert has_large_graphs or name in ("int4", "gemma")
    for tick in (runs[name]["first_step" if has_large_graphs else "step"], runs[name]["step"]):
        assert (tick["pinned_uploads"], tick["syncs"]) == ([True], ["tolist"])
        assert (tick["replays"], tick["launched_by_the_host"]) == (1, 0)
    assert runs[name]["served"] == 9 and runs[name]["compiled_while_serving"] == []


@pytest.mark.parametrize("kind", ["plain", "penalties", "logprobs"])
def test_whole_requests_under_a_threshold_launch_nothing_but_graphs(runs, kind):
    whole = runs["none"]["whole"][kind]
    assert whole["launched_by_the_host"] == 0 and whole["replays"] == len(whole["syncs"]) >= 2


def test_a_step_of_diffusion_gemmas_usual_file_is_at_most_14_launches_a_layer(runs):
    run = runs["gemma in GGUF"]
    assert run["layers"] == 30 and sum(run["step"]["launches"].values()) <= 14 * 30
    assert run["longest"] == 8256 and run["most_bytes"] < 20.5e9 - 300e6
    assert run["offload"] is None


@pytest.mark.parametrize("name", cases(*OFFLOADED))
def test_a_smaller_card_serves_a_long_prompt_with_some_experts_offloaded(runs, name):
    run = runs[name]
    assert run["longest"] == 8256 and run["most_bytes"] < OFFLOADED[name] * 1e9 - 300e6
    assert 0 < run["offload"]["experts_on_gpu"] < 128 and run["served"] == 9


@pytest.mark.parametrize("name", cases("all offloaded", *OFFLOADED))
def test_an_offloaded_expert_crosses_the_bus_at_most_once_inside_the_graph(runs, name):
    run = runs[name]
    step = run["step"]
    assert (step["replays"], step["launched_by_the_host"], step["syncs"]) == (1, 0, ["tolist"])
    assert abs(run["unaccounted_bytes"]) < 0.005 * (run["weight_bytes"] + run["offloaded_bytes"])
    # The audit lets no other kernel read the host's memory.
    assert step["bus_bytes"] == run["offloaded_bytes"] > 0


@pytest.mark.exhaustive
def test_a_second_start_races_nothing_and_a_damaged_file_is_raced_again(tmp_path):
    settings = {"layers": 1, "quantize": "fp8", "tuning_folder": str(tmp_path)}
    first, second = dry_runs(settings, settings)
    assert first["timings"] > 20 and second["timings"] == 0
    (file,) = tmp_path.glob("tuning/*")
    winners = file.read_text()
    file.write_text(winners[:-9])
    again, on_another_card = dry_runs(settings, settings | {"capability": [8, 6]})
    assert again["timings"] == first["timings"] and file.read_text() == winners
    assert on_another_card["timings"] > 20


@pytest.mark.parametrize("name", cases(*CARDS))
def test_a_dense_step_is_few_launches_and_little_more_than_one_read(runs, name):
    run = runs[name]
    step = runs[name]["step"]
    assert run["kernels"].startswith("triton") and step["launched_by_the_host"] == 0
    assert sum(step["launches"].values()) <= 12 * run["layers"]
    assert 1 <= step["bytes"] / run["least_step_bytes"] <= 1.1


@pytest.mark.parametrize("name", cases("experts", "experts in int8"))
def test_experts_are_few_launches_inside_the_graph(runs, name):
    run = runs[name]
    step = runs[name]["step"]
    assert step["launches"]["_grouped_matmul"] == 4 and step["launched_by_the_host"] == 0
    assert sum(step["launches"].values()) <= 16 * run["layers"]


@pytest.mark.exhaustive
def test_diffusion_gemma_serves_a_long_prompt_inside_24_gb_with_one_graph_for_a_step(runs):
    run = runs["gemma"]
    assert (run["layers"], run["longest"], run["served"]) == (30, 8256, 9)
    assert run["kernels"] == "triton int4" and run["step"]["launched_by_the_host"] == 0
    assert run["cache_tokens"] >= 16_000 and run["most_bytes"] < 24e9 - 300e6
    assert abs(run["unaccounted_bytes"]) < 0.005 * run["weight_bytes"]
    assert 0 < run["graph_bytes"][0] <= run["graph_bytes"][1]


@pytest.mark.parametrize("name", cases(*FILES))
def test_a_quantized_file_runs_on_triton_inside_the_graph_as_planned(runs, name):
    run = runs[name]
    assert run["kernels"].startswith("triton") and "torch" not in run["kernels"]
    assert run["served"] == 9 and run["step"]["launched_by_the_host"] == 0
    assert abs(run["unaccounted_bytes"]) < 0.005 * run["weight_bytes"]
    assert name != "GGUF" or (run["longest"] >= 2048 and run["most_bytes"] < 6.9e9 - 300e6)


def test_a_card_without_bfloat16_has_a_fast_int4_or_says_that_it_has_none(runs):
    fast = runs["Turing"]
    slow = runs["Turing, torch"]
    assert (fast["dtype"], fast["served"]) == ("float16", 9)
    assert fast["kernels"] == "triton int4, but torch for int8 matmuls"  # those of the head
    assert slow["served"] == 9 and "several times slower" in slow["kernel_choices"][0]["reason"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("too large", "--device cuda:0 --quantize int8"),
        ("too large in int4", " GB in int4, but cuda:0 has"),
        ("too much cache", "with --cache-tokens 20000"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_download(runs, name, words):
    assert words in runs[name]["refusal"] and not runs[name]["downloaded"]
