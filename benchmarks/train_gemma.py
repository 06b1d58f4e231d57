"""Train the tests' tiny DiffusionGemma: python -m benchmarks.train_gemma FOLDER STEPS.

The model is transformers' own class, and learns two of the demo's tasks in Gemma's chat format.
Like the real model, it begins each reply with an empty reasoning section.
"""

from __future__ import annotations

import random
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer

from model.checkpoint.locate import BUNDLED
from model.demo import tasks
from model.demo.train import SPECIALS, Muon, optimizer_step

NAMES = ["<bos>", "<eos>", "<|turn>", "<|channel>", "<turn|>", "<channel|>"]  # for the demo's
EOS = 1
END_OF_TURN = 4
VOCABULARY = 800
CANVAS = 16
BATCH = 48
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m['role'] | replace('assistant', 'model') }}\n"
    "{{ m['content'] | trim }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)


def draw(rng: random.Random) -> tasks.Example:
    task = rng.choice([tasks.reverse, tasks.to_json])
    return tasks.Example(task.__name__, *task(rng))


def configure(text: dict[str, Any], canvas: int) -> Any:
    """The class insists on a vision tower, so this gives it the least that it takes."""
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 8)
    counts = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    vision = {"model_type": "gemma4_vision", "patch_size": 2, "position_embedding_size": 4}
    return transformers.DiffusionGemmaConfig(
        text_config=text, vision_config=vision | sizes | counts, canvas_length=canvas
    )


def make_tokenizer() -> Any:
    text = (BUNDLED["demo"] / "tokenizer.json").read_text("utf-8")
    for old, new in zip(SPECIALS, NAMES, strict=True):
        text = text.replace(old, new)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(text),
        bos_token="<bos>",
        eos_token="<eos>",
        chat_template=CHAT_TEMPLATE,
    )


def canvases_by_context(tokenizer: Any) -> list[torch.Tensor]:
    """Return rows of a context and its next canvas, grouped by length so that none is padded."""
    rng = random.Random(1)
    groups = defaultdict(list)
    for example in (draw(rng) for _ in range(40_000)):
        prompt = f"<bos><|turn>user\n{example.prompt}<turn|>\n<|turn>model\n"
        reply = f"<|channel>thought\n<channel|>{example.answer}<turn|>"
        opening, rest = (tokenizer.backend_tokenizer.encode(t).ids for t in (prompt, reply))
        row = opening + rest + [EOS] * CANVAS
        for start in range(len(opening), len(opening) + len(rest), CANVAS):
            groups[start].append(row[: start + CANVAS])
    return [torch.tensor(rows) for rows in groups.values()]


def loss_on(model: Any, rows: torch.Tensor) -> torch.Tensor:
    context = rows[:, :-CANVAS]
    clean = rows[:, -CANVAS:]
    is_noise = torch.rand(clean.shape) < torch.rand(len(rows), 1) * 1.4
    noisy = torch.where(is_noise, torch.randint(VOCABULARY, clean.shape), clean)
    with torch.no_grad():
        last = model(input_ids=context, decoder_input_ids=noisy).logits / 0.8
    logits = model(
        input_ids=context,
        decoder_input_ids=noisy,
        self_conditioning_logits=last,
        self_conditioning_mask=torch.rand(len(rows)) < 0.5,
    ).logits
    return F.cross_entropy(logits.flatten(0, 1), clean.flatten())


def main(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    text = {
        "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96,
        "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
        "global_head_dim": 32, "num_global_key_value_heads": 1, "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"] * 2, "num_experts": 4,
        "top_k_experts": 2, "moe_intermediate_size": 32, "max_position_embeddings": 8192,
        "bos_token_id": 0, "pad_token_id": None, "initializer_range": 0.1,
    }  # fmt: skip
    model = transformers.DiffusionGemmaForBlockDiffusion(configure(text, CANVAS))
    tokenizer = make_tokenizer()
    rng = random.Random(0)
    groups = canvases_by_context(tokenizer)
    matrices = [p for n, p in model.model.decoder.layers.named_parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not m for m in matrices)]
    rates = {Muon(matrices, 0.02): 0.01, torch.optim.AdamW(others, weight_decay=0.0): 0.004}
    for step in range(1, steps + 1):
        # Each group has one length, so a step takes two, which steadies it.
        chosen = rng.choices(groups, [len(rows) for rows in groups], k=2)
        batches = (rows[torch.randint(len(rows), (BATCH // 2,))] for rows in chosen)
        loss = torch.stack([loss_on(model, rows) for rows in batches]).mean()
        optimizer_step(loss, model, rates, min(step / 50, 1, (1 - step / steps) / 0.6))
        if step % 100 == 0:
            print(f"step {step}  loss {loss.item():.4f}", flush=True)
    model.generation_config = transformers.DiffusionGemmaGenerationConfig(
        max_new_tokens=4 * CANVAS, eos_token_id=[EOS, END_OF_TURN], pad_token_id=EOS
    )
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
