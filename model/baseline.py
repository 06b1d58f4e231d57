"""LLaDA's published decoding algorithm in plain PyTorch, as a baseline for speed and output.

Like the research code, it runs one request, uses unfused projections, computes the LM head and a
float64 softmax at every position, and never exits early. It decodes greedily.
"""

from __future__ import annotations

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

Cache = list[tuple[torch.Tensor, torch.Tensor]]


class Baseline:
    def __init__(
        self, folder: Path, dtype: torch.dtype = torch.float32, device: str = "cpu"
    ) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.device = device
        self.weights = {
            name.removeprefix("model.transformer.").removesuffix(".weight"): t.to(device, dtype)
            for file in folder.glob("*.safetensors")
            for name, t in load_file(file).items()
        }
        self.head_size = self.config["d_model"] // self.config["n_heads"]
        exponents = torch.arange(0, self.head_size, 2, device=device) / self.head_size
        positions = torch.arange(self.config["max_sequence_length"], device=device)
        angles = (positions[:, None] / self.config["rope_theta"] ** exponents).repeat(1, 2)
        self.cos = angles.cos()
        self.sin = angles.sin()

    def norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        x_float = x.float()
        scale = torch.rsqrt(x_float.pow(2).mean(-1, keepdim=True) + self.config["rms_norm_eps"])
        return self.weights[name] * (x_float * scale).to(x.dtype)

    def heads(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return F.linear(x, self.weights[name]).unflatten(-1, (-1, self.head_size)).transpose(0, 1)

    def rotate(self, x: torch.Tensor, span: slice) -> torch.Tensor:
        first, second = x.float().chunk(2, -1)
        return (x * self.cos[span] + torch.cat([-second, first], -1) * self.sin[span]).to(x.dtype)

    def forward(self, canvas: torch.Tensor, span: slice, cache: Cache) -> torch.Tensor:
        """Return the logits [span, vocabulary] for a span of `canvas` [positions].

        The span's keys and values fill an empty cache, or overwrite their part of a full one.
        """
        x = self.weights["wte"][canvas[span]]
        for layer in range(self.config["n_layers"]):
            block = f"blocks.{layer}."
            h = self.norm(x, block + "attn_norm")
            q = self.rotate(self.heads(h, block + "q_proj"), span)
            k = self.rotate(self.heads(h, block + "k_proj"), span)
            v = self.heads(h, block + "v_proj")
            if layer == len(cache):
                cache.append((k, v))
            else:
                cache[layer][0][:, span] = k
                cache[layer][1][:, span] = v
            k, v = cache[layer]
            attended = F.scaled_dot_product_attention(q[None], k[None], v[None], enable_gqa=True)[0]
            x = x + F.linear(attended.transpose(0, 1).flatten(1), self.weights[block + "attn_out"])
            h = self.norm(x, block + "ff_norm")
            gate = F.silu(F.linear(h, self.weights[block + "ff_proj"]))
            up = F.linear(h, self.weights[block + "up_proj"])
            x = x + F.linear(gate * up, self.weights[block + "ff_out"])
        return F.linear(self.norm(x, "ln_f"), self.weights["ff_out"])

    @torch.inference_mode()
    def generate(
        self,
        prompt: list[int],
        max_tokens: int = 128,
        block_length: int = 32,
        steps: int = 128,
        cache: str = "dual",
        threshold: float | None = None,
    ) -> tuple[list[int], int]:
        """Return the filled canvas after the prompt, and the number of forward passes."""
        mask = self.config["mask_token_id"]
        canvas = torch.tensor(prompt + [mask] * max_tokens, device=self.device)
        quota, remainder = divmod(block_length, steps // (max_tokens // block_length))
        whole = slice(0, len(canvas))
        passes = 0
        for start in range(len(prompt), len(canvas), block_length):
            block = slice(start, start + block_length)
            later_span = {"none": whole, "prefix": slice(start, len(canvas)), "dual": block}[cache]
            kv_cache: Cache = []
            for step in range(block_length):
                is_masked = canvas[block] == mask
                if not is_masked.any():
                    break
                span = later_span if step else whole
                logits = self.forward(canvas, span, kv_cache)
                rows = slice(start - span.start, block.stop - span.start)
                confidence, candidates = logits.double().softmax(-1).max(-1)
                confidence = confidence[rows].masked_fill(~is_masked, -1)
                if threshold is None:
                    count = quota + 1 if step < remainder else quota
                else:
                    count = max(1, int((confidence >= threshold).sum()))
                chosen = confidence.topk(count).indices
                canvas[start + chosen] = candidates[rows][chosen]
                passes += 1
        return canvas[len(prompt) :].tolist(), passes
