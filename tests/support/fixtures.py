"""The checkpoints and goldens that tests use, and edited copies of them."""

import json
import shutil
from pathlib import Path

from safetensors import safe_open

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
RANDOM_LLADA = FIXTURES / "random-llada"
QWEN = FIXTURES / "random-qwen3"
DFLASH = FIXTURES / "random-dflash"
GEMMA = FIXTURES / "trained-gemma"  # by benchmarks/train_gemma.py
DEMO = ROOT / "model" / "demo" / "llada"
END, END_OF_TURN, MASK = 1, 4, 5
ALL_IDS = frozenset(range(799))
EIGHT_B = {  # LLaDA-8B's shape
    "d_model": 4096,
    "n_layers": 32,
    "n_heads": 32,
    "n_kv_heads": 32,
    "mlp_hidden_size": 12288,
    "vocab_size": 126464,
    "embedding_size": 126464,
    "rope_theta": 500000.0,
}


def goldens(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


GOLDENS = goldens("llada")


def golden_cases(model):
    return [case for case in GOLDENS if case["model"] == model]


CONFIGS = ROOT.parent / "shared" / "configs"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def shard(folder):
    from safetensors.torch import load_file, save_file

    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{n % 3}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def variant(tmp_path, source, name="model", **changes):
    folder = shutil.copytree(FIXTURES / source, tmp_path / name)
    edit_config(folder, **changes)
    return folder


# These families have the tensors of another, so a config makes their tiny checkpoints.
DERIVED = {
    "llada2.1": ("random-llada2", {}),
    "llada2.2": ("random-llada2", {
        "expert_capacity": 5, "block_size": 8, "delete_token_id": 755, "split_token_id": 135,
    }),
    "fast-dllm": ("random-dream", {"architectures": ["Fast_dLLM_QwenForCausalLM"], "bd_size": 8}),
    "sdar-moe": ("random-llada-moe", {
        "architectures": ["SDARMoeForCausalLM"], "moe_intermediate_size": 16,
        "norm_topk_prob": True, "intermediate_size": 96,
    }),
    "nemotron": ("random-dream", {
        "architectures": ["NemotronLabsDiffusionModel"], "block_size": 8, "head_dim": 16,
        "max_position_embeddings": 2048,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "mscale": 1.0,
            "mscale_all_dim": 1.0, "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.3,
        },
    }),
}  # fmt: skip


def derived(tmp_path, name, **changes):
    source, config = DERIVED[name]
    folder = variant(tmp_path, source, name, **config | changes)
    if name == "nemotron":
        from safetensors.torch import save_file

        with safe_open(folder / "model.safetensors", "pt") as file:
            tensors = {
                name.replace("model.", "encoder.").replace("lm_", "diffusion_"): file.get_tensor(
                    name
                ).clone()
                for name in file.keys()  # noqa: SIM118 (not a dict)
                if not name.endswith(".bias")
            }
        save_file(tensors, folder / "model.safetensors")
    return folder


# For each model, a checkpoint in its layout, the key for its depth, and its config's sizes.
SHAPES = {
    "LLaDA-8B": (DEMO, "n_layers", EIGHT_B),
    "Dream-7B": (FIXTURES / "random-dream", "num_hidden_layers", {
        "num_hidden_layers": 28, "hidden_size": 3584, "intermediate_size": 18944, "head_dim": 128,
        "num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064,
    }),
    "LLaDA2-mini": (FIXTURES / "random-llada2", "num_hidden_layers", {
        "num_hidden_layers": 20, "hidden_size": 2048, "intermediate_size": 5120, "head_dim": 128,
        "num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 157184,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "n_group": 8,
        "topk_group": 4, "num_shared_experts": 1, "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5, "max_position_embeddings": 16384,
    }),
    "DiffusionGemma": (GEMMA, "num_hidden_layers", {
        "num_hidden_layers": 30, "hidden_size": 2816, "intermediate_size": 2112, "head_dim": 256,
        "num_attention_heads": 16, "num_key_value_heads": 8, "global_head_dim": 512,
        "num_global_key_value_heads": 2, "vocab_size": 262144, "num_experts": 128,
        "top_k_experts": 8, "moe_intermediate_size": 704, "sliding_window": 1024,
        "max_position_embeddings": 262144,
    }),
}  # fmt: skip
SHAPES["LLaDA2.2-mini"] = (
    *SHAPES["LLaDA2-mini"][:2],
    SHAPES["LLaDA2-mini"][2] | {"expert_capacity": 48},
)


def real_shape(folder, model, layers=None):
    """Make a folder with that model's config and a small tokenizer, but no weights."""
    source, depth, sizes = SHAPES[model]
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = sizes | {depth: layers or sizes[depth], "dtype": "bfloat16"}
    if model == "DiffusionGemma":
        sizes = {"text_config": sizes, "canvas_length": 256, "dtype": "bfloat16"}
    edit_config(folder, **sizes)
    return folder
