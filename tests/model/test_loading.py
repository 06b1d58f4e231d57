"""Checkpoints that load, and the message for each that does not."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import EngineError, InvalidRequest, LLMEngine, SamplingParams
from engine.messages import Heartbeat
from engine.params.options import EngineOptions
from engine.text.tokenizer import Tokenizer
from engine.worker.startup import Startup
from model.checkpoint.files import Checkpoint
from model.checkpoint.locate import Locator
from model.errors import LoadError
from model.runtime import hardware
from model.runtime.fitting import make_plan
from model.runtime.plan import Plan
from model.spans import Span
from tests.support.fixtures import CONFIGS, DEMO, EIGHT_B, RANDOM_LLADA, ROOT, edit_config, shard
from tests.support.made_up import made_up
from tests.support.models import error, load_runner
from tests.support.worker import start_up

HEAD = "model.transformer.ff_out.weight"
SPANS = [Span(list(range(10, 30)), 0, wanted=range(20))]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RANDOM_LLADA, tmp_path / "model")


def edit_tensors(folder, changes):
    tensors = load_file(RANDOM_LLADA / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the real LLaDA config files")
@pytest.mark.parametrize("name", ["Instruct", "Base"])
def test_the_real_index_is_used_whole(name):
    index = CONFIGS / "GSAI-ML--LLaDA-8B-Instruct" / "model.safetensors.index.json"
    index = json.loads(index.read_text())
    tensors = Checkpoint(CONFIGS / f"GSAI-ML--LLaDA-8B-{name}").architecture.tensors()
    assert set(tensors) == set(index["weight_map"])
    assert 2 * sum(map(math.prod, tensors.values())) == index["metadata"]["total_size"]


def test_shards_and_a_config_saved_on_windows_give_the_same_logits(folder):
    shard(folder)
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    torch.testing.assert_close(
        load_runner(folder).logits(SPANS),
        load_runner(RANDOM_LLADA).logits(SPANS),
        atol=1e-4,
        rtol=0,
    )


def test_tied_weights_use_the_embedding_as_the_head(folder):
    embedding = load_file(RANDOM_LLADA / "model.safetensors")["model.transformer.wte.weight"]
    edit_tensors(folder, {HEAD: embedding.clone()})
    untied = load_runner(folder).logits(SPANS)
    edit_tensors(folder, {HEAD: None})
    edit_config(folder, weight_tying=True)
    torch.testing.assert_close(load_runner(folder).logits(SPANS), untied, atol=1e-4, rtol=1e-5)


def tie_beside_another_head(folder, _):
    edit_config(folder, weight_tying=True)


def leave_stale_copies_in_every_shard(folder, tensors):
    shard(folder)
    for file in folder.glob("model-*"):
        own = {name: each.clone() for name, each in load_file(file).items()}
        save_file({name: 0 * each for name, each in tensors.items()} | own, file)


def leave_stale_shards_beside_the_file(folder, tensors):
    save_file({name: 0 * each for name, each in tensors.items()}, folder / "model.safetensors")
    shard(folder)
    save_file(tensors, folder / "model.safetensors")


def name_the_file_in_the_config(folder, _):
    (folder / "model.safetensors").rename(folder / "ema.safetensors")
    edit_config(folder, transformers_weights="ema.safetensors")


def save_compiled_and_wrapped_in_float64(folder, tensors):
    wrapped = {
        f"module._orig_mod.base_model.model.{name}": each.double() for name, each in tensors.items()
    }
    save_file(wrapped, folder / "model.safetensors")


@pytest.mark.parametrize(
    "training",
    [
        tie_beside_another_head,
        leave_stale_copies_in_every_shard,
        leave_stale_shards_beside_the_file,
        name_the_file_in_the_config,
        save_compiled_and_wrapped_in_float64,
    ],
)
def test_a_folder_as_training_leaves_it_gives_the_same_logits(folder, training):
    training(folder, load_file(RANDOM_LLADA / "model.safetensors"))
    assert error(load_runner(folder).logits(SPANS), load_runner(RANDOM_LLADA).logits(SPANS)) < 1e-5


def test_a_tied_table_may_be_saved_under_either_name_or_both(folder):
    table = load_file(RANDOM_LLADA / "model.safetensors")[HEAD]
    logits = []
    edit_config(folder, weight_tying=True)
    for head, embedding in ((None, table), (table, None), (table, table.clone())):
        edit_tensors(folder, {HEAD: head, "model.transformer.wte.weight": embedding})
        runner = load_runner(folder)
        assert runner.network.architecture.tied
        logits.append(runner.logits(SPANS).tolist())
    assert logits[0] == logits[1] == logits[2]


def test_a_trainers_output_folder_points_to_its_checkpoint(folder, tmp_path):
    folder.rename(tmp_path / "checkpoint-500")
    with pytest.raises(LoadError, match=r"Try --model .*checkpoint-500$"):
        load_runner(tmp_path)


def test_a_chat_template_from_a_file_takes_the_place_of_the_models(tmp_path):
    file = tmp_path / "chat.jinja"
    chat = [{"role": "user", "content": "Count from 3 to"}]
    own = json.loads((DEMO / "tokenizer_config.json").read_text())["chat_template"]
    changed = "{% set messages = [{'role': 'user', 'content': messages[0].content + ' 6.'}] %}\r\n"
    file.write_bytes(f"{changed}{own}\r\n".encode("utf-8-sig"))
    with LLMEngine(model="demo", chat_template=file) as engine:
        assert engine.generate([SamplingParams(messages=chat)])[0].text == "3, 4, 5, 6"
    file.write_text("{{ messages }}\n{% if %}")
    with pytest.raises(EngineError, match="--chat-template, line 2"):
        Tokenizer(DEMO, chat_template=file.read_text())
    for path, words in (
        (tmp_path / "absent", "cannot read"),
        (DEMO / "config.json", "never reads"),
    ):
        with pytest.raises(InvalidRequest, match=words):
            LLMEngine(model="demo", chat_template=path)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_tied_table_is_held_once(folder, kernels):
    edit_tensors(folder, {HEAD: None})
    edit_config(folder, weight_tying=True)
    network = load_runner(folder, kernels=kernels).network
    assert network.embedding.rows.__self__ is network.head


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alibi": True}, "sets alibi to true"),
        ({"include_qkv_bias": True}, "sets include_qkv_bias to true"),
        ({"block_type": "sequential"}, 'sets block_type to "sequential"'),
        ({"rope_scaling": {"factor": 2}}, "sets rope_scaling"),
        ({"architectures": ["GPT2LMHeadModel"]}, "'GPT2LMHeadModel'.*not supported.*LLaDAModelLM"),
        ({"d_model": None}, "d_model in config.json is missing"),
        ({"n_kv_heads": 3}, "n_kv_heads in config.json is 3"),
        ({"mask_token_id": 799}, "mask_token_id in config.json is 799"),
        ({"mlp_hidden_size": 64}, r"ff_proj.weight .* has the shape \[96, 64\]"),
        ({"n_layers": 10**9}, "n_layers in config.json is 1000000000"),
        ({"quantization_config": {"quant_method": "gptq"}}, 'the quant_method "gptq"'),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "as in MLX"),
        ({"n_layers": 2}, "no use for the tensor model.transformer.blocks.2"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(LoadError, match=message):
        load_runner(folder)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [(None, "is missing"), (torch.zeros(799, 64, dtype=torch.int8), "stored as I8")],
)
def test_a_bad_tensor_is_named(folder, tensor, message):
    edit_tensors(folder, {HEAD: tensor})
    with pytest.raises(LoadError, match=f"{HEAD}.* {message}"):
        load_runner(folder)


@pytest.mark.parametrize("kept", [0, 100, -1])
@pytest.mark.parametrize(
    "name", ["model-1.safetensors", "config.json", "model.safetensors.index.json"]
)
def test_a_truncated_file_is_named(folder, name, kept):
    shard(folder)
    (folder / name).write_bytes((folder / name).read_bytes().rstrip()[:kept])
    with pytest.raises(LoadError, match=f"{name} is .*download it again"):
        load_runner(folder)


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"has no model\.safetensors"):
        load_runner(folder)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("./nowhere", "does not exist"),
        (str(DEMO / "config.json"), "is a file"),
        (str(ROOT), "config.json"),
    ],
)
def test_a_path_that_is_no_checkpoint_is_explained(source, message):
    with pytest.raises(LoadError, match=message):
        Locator().checkpoint(source)


@pytest.mark.parametrize(
    ("gigabytes", "way_out"),
    [
        (20, "big --device cpu$"),
        (12, "--quantize int8"),
        (8, "--quantize int4"),
        (2, "--model demo"),
    ],
)
def test_too_little_memory_gives_a_command_that_fits(folder, monkeypatch, gigabytes, way_out):
    edit_config(folder, **EIGHT_B)
    monkeypatch.setattr(hardware, "free_bytes", lambda device: gigabytes * 10**9)
    with pytest.raises(
        LoadError, match=f"needs 32.6 GB.* {gigabytes}.0 GB free.*unmask serve .*{way_out}"
    ):
        make_plan(
            "big",
            Plan(Checkpoint(folder).architecture, True, torch.device("cpu"), eager=True),
            "float32",
        )


@pytest.fixture
def plan_on_a_card(monkeypatch):
    """Plan the default model, which has LLaDA-8B's shape, for a card. Sizes are in GiB."""

    def plan(total, free, previous=None, **options):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * 2**30, total * 2**30))
        startup = Startup(EngineOptions(**options), previous, lambda _: None, Heartbeat())
        return startup.loader.plan

    monkeypatch.setattr(hardware, "choose_device", lambda *_, **__: torch.device("cuda", 0))
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda _: True)
    with made_up("LLaDA-8B", reader=lambda *_: None) as (folder, download):
        monkeypatch.setattr("engine.worker.startup.GPU_MODEL", str(folder))
        plan.folder = folder
        plan.download = download
        yield plan


@pytest.mark.parametrize(
    ("card", "format_"), [(24, "none"), (16, "int8"), (12, "int8"), (8, "int4")]
)
def test_the_default_model_suits_the_card(plan_on_a_card, caplog, card, format_):
    assert plan_on_a_card(card, card - 0.7).quantize == format_
    assert caplog.text.count(f"so it runs with --quantize {format_}") == (format_ != "none")


def test_the_default_format_goes_by_total_memory_and_survives_a_restart(plan_on_a_card):
    with pytest.raises(LoadError, match=r"not enough memory.* in bfloat16.*--quantize int8"):
        plan_on_a_card(24, 12)
    assert not plan_on_a_card.download.called
    previous = SimpleNamespace(
        name=str(plan_on_a_card.folder),
        folder=None,
        device="cuda:0",
        dtype="bfloat16",
        adapters=(),
        chat_template=None,
        parsed_tokenizer=None,
        vision=None,
        fingerprint=Checkpoint(plan_on_a_card.folder).fingerprint(),
    )
    assert plan_on_a_card(12, 11, previous).quantize == "int8"


def test_a_model_or_a_format_that_was_asked_for_is_not_replaced(plan_on_a_card):
    assert plan_on_a_card(12, 11, quantize="int4").quantize == "int4"
    with pytest.raises(LoadError, match="not enough memory"):
        plan_on_a_card(12, 11, model=plan_on_a_card.folder)


def test_memory_that_goes_after_the_plan_is_a_load_error(monkeypatch):
    monkeypatch.setattr("engine.worker.model_loader.KVCache", lambda *_: torch.empty(2**50))
    with pytest.raises(LoadError, match="ran out of memory after the plan"):
        start_up("demo", None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_card_that_torch_cannot_use_is_an_error_not_a_reason_for_the_demo(monkeypatch, caplog):
    with pytest.raises(LoadError, match=r"the GPU cannot be used: .*--device cpu"):
        hardware.choose_device("cuda:0")
    monkeypatch.setattr(hardware, "_has_nvidia_card", lambda: True)
    with pytest.raises(LoadError, match="the GPU cannot be used"):
        hardware.choose_device("auto", require_gpu=True)
    assert hardware.choose_device("auto").type == "cpu"
    assert "Running on the CPU" in caplog.text


def test_a_driver_that_is_too_old_is_named_with_the_one_that_is_needed(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(LoadError, match=r"too old .*driver 580 or later.*sm_75"):
        hardware.choose_device("cuda")
