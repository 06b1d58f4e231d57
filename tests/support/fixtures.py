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
