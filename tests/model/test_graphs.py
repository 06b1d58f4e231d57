"""Passes at fixed shapes. Without a GPU, all but the capture itself runs under the interpreter."""

import random

import pytest
import torch

from engine.worker.speculation.controller import FixedController
from model.batch import Bucket
from model.runtime.graphs import _synthetic_span, buckets_up_to, capture_on_cuda
from model.spans import Span
from tests.support.fixtures import DEMO, END, FIXTURES, RANDOM_LLADA, golden_cases, variant
from tests.support.interpreter import DEVICE, needs_triton
from tests.support.models import error, load_runner, pages, static_output
from tests.support.worker import Loop, constraint, job, random_request

pytestmark = needs_triton
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA GPU")
CAPTURE = capture_on_cuda if DEVICE == "cuda" else static_output


def graphed(folder=RANDOM_LLADA, capture=CAPTURE, graph_rows=32, **options):
    """Return a runner that fails if any pass is not a replay."""
    options = {"device": DEVICE, "kernels": "triton", "graph_rows": graph_rows} | options
    runner = load_runner(folder, capture=capture, **options)
    runner.forward = None
    return runner


def step(rows, wanted=1):
    return Span([9] * rows, 0, range(wanted), pages(2000))


def test_a_batch_goes_to_the_smallest_bucket_that_holds_its_total_rows(untried):
    graphs = load_runner(RANDOM_LLADA, device=DEVICE, kernels="triton").graphs
    graphs.replays = dict.fromkeys(buckets_up_to(Bucket(1024, 256)))
    assert graphs.bucket_for([step(32, 32)]) == (32, 32)
    assert graphs.bucket_for([step(1)] * 16) == (16, 16)
    assert graphs.bucket_for([step(628, 32)]) == (640, 32)  # a block's first pass
    assert graphs.bucket_for([step(256)]) == (256, 32)  # a canvas's commit
    assert graphs.bucket_for([step(500, 32), step(32, 20), step(1)]) == (640, 256)
    for too_large in ([step(1025)], [step(300, 300)], [step(1)] * 129):
        assert graphs.bucket_for(too_large) is None


@pytest.mark.parametrize(
    "name", ["random-qwen3", pytest.param("random-llada2", marks=pytest.mark.exhaustive)]
)
def test_a_mixed_batch_with_its_padding_gives_the_eager_tokens(untried, name):
    jobs = [
        job([9, 8, 7][: n + 1], 4, steps=2, key=n, temperature=n, seed=5, length=8)
        for n in range(2)
    ]
    eager = load_runner(FIXTURES / name, device=DEVICE, kernels="triton")
    runner = graphed(FIXTURES / name, lean=True)
    assert runner.network.embedding.is_on_host
    assert Loop(runner, jobs).run().canvases == Loop(eager, jobs).run().canvases


def test_penalties_logprobs_guidance_and_a_constraint_share_one_replay_and_one_head(untried):
    kinds = [
        {},
        {"cfg_scale": 3.0},
        {"repetition_penalty": 0.2, "logit_bias": {"77": 3.0}, "top_logprobs": 2},
        {"constraint": constraint("[0-9]{2}"), "stop_ids": (END,), "cfg_scale": 0.5},
    ]
    jobs = [job([9, 8, 7], 2, 2, key=n, token_details=True, **kind) for n, kind in enumerate(kinds)]
    runner = graphed()
    heads = []
    logits_of = runner.logits_of
    runner.logits_of = lambda states: heads.append(len(states)) or logits_of(states)
    ours, expected = (Loop(each, jobs).run() for each in (runner, load_runner(RANDOM_LLADA)))
    assert ours.canvases == expected.canvases and len(set(map(tuple, ours.canvases.values()))) == 4
    assert len(heads) == (0 if DEVICE == "cuda" else max(ours.nfe.values()))  # a replay has none
    for own, right in zip(*(loop.reports[2][-1].details for loop in (ours, expected)), strict=True):
        assert own.logprob == pytest.approx(right.logprob, abs=1e-3)
        assert dict(own.top_logprobs) == pytest.approx(dict(right.top_logprobs), abs=1e-3)


@pytest.mark.exhaustive
def test_graphs_that_are_stale_or_cannot_be_captured_fall_back_with_a_warning(untried, caplog):
    def broken(work):
        table = work()
        if table.shape[1] > 32:
            raise RuntimeError("operation not permitted when stream is capturing")
        return work if table.shape[1] == 16 else lambda: table

    runner = load_runner(RANDOM_LLADA, device=DEVICE, kernels="triton", capture=broken)
    assert list(runner.graphs.replays) == [(16, 16)]
    assert caplog.text.count("3 of 4 CUDA graphs are unusable") == 1
    jobs = [job([7] * 20, 2, 2)]
    assert Loop(runner, jobs).run().canvases == Loop(load_runner(RANDOM_LLADA), jobs).run().canvases


@needs_gpu
@pytest.mark.parametrize("depth", [1, 4])
def test_replays_give_the_golden_tokens(depth):
    cases = golden_cases("random-llada")
    requests = [{k: v for k, v in case["request"].items() if k != "ignore_eos"} for case in cases]
    jobs = [job(**request, key=key) for key, request in enumerate(requests)]
    options = {"controller": FixedController(depth - 1), "token_budget": 1024}
    loop = Loop(graphed(graph_rows=1024), jobs, **options).run()
    assert [loop.canvases[key] for key in range(len(cases))] == [case["canvas"] for case in cases]


@needs_gpu
def test_many_kinds_of_request_give_the_eager_tokens():
    rng = random.Random(2)
    jobs = [job(**random_request(rng), key=key) for key in range(12)]
    eager = load_runner(RANDOM_LLADA, device=DEVICE, kernels="triton")
    ours = Loop(graphed(graph_rows=1024), jobs, token_budget=1024).run()
    assert ours.canvases == Loop(eager, jobs).run().canvases


@needs_gpu
@pytest.mark.parametrize(("quantize", "most"), [("none", 0.05), ("int8", 0.1), ("int4", 0.3)])
def test_every_graph_is_kept_in_each_format_on_a_gpu(quantize, most, caplog):
    runner = load_runner(DEMO, "bfloat16", "cuda", capture=capture_on_cuda, quantize=quantize)
    spans = [Span(list(range(20, 50)), 0, wanted=range(30))]
    assert error(runner.logits(spans).float().cpu(), load_runner(DEMO).logits(spans)) < most
    assert "unusable" not in caplog.text and "is used for" not in caplog.text


@needs_gpu
def test_a_step_waits_for_the_gpu_only_to_copy_its_result():
    runner = load_runner(DEMO, "bfloat16", "cuda", capture=capture_on_cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.inference_mode():
            assert runner.graphs.replay([step(32)]).is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_spans_that_check_a_graph_begin_where_a_routing_block_does(tmp_path):
    by_blocks = {"expert_capacity": 5, "delete_token_id": 755, "split_token_id": 135}
    runner = load_runner(variant(tmp_path, "random-llada2", block_size=32, **by_blocks))
    for rows in (1, 5, 24):
        start = _synthetic_span(runner, rows, 1).start
        assert start > 0 and start % 32 == 0
