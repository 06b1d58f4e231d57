"""This module runs llama.cpp's programs, from a build that you point it to, on the same weights."""

from __future__ import annotations

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from safetensors.torch import load_file

from benchmarks.checkpoints import cached
from model.checkpoint.files import Checkpoint

_NAMES = {
    "embedding": "token_embd",
    "norm": "output_norm",
    "head": "output",
    "attention_norm": "blk.{}.attn_norm",
    "q": "blk.{}.attn_q",
    "k": "blk.{}.attn_k",
    "v": "blk.{}.attn_v",
    "out": "blk.{}.attn_output",
    "mlp_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
}


class Passes(NamedTuple):
    seconds: dict[int, float]  # by the number of rows
    bytes: int


class LlamaCpp:
    def __init__(self, programs: Path) -> None:
        self.programs, self.threads = programs, torch.get_num_threads()

    def passes(self, folder: Path, kind: str) -> Passes:
        """Time passes of 1, 32 and 256 rows, with its flash attention on or off as is faster."""
        flags = "-p 32,256 -n 16 -r 1 -fa 0,1 -o json".split()
        runs = json.loads(self._run("llama-bench", folder, kind, *flags).stdout)
        seconds: dict[int, float] = {}
        for run in runs:
            rows, time = run["n_prompt"] or 1, run["avg_ns"] / 1e9 / (run["n_gen"] or 1)
            seconds[rows] = min(time, seconds.get(rows, time))
        return Passes(seconds, runs[0]["model_size"])

    def perplexity(self, folder: Path, kind: str, text: str, window: int, windows: int) -> float:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            print(text, file=file, flush=True)
            flags = "-f", file.name, "-c", window, "-b", window, "--chunks", windows
            return _figure(r"PPL = ([\d.]+)", self._run("llama-perplexity", folder, kind, *flags))

    def workload_seconds(self, folder: Path, kind: str) -> float:
        """Give its own time for the standard workload, without loading."""
        # It shares its steps among the blocks of prompt and canvas together, so 256 gives each of
        # the four real blocks 32. -ub is the length of both, and " the" is one token.
        flags = "-ub 256 -b 256 -c 256 --diffusion-block-length 32 --diffusion-steps 256 --temp 0"
        done = self._run("llama-diffusion-cli", folder, kind, "-p", " the" * 128, *flags.split())
        return _figure(r"total time: ([\d.]+)ms", done) / 1000

    def _run(
        self, program: str, folder: Path, kind: str, *flags: object
    ) -> subprocess.CompletedProcess[str]:
        file = self._file(folder, kind)
        return _call(self.programs / program, "-m", file, "-t", self.threads, *flags)

    def _file(self, folder: Path, kind: str) -> Path:
        """`kind` is one of llama-quantize's types."""

        def make(into: Path) -> None:
            into.mkdir(parents=True)
            if kind == "BF16":
                _write(folder, into / "model.gguf")
            else:
                source = self._file(folder, "BF16")
                _call(self.programs / "llama-quantize", source, into / "model.gguf", kind)

        return cached(f"{folder.name}-{kind}", make) / "model.gguf"


def _call(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done


def _figure(pattern: str, done: subprocess.CompletedProcess[str]) -> float:
    return float(re.findall(pattern, done.stdout + done.stderr)[-1])


def _write(folder: Path, file: Path) -> None:
    """Write a SmolLM2 checkpoint, in its own layout or in LLaDA's, as GGUF in bfloat16."""
    checkpoint, tensors = Checkpoint(folder), load_file(folder / "model.safetensors")
    shape, is_causal = checkpoint.architecture, checkpoint.family.method == "causal"
    writer = gguf.GGUFWriter(file, "llama" if is_causal else "llada")
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_freq_base(shape.rope.theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    if not is_causal:
        writer.add_causal_attention(False)
        writer.add_diffusion_shift_logits(False)
        writer.add_mask_token_id(checkpoint.config.get("mask_token_id"))

    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in bpe["merges"]])
    writer.add_eos_token_id(checkpoint.config.get("eos_token_id"))
    writer.add_add_bos_token(False)

    for role, name in _NAMES.items():
        copies = shape.layers if "{}" in name else int(role != "head" or not shape.tied)
        for layer in range(copies):
            inside = f"{shape.names['mlp']}." if role in ("gate", "up", "down") else ""
            weight = tensors[f"{inside}{shape.names[role]}.weight".format(layer)].float()
            if role in ("q", "k"):  # its RoPE pairs neighbouring channels, and ours the halves
                weight = (
                    weight.unflatten(0, (-1, 2, shape.head_size // 2)).transpose(1, 2).flatten(0, 2)
                )
            stored = gguf.GGMLQuantizationType["BF16" if weight.ndim == 2 else "F32"]
            data = gguf.quantize(weight.numpy(), stored)
            writer.add_tensor(f"{name.format(layer)}.weight", data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
