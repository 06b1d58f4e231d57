"""Convert a GGUF file's metadata to the config.json of the original model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from model.checkpoint.gguf.blocks import GgufTensor
from model.checkpoint.gguf.header import Keys
from model.checkpoint.gguf.tokenizer import stop_ids

Json = dict[str, Any]

# For each architecture: its class, whether it is causal, and whether its logits are shifted.
_ARCHITECTURES = {
    "llada": ("LLaDAModelLM", False, False),
    "llada-moe": ("LLaDAMoEModel", False, False),
    "dream": ("DreamModel", False, True),
    "diffusion-gemma": ("DiffusionGemmaForBlockDiffusion", False, False),
    "llama": ("LlamaForCausalLM", True, True),
    "qwen2": ("Qwen2ForCausalLM", True, True),
    "qwen3": ("Qwen3ForCausalLM", True, True),
}
_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "expert_intermediate_size": "expert_feed_forward_length",
}
_SCALING = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_LLADA = {
    "n_layers": "num_hidden_layers",
    "d_model": "hidden_size",
    "mlp_hidden_size": "intermediate_size",
    "max_sequence_length": "max_position_embeddings",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "weight_tying": "tie_word_embeddings",
}
_GEMMA = {
    "head_dim": "attention.key_length_swa",
    "global_head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}
_RENOISING = {name: name for name in ("t_min", "t_max", "stability_threshold")}
_RENOISING |= {"max_denoising_steps": "max_steps", "confidence_threshold": "confidence_threshold"}


def describe(
    keys: Keys, tensors: Mapping[str, GgufTensor], divisors: list[float]
) -> tuple[Json, Json]:
    """Return the config and the generation config. `divisors` are the values of rope_freqs."""
    kind = keys.get("general.architecture")
    if keys.get("general.type") == "adapter":
        keys.refuse("is an adapter", "Give --lora the PEFT folder that it was made from")
    if not isinstance(kind, str) or kind not in _ARCHITECTURES:
        keys.refuse(f"has the architecture {kind!r}", f"Choose one of {', '.join(_ARCHITECTURES)}")
    name, is_causal, is_shifted = _ARCHITECTURES[kind]
    required = {f"{kind}.attention.causal": is_causal, "diffusion.shift_logits": is_shifted}
    for key, expected in required.items():
        if keys.get(key, expected) != expected:
            keys.refuse(f"sets {key} to {keys.get(key)}, which is not implemented for {kind}")
    if "token_embd.weight" not in tensors:
        keys.refuse(
            "has no tensor token_embd.weight", "Use a file that llama.cpp's converter wrote"
        )
    config = {"rope_theta": 1e4} | _read_keys(keys, f"{kind}.", _SIZES)
    config |= {
        "architectures": [name],
        "_name_or_path": keys.get("general.name"),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors or kind == "diffusion-gemma",
        "eos_token_id": stop_ids(keys),
        "mask_token_id": keys.get("tokenizer.ggml.mask_token_id"),
        "qk_layernorm": "blk.0.attn_q_norm.weight" in tensors,
    }
    if kind == "diffusion-gemma":
        generation = _read_keys(keys, "diffusion.eb_", _RENOISING)
        bound = _read_keys(keys, "diffusion.eb_", {"entropy_bound": "entropy_bound"})
        return _gemma(keys, config, divisors), generation | {"sampler_config": bound}
    config |= _rope(keys, kind, config, divisors)
    if kind == "llada":
        config |= {llada_key: config.get(llama_key) for llada_key, llama_key in _LLADA.items()}
    generation = _read_keys(keys, "general.sampling.", _SAMPLING)
    return config, generation | {"do_sample": bool(generation.keys() - {"repetition_penalty"})}


def _read_keys(keys: Keys, prefix: str, names: Mapping[str, str]) -> Json:
    """Read the keys in `names`, which maps config names to GGUF names. Skip missing ones.

    A per-layer list whose values are all equal collapses to that value.
    """
    found = {hf_name: keys.get(prefix + gguf_name) for hf_name, gguf_name in names.items()}
    return {
        name: value[0] if isinstance(value, list) and len(set(value)) == 1 else value
        for name, value in found.items()
        if value is not None
    }


def _rope(keys: Keys, kind: str, config: Json, divisors: list[float]) -> Json:
    scaling = _read_keys(keys, f"{kind}.rope.scaling.", _SCALING)
    known = {f"{kind}.rope.scaling.{name}" for name in (*_SCALING.values(), "finetuned")}
    for key in keys.values.keys() - known:
        if key.startswith(f"{kind}.rope.scal"):
            keys.refuse(f"sets {key}, which is not implemented")
    if scaling.get("rope_type") == "none":
        scaling = {}
    if scaling:
        scaling.setdefault("rope_type", "linear")
    if divisors:  # GGUF stores Llama 3's RoPE scaling as per-frequency divisors
        scaling["divisors"] = divisors
    width = config.get("hidden_size")
    heads = config.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads:
        size = config.get("head_dim", width // heads)
        if keys.get(f"{kind}.rope.dimension_count", size) != size:
            keys.refuse("rotates only a part of each head, which is not implemented")
    return {"rope_scaling": scaling or None}


def _gemma(keys: Keys, config: Json, divisors: list[float]) -> Json:
    prefix = "diffusion-gemma."
    sliding_pattern = keys.get(prefix + "attention.sliding_window_pattern")
    kv_heads = keys.get(prefix + "attention.head_count_kv")
    if not isinstance(sliding_pattern, list) or not sliding_pattern:
        keys.refuse("has no sliding_window_pattern for its layers")
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * len(sliding_pattern)
    kv_heads_by_sliding = dict(zip(map(bool, sliding_pattern), kv_heads, strict=False))
    # Any divisor other than 1 must be so large that its channels do not rotate.
    rotated_count = divisors.count(1)
    if any(divisor < 1e20 for divisor in divisors[rotated_count:]):
        keys.refuse("scales RoPE's frequencies, which is not implemented for DiffusionGemma")
    full = {
        "rope_type": "proportional",
        "rope_theta": keys.get(prefix + "rope.freq_base", 1e6),
        "partial_rotary_factor": rotated_count / len(divisors) if divisors else 0.25,
    }
    sliding = {"rope_theta": keys.get(prefix + "rope.freq_base_swa", 1e4)}
    return (
        config
        | _read_keys(keys, prefix, _GEMMA)
        | {
            "canvas_length": keys.get("diffusion.canvas_length"),
            "layer_types": [
                "sliding_attention" if is_sliding else "full_attention"
                for is_sliding in sliding_pattern
            ],
            "num_key_value_heads": kv_heads_by_sliding.get(True, kv_heads_by_sliding.get(False)),
            "num_global_key_value_heads": kv_heads_by_sliding.get(False),
            "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        }
    )
