"""Time one request with the published algorithm, in bfloat16, with random weights.

DiffusionGemma runs in transformers' own class. The other models need remote code, which this
project never runs, so they are reimplemented in plain PyTorch.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.gpu.models import GEMMA_EXPERTS_IN_USE, MODELS, Workload
from benchmarks.gpu.ours import median_seconds
from benchmarks.gpu.weights import load, reader
from model.baseline import Baseline
from model.checkpoint.files import Checkpoint
from tests.support.fixtures import real_shape
from tests.support.worker import Loop, job

Request = Callable[[], object]


def llada(folder: Path, workload: Workload) -> tuple[str, Request]:
    baseline = Baseline(folder, torch.bfloat16, "cuda")
    for name, shape in Checkpoint(folder).architecture.tensors().items():
        weight = reader(name, shape, "BF16")(0, shape[0])
        assert isinstance(weight, torch.Tensor)
        baseline.weights[name.removeprefix("model.transformer.").removesuffix(".weight")] = weight
    arguments = workload.prompt_ids(), workload.tokens, workload.block, workload.steps
    return "Fast-dLLM's dual cache in plain PyTorch", lambda: baseline.generate(*arguments)


def gemma(folder: Path, workload: Workload) -> tuple[str, Request]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        model = transformers.DiffusionGemmaForBlockDiffusion._from_config(
            config, dtype=torch.bfloat16
        )
    for name, weight in model.named_parameters():
        if name.endswith("router.proj.weight"):
            weight.data[GEMMA_EXPERTS_IN_USE:] = 0
    model.generation_config = type(model.generation_config).from_pretrained(folder)
    prompt = torch.tensor([workload.prompt_ids()], device="cuda")
    options = {"max_new_tokens": workload.tokens, "max_denoising_steps": workload.steps}
    label = f"transformers {transformers.__version__}'s generate"
    return label, lambda: model.eval().generate(prompt, **options)


def llada2(folder: Path, workload: Workload) -> tuple[str, Request]:
    """Its own `generate` has no cache, and runs one expert after another. So does `--eager`."""
    loaded = load("LLaDA2-mini", "bfloat16", lambda _: None, eager=True, cache_tokens=1024)
    sizes = workload.tokens, workload.block, workload.steps
    request = job(workload.prompt_ids(), *sizes, cache="none")
    label = "its algorithm in plain PyTorch, with no cache"
    return label, lambda: Loop(loaded.runner, [request], 1024, make_lane=loaded.make_lane).run()


def main(model: str) -> None:
    workload = MODELS[model]
    with tempfile.TemporaryDirectory() as parent:
        folder = real_shape(Path(parent, model), model)
        make = {"LLaDA-8B": llada, "DiffusionGemma": gemma, "LLaDA2-mini": llada2}[model]
        label, request = make(folder, workload)
    seconds = min(median_seconds(request, 1) for _ in range(2))  # the first warms it up
    print(f"  a request: {seconds:.3f} s, {workload.tokens / seconds:.0f} tokens/s ({label})")


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except torch.OutOfMemoryError:
        sys.exit("  the weights do not fit this card in bfloat16")
