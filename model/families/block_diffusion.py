"""SDAR, Fast-dLLM v2, and dllm-hub's mdlm and bd3lm: Qwen models retrained for diffusion."""

from model.errors import LoadError
from model.families.architecture import Experts
from model.families.config import Config
from model.families.family import Family
from model.families.layout import decoder


def describe_sdar(config: Config) -> Family:
    named = config.named(r"[- ]b([1-9]\d{0,3})\b")  # as in SDAR-1.7B-Chat-b32
    block = config.size("block_size", int(named[0]) if named else 4)
    guess = (
        f"config.json has no block_size, so blocks of {block} are assumed from the model's name. "
        """If it was trained with others, add --default-params '{"block_length": N}'"""
    )
    experts = _qwen3_experts(config) if "Moe" in config.class_name else None
    return Family(
        "SDAR",
        decoder(config, qk_norm=True, experts=experts),
        method="block_diffusion",
        attention="block",
        tempered="always",
        mask=config.mask("<|MASK|>"),
        stop_tokens=(*config.stop_ids(), "<|im_end|>"),
        # The authors' sampler. generation_config.json holds Qwen's, which they do not use.
        defaults={"block_length": block, "temperature": 1.0, "threshold": 0.85},
        notice="" if config.get("block_size") else guess,
    )


def _qwen3_experts(config: Config) -> Experts:
    step = config.size("decoder_sparse_step", 1)
    dense = config.integers("mlp_only_layers", [])
    layers = range(step - 1, config.size("num_hidden_layers"), step)
    return Experts(
        layers=frozenset(n for n in layers if n not in dense),
        count=config.size("num_experts", config.get("num_local_experts")),
        active=config.size("num_experts_per_tok"),
        width=config.size("moe_intermediate_size"),
        normalized=config.get("norm_topk_prob", False),
    )


def describe_fast_dllm(config: Config) -> Family:
    block = config.size("bd_size", 32)
    return Family(
        "Fast-dLLM v2",
        decoder(config, qkv_bias=True),
        method="sub_block_diffusion",
        attention="block",
        shifted=True,
        tempered="when sampling",
        lead="greedy",
        mask=config.mask(151665),
        stop_tokens=(*config.stop_ids(), "<|im_end|>"),
        defaults={"block_length": block, "sub_block_length": 8, "threshold": 0.9, "top_p": 0.95},
    )


def describe_dllm(config: Config) -> Family:
    # The mdlm and bd3lm models have the same config, so only the name tells them apart.
    named = [{"mdlm": "full", "bd3lm": "block"}[word] for word in set(config.named("mdlm|bd3lm"))]
    if config.attention == "auto" and len(named) != 1:
        raise LoadError(
            "this model's name does not say whether it is mdlm or bd3lm. "
            "Add --attention full for mdlm, or --attention block for bd3lm"
        )
    attention = named[0] if config.attention == "auto" else config.attention
    by_blocks = attention == "block"
    name, other = ("bd3lm", "full") if by_blocks else ("mdlm", "block")
    guess = f"by its name this model is {name}. If it is not, add --attention {other}"
    return Family(
        name,
        decoder(config),
        method="block_diffusion" if by_blocks else "diffusion",
        attention="block" if by_blocks else "full",
        pads_left=by_blocks,
        mask=config.mask("<|mask|>"),
        stop_tokens=(*config.stop_ids(), "<|im_end|>"),
        template_options={"enable_thinking": False},
        notice=guess if config.attention == "auto" else "",
    )
