"""LLaDA-MoE, which is bidirectional, and the block-causal LLaDA2 are mixtures of experts."""

from dataclasses import replace

from model.families.architecture import Experts
from model.families.config import Config
from model.families.family import Family
from model.families.layout import NAMES, decoder

_ATTENTION = "model.layers.{}.attention."
_LLADA2_NAMES = NAMES | {
    "embedding": "model.word_embeddings",
    "qkv": _ATTENTION + "query_key_value",
    "q_norm": _ATTENTION + "query_layernorm",
    "k_norm": _ATTENTION + "key_layernorm",
    "out": _ATTENTION + "dense",
}
_STOPS = ("<|endoftext|>", "<|role_end|>")
_MAX_ROUTING_BLOCK = 128  # one GPU program routes a whole block
_PRESETS = {  # LLaDA2.1's
    "quality": {"threshold": 0.7, "editing_threshold": 0.5},
    "speed": {"threshold": 0.5, "editing_threshold": 0.0},
}


def describe(config: Config) -> Family:
    config.require(
        moe_router_enable_expert_bias=False,
        moe_router_score_function="softmax",
        norm_topk_prob=False,
        partial_rotary_factor=1,
        routed_scaling_factor=1,
        shared_expert_intermediate_size=None,
    )
    routed = config.integers("moe_layer_freq", [1] * config.size("num_hidden_layers"))
    count = config.size("num_experts")
    experts = Experts(
        layers=frozenset(n for n, is_routed in enumerate(routed) if is_routed),
        count=count,
        active=config.size_up_to("num_experts_per_tok", count),
        width=config.size("expert_intermediate_size"),
    )
    dense_width = experts.width if all(routed) else config.size("dense_intermediate_size")
    return Family(
        "LLaDA-MoE",
        decoder(
            config,
            mlp_width=dense_width,
            qk_norm=config.get("qk_layernorm", False),
            experts=experts,
        ),
        mask=config.mask("<|mask|>"),
        stop_tokens=(*config.stop_ids(), *_STOPS),
    )


def describe_llada2(config: Config) -> Family:
    config.require(
        moe_router_enable_expert_bias=True,
        norm_head=False,
        norm_topk_prob=True,
        score_function="sigmoid",
        use_bias=False,
        use_qkv_bias=False,
    )
    count = config.size("num_experts")
    width = config.size("moe_intermediate_size")
    groups = config.divisor("n_group", of=count)
    active_groups = config.size_up_to("topk_group", groups)
    active = config.size_up_to("num_experts_per_tok", count // groups * active_groups)
    experts = Experts(
        layers=frozenset(
            range(config.count("first_k_dense_replace"), config.size("num_hidden_layers"))
        ),
        count=count,
        active=active,
        width=width,
        shared_width=width * config.count("num_shared_experts"),
        sigmoid=True,
        normalized=active > 1,
        scale=config.number("routed_scaling_factor"),
        groups=groups,
        active_groups=active_groups,
    )
    if config.get("expert_capacity"):
        return _llada2_2(config, experts)
    release = config.named(r"llada2\.[01]")  # the configs of 2.0 and 2.1 do not tell them apart
    edits = release[:1] == ["llada2.1"]
    guess = (
        "no name of this model says whether it is LLaDA2.0 or 2.1, so 2.0 is assumed. "
        """For 2.1, add --default-params '{"preset": "quality"}'"""
    )
    return replace(
        _llada2(config, experts),
        tempered="when sampling" if edits else "always",
        defaults={"threshold": 0.95, "preset": "quality"} if edits else {"threshold": 0.95},
        presets=_PRESETS,
        notice="" if release else guess,
    )


def _llada2(config: Config, experts: Experts) -> Family:
    has_qk_norm = config.get("use_qk_norm", True)
    return Family(
        "LLaDA2",
        decoder(config, names=_LLADA2_NAMES, qk_norm=has_qk_norm, experts=experts),
        method="editing",
        attention="block",
        mask=config.mask("<|mask|>"),
        stop_tokens=(*config.stop_ids(), *_STOPS),
    )


def _llada2_2(config: Config, experts: Experts) -> Family:
    """Describe LLaDA2.2. It has 2.1's tensors, but routes by blocks and ignores expert groups."""
    capacity = config.size("expert_capacity")
    if not experts.active <= capacity <= experts.count:
        config.refuse("expert_capacity", f"from {experts.active} to {experts.count}")
    block_size = config.size_up_to("block_size", _MAX_ROUTING_BLOCK, default=32)
    control_tokens = {"delete_token_id": 156930, "split_token_id": 156931}
    for key, default in control_tokens.items():
        control_tokens[key] = config.size(key, default)
        if control_tokens[key] >= config.size("vocab_size"):
            config.refuse(key, "a token id of this model")
    by_blocks = replace(
        experts, groups=1, active_groups=1, capacity=capacity, block_size=block_size
    )
    return replace(
        _llada2(config, by_blocks),
        name="LLaDA2.2",
        method="indel",
        control_tokens=tuple(control_tokens.values()),
        defaults={"block_length": block_size, "threshold": 0.5, "editing_threshold": 0.0},
    )
