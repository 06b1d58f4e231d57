"""Nemotron-Labs-Diffusion reads its context left to right, and denoises the block after it."""

from dataclasses import replace

from model.families.config import Config
from model.families.family import Family
from model.families.layout import NAMES, decoder

_NAMES = {role: name.replace("model.", "encoder.") for role, name in NAMES.items()}


def describe(config: Config) -> Family:
    config.require(sliding_window=None)
    rope = config.with_keys_of("rope_parameters").with_keys_of("rope_scaling")
    growth = None
    if rope.get("llama_4_scaling_beta"):
        growth = rope.number("llama_4_scaling_beta"), rope.size("original_max_position_embeddings")
    block = config.size("block_size", 32)
    family = Family(
        "Nemotron",
        decoder(config, names=_NAMES | {"head": "diffusion_head"}, query_growth=growth),
        method="causal_diffusion",
        attention="block",
        pads_left=True,
        lead="sampled",
        mask=config.mask(100),
        stop_tokens=(*config.stop_ids(), "<|im_end|>"),
        defaults={"block_length": block, "threshold": 0.9},
    )
    causal = replace(
        family, method="causal", attention="causal", shifted=True, defaults={}, draft_block=block
    )
    return replace(family, as_target=causal)
