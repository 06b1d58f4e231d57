"""int4 is fitted to the activations that these texts cause. They were written for this purpose."""

from __future__ import annotations

import random
from contextlib import suppress
from itertools import cycle

from engine.errors import InvalidRequest
from engine.text.tokenizer import Tokenizer
from model.batch import STEP_ROWS
from model.families.family import Family
from model.spans import Grid, Span

_MOST_TOKENS = 96  # of a reply, and of a prompt
_MASK_RATIOS = (0.1, 0.5, 0.9, 0.3, 0.7)
# Each is a prompt and its reply. With no prompt, the reply is a document.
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


def calibration_spans(tokenizer: Tokenizer, family: Family) -> list[Span]:
    """Give the texts as the model meets text, which for a diffusion model is partly noise."""
    assert family.architecture
    shape, rng, spans = family.architecture, random.Random(0), []
    block = Grid(family.defaults.get("block_length", STEP_ROWS))
    grid = {"full": None, "block": block, "causal": Grid(1)}[family.attention]
    is_renoised = family.method == "renoising"
    for (prompt, reply), ratio in zip(_TEXTS, cycle(_MASK_RATIOS)):
        opening = tokenizer.encode_opening(prompt)[0]
        with suppress(InvalidRequest):  # a template may want more than one user's turn
            if prompt:
                opening = tokenizer.encode_chat([{"role": "user", "content": prompt}])
        tokens = list(tokenizer.encode_part(reply)[0][:_MOST_TOKENS])
        if is_renoised:
            tokens = [
                rng.randrange(shape.vocab_size) if rng.random() < ratio else t for t in tokens
            ]
        elif family.method != "causal" and tokenizer.mask_id is not None:
            tokens = [tokenizer.mask_id if rng.random() < ratio else token for token in tokens]
        tokens = [t for t in (*opening[:_MOST_TOKENS], *tokens) if t < shape.vocab_size]
        spans.append(
            Span(tokens[: shape.context], 0, wanted=(), grid=None if is_renoised else grid)
        )
    return spans
