"""A family maps a checkpoint's config and tensor names onto one of our networks."""

from __future__ import annotations

from collections.abc import Callable

from model.errors import LoadError
from model.families import (
    block_diffusion,
    causal,
    dflash,
    dream,
    gemma,
    llada,
    llada_moe,
    masked_lm,
    nemotron,
)
from model.families.config import Config
from model.families.family import Family

# Keyed by the config's `architectures`, because different models share a `model_type`.
FAMILIES: dict[str, Callable[[Config], Family]] = {
    "LLaDAModelLM": llada.describe,
    "LLaDAMoEModel": llada_moe.describe,
    "LLaDAMoEModelLM": llada_moe.describe,
    "LLaDA2MoeModelLM": llada_moe.describe_llada2,
    "DreamModel": dream.describe,
    "SDARForCausalLM": block_diffusion.describe_sdar,
    "SDARMoeForCausalLM": block_diffusion.describe_sdar,
    "Fast_dLLM_QwenForCausalLM": block_diffusion.describe_fast_dllm,
    "NemotronLabsDiffusionModel": nemotron.describe,
    "DiffusionGemmaForBlockDiffusion": gemma.describe,
    "A2DQwen2LMHeadModel": block_diffusion.describe_dllm,
    "A2DQwen3LMHeadModel": block_diffusion.describe_dllm,
    "LlamaForCausalLM": causal.describe,
    "Qwen2ForCausalLM": causal.describe,
    "Qwen3ForCausalLM": causal.describe,
    "DFlashDraftModel": dflash.describe,
}
SUPPORTED = f"{', '.join(FAMILIES)}, and the ...ForMaskedLM classes of transformers"


def describe(config: Config) -> Family:
    name = config.class_name
    if name not in FAMILIES and not name.endswith("ForMaskedLM"):
        raise LoadError(
            f"the architecture {name!r} in config.json is not supported. "
            f"Choose a model with one of these: {SUPPORTED}"
        )
    family = FAMILIES.get(name, masked_lm.describe)(config)
    if config.attention not in ("auto", family.attention):
        raise LoadError(f"{family.name} has {family.attention} attention. Leave out --attention")
    return family
