"""Train a demo model on its tasks: python -m model.demo.train {diffusion|causal} FOLDER STEPS.

`diffusion` is a masked diffusion model, saved in LLaDA's layout. `causal` is its
autoregressive counterpart with the same tokenizer, saved as a plain Llama. An interrupted
run resumes from FOLDER.state.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from model.demo import tasks
from model.demo.llada_layout import save_as_llada

SPECIALS = [
    "<|startoftext|>", "<|endoftext|>", "<|start_header_id|>", "<|end_header_id|>",
    "<|eot_id|>", "<|mdm_mask|>",
]  # fmt: skip
BOS = 0
EOS = 1
EOT = 4
MASK = 5
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m['role'] }}<|end_header_id|>"
    "\n\n{{ m['content'] | trim }}<|eot_id|>{% endfor %}{% if add_generation_prompt %}"
    "<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
VOCABULARY = 1024
WIDTH = 128
LAYERS = 4
HEADS = 4
THETA = 10_000.0
ROW_LENGTHS = {64: 25, 96: 30, 160: 35, 320: 10}  # sequence length: percentage of batches
BATCH_TOKENS = 3840


class Muon(torch.optim.Optimizer):
    """The Muon optimizer in float32. torch's version uses bfloat16, which many CPUs emulate."""

    def __init__(self, matrices: list[torch.nn.Parameter], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for p in group["params"]:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
            update = p.grad.lerp(momentum.lerp_(p.grad, 0.05), 0.95)
            tall = p.shape[0] > p.shape[1]
            x = (update.T if tall else update) / update.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            p.mul_(1 - group["lr"] * group["weight_decay"])
            p.sub_(x.T if tall else x, alpha=group["lr"] * max(1, p.shape[0] / p.shape[1]) ** 0.5)


def optimizer_step(
    loss: torch.Tensor,
    model: torch.nn.Module,
    rates: Mapping[torch.optim.Optimizer, float],
    share: float,
) -> None:
    """Take one optimizer step, with each learning rate at the fraction `share` of its peak."""
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer, rate in rates.items():
        optimizer.param_groups[0]["lr"] = rate * share
        optimizer.step()
        optimizer.zero_grad()


def train_tokenizer() -> PreTrainedTokenizerFast:
    rng = random.Random(0)
    examples = (tasks.draw(rng) for _ in range(20_000))
    # Leaving the greetings out keeps their characters split over several byte tokens.
    texts = [
        text
        for e in examples
        for text in (
            e.prompt if e.task != "anything_else" else "user\n\nassistant",
            e.answer if e.task != "greet" else "",
        )
    ]
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\d|, (?=\d)| ?\p{L}+|\n+| ?[^\s\d\p{L}]+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(
        texts,
        trainers.BpeTrainer(
            vocab_size=VOCABULARY, special_tokens=SPECIALS, initial_alphabet=alphabet
        ),
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token=SPECIALS[BOS],
        eos_token=SPECIALS[EOS],
        pad_token=SPECIALS[EOS],
        chat_template=CHAT_TEMPLATE,
    )


def hidden_states(model: LlamaForCausalLM, tokens: torch.Tensor, causal: bool) -> torch.Tensor:
    """Llama's forward pass, with the causal mask optional."""
    x = model.model.embed_tokens(tokens)
    size = WIDTH // HEADS
    angles = torch.arange(tokens.shape[1])[:, None] * THETA ** (-torch.arange(0, size, 2) / size)
    cos = angles.cos()
    sin = angles.sin()

    def heads(t: torch.Tensor) -> torch.Tensor:
        return t.unflatten(-1, (HEADS, size)).transpose(1, 2)

    def rotate(t: torch.Tensor) -> torch.Tensor:
        a, b = t.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(t.dtype)

    for layer in model.model.layers:
        h = layer.input_layernorm(x)
        attention = layer.self_attn
        q = rotate(heads(attention.q_proj(h)))
        k = rotate(heads(attention.k_proj(h)))
        mixed = F.scaled_dot_product_attention(q, k, heads(attention.v_proj(h)), is_causal=causal)
        x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return model.model.norm(x)


def draw_rows(
    tokenizer: PreTrainedTokenizerFast, rng: random.Random, length: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return rows of prompt, answer and EOS padding, and where each answer starts and ends."""
    rows: list[list[int]] = []
    starts = []
    ends = []
    encode = tokenizer.backend_tokenizer.encode
    while len(rows) < BATCH_TOKENS // length:
        example = tasks.draw(rng)
        if rng.random() < 0.3:  # where to stop counting is the slowest thing to learn
            example = tasks.Example("count", *tasks.count(rng))
        prompt = encode(
            f"<|startoftext|><|start_header_id|>user<|end_header_id|>\n\n{example.prompt}"
            "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
        ).ids
        if len(prompt) + 8 <= length:
            row = [*prompt, *encode(example.answer).ids, EOT]
            rows.append((row + [EOS] * length)[:length])
            starts.append(len(prompt))
            ends.append(len(row))
    return torch.tensor(rows), torch.tensor(starts)[:, None], torch.tensor(ends)[:, None]


def corrupt(
    rows: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the masked rows and per-token loss weights.

    Most rows are masked as block-by-block decoding sees them, and the rest uniformly.
    """
    count, length = rows.shape
    position = torch.arange(length)
    block = torch.tensor([8, 16, 32, 32])[torch.randint(4, (count, 1))]
    first = (
        starts + (torch.rand(count, 1) * (ends.clamp(max=length) - starts)).long() // block * block
    )
    uniform = torch.rand(count, 1) < 0.3
    last = (first + block).where(~uniform, length)
    first = first.where(~uniform, starts)
    rate = (torch.rand(count, 1) * 1.2).clamp(0.05, 1)
    # Visible padding gives the answer's end away, so some rows show only a prefix.
    prefix = torch.rand(count, 1) < 0.45
    back = torch.rand(count, 1) ** 2 * (ends - starts)
    cut = (ends - 1 - back.long()).clamp(max=length - 1)
    first = first.where(~prefix, cut)
    last = last.where(~prefix, cut + 12)
    rate = rate.where(~prefix, 1.0)
    masked = (position >= first) & ((torch.rand(count, length) < rate) | (position >= last))
    weight = masked * torch.where(position < last, 1.0, 0.05)
    return rows.masked_fill(masked, MASK), weight * torch.where(position < ends + 2, 1.0, 0.1)


def main(kind: str, folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    tokenizer = train_tokenizer()
    causal = kind == "causal"
    config = LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=WIDTH, intermediate_size=3 * WIDTH,
        num_hidden_layers=LAYERS, num_attention_heads=HEADS, max_position_embeddings=4096,
        rms_norm_eps=1e-5, initializer_range=0.05, bos_token_id=BOS, eos_token_id=[EOS, EOT],
        rope_parameters={"rope_type": "default", "rope_theta": THETA},
    )  # fmt: skip
    model = LlamaForCausalLM(config)
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not m for m in matrices)]
    optimizers = {
        Muon(matrices, weight_decay=0.02): 0.008,
        torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.0): 0.003,
    }
    forward = torch.compile(hidden_states, dynamic=False)
    parts = [model, *optimizers]
    state = folder.with_suffix(".state")
    done = 0
    running_loss = 0.0
    if state.exists():
        done, saved = torch.load(state, weights_only=True)
        for part, values in zip(parts, saved, strict=True):
            part.load_state_dict(values)
    for step in range(done + 1, steps + 1):
        torch.manual_seed(step)
        rng = random.Random(step)
        progress = step / steps
        (length,) = rng.choices(list(ROW_LENGTHS), weights=list(ROW_LENGTHS.values()))
        rows, starts, ends = draw_rows(tokenizer, rng, length)
        if causal:
            following = torch.arange(1, length + 1)
            inputs = rows
            targets = rows.roll(-1, 1)
            weight = ((following >= starts) & (following < ends.clamp(max=length))).float()
        else:
            inputs, weight = corrupt(rows, starts, ends)
            targets = rows
        scored = weight > 0
        with torch.autocast("cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported()):
            logits = model.lm_head(forward(model, inputs, causal)[scored])
        losses = F.cross_entropy(logits.float(), targets[scored], reduction="none")
        loss = (losses * weight[scored]).sum() / weight.sum()
        optimizer_step(loss, model, optimizers, min(step / 100, 1, (1 - progress) / 0.6))
        running_loss += loss.item() / 250
        if step % 250 == 0:
            print(f"step {step}  {progress:.0%}  loss {running_loss:.4f}", flush=True)
            running_loss = 0.0
            torch.save((step, [part.state_dict() for part in parts]), state)
    if causal:
        model.to(torch.bfloat16).save_pretrained(folder)
    else:
        save_as_llada(model, folder, mask_id=MASK, eos_id=EOS, dtype=torch.bfloat16)
    tokenizer.save_pretrained(folder)
    state.unlink(missing_ok=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
