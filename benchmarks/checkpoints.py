"""The benchmarks' models, made on first use and kept in the user's cache folder."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from model.checkpoint.files import Checkpoint
from model.checkpoint.locate import Locator
from tests.support.fixtures import real_shape

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unmask" / "benchmarks"


def smol(size: str) -> Path:
    """Return SmolLM2's own checkpoint, which is causal. `size` is 135M, 360M or 1.7B."""
    checkpoint = Locator().checkpoint(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    checkpoint.open(print)
    return checkpoint.path


def smol_llada() -> Path:
    """SmolLM2-135M's weights in LLaDA's layout: real statistics and a real vocabulary, but it
    was never trained to denoise, so its text is noise."""

    def make(folder: Path) -> None:
        from transformers import AutoTokenizer, LlamaForCausalLM

        from model.demo.llada_layout import save_as_llada

        model = LlamaForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
        # Token 16 is <empty_output>, a special token that the chat model does not use.
        save_as_llada(model, folder, mask_id=16, eos_id=2, dtype=torch.bfloat16)
        AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)

    return cached("smol-llada", make)


def random_weights(model: str = "LLaDA-8B", layers: int | None = None) -> Path:
    """Return a real model's shape in bfloat16, in shards, with a tokenizer of its size."""

    def make(folder: Path) -> None:
        real_shape(folder, model, layers)
        architecture = Checkpoint(folder).architecture
        tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary |= {f"spare{n}": n for n in range(len(vocabulary), architecture.vocab_size)}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        tensors = list(architecture.tensors().items())
        generator = torch.Generator().manual_seed(0)
        files = {}
        # Slices of one long draw: eight billion draws would take minutes.
        draws = torch.randn(3 * 2**28, generator=generator, dtype=torch.bfloat16).mul_(0.02)
        for first in range(0, len(tensors), 30):
            shard = {}
            for name, shape in tensors[first : first + 30]:
                size = torch.Size(shape).numel()
                start = int(torch.randint(len(draws) - size, (), generator=generator))
                mean = 1 if len(shape) == 1 else 0  # norm weights are near 1
                shard[name] = draws[start : start + size].view(shape) + mean
                files[name] = f"model-{first // 30:02}.safetensors"
            save_file(shard, folder / files[name])
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )

    suffix = f"-{layers}" if layers else ""
    return cached(f"random-{model}{suffix}", make)


def cached(name: str, make: Callable[[Path], None]) -> Path:
    folder = HOME / name
    partial = HOME / f"{name}.partial"
    if not folder.exists():
        print(f"making {folder}", flush=True)
        shutil.rmtree(partial, ignore_errors=True)
        make(partial)
        partial.rename(folder)
    return folder
