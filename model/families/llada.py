"""LLaDA 8B and LLaDA 1.5: a bidirectional Llama under OLMo's names."""

from model.architecture import Architecture
from model.families.config import Config

_ROOT = "model.transformer."
_LAYER = _ROOT + "blocks.{}."
NAMES = {
    "embedding": _ROOT + "wte",
    "norm": _ROOT + "ln_f",
    "head": _ROOT + "ff_out",
    "attention_norm": _LAYER + "attn_norm",
    "q": _LAYER + "q_proj",
    "k": _LAYER + "k_proj",
    "v": _LAYER + "v_proj",
    "out": _LAYER + "attn_out",
    "mlp_norm": _LAYER + "ff_norm",
    "gate": _LAYER + "ff_proj",
    "up": _LAYER + "up_proj",
    "down": _LAYER + "ff_out",
}


def describe(config: Config) -> Architecture:
    config.require(
        activation_type="silu",
        alibi=False,
        attention_layer_norm=False,
        bias_for_layer_norm=False,
        block_group_size=1,
        block_type="llama",
        clip_qkv=None,
        include_bias=False,
        include_qkv_bias=False,
        input_emb_norm=False,
        layer_norm_type="rms",
        layer_norm_with_affine=True,
        multi_query_attention=False,
        quantization_config=None,
        rope=True,
        rope_full_precision=True,
        rope_parameters=None,
        rope_scaling=None,
        scale_logits=False,
    )
    width = config.size("d_model")
    heads = config.divisor("n_heads", of=width // 2)
    vocab_size = config.size("embedding_size", config.size("vocab_size"))
    tied = config.get("weight_tying", True)
    return Architecture(
        layers=config.size("n_layers"),
        width=width,
        heads=heads,
        kv_heads=config.divisor("n_kv_heads", of=heads, default=heads),
        head_size=width // heads,
        mlp_width=config.size("mlp_hidden_size", config.size("mlp_ratio", 4) * width),
        vocab_size=vocab_size,
        context=config.size("max_sequence_length"),
        rope_theta=config.number("rope_theta"),
        norm_eps=config.number("rms_norm_eps"),
        mask_id=config.token_ids("mask_token_id", vocab_size)[0],
        stop_ids=config.token_ids("eos_token_id", vocab_size),
        stop_tokens=("<|eot_id|>",),
        names=(NAMES | {"head": NAMES["embedding"]}) if tied else NAMES,
    )
