"""Checkpoints that compressed-tensors wrote give its logits, and ours open again as they were."""

import os
import signal
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.params.options import EngineOptions
from model.checkpoint.files import Checkpoint
from model.errors import LoadError
from model.quant.groups import base_format
from tests.support.fixtures import FIXTURES, GEMMA, QWEN, edit_config, variant
from tests.support.interpreter import KERNELS, with_kernels
from tests.support.modelopt import write_modelopt
from tests.support.models import IDS, error, logits_of
from tests.support.server import RUN, Server, environment, wait_for
from tests.support.worker import start_up

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}
SCHEMES = {  # with the format that each runs in
    "int4": (INT4, "q4_0"),
    "int4 with zero points": (INT4 | {"symmetric": False}, "q4"),
    "int4 by row": ({"num_bits": 4, "strategy": "channel"}, "q4_g64"),
    "int4 in groups of 16": (INT4 | {"group_size": 16}, "q8"),
    "int8": (INT4 | {"num_bits": 8, "symmetric": False}, "q8"),
    "W8A8": ("W8A8", "q8_g64"),
    "FP8": ("FP8_DYNAMIC", "fp8"),
    "FP8 by tensor": (FP8 | {"strategy": "tensor"}, "fp8"),
    "FP8 in blocks": (FP8 | {"strategy": "block", "block_structure": [32, 32]}, "q8"),
    "NVFP4": ("NVFP4A16", "fp4"),
}

# Two are rounded again, an offset has 11 bits, and the package widens NVFP4 only to bfloat16.
INEXACT = {"int4 in groups of 16": 0.02, "FP8 in blocks": 0.02, "NVFP4": 0.01}
INEXACT |= {"int8": 2e-3, "int4 with zero points": 2e-3}


def compress(model, scheme):
    """Round to the nearest, as llm-compressor does, and give the package's compressor."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    group = ["Linear"] if isinstance(scheme, str) else {"targets": ["Linear"], "weights": scheme}
    groups = {scheme if isinstance(scheme, str) else "group_0": group}
    q.apply_quantization_config(
        model, q.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        weight = module.weight.data
        overall = None
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = overall = generate_gparam(weight.min(), weight.max())
        tiles = weight.view(rows, len(weight) // rows, columns, -1)
        arguments = module.quantization_scheme.weights
        scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, overall)
        # Published scales have 16 bits or fewer.
        module.weight_scale.data.copy_(scale.bfloat16().view_as(module.weight_scale))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero.view_as(module.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def write(model, compressor, folder):
    save_file(
        {k: v.contiguous() for k, v in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(folder)


def weights_only(model, compressor):
    from compressed_tensors.quantization import disable_quantization

    compressor.decompress_model(model)
    return model.apply(disable_quantization).float()


def qwen(folder=QWEN):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("name", "kernels"), with_kernels(SCHEMES, ["FP8", "NVFP4", "int4", "W8A8"])
)
@torch.no_grad()
def test_a_scheme_gives_the_packages_logits(tmp_path, name, kernels, untried):
    (scheme, format_) = SCHEMES[name]
    folder = variant(tmp_path, QWEN)
    model = qwen()
    write(model, compressor := compress(model, scheme), folder)
    expected = weights_only(model, compressor)(torch.tensor([IDS])).logits[0]
    checkpoint = Checkpoint(folder)
    checkpoint.open()
    assert format_ in checkpoint.formats.values()  # by row, that depends on the inputs
    assert set(map(base_format, checkpoint.formats.values())) == {base_format(format_)}
    assert bool(checkpoint.files.notice) == (name in ("FP8", "W8A8"))
    most = 0.04 if kernels == "native" and format_ != "fp8" else INEXACT.get(name, 1e-4)
    assert error(logits_of(folder, kernels), expected) < most


@pytest.mark.parametrize("kernels", ["torch", "native"])
@torch.no_grad()
def test_diffusion_gemmas_experts_come_as_a_matrix_for_each(tmp_path, kernels):
    folder = variant(tmp_path, GEMMA)
    plain = variant(tmp_path, GEMMA, "plain")
    tensors = {}
    stacks = {n: t.float() for n, t in load_file(GEMMA / "model.safetensors").items()}
    holder = torch.nn.ModuleList()
    names = []
    for name, stack in stacks.items():
        module, _, roles = name.removesuffix("_proj").rpartition(".")
        if stack.ndim != 3 or "decoder" not in name:
            tensors[name] = stack
            continue
        for n, expert in enumerate(stack):
            for role, matrix in zip(
                roles.split("_"), expert.chunk(roles.count("_") + 1), strict=True
            ):
                holder.append(torch.nn.Linear(*matrix.shape[::-1], bias=False))
                holder[-1].weight.copy_(matrix)
                names.append((f"{module}.{n}.{role}_proj", matrix))
    compressor = compress(holder, INT4)
    compressor.update_config(folder)
    for (name, _), linear in zip(names, holder, strict=True):
        tensors |= {f"{name}.{part}": each.clone() for part, each in linear.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    for (_, matrix), linear in zip(names, weights_only(holder, compressor), strict=True):
        matrix.copy_(linear.weight)
    save_file(stacks, plain / "model.safetensors")
    assert error(logits_of(folder, kernels), logits_of(plain)) < (
        0.02 if kernels == "native" else 1e-4
    )


@pytest.mark.parametrize(
    ("side", "is_in_config"), [("decoder", True), ("encoder.language_model", False)]
)
def test_modelopts_nvfp4_gives_the_logits_of_its_values(tmp_path, side, is_in_config):
    folder, plain = write_modelopt(tmp_path, side, is_in_config)
    assert error(logits_of(folder), logits_of(plain)) < 1e-4
    checkpoint = Checkpoint(folder)
    checkpoint.open()
    assert set(checkpoint.formats.values()) == {"fp4"}
    assert "rounds activations" in checkpoint.files.notice


@pytest.mark.parametrize(
    ("part", "tensor", "words"),
    [
        ("weight_scale_2", None, "do not fit together"),
        ("weight_scale_2", torch.ones(2), "do not fit together"),
        ("pre_quant_scale", torch.ones(64), "no use for the tensor"),
    ],
)
def test_a_modelopt_module_that_we_cannot_honour_is_refused(tmp_path, part, tensor, words):
    file = write_modelopt(tmp_path)[0] / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    tensors[f"model.decoder.layers.0.experts.1.up_proj.{part}"] = tensor
    save_file({name: each for name, each in tensors.items() if each is not None}, file)
    with pytest.raises(LoadError, match=words):
        Checkpoint(file.parent).open()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format": "mxfp4-pack-quantized"}, "mxfp4-pack-quantized"),
        ({"format": "dense"}, 'format "dense"'),
        ({"config_groups": {"a": {"weights": {"num_bits": 3}}}}, "with 3 bits"),
        ({"config_groups": []}, "no usable config_groups"),
        ({"transform_config": {"config_groups": {"u": {}}}}, "a transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"quant_method": "modelopt"}, "modelopt with no quant_algo"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, 'quant_algo "NVFP4_AWQ"'),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, changes, words):
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    scheme["config_groups"] = {"group_0": {"weights": INT4}}
    with pytest.raises(LoadError, match=words):
        Checkpoint(variant(tmp_path, QWEN, quantization_config=scheme | changes))


def quantize(model, output, format_="int4", **options):
    from rich.progress import Progress

    from engine.worker.quantize import quantize

    options = EngineOptions(model=model, quantize=format_, device="cpu", **options)
    quantize(output, options, Progress(disable=True))
    return output


@pytest.mark.parametrize("format_", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("source", ["random-dream", QWEN, GEMMA], ids=["dream", "qwen", "gemma"])
def test_a_saved_model_has_the_very_logits_of_the_flag(tmp_path, source, format_):
    saved = quantize(FIXTURES / source, tmp_path / "out", format_)
    expected = logits_of(FIXTURES / source, "native", quantize=format_)
    assert torch.equal(logits_of(saved, "native"), expected)
    assert [file.name for file in tmp_path.iterdir()] == ["out"]


@torch.no_grad()
def test_transformers_reads_what_is_saved_in_fp8(tmp_path):
    saved = quantize(QWEN, tmp_path / "out", "fp8")
    assert error(logits_of(saved), qwen(saved)(torch.tensor([IDS])).logits[0]) < 1e-4


@pytest.mark.parametrize("kernels", KERNELS)
def test_version_1_of_the_format_opens(kernels, untried):
    """Never write these files again: they stand for what users have saved."""
    folder = FIXTURES / "saved-v1"
    expected = load_file(FIXTURES / "saved-v1.safetensors")["logits"]
    assert error(logits_of(folder, kernels), expected) < (0.05 if kernels == "native" else 0.01)


def test_a_later_version_or_a_second_rounding_is_refused(tmp_path):
    folder = variant(tmp_path, "saved-v1")
    with pytest.raises(LoadError, match="quantized already"):
        start_up(folder, None, quantize="int8")
    with pytest.raises(LoadError, match="quantized already"):
        quantize(folder, tmp_path / "out")
    edit_config(folder, unmask={"version": 2, "quantize": "int4"})
    with pytest.raises(LoadError, match=r"version 2 .*Upgrade"):
        Checkpoint(folder)


def test_a_save_that_fails_leaves_nothing(tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("model.runtime.saver.save_file", fill_the_disk)
    with pytest.raises(LoadError, match=r"No space.*Nothing was saved"):
        quantize(QWEN, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_command_survives_a_kill_and_its_folder_is_served(tmp_path):
    command = [*RUN, "quantize", "--model", "demo", "--quantize", "int4", "-o", "small"]
    options = {"cwd": tmp_path, "env": environment(), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as killed:
        wait_for(lambda: os.listdir(tmp_path))
        killed.send_signal(signal.SIGKILL)
    assert not (tmp_path / "small").exists()
    done = subprocess.run(command, **options)
    assert done.returncode == 0 and "unmask serve --model" in done.stderr
    assert os.listdir(tmp_path) == ["small"]
    assert "exists already" in subprocess.run(command, **options).stderr
    with Server("--model", "small", cwd=tmp_path) as server:
        assert "int4" in server.health()["kernels"]
        assert server.generate(prompt="Count from 3 to 9.")["text"] == "3, 4, 5, 6, 7, 8, 9"
