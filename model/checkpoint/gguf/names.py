"""Map a GGUF file's tensors to the names and the layout of the original checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from model.checkpoint.gguf.blocks import GgufTensor
from model.checkpoint.stored import Stored
from model.families.architecture import Architecture

_ROLES = {"token_embd": "embedding", "output_norm": "norm", "output": "head"}
_LAYER_ROLES = {
    "attn_norm": "attention_norm",
    **{f"attn_{role}": role for role in ("q", "k", "v", "q_norm", "k_norm")},
    "attn_output": "out",
    "ffn_norm": "mlp_norm",
    "ffn_gate_inp": "router",
}
_MLP = ("gate", "up", "down")
_GEMMA_LAYER = {
    **{f"attn_{n}.weight": f"self_attn.{n}_proj.weight" for n in "qkv"},
    **{f"attn_{n}_norm.weight": f"self_attn.{n}_norm.weight" for n in "qk"},
    **{f"ffn_{n}.weight": f"mlp.{n}_proj.weight" for n in _MLP},
    **{f"ffn_{n}_exps.weight": f"experts.{n}_proj" for n in ("gate_up", "down")},
    **{
        f"post_ffw_norm{n}.weight": f"post_feedforward_layernorm{n}.weight"
        for n in ("", "_1", "_2")
    },
    "attn_output.weight": "self_attn.o_proj.weight",
    "attn_norm.weight": "input_layernorm.weight",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "ffn_norm.weight": "pre_feedforward_layernorm.weight",
    "pre_ffw_norm_2.weight": "pre_feedforward_layernorm_2.weight",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}


def original_names(arch: Architecture) -> dict[str, str]:
    """Map GGUF names to checkpoint names. For stacked experts, `{}` stands for the index."""
    modules = {gguf_name: arch.names[role] for gguf_name, role in _ROLES.items()}
    if arch.has_sandwich_norms:  # such layers have their own naming scheme
        top_level = {
            f"{gguf_name}.weight": f"{hf_name}.weight" for gguf_name, hf_name in modules.items()
        }
        return top_level | _gemma(arch)
    for n in range(arch.layers):
        by_role = {role: name.format(n) for role, name in arch.names.items()}
        layer = {
            gguf_name: by_role[role] for gguf_name, role in _LAYER_ROLES.items() if role in by_role
        }
        layer |= {f"ffn_{role}": f"{by_role['mlp']}.{by_role[role]}" for role in _MLP}
        if arch.experts:
            layer |= {
                f"ffn_{role}_exps": f"{by_role['experts']}.{{}}.{by_role[role]}" for role in _MLP
            }
        modules |= {f"blk.{n}.{gguf_name}": hf_name for gguf_name, hf_name in layer.items()}
    return {
        gguf_name + suffix: hf_name + suffix
        for gguf_name, hf_name in modules.items()
        for suffix in (".weight", ".bias")
    }


def _gemma(arch: Architecture) -> dict[str, str]:
    module = "model.decoder.self_conditioning."
    names = {f"self_cond_{n}.weight": f"{module}{n}_proj.weight" for n in _MLP}
    names["self_cond_pre_norm.weight"] = module + "pre_norm.weight"
    for n in range(arch.layers):
        names |= {
            f"blk.{n}.{gguf_name}": f"model.decoder.layers.{n}.{hf_name}"
            for gguf_name, hf_name in _GEMMA_LAYER.items()
        }
        encoder = f"model.encoder.language_model.layers.{n}.layer_scalar"
        names[f"blk.{n}.enc_layer_output_scale.weight"] = encoder
    return names


def rename(tensors: Mapping[str, GgufTensor], kind: str, arch: Architecture) -> dict[str, Stored]:
    """Return the tensors under their original names.

    An unknown tensor keeps its GGUF name, so that the error that rejects it can name it.
    """
    names = original_names(arch)
    found = dict[str, Stored]()
    head_size = arch.head_size
    for gguf_name, tensor in tensors.items():
        name = names.get(gguf_name, gguf_name)
        order = None
        rows = tensor.shape[0]
        # For llama and llada, llama.cpp permutes Q and K so that RoPE pairs adjacent channels. Ours
        # pairs the two halves of a head, so undo the permutation.
        is_rotated = gguf_name.rpartition(".")[0].endswith((".attn_q", ".attn_k"))
        if is_rotated and kind in ("llama", "llada") and not rows % head_size and not head_size % 2:
            order = torch.arange(rows).view(-1, head_size // 2, 2).transpose(1, 2).flatten()
        stored = tensor.stored(order)
        if arch.experts and "{}" in name and tensor.shape[:-2] == (arch.experts.count,):
            matrix = tensor.shape[1:]
            found |= {name.format(n): stored.part(n * matrix[0], matrix) for n in range(rows)}
        elif gguf_name != "rope_freqs.weight":  # that one is converted to config keys instead
            found[name] = stored
    return found
