"""Writes a checkpoint as llama.cpp's converter does, by the gguf package's table of names."""

import json
import re

import gguf
import torch
from safetensors.torch import load_file

from engine.text.tokenizer import _load
from model.checkpoint.files import Checkpoint
from model.layers.rope import frequencies_of

KINDS = {
    "LLaDA": "llada", "LLaDA-MoE": "llada-moe", "Dream": "dream", "Llama": "llama",
    "Qwen2": "qwen2", "Qwen3": "qwen3", "DiffusionGemma": "diffusion-gemma",
}  # fmt: skip
# These are not in the package's table. They are as in the published DiffusionGemma files.
GEMMA_NAMES = {
    r"model.encoder.\w+.layers.(\d+).layer_scalar": r"blk.\1.enc_layer_output_scale.weight",
    r"model.layers.(\d+).router.scale": r"blk.\1.ffn_gate_inp.scale",
    r"model.layers.(\d+).router.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
    r"model.layers.(\d+).post_attention_layernorm": r"blk.\1.post_attention_norm",
    r"model.self_conditioning.(pre_norm|gate|up|down)(_proj)?": r"self_cond_\1",
}  # fmt: skip


def write_gguf(folder, file, types, pre="gpt-2", keys=None, **writer_options):
    """Return the values that the file holds, by the checkpoint's names.

    `types` maps a word in a matrix's GGUF name to its type, and the first that fits counts.
    """
    checkpoint = Checkpoint(folder)
    tensors = load_file(folder / "model.safetensors")
    shape = checkpoint.architecture
    kind = KINDS[checkpoint.family.name]
    writer = gguf.GGUFWriter(file, kind, **writer_options)
    stacks = {}
    values = {}
    for key, value in (
        _keys(checkpoint, kind) | _vocabulary(checkpoint, pre) | (keys or {})
    ).items():
        if value is not None:
            is_count = type(value) is int
            value_type = (
                gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
            writer.add_key_value(key, value, value_type)
    for name in shape.tensors():
        stacks.setdefault(_gguf_name(name, kind, shape.layers), []).append(name)
    for theirs, names in stacks.items():
        weight = torch.stack([tensors[name].float() for name in names]).squeeze(0)
        type_ = next(each for word, each in types.items() if word in theirs)
        if weight.ndim == 1 or "gate_inp" in theirs or weight.shape[-1] % 32:
            type_ = "F32"
        data = gguf.quantize(weight.numpy(), type_ := gguf.GGMLQuantizationType[type_])
        held = torch.tensor(gguf.dequantize(data, type_)).view(len(names), *tensors[names[0]].shape)
        values |= zip(names, (each.clone() for each in held), strict=True)
        if kind in ("llama", "llada") and re.search("attn_[qk]", theirs):
            data = data.reshape(-1, 2, shape.head_size // 2, data.shape[1]).swapaxes(1, 2)
            data = data.reshape(len(weight), -1)
        writer.add_tensor(theirs, data, raw_dtype=type_)
    if (divisors := _rope_divisors(shape)) is not None:
        writer.add_tensor("rope_freqs.weight", divisors.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def _gguf_name(name, kind, layers):
    name = re.sub(r"experts\.\d+\.", "experts.", name).replace("model.decoder.", "model.")
    for pattern, theirs in GEMMA_NAMES.items() if kind == "diffusion-gemma" else ():
        if re.match(pattern, name):
            return re.sub(pattern, theirs, name)
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(numbers.get(kind, gguf.MODEL_ARCH.GEMMA4), layers)
    return table.get_name(
        name + ".weight" * (not name.endswith(("weight", "bias"))), (".weight", ".bias")
    )


def _keys(checkpoint, kind):
    shape = checkpoint.architecture
    family = checkpoint.family
    experts = checkpoint.architecture.experts
    own = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.mlp_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": shape.norm_eps,
        "attention.causal": None if family.method == "causal" else False,
        "rope.freq_base": shape.rope.theta,
        "expert_count": experts and experts.count,
        "expert_used_count": experts and experts.active,
        "expert_feed_forward_length": experts and experts.width,
    }
    if kind == "diffusion-gemma":
        own |= {
            "attention.head_count_kv": [each.kv_heads for each in shape.layer_heads],
            "attention.sliding_window_pattern": [each.window > 0 for each in shape.layer_heads],
            "attention.sliding_window": shape.window,
            "attention.key_length": shape.full_heads.size,
            "attention.key_length_swa": shape.head_size,
            "rope.freq_base": shape.full_heads.rope.theta,
            "rope.freq_base_swa": shape.rope.theta,
            "final_logit_softcapping": shape.softcap,
        }
    return {f"{kind}.{key}": value for key, value in own.items()} | {
        "diffusion.shift_logits": False if kind.startswith("llada") else None,
        "diffusion.canvas_length": checkpoint.config.get("canvas_length"),
    }


def _rope_divisors(shape):
    if shape.network == "gemma":
        rope = shape.full_heads.rope
        return torch.where(torch.arange(rope.size // 2) < rope.scaling["turning"], 1.0, 1e30)
    if shape.rope.kind == "llama3":
        return frequencies_of(type(shape.rope)(shape.rope.theta, shape.rope.size)) / frequencies_of(
            shape.rope
        )
    return None


def _vocabulary(checkpoint, pre):
    tokenizer = _load(checkpoint.path)
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    size = checkpoint.architecture.vocab_size
    spellings = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    kinds = {each["id"]: 3 if each["special"] else 4 for each in whole["added_tokens"]}
    own = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [spellings.get(n, f"[PAD{n}]") for n in range(size)],
        "token_type": [kinds.get(n, 1 if n in spellings else 5) for n in range(size)],
        "merges": [" ".join(pair) for pair in whole["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "mask_token_id": checkpoint.config.get("mask_token_id"),
        "add_bos_token": False,
    }
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return keys | {"tokenizer.chat_template": tokenizer.chat_template}
