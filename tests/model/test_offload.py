"""Experts in the host's memory change no token, and the plan puts there only what does not fit."""

import json
import math
import re
from dataclasses import replace
from types import SimpleNamespace

import gguf
import pytest
import torch

from model.backends import layouts
from model.backends.base import Routing
from model.checkpoint.files import Checkpoint
from model.checkpoint.gguf.names import original_names
from model.checkpoint.gguf.quant_types import TYPES
from model.errors import LoadError
from model.families.architecture import Experts
from model.quant.quantizer import quantize
from model.runtime import balancer, hardware, planner, quotas
from model.runtime.fitting import make_plan
from model.runtime.footprint import Footprint
from model.runtime.plan import Plan, TowerSize
from model.spans import Grid, Span
from tests.support.fixtures import CONFIGS, FIXTURES, ROOT, real_shape
from tests.support.interpreter import DEVICE, needs_triton, triton_backend
from tests.support.made_up import format_in
from tests.support.models import load_runner, static_output
from tests.support.worker import decode, job

MODEL = FIXTURES / "random-llada2"
COUNT = Checkpoint(MODEL).architecture.experts.count


def offloading(count, kernels="triton", **options):
    device = DEVICE if kernels == "triton" else "cpu"
    return load_runner(MODEL, device=device, kernels=kernels, offloaded_experts=count, **options)


@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=needs_triton)])
def test_any_share_of_the_experts_gives_the_same_tokens(untried, monkeypatch, kernels):
    monkeypatch.setattr(layouts, "_STAGING_BYTES", 80_000)  # so that all of them take several turns

    def tokens(count):
        runner = offloading(count, kernels)
        return decode(runner, job([9, 8, 7, 6], 4, steps=1, length=4))

    expected = tokens(0)
    assert [tokens(count) for count in (3, COUNT)] == [expected] * 2


@needs_triton
def test_the_most_used_experts_move_to_the_card_and_a_graph_gives_the_same_bits(
    untried, monkeypatch
):
    monkeypatch.setattr(balancer, "_PASSES", 1)
    monkeypatch.setattr(balancer, "_MARGIN", 1)
    runner = offloading(COUNT // 2, capture=static_output, graph_rows=16)
    stacks = runner.network.split_experts
    for stack in stacks:
        stack.uses = stack.uses.clone().zero_()  # which the capture has counted in
    spans = [Span([9], 0, [0], grid=Grid(8))]
    monkeypatch.setattr(runner._balancer, "after_pass", lambda: None)
    (before,) = runner.run(spans)
    used = [set(stack.uses.nonzero()[:, 0].tolist()) for stack in stacks]

    def on_card():
        return [set(stack.experts[: stack.resident_count].tolist()) for stack in stacks]

    assert not all(map(set.issubset, used, on_card()))
    with torch.inference_mode():
        balancer.ExpertBalancer(stacks).after_pass()
    assert all(used) and all(map(set.issubset, used, on_card()))
    assert runner.run(spans) == [before]


@needs_triton
def test_every_plane_of_a_quantized_expert_is_fetched_and_swapped(monkeypatch):
    monkeypatch.setattr(layouts, "_STAGING_BYTES", 20_000)
    torch.manual_seed(0)
    backend = triton_backend(torch.float32)
    shapes = {"q5_k": (4 * 128, 64), "iq4_xs": (4 * 64, 64)}
    weights = [quantize(torch.randn(shape), how, backend.device) for how, shape in shapes.items()]
    routing = Routing(Experts(frozenset(), 4, 2, 64), torch.randn(4, 64, device=DEVICE))
    x = torch.randn(9, 64, device=DEVICE)

    def run(stacks):
        return backend.experts(x, routing, *stacks, torch.zeros_like(x))

    expected = run([backend.stack(each, 4) for each in weights])
    stacks = [backend.stack(each, 4, offloaded=3) for each in weights]
    assert torch.equal(run(stacks), expected)
    for stack in stacks:
        stack.split.rebalance([0, 0, 9, 0], margin=1)
        assert stack.split.experts.tolist() == [2, 1, 0, 3]
    assert torch.equal(run(stacks), expected)


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    """Return a function that gives the plan that a user asks for, by a real model's name."""
    shapes = {}

    def plan_of(model, stored=None, **options):
        if model not in shapes:
            folder = real_shape(tmp_path_factory.mktemp("shapes") / model, model)
            shapes[model] = Checkpoint(folder).architecture
        arch = shapes[model]
        tensors = arch.tensors().items()
        formats = {name: format_in(stored, name, shape, arch.layers) for name, shape in tensors}
        formats = {name: each for name, each in formats.items() if each != "BF16"}
        return Plan(arch, True, torch.device("cuda"), torch.bfloat16, stored=formats, **options)

    return plan_of


def fit(plan, gigabytes, monkeypatch, host_gigabytes=64):
    monkeypatch.setattr(planner, "pinnable_bytes", lambda: int(host_gigabytes * 1e9))
    return planner.best_fit(plan, "bfloat16", gigabytes * 1e9)


@pytest.mark.parametrize("model", ["LLaDA-8B", "DiffusionGemma"])
def test_a_file_takes_about_its_own_size(wanted, model):
    plan = wanted(model, "Q4_K_M")
    kinds = {format_: gguf.GGMLQuantizationType[name] for name, (format_, _) in TYPES.items()}
    file_bytes = 0
    for name, shape in plan.architecture.tensors().items():
        block, size = (
            gguf.GGML_QUANT_SIZES[kinds[plan.stored[name]]] if name in plan.stored else (1, 4)
        )
        file_bytes += math.prod(shape) // block * size
    assert 1 <= Footprint(plan).weight_bytes / file_bytes <= 1.06


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the published header")
def test_the_made_up_file_has_the_types_of_the_published_one(wanted):
    plan = wanted("DiffusionGemma", "Q4_K_M")
    (file,) = CONFIGS.glob("unsloth--diffusiongemma*/Q4_K_M*.json")
    names = original_names(plan.architecture)
    tensors = json.loads(file.read_text())["tensors"].items()
    published = {names[name]: TYPES[kind][0] for name, (kind, _) in tensors if kind in TYPES}
    file_bytes = 0
    for _, (kind, shape) in tensors:
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        file_bytes += math.prod(shape) // block * size
    assert Footprint(replace(plan, stored=published)).weight_bytes <= 1.06 * file_bytes
    assert published == plan.stored


def test_auto_offloads_the_fewest_experts_that_leave_a_useful_cache(wanted, monkeypatch):
    gemma = wanted("DiffusionGemma", "Q4_K_M")
    assert fit(gemma, 20.5, monkeypatch).offloaded_experts == 0
    plan = fit(gemma, 11, monkeypatch)
    needs = [
        Footprint(replace(plan, offloaded_experts=count, cache_tokens=9216)).needed_bytes
        for count in (plan.offloaded_experts, plan.offloaded_experts - 1)
    ]
    assert needs[0] <= 11e9 < needs[1]
    assert fit(replace(gemma, offload="none"), 11, monkeypatch) is None
    assert fit(replace(gemma, offload="experts"), 80, monkeypatch).offloaded_experts == 128
    assert fit(wanted("LLaDA-8B", offload="experts"), 80, monkeypatch).offloaded_experts == 0


def test_pinned_memory_counts_against_the_free_ram(wanted, monkeypatch):
    gemma = wanted("DiffusionGemma", "Q4_K_M")
    assert fit(gemma, 7, monkeypatch, host_gigabytes=8) is None
    assert fit(replace(gemma, offload="experts"), 80, monkeypatch, host_gigabytes=8) is None
    assert Footprint(fit(gemma, 7, monkeypatch, host_gigabytes=13)).host_bytes <= 13e9


def test_a_refusal_says_when_pinning_is_the_limit(wanted, monkeypatch):
    memory = SimpleNamespace(total=16 * 10**9, available=15 * 10**9)
    monkeypatch.setattr(quotas.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(quotas, "free_host_bytes", lambda: memory.available)
    monkeypatch.setattr(quotas.platform, "release", lambda: "6.6-microsoft-standard-WSL2")
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 7e9)
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda _: True)
    with pytest.raises(LoadError, match=r"room for only 7\.9 GB of them, since WSL2 pins"):
        make_plan("gemma", wanted("DiffusionGemma", "Q4_K_M"))


@pytest.mark.parametrize("model", ["LLaDA2-mini", "DiffusionGemma"])
@pytest.mark.parametrize("format_", ["none", "int4"])
def test_every_mixture_of_experts_starts_on_an_8_gb_card(wanted, monkeypatch, model, format_):
    plan = fit(wanted(model, quantize=format_), 7, monkeypatch)
    assert plan and plan.offloaded_experts


README_MODELS = {"LLaDA-8B": "LLaDA-8B", "diffusiongemma": "DiffusionGemma"}


def test_the_readmes_table_of_cards_follows_from_the_plan(wanted, monkeypatch):
    pattern = r"\| \d+ GB \| ([\d.]+) GB \| `(.*?)` \| ([\d.]+) GB \| (.*?) \|"
    rows = re.findall(pattern, (ROOT / "README.md").read_text())
    assert len(rows) >= 6
    for free, command, on_card, on_host in rows:
        (model,) = [shape for word, shape in README_MODELS.items() if word in command]
        stored = "Q4_K_M" if command.endswith(":Q4_K_M") else None
        format_ = command.partition("--quantize ")[2] or "none"
        footprint = Footprint(
            fit(wanted(model, stored, quantize=format_), float(free), monkeypatch)
        )
        offloaded = f"{footprint.offloaded_bytes / 1e9:.1f} GB" if footprint.offloaded_bytes else ""
        assert (on_card, on_host) == (f"{footprint.weight_bytes / 1e9:.1f}", offloaded), command


def test_a_tight_card_leaves_the_vision_tower_out_unless_it_is_asked_for(wanted, monkeypatch):
    tower = TowerSize(weights=550_000_000, scratch_bytes=400_000_000)
    blind = wanted("DiffusionGemma", quantize="int4")
    seeing = replace(blind, tower=tower)
    roomy = fit(seeing, 30, monkeypatch)
    tower_bytes = (
        Footprint(roomy).weight_bytes - Footprint(fit(blind, 30, monkeypatch)).weight_bytes
    )
    assert tower_bytes == 1_100_000_000
    tight = fit(seeing, 15, monkeypatch)
    assert tight == fit(blind, 15, monkeypatch)
    asked_for = fit(replace(seeing, images="on"), 15, monkeypatch)
    assert asked_for.tower and asked_for.offloaded_experts > tight.offloaded_experts
