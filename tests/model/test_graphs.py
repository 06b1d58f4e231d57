"""Steps at fixed shapes. All but the capture itself runs on the CPU."""

import random

import pytest
import torch

from engine.worker.speculation.controller import FixedController
from model.batch import Padding
from model.runtime.graphs import capture_on_cuda
from model.spans import Span
from tests.support.fixtures import DEMO, RANDOM_LLADA, golden_cases
from tests.support.models import error, load_runner, pages, static_output
from tests.support.worker import Loop, job, random_request

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def graphed(request):
    capture = static_output if request.param == "cpu" else capture_on_cuda
    return load_runner(RANDOM_LLADA, device=request.param, capture=capture, eager=True)


def step(keys, rows=32, **more):
    return Span([9] * rows, 0, [0], pages(keys), **more)


def test_spans_go_to_the_smallest_buckets_that_hold_them(graphed):
    def bucket(*spans):
        graph = graphed.graphs.find(spans)
        return graph and graph.padding

    assert bucket(step(128)) == Padding(1, 32, 128)
    assert bucket(step(129), step(40), step(50, rows=8)) == Padding(4, 32, 256)
    assert bucket(*[step(4096)] * 4) == Padding(4, 32, 4096)
    # What no one graph holds runs in one eager pass, which reads the weights once.
    assert bucket(*[step(4096)] * 5) is bucket(step(64), step(64, rows=33)) is None


@pytest.mark.parametrize("depth", [1, 4])
def test_static_steps_give_the_golden_tokens(graphed, depth):
    cases = golden_cases("random-llada")
    requests = [{k: v for k, v in case["request"].items() if k != "ignore_eos"} for case in cases]
    jobs = [job(**request, key=key) for key, request in enumerate(requests)]
    loop = Loop(graphed, jobs, controller=FixedController(depth - 1)).run()
    assert graphed.graphs.by_shape
    assert [loop.canvases[key] for key in range(len(cases))] == [case["canvas"] for case in cases]


def test_a_mixed_batch_equals_the_eager_pass(graphed):
    rng = random.Random(2)
    jobs = [job(**random_request(rng), key=key) for key in range(12)]
    eager = load_runner(RANDOM_LLADA, device=graphed.device.type, eager=True)
    assert Loop(graphed, jobs).run().canvases == Loop(eager, jobs).run().canvases


def test_graphs_that_are_stale_or_cannot_be_captured_fall_back_with_a_warning(caplog):
    def broken(forward):
        output = forward()
        if len(output.hidden) > 64:
            raise RuntimeError("operation not permitted when stream is capturing")
        return forward if len(output.hidden) == 32 else lambda: output

    runner = load_runner(RANDOM_LLADA, capture=broken)
    assert {bucket.spans for bucket in runner.graphs.by_shape} == {1}
    assert caplog.text.count("CUDA graphs are unusable") == 1
    assert Loop(runner, [job([7], key=n) for n in range(3)]).run().finished == [0, 1, 2]


@needs_gpu
@pytest.mark.parametrize(("quantize", "most"), [("none", 0.05), ("int8", 0.1), ("int4", 0.3)])
def test_every_graph_is_kept_in_each_format_on_a_gpu(quantize, most, caplog):
    runner = load_runner(DEMO, "bfloat16", "cuda", capture=capture_on_cuda, quantize=quantize)
    spans = [Span(list(range(20, 50)), 0, wanted=range(30))]
    assert error(runner.logits(spans).float().cpu(), load_runner(DEMO).logits(spans)) < most
    assert "unusable" not in caplog.text
    assert quantize == "none" or "torch" not in runner.network.backend.matmuls[quantize].name


@needs_gpu
def test_a_step_waits_for_the_gpu_only_to_copy_its_result():
    runner = load_runner(DEMO, "bfloat16", "cuda", capture=capture_on_cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.inference_mode():
            assert runner._predict([step(32)]).is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_an_embedding_on_the_host_gives_the_same_tokens():
    runner, case = (
        load_runner(RANDOM_LLADA, capture=static_output, lean=True),
        golden_cases("random-llada")[0],
    )
    request = {k: v for k, v in case["request"].items() if k != "ignore_eos"}
    assert runner.network.embedding.is_on_host and runner.graphs.by_shape
    assert Loop(runner, [job(**request)]).run().canvases[0] == case["canvas"]
