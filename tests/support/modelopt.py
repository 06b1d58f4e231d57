"""Write DiffusionGemma as ModelOpt exports it: experts in NVFP4, and the rest in 16 bits."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.fixtures import GEMMA, edit_config, variant

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SCHEME = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}


def nvfp4(matrix):
    """Return a module's tensors, and the values that they stand for."""
    blocks = matrix.float().unflatten(1, (-1, 16))
    overall = blocks.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(2) / (6 * overall)).clamp(min=2**-9).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * overall
    codes = ((blocks / steps)[..., None] - _E2M1).abs().argmin(3)
    nibbles = codes.flatten(1).to(torch.uint8)
    tensors = {
        "weight": nibbles[:, 0::2] | nibbles[:, 1::2] << 4,
        "weight_scale": scales,
        "weight_scale_2": overall,
        "input_scale": torch.tensor(0.01),
    }
    return tensors, (_E2M1[codes] * steps).flatten(1)


def write_modelopt(tmp_path, side="decoder", is_in_config=True):
    """Return the folder, and one with the same values as floats.

    The encoder and the decoder share their experts, and an export keeps those of one `side`.
    """
    folder = variant(tmp_path, GEMMA, "modelopt")
    plain = variant(tmp_path, GEMMA, "plain")
    values = {name: each.clone() for name, each in load_file(GEMMA / "model.safetensors").items()}
    tensors = dict(values)
    for name in [n for n, tensor in values.items() if tensor.ndim == 3 and "decoder" in n]:
        module, _, stack = name.removesuffix("_proj").replace("decoder", side).rpartition(".")
        roles = stack.split("_")
        values[name] = tensors.pop(name).float()
        for n, expert in enumerate(values[name]):
            for role, matrix in zip(roles, expert.chunk(len(roles)), strict=True):
                parts, rounded = nvfp4(matrix)
                tensors |= {f"{module}.{n}.{role}_proj.{part}": t for part, t in parts.items()}
                matrix.copy_(rounded)
    tensors["model.decoder.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(1.0)
    save_file(tensors, folder / "model.safetensors")
    save_file(values, plain / "model.safetensors")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": SCHEME}))
    if is_in_config:
        edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    return folder, plain
