"""Train a DFlash drafter for demo-causal: python -m model.demo.train_dflash FOLDER STEPS."""

from __future__ import annotations

import json
import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast, Qwen3Config, Qwen3Model

from model.checkpoint.locate import BUNDLED
from model.demo.train import HEADS, MASK, THETA, WIDTH, Muon, draw_rows, optimizer_step

BLOCK = 16
TAPS = [0, 1, 2]
LAYERS = 2
ANCHORS = 4  # blocks that are drafted in each row
LOSS_DECAY = 7  # in positions: a draft token counts only if all earlier ones are accepted


class Drafter(nn.Module):
    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        qwen = Qwen3Model(config)
        self.layers = qwen.layers
        self.norm = qwen.norm
        self.fc = nn.Linear(len(TAPS) * WIDTH, WIDTH, bias=False)
        self.hidden_norm = nn.RMSNorm(WIDTH, config.rms_norm_eps)

    def forward(self, features: Tensor, x: Tensor, positions: Tensor) -> Tensor:
        """`x` is [rows, ANCHORS * BLOCK, width]. A block sees itself and the features before it."""
        context = self.hidden_norm(self.fc(features))
        earlier = torch.arange(features.shape[1])
        block = torch.arange(x.shape[1]) // BLOCK
        before = earlier < positions[:, block * BLOCK, None]
        mask = torch.cat([before, (block == block[:, None]).expand(len(x), -1, -1)], 2)
        key_positions = torch.cat([earlier.expand(len(x), -1), positions], 1)
        for layer in self.layers:
            h = layer.input_layernorm(x)
            attention = layer.self_attn
            both = torch.cat([context, h], 1)
            q = _rotate(attention.q_norm(_heads(attention.q_proj(h))), positions)
            k = _rotate(attention.k_norm(_heads(attention.k_proj(both))), key_positions)
            v = _heads(attention.v_proj(both))
            mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None])
            x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.norm(x)


def _heads(t: Tensor) -> Tensor:
    return t.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def _rotate(t: Tensor, positions: Tensor) -> Tensor:
    size = t.shape[-1]
    angles = positions[:, None, :, None] * THETA ** (-torch.arange(0, size, 2) / size)
    a, b = t.chunk(2, -1)
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def loss_on(
    target: LlamaForCausalLM, drafter: Drafter, rows: Tensor, starts: Tensor, ends: Tensor
) -> Tensor:
    output = target(rows, output_hidden_states=True)
    features = torch.cat([output.hidden_states[layer + 1] for layer in TAPS], -1)
    ends = ends.clamp(max=rows.shape[1])
    ahead = torch.arange(BLOCK).repeat(ANCHORS)
    anchors = starts + (torch.rand(len(rows), ANCHORS) * (ends - 1 - starts)).long()
    positions = anchors.repeat_interleave(BLOCK, 1) + ahead
    inside = positions.clamp(max=rows.shape[1] - 1)
    blocks = rows.gather(1, inside).masked_fill(ahead > 0, MASK)
    labels = output.logits.argmax(-1).gather(1, inside - 1)  # what the target would accept
    weight = ((ahead > 0) & (positions < ends)) * torch.exp(-ahead / LOSS_DECAY)
    hidden = drafter(features, target.model.embed_tokens(blocks), positions)
    scored = weight > 0
    losses = F.cross_entropy(target.lm_head(hidden[scored]), labels[scored], reduction="none")
    return (losses * weight[scored]).sum() / weight.sum()


def main(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    source = BUNDLED["demo-causal"]
    rng = random.Random(0)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    target = LlamaForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    config = {
        "architectures": ["DFlashDraftModel"], "model_type": "qwen3", "block_size": BLOCK,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": TAPS},
        "num_target_layers": target.config.num_hidden_layers, "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "head_dim": WIDTH // HEADS,
        "num_attention_heads": HEADS, "num_key_value_heads": HEADS, "rms_norm_eps": 1e-6,
        "rope_theta": THETA, "max_position_embeddings": 4096, "vocab_size": len(tokenizer),
    }  # fmt: skip
    drafter = Drafter(Qwen3Config(**config, initializer_range=0.05))
    optimizers = {
        Muon([p for p in drafter.parameters() if p.ndim == 2], weight_decay=0.02): 0.012,
        torch.optim.AdamW([p for p in drafter.parameters() if p.ndim == 1], weight_decay=0): 0.003,
    }
    for step in range(1, steps + 1):
        loss = loss_on(target, drafter, *draw_rows(tokenizer, rng, rng.choice([64, 96, 128])))
        optimizer_step(loss, drafter, optimizers, min(step / 50, 1, (1 - step / steps) / 0.6))
        if step % 50 == 0:
            print(f"step {step}  loss {loss.item():.4f}", flush=True)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(drafter.bfloat16().state_dict(), folder / "model.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
