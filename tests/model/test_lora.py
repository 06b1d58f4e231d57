"""Adapters that PEFT wrote give its logits, however they are handed over."""

import argparse
import json
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from api.settings import add_flags, read_options
from engine.params.options import EngineOptions
from model.errors import LoadError
from tests.model.test_compressed import quantize, qwen
from tests.support.fixtures import FIXTURES, GEMMA, QWEN, variant
from tests.support.gguf_writer import write_gguf
from tests.support.models import IDS, error, logits_of
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.filterwarnings("ignore")  # PEFT warns about ties and embeddings
TABLES = ["embed_tokens", "lm_head"]
OPTIONS = {
    "plain": {},
    "rsLoRA": {"use_rslora": True},
    "DoRA": {"use_dora": True},
    "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 3}},
    "some layers": {"target_modules": ["v_proj"], "layers_to_transform": [0, 2]},
    "head": {"target_modules": ["lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "embedding, kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "whole modules": {"modules_to_save": [*TABLES, "norm"]},
    "whole, kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


@torch.no_grad()
def train(base, folder, tokens=None, **options):
    """Save an adapter with random weights, and give PEFT's logits with it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = qwen(base)
    if tokens:
        model.resize_token_embeddings(tokens)
    config = LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    model = get_peft_model(model, config).eval()
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model(torch.tensor([IDS])).logits[0]


def tied_qwen(tmp_path):
    folder = variant(tmp_path, QWEN, tie_word_embeddings=True)
    tensors = load_file(QWEN / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_an_adapter_gives_pefts_logits(tmp_path, name, is_tied):
    base = tied_qwen(tmp_path) if is_tied else QWEN
    expected = train(base, tmp_path / "lora", **OPTIONS[name])
    assert error(logits_of(base, loras=[tmp_path / "lora"]), expected) < 1e-4
    assert error(logits_of(base), expected) > 0.01


def test_an_adapter_alone_finds_its_base_and_one_beside_it_is_applied_once(tmp_path):
    expected = train(QWEN, lora := tmp_path / "lora")
    beside = variant(tmp_path, QWEN)
    train(beside, beside)
    shutil.copy(QWEN / "config.json", lora)  # as some trainers do
    for model, loras in ((lora, []), (beside, []), (beside, [beside])):
        assert error(logits_of(model, loras=loras), expected) < 1e-4


def test_an_adapter_for_another_base_beside_whole_weights_is_ambiguous(tmp_path):
    expected = train(QWEN, folder := variant(tmp_path, QWEN))
    with pytest.raises(LoadError, match=f"pass --lora none.* pass --lora {folder}"):
        logits_of(folder)
    assert error(logits_of(folder, loras=[folder]), expected) < 1e-4
    assert error(logits_of(folder, loras=["none"]), logits_of(QWEN)) == 0


def test_two_adapters_are_both_applied_in_order(tmp_path):
    from peft import PeftModel

    first = tmp_path / "a,b"
    second = tmp_path / "c"
    train(QWEN, first)
    train(QWEN, second, use_dora=True)  # which does not commute with the first
    model = qwen(QWEN)
    for folder in (first, second):
        model = PeftModel.from_pretrained(model, folder).merge_and_unload()
    expected = model(torch.tensor([IDS])).logits[0].detach()
    parser = argparse.ArgumentParser()
    add_flags(parser, EngineOptions, "engine")
    flags = parser.parse_args(["--lora", str(first), "--lora", str(second)])
    assert error(logits_of(QWEN, loras=read_options(EngineOptions, flags).lora), expected) < 1e-4
    assert error(logits_of(QWEN, loras=[second, first]), expected) > 1e-3


def test_an_adapter_with_new_tokens_is_merged_before_quantizing_and_saving(tmp_path):
    expected = train(QWEN, lora := tmp_path / "lora", tokens=832, modules_to_save=TABLES)
    assert error(logits_of(lora), expected) < 1e-4
    flagged = logits_of(lora, "native", quantize="int8")
    assert error(flagged, expected) < 0.2
    saved = quantize(QWEN, tmp_path / "out", "int8", lora=lora)
    assert torch.equal(logits_of(saved, "native"), flagged)
    with pytest.raises(LoadError, match="quantized already"):
        logits_of(saved, loras=[lora])


def test_an_adapter_on_four_bits_is_not_rounded_away(tmp_path, caplog):
    folder = variant(tmp_path, QWEN)
    save_file(write_gguf(QWEN, tmp_path / "m.gguf", {"": "Q4_0"}), folder / "model.safetensors")
    expected = train(folder, lora := tmp_path / "lora", target_modules=["q_proj", "up_proj"])
    assert error(logits_of(tmp_path / "m.gguf", loras=[lora]), expected) < 0.02
    assert "merged LoRA: 8 tensors" in caplog.text


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    train(QWEN, folder := tmp_path_factory.mktemp("lora"))
    return folder


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, 'peft_type to "IA3"'),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [7]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"use_next_years_idea": True}, "use_next_years_idea"),
        ({"lora_alpha": "much"}, "no usable lora_alpha"),
        ({"r": 8}, "does not fit"),
        ({"use_dora": True}, "does not fit"),
        ({"base_model_name_or_path": str(FIXTURES / "random-llada")}, "does not fit"),
        ({"base_model_name_or_path": "/trained/elsewhere"}, "--model BASE --lora"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(plain, tmp_path, changes, words):
    config = shutil.copytree(plain, tmp_path / "lora") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(LoadError, match=words):
        logits_of(config.parent)


def test_weights_that_are_empty_truncated_or_pickled_are_named(plain, tmp_path):
    file = shutil.copytree(plain, tmp_path / "lora") / "adapter_model.safetensors"
    for damage, words in (
        (lambda: file.write_bytes(file.read_bytes()[:-9]), "truncated"),
        (lambda: save_file({}, file), "holds no tensors"),
        (lambda: file.rename(file.with_suffix(".bin")), "pickle"),
    ):
        damage()
        with pytest.raises(LoadError, match=f"adapter_model.safetensors.*{words}"):
            logits_of(file.parent)


def test_an_adapter_that_parts_gemmas_encoder_from_its_decoder_is_refused(plain, tmp_path):
    lora = shutil.copytree(plain, tmp_path / "lora")
    pair = {"A": (4, 64), "B": (96, 4)}

    def adapt(*sides):
        names = (f"base_model.model.model.{side}.layers.0.mlp.up_proj" for side in sides)
        tensors = {
            f"{n}.lora_{k}.weight": torch.ones(s) / 8 for n in names for k, s in pair.items()
        }
        save_file(tensors, lora / "adapter_model.safetensors")
        return logits_of(GEMMA, loras=[lora])

    assert error(adapt("decoder", "encoder.language_model"), logits_of(GEMMA)) > 0.01
    with pytest.raises(LoadError, match="make them differ"):
        adapt("decoder")


def test_the_flag_serves_the_adapter_and_so_does_the_next_worker(plain):
    base, tuned = (logits_of(QWEN, loras=loras).argmax(1) for loras in ([], [plain]))
    at = int((base != tuned).nonzero()[0])
    request = {"prompt": IDS[: at + 1], "max_tokens": 1}
    best = [int(tuned[at])]
    with Server("--model", QWEN, "--lora", plain) as server:
        assert server.generate(**request)["token_ids"] == best
        psutil.Process(pid := server.health()["worker_pid"]).kill()
        wait_for(lambda: server.health()["worker_pid"] not in (pid, None))
        assert server.generate(**request)["token_ids"] == best
