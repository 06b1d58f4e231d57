"""Calibration texts for int4 quantization, written for this purpose."""

from __future__ import annotations

import random
from contextlib import suppress
from itertools import cycle

from engine.errors import InvalidRequest
from engine.text.tokenizer import Tokenizer
from engine.worker.methods.base import Method
from model.spans import Span

_MAX_TOKENS = 96  # for the prompt and for the reply, separately
_NOISE_RATIOS = (0.1, 0.5, 0.9, 0.3, 0.7)
# (prompt, reply) pairs. With an empty prompt, the reply is a plain document.
_TEXTS = (
    (
        "Why does bread rise?",
        "Yeast feeds on the sugars in the dough and gives off carbon dioxide. Kneading builds a "
        "stretchy network of **gluten**, which traps that gas in small bubbles.\n\n1. Keep the "
        "dough warm, at about 26 °C.\n2. Don't add too much salt, because it slows the yeast.",
    ),
    (
        "",
        "The ferry had already left when Marta reached the harbour, so she sat down on her "
        'suitcase and watched the gulls. "There is another at six," said the man in the ticket '
        "office. By 1887 the town had been the largest port on the coast, but its trade declined "
        "after the railway was built, and few of the warehouses remain in use today.",
    ),
    (
        "",
        'def top_words(path: str, n: int = 10) -> list[str]:\n    """Return the most common '
        'words."""\n    with open(path) as file:\n        counts = Counter(file.read().split())\n'
        "    return [word for word, _ in counts.most_common(n)]\n\n"
        "for (let i = 0; i < rows.length; i++) { total += rows[i].price; }",
    ),
    (
        "A tank holds 240 litres and loses 15% a day. How much is left after two days? Use JSON.",
        "Each day multiplies the volume by $1 - 0.15 = 0.85$, so we get $240 \\times 0.85^2 = "
        '173.4$.\n\n```json\n{"answer": 173.4, "unit": "litres", "exact": true}\n```',
    ),
    (
        "",
        "A contract is formed when one party accepts an offer that the other has made, provided "
        "that each gives something of value. If a term is ambiguous, courts will usually ask what "
        "a reasonable person would have understood it to mean. However, this rule does not apply "
        "to every agreement (see section 4.2), and the results of such cases vary widely.",
    ),
    (
        "",
        "Le musée ouvre à neuf heures, sauf le lundi. Morgen soll es im Norden regnen. "
        "¿Dónde está la estación? 今天天气很好，我们一起去公园散步吧。这个问题可以分成三个部分。",
    ),
)


def calibration_spans(tokenizer: Tokenizer, method: Method) -> list[Span]:
    """Return the texts as the model sees them in decoding: partly noised, for diffusion models."""
    architecture = method.family.architecture
    assert architecture
    rng = random.Random(0)
    spans = []
    for (prompt, reply), noise in zip(_TEXTS, cycle(_NOISE_RATIOS)):
        prompt_ids = tokenizer.encode_opening(prompt)[0]
        with suppress(InvalidRequest):  # a chat template may reject a lone user message
            if prompt:
                prompt_ids = tokenizer.encode_chat([{"role": "user", "content": prompt}])
        reply_ids = tokenizer.encode_part(reply)[0][:_MAX_TOKENS]
        span = method.calibration_span(prompt_ids[:_MAX_TOKENS], reply_ids, noise, rng)
        in_vocabulary = [token for token in span.tokens if token < architecture.vocab_size]
        span.tokens = in_vocabulary[: architecture.context]
        spans.append(span)
    return spans
