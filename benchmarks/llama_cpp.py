"""This module runs llama.cpp's diffusion example on the same weights and amount of work."""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import gguf
from safetensors.torch import load_file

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


def seconds(program: Path, folder: Path, kind: str) -> float:
    """Give llama.cpp's own time for the generation, without loading. `kind` is f32 or q8_0."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        _write(folder, file, gguf.GGMLQuantizationType[kind.upper()])
        # It shares its steps among the blocks of prompt and canvas together, so 256 gives each of
        # the four real blocks 32. -ub is the length of both, and " the" is one token.
        flags = "-ub 256 -b 256 -c 256 --diffusion-block-length 32 --diffusion-steps 256 --temp 0"
        command = [program, "-m", file, "-p", " the" * 128, "-t", os.cpu_count(), *flags.split()]
        done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    found = re.search(r"total time: ([\d.]+)ms", done.stdout + done.stderr)
    if not found:
        raise RuntimeError(done.stderr[-2000:])
    return float(found[1]) / 1000


def _write(folder: Path, file: Path, kind: gguf.GGMLQuantizationType) -> None:
    shape, tensors = Checkpoint(folder).architecture, load_file(folder / "model.safetensors")
    writer = gguf.GGUFWriter(file, "llada")
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_freq_base(shape.rope.theta)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_causal_attention(False)
    writer.add_diffusion_shift_logits(False)

    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    config = Checkpoint(folder).config
    writer.add_mask_token_id(config.get("mask_token_id"))
    writer.add_eos_token_id(config.get("eos_token_id"))
    writer.add_add_bos_token(False)

    for role, name in _NAMES.items():
        for layer in range(shape.layers if "{}" in name else 1):
            inside = f"{shape.names['mlp']}." if role in ("gate", "up", "down") else ""
            weight = tensors[f"{inside}{shape.names[role]}.weight".format(layer)].float()
            if role in ("q", "k"):  # its RoPE pairs neighbouring channels, and ours the halves
                weight = (
                    weight.unflatten(0, (-1, 2, shape.head_size // 2)).transpose(1, 2).flatten(0, 2)
                )
            stored = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
            data = gguf.quantize(weight.numpy(), stored)
            writer.add_tensor(f"{name.format(layer)}.weight", data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
