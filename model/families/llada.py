"""LLaDA 8B and LLaDA 1.5: a bidirectional Llama with OLMo's config keys and tensor names."""

from model.families.architecture import Architecture, Rope
from model.families.config import Config
from model.families.family import Family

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
    "mlp": _ROOT + "blocks.{}",
    "gate": "ff_proj",
    "up": "up_proj",
    "down": "ff_out",
}


def describe(config: Config) -> Family:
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
        rope=True,
        rope_full_precision=True,
        rope_parameters=None,
        rope_scaling=None,
        scale_logits=False,
    )
    width = config.size("d_model")
    heads = config.divisor("n_heads", of=width // 2)
    vocab_size = config.size("embedding_size", config.size("vocab_size"))
    architecture = Architecture(
        layers=config.size("n_layers"),
        width=width,
        heads=heads,
        kv_heads=config.divisor("n_kv_heads", of=heads, default=heads),
        head_size=width // heads,
        mlp_width=config.size("mlp_hidden_size", config.size("mlp_ratio", 4) * width),
        vocab_size=vocab_size,
        context=config.size("max_sequence_length"),
        rope=Rope(config.number("rope_theta"), width // heads),
        norm_eps=config.number("rms_norm_eps"),
        names=NAMES,
        tied=config.get("weight_tying", True),
    )
    return Family(
        "LLaDA",
        architecture,
        mask=config.mask("<|mdm_mask|>"),
        stop_tokens=(*config.stop_ids(), "<|eot_id|>"),  # no config file lists <|eot_id|>
        has_baseline=True,
    )
