"""This benchmark compares SmolLM2 and ModernBERT, with their real weights, to transformers."""

from __future__ import annotations

from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from benchmarks.checkpoints import SMOL
from benchmarks.harness import FLOAT32, Server, machine, post
from benchmarks.prompts import OPEN_ENDED, TOPICS
from benchmarks.timing import interleaved

BERT = "answerdotai/ModernBERT-base"
ONE = {"tokens": 1}
TWO = {"tokens": 2}
GAPPED = (
    ["The capital of France is ", ONE, "."],
    [
        "She opened the ",
        ONE,
        " and walked into the ",
        ONE,
        ", where her ",
        ONE,
        " was cooking ",
        ONE,
        ".",
    ],
    [ONE, " boils at 100 ", TWO, " and freezes at ", ONE, "."],
)


@torch.inference_mode()
def causal() -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    replies: dict[str, list[list[int]]] = {"transformers": [], "unmask": []}

    def theirs(prompt: str) -> None:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=64, do_sample=False)
        replies["transformers"].append(ids[0, inputs["input_ids"].shape[1] :].tolist())

    def ours(prompt: str) -> None:
        replies["unmask"].append(
            post(server, {"prompt": prompt, "max_tokens": 64})["full_token_ids"]
        )

    with Server("--model", SMOL, *FLOAT32, load_seconds=3600) as server:
        times = [
            interleaved(
                {"transformers": partial(theirs, prompt), "unmask": partial(ours, prompt)}, 1
            )
            for prompt in ["Warm up.", *OPEN_ENDED]
        ][1:]
    rates = {
        name: sum(map(len, ids[1:])) / sum(t[name] for t in times) for name, ids in replies.items()
    }
    same = sum(a == b for a, b in zip(*(ids[1:] for ids in replies.values()), strict=True))
    print(f"{SMOL}: {same} of {len(times)} greedy replies are equal")
    print(", ".join(f"{name} {rate:.1f} tokens/s" for name, rate in rates.items()), end="")
    print(f": {rates['unmask'] / rates['transformers']:.2f}x")


@torch.inference_mode()
def masked() -> None:
    tokenizer = AutoTokenizer.from_pretrained(BERT)
    model = AutoModelForMaskedLM.from_pretrained(BERT, dtype=torch.float32)
    openings = [
        "The capital of France is",
        *(
            f"{lead} {topic} and"
            for lead in ("I read about", "Nobody understands")
            for topic in TOPICS
        ),
    ]
    same = 0
    with Server("--model", BERT, *FLOAT32, load_seconds=3600) as server:
        for opening in openings:
            ids = tokenizer(opening)["input_ids"][:-1]
            logits = model(torch.tensor([ids + [tokenizer.mask_token_id] * 4])).logits[0, -4:]
            body = {
                "prompt": ids,
                "max_tokens": 4,
                "block_length": 4,
                "steps": 1,
                "ignore_eos": True,
            }
            reply = post(server, body)
            same += sum(
                a == b for a, b in zip(reply["token_ids"], logits.argmax(-1).tolist(), strict=True)
            )
            if opening is openings[0]:
                print(f"{opening!r} -> {reply['full_text']!r}")
        for parts in GAPPED:
            print(f"{parts} -> {post(server, {'parts': parts}, '/infill')['text']!r}")
    print(f"{BERT}: {same} of {4 * len(openings)} predictions at masks are equal")


if __name__ == "__main__":
    print(machine())
    causal()
    masked()
