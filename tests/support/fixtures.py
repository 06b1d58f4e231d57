"""The checkpoints and goldens that tests use, and edited copies of them."""

import json
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
RANDOM_LLADA = FIXTURES / "random-llada"
QWEN, DFLASH = FIXTURES / "random-qwen3", FIXTURES / "random-dflash"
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
GOLDENS = json.loads((FIXTURES / "llada.json").read_text())


def golden_cases(model):
    return [case for case in GOLDENS if case["model"] == model]


CONFIGS = ROOT.parent / "shared" / "configs"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def variant(tmp_path, source, name="model", **changes):
    folder = shutil.copytree(FIXTURES / source, tmp_path / name)
    edit_config(folder, **changes)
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
}  # fmt: skip
