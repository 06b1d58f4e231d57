"""The Llama and Qwen config keys and tensor names, which most families share."""

from __future__ import annotations

import math
from typing import Any

from model.families.architecture import Architecture, Rope
from model.families.config import Config

_LAYER = "model.layers.{}."
NAMES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": _LAYER + "input_layernorm",
    "q": _LAYER + "self_attn.q_proj",
    "k": _LAYER + "self_attn.k_proj",
    "v": _LAYER + "self_attn.v_proj",
    "q_norm": _LAYER + "self_attn.q_norm",
    "k_norm": _LAYER + "self_attn.k_norm",
    "out": _LAYER + "self_attn.o_proj",
    "mlp_norm": _LAYER + "post_attention_layernorm",
    "router": _LAYER + "mlp.gate",
    # Each of these three modules has gate, up and down projections.
    "mlp": _LAYER + "mlp",
    "experts": _LAYER + "mlp.experts",
    "shared": _LAYER + "mlp.shared_experts",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
}
# For each kind of RoPE scaling, its keys and their defaults.
_SCALING: dict[str, dict[str, float | None]] = {
    "default": {},
    "linear": {"factor": None},
    "llama3": dict.fromkeys(["factor", "low_freq_factor", "high_freq_factor"]),
    "yarn": {"factor": None, "beta_fast": 32, "beta_slow": 1},
}


def decoder(config: Config, **changes: Any) -> Architecture:
    """Build an `Architecture` from a Llama-style config. `changes` overrides its fields.

    Qwen2 adds QKV biases and Qwen3 a QK norm. No config key says so, so the class name decides.
    """
    layers = config.size("num_hidden_layers")
    width = config.size("hidden_size")
    config.require(
        attention_bias=False,
        clip_qkv=None,
        hidden_act="silu",
        layer_types=["full_attention"] * layers,
        mlp_bias=False,
        rope_interleaved=False,
        use_mrope=False,
        use_sliding_window=False,
    )
    heads = config.size("num_attention_heads")
    head_size = config.size("head_dim", width // heads)
    rope, context = _rope(config, head_size)
    fields: dict[str, Any] = {
        "layers": layers,
        "width": width,
        "heads": heads,
        "kv_heads": config.divisor("num_key_value_heads", of=heads, default=heads),
        "head_size": head_size,
        "mlp_width": changes.get("mlp_width") or config.size("intermediate_size"),
        "vocab_size": config.size("vocab_size"),
        "context": context,
        "rope": rope,
        "norm_eps": config.number("rms_norm_eps", 1e-6),
        "names": NAMES,
        "tied": config.get("tie_word_embeddings", False),
        "qkv_bias": "Qwen2" in config.class_name,
        "qk_norm": "Qwen3" in config.class_name,
    }
    return Architecture(**fields | changes)


def _rope(config: Config, head_size: int) -> tuple[Rope, int]:
    """Return the RoPE settings and the context length.

    transformers 5 moved these keys into `rope_parameters`.
    """
    config = config.with_keys_of("rope_parameters").with_keys_of("rope_scaling")
    kind = config.choice("rope_type", list(_SCALING), config.get("type", "default"))
    scaling = {key: config.number(key, default) for key, default in _SCALING[kind].items()}
    context = config.size("max_position_embeddings")
    if kind in ("llama3", "yarn"):
        scaling["original_context"] = config.size("original_max_position_embeddings", context)
    if kind == "yarn":
        config.require(truncate=True)
        scaling["gain"] = _yarn_gain(config, scaling["factor"])
        context = max(context, int(scaling["factor"] * scaling["original_context"]))
    size = int(head_size * min(1, config.number("partial_rotary_factor", 1))) // 2 * 2
    divisors = config.get("divisors", [])
    if not isinstance(divisors, list) or len(divisors) not in (0, size // 2):
        config.refuse("divisors", f"{size // 2} numbers")
    return Rope(config.number("rope_theta", 10_000), size, kind, scaling, tuple(divisors)), context


def _yarn_gain(config: Config, factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, factor))

    default = gain(1)
    if config.get("mscale") and config.get("mscale_all_dim"):
        default = gain(config.number("mscale")) / gain(config.number("mscale_all_dim"))
    return config.number("attention_factor", default)
