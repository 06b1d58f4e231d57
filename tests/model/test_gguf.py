"""A GGUF file gives the model that it was made from, with the file's own values."""

import operator
import random
import statistics
import struct

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from engine import LLMEngine, SamplingParams
from engine.text.tokenizer import Tokenizer
from model.backends.layouts import native_row_bytes, packed_row_bytes
from model.backends.native.backend import NativeBackend
from model.backends.native.compiler import native_library
from model.checkpoint.choice import choose
from model.checkpoint.files import Checkpoint
from model.checkpoint.gguf.blocks import GgufTensor
from model.checkpoint.gguf.header import Keys
from model.checkpoint.gguf.tokenizer import describe_tokenizer
from model.checkpoint.locate import BUNDLED
from model.demo import tasks
from model.errors import LoadError
from model.quant.weights import dequantize
from tests.support.fixtures import DEMO, FIXTURES, GEMMA, QWEN, variant
from tests.support.gguf_writer import write_gguf
from tests.support.interpreter import DEVICE, needs_triton, triton_backend, with_kernels
from tests.support.models import error, load_runner, logits_of
from tests.support.worker import start_up

DEMO_FILE = FIXTURES / "demo-llada-Q8_0.gguf"  # by llama.cpp's own converter and quantizer
MIXED = {"attn_v": "Q5_1", "ffn_down": "Q8_0", "attn_output": "Q5_0", "token": "Q4_1", "": "Q4_0"}
LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
MODELS = {
    "llada": ("random-llada", {}),
    "llada-moe": ("random-llada-moe", {}),
    "dream": ("random-dream", {}),
    "qwen2": ("random-dream", {"architectures": ["Qwen2ForCausalLM"]}),
    "qwen3": (QWEN, {}),
    "llama": (BUNDLED["demo-causal"], {"rope_parameters": LLAMA3}),
    "diffusion-gemma": (GEMMA, {}),
}


def random_blocks(tmp_path, name):
    """Every bit is random, but for those blocks that would not be finite."""
    kind = gguf.GGMLQuantizationType[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (2000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        is_tame = (np.abs(gguf.dequantize(data, kind)) < 1e6).all(1)
    data = data[is_tame][: 5 * 768 // size].reshape(5, -1)
    (tmp_path / "blocks").write_bytes(b"abc" + data.tobytes())
    return GgufTensor(tmp_path / "blocks", (5, 768), kind, 3).stored(), gguf.dequantize(data, kind)


USUAL_TYPES = "Q4_0 Q4_1 Q4_K Q5_0 Q5_1 Q5_K Q6_K Q8_0 Q2_K Q3_K IQ4_NL IQ4_XS".split()
LATTICE_TYPES = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S".split()


@needs_triton
@pytest.mark.parametrize("name", USUAL_TYPES + LATTICE_TYPES)
def test_a_gpus_smaller_layout_keeps_them_too(tmp_path, name):
    stored, values = random_blocks(tmp_path, name)
    table = triton_backend(torch.float32).table(stored.whole().to(DEVICE))
    ours = table.rows(torch.arange(5, device=DEVICE)).cpu()
    values = torch.tensor(values)
    largest = values.unflatten(1, (-1, 32)).abs().amax(2).repeat_interleave(32, 1)
    assert ((ours - values).abs() <= 1e-6 * largest).all()


@pytest.mark.parametrize("name", USUAL_TYPES + LATTICE_TYPES)
def test_a_type_keeps_the_files_own_values_in_little_more_than_its_bytes(tmp_path, name):
    stored, values = random_blocks(tmp_path, name)
    values = torch.tensor(values)
    assert torch.equal(stored.floats(), values)
    assert torch.equal(stored.floats(2, 3), values[2:3])
    table = NativeBackend(native_library()).table(stored.whole())
    largest = values.abs().amax(1, keepdim=True)
    assert ((table.rows(torch.arange(5)) - values).abs() <= 1e-6 * largest).all()

    row_bytes = native_row_bytes(stored.format, 768), packed_row_bytes(stored.format, 768, 2)
    if name in USUAL_TYPES:
        assert not stored.converted_from
        assert 5 * max(row_bytes) <= 1.06 * (tmp_path / "blocks").stat().st_size
    else:
        assert stored.converted_from == name
        assert 8 * max(row_bytes) / 768 <= (4.375 if "3" in name else 3.625)


@pytest.mark.parametrize("name", ["TQ2_0", "MXFP4"])
def test_a_rarer_type_is_converted_and_loses_little(tmp_path, name):
    stored, values = random_blocks(tmp_path, name)
    assert stored.converted_from == name
    assert error(dequantize(stored.whole(), torch.float32), torch.tensor(values)) < 0.09


@pytest.mark.parametrize(
    ("kind", "kernels"), with_kernels(MODELS, ["llama"], exhaustive=["diffusion-gemma"])
)
def test_each_architecture_gives_the_logits_of_its_values(tmp_path, kind, kernels, untried):
    folder = variant(tmp_path, MODELS[kind][0], **MODELS[kind][1])
    values = write_gguf(folder, file := tmp_path / "m.gguf", MIXED)
    save_file(values, folder / "model.safetensors")
    # The native kernels round the activations, which may send a row to another expert.
    errors = list(map(error, logits_of(file, kernels), logits_of(folder)))
    assert statistics.median(errors) < 0.04 if kernels == "native" else max(errors) < 1e-4
    ours = Checkpoint(file).family
    theirs = Checkpoint(folder).family
    assert (ours.name, ours.defaults) == (theirs.name, theirs.defaults)


def test_the_demo_from_llama_cpps_tools_gives_the_demos_answers():
    tokenizer = Tokenizer(DEMO)
    rng = random.Random(0)
    examples = [tasks.draw(rng) for _ in range(60)]
    chats = [[{"role": "user", "content": each.prompt}] for each in examples]
    requests = [SamplingParams(prompt=list(tokenizer.encode_chat(chat))) for chat in chats]
    with LLMEngine(model=DEMO_FILE, device="cpu") as file, LLMEngine(model="demo") as folder:
        ours, theirs = ([r.text for r in each.generate(requests)] for each in (file, folder))
        # Rounding may choose another story, or another slip where the demo is wrong.
        is_right = [list(map(tasks.is_correct, examples, texts)) for texts in (ours, theirs)]
        assert all(map(operator.ge, *is_right)) and sum(is_right[1]) > 55
        assert file.health()["kernels"] == "native q8"
        assert file.health()["memory"]["weights_bytes"] < 2 * DEMO_FILE.stat().st_size
    ids = Tokenizer(Checkpoint(DEMO_FILE).tokenizer).encode_chat(chats[0])
    assert ids.count(0) == 1  # the file adds a first token, and so does its template


def test_a_file_in_parts_or_under_any_name_is_the_same_model(tmp_path):
    write_gguf(QWEN, tmp_path / "whole.gguf", MIXED)
    expected = logits_of((tmp_path / "whole.gguf").rename(tmp_path / "sha256-0123"))
    write_gguf(QWEN, tmp_path / "m-Q4_0.gguf", MIXED, split_max_tensors=20)
    parts = sorted(tmp_path.glob("*-of-00003.gguf"))
    for source in (parts[1], tmp_path, f"{tmp_path}:q4_0"):
        assert torch.equal(logits_of(source), expected)
    with pytest.raises(LoadError, match="one of 3 parts"):
        logits_of(parts[0].rename(tmp_path / "m.gguf"))
    with pytest.raises(LoadError, match=r"cannot read .*00001-of-00003"):
        logits_of(parts[1])


def test_a_tied_table_is_held_once_and_a_conversion_is_noted(tmp_path, caplog):
    folder = variant(tmp_path, QWEN, tie_word_embeddings=True)
    write_gguf(folder, tmp_path / "m.gguf", {"ffn_up": "MXFP4", "": "Q8_0"})
    network = load_runner(tmp_path / "m.gguf", kernels="native").network
    assert network.embedding.rows.__self__ is network.head
    assert "MXFP4: 4 tensors" in caplog.text


def test_only_a_file_of_floats_can_be_quantized(tmp_path):
    write_gguf(QWEN, tmp_path / "m.gguf", {"": "BF16"})
    assert torch.equal(*(logits_of(each, quantize="int8") for each in (QWEN, tmp_path / "m.gguf")))
    with pytest.raises(LoadError, match="quantized already"):
        start_up(DEMO_FILE, None, quantize="int4")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tokenizer.ggml.pre": "tekken"}, "pre-tokenizer 'tekken'"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer None"),
        ({"tokenizer.ggml.model": "rwkv"}, "kind 'rwkv'"),
        ({"tokenizer.ggml.merges": ["no such"]}, "damaged tokenizer"),
        ({"qwen3.attention.causal": False}, "sets qwen3.attention.causal"),
        ({"qwen3.rope.scaling.type": "longrope"}, "longrope"),
        ({"qwen3.rope.scaling.attn_factor": 2.0}, "attn_factor"),
        ({"qwen3.rope.dimension_count": 16}, "part of each head"),
        ({"qwen3.block_count": 2**32 - 1}, "4294967295"),
        ({"qwen3.block_count": 2}, "no use for the tensor blk.2"),
        ({"qwen3.embedding_length": 2**30}, "has the shape"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, keys, words):
    write_gguf(QWEN, tmp_path / "m.gguf", {"": "F16"}, keys=keys)
    with pytest.raises(LoadError, match=f"m.gguf .*{words}"):
        logits_of(tmp_path / "m.gguf")


def test_a_truncated_or_absurd_file_is_named(tmp_path):
    whole = DEMO_FILE.read_bytes()
    file = tmp_path / "bad.gguf"
    rng = random.Random(0)
    tokens = whole.index(b"ggml.tokens") + 11
    table = whole.index(b"output.weight") + 13
    sizes = 8, 16, 24, tokens + 8, tokens + 16, table + 4, table + 24
    damaged = [whole[:cut] for cut in (0, 3, 20, 5000, table, len(whole) // 2, len(whole) - 1)]
    damaged += [whole[:at] + struct.pack("<Q", 2**60) + whole[at + 8 :] for at in sizes]
    damaged += [b"version https://git-lfs.github.com/spec/v1\n", whole.replace(b"llada", b"mamba")]
    for content in damaged:
        file.write_bytes(content)
        with pytest.raises(LoadError, match=r"bad\.gguf"):
            Checkpoint(file)
    for _ in range(150):  # any other damage to the header opens, or is explained
        at = rng.choice([rng.randrange(tokens + 30), table + rng.randrange(-700, 400)])
        file.write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        try:
            Checkpoint(file).open()
        except LoadError as refusal:
            assert "bad.gguf" in str(refusal)


def test_a_tokenizer_gives_the_ids_of_the_original(tmp_path):
    folder = FIXTURES / "random-dream"
    rng = random.Random(0)
    write_gguf(folder, tmp_path / "m.gguf", {"": "F16"}, pre="qwen2")
    ours = Tokenizer(Checkpoint(tmp_path / "m.gguf").tokenizer)
    theirs = Tokenizer(folder)
    pieces = [
        " the",
        "Count",
        "'S",
        "2024",
        "  ",
        "\r\n",
        "e\u0301",
        "猫",
        "🦊",
        "<|eot_id|>",
        ", ",
    ]
    for text in ("".join(rng.choices(pieces, k=8)) for _ in range(300)):
        assert ours.encode(text) == (ids := theirs.encode(text))
        assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize(("kind", "first"), [("llama", [1, 6]), ("gemma4", [5])])
def test_sentencepiece_merges_in_order_and_falls_back_on_bytes(tmp_path, kind, first):
    tokens = ["<unk>", "<s>", "\u2581", "a", "b", "ab", "\u2581ab", "<0x21>", "ba", "<|channel>"]
    values = {
        "model": kind, "tokens": tokens, "token_type": [2, 3, 1, 1, 1, 1, 1, 6, 1, 4],
        "scores": [0, 0, -9, -9, -9, -2, -3, 0, -1, 0], "merges": ["b a", "a b", "\u2581 ab"],
        "bos_token_id": 1, "unknown_token_id": 0,
    }  # fmt: skip
    keys = Keys(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in values.items()})
    tokenizer = Tokenizer(describe_tokenizer(keys))
    assert list(ids := tokenizer.encode("ab aba!<|channel>")) == [*first, 2, 3, 8, 7, 9]
    assert tokenizer.decode(ids) == "ab aba!" + "<|channel>" * (kind == "llama")


def test_a_tag_chooses_one_model_or_lists_them():
    files = ["m.Q4_K_M.gguf", "m.IQ4_XS.gguf", "m.i1-IQ4_XS.gguf", "mmproj-m.Q4_K_M.gguf"]
    files += [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (2, 1)]
    chosen = [choose("r", files, tag) for tag in (None, "q4_k_m", "Q8_0", "m.IQ4_XS.gguf")]
    assert chosen == [files[0], files[0], files[5], files[1]]
    for tag, words in (("IQ4_XS", "several files"), ("Q4_K", "no file for Q4_K.*m.Q4_K_M")):
        with pytest.raises(LoadError, match=words):
            choose("r", files, tag)
