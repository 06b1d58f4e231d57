"""Checkpoints of real models' shapes that are on no disk, for the dry run and the GPU benchmark."""

import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from engine.worker.model_loader import ModelLoader
from model.checkpoint.files import Checkpoint
from model.checkpoint.folder import Folder
from model.checkpoint.stored import Stored
from tests.support.fixtures import real_shape

_LAYER = re.compile(r"\.(?:layers|blocks)\.(\d+)\.")


def q4_k_m(name, shape, layers):
    """Return the format of a tensor in a Q4_K_M file, by llama.cpp's rules.

    The values and the down projections of some layers have more bits. A matrix whose inputs are no
    multiple of 256 cannot be a K-quant, and takes Q5_0 for Q4_K, or Q8_0 for Q6_K.
    """
    if not (found := _LAYER.search(name)):
        is_head = name.endswith(("transformer.ff_out.weight", "lm_head.weight"))
        has_more_bits = is_head or "decoder.embed_tokens" in name  # which is tied
    else:
        layer = int(found[1])
        if "decoder" in name and "v_proj" in name:  # every sixth of Gemma's layers has none
            layer -= layer // 6
            layers -= layers // 6
        eighth = layers // 8
        has_more_bits = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
        has_more_bits &= any(word in name for word in ("v_proj", "down_proj", "ff_out"))
    if shape[-1] % 256:
        return "q8_0" if has_more_bits else "q5_0"
    return "q6" if has_more_bits else "q4_k"


def format_in(stored, name, shape, layers):
    """`stored` is "Q4_K_M", or maps a word in a tensor's name to its format. The first counts."""
    if len(shape) < 2 or "router" in name or name.endswith("mlp.gate.weight"):
        return "BF16"
    if stored == "Q4_K_M":
        return q4_k_m(name, shape, layers)
    return next((each for word, each in (stored or {}).items() if word in name), "BF16")


@contextmanager
def made_up(model, reader, stored=None, layers=None):
    """Yield a folder that loads as that model, and the mock that would have downloaded it.

    `reader(name, shape, format)` returns the function that reads a tensor's rows.
    """
    with tempfile.TemporaryDirectory() as parent:
        folder = real_shape(Path(parent, model), model, layers)
        architecture = Checkpoint(folder).architecture
        tensors = {}
        for name, shape in architecture.tensors().items():
            format_ = format_in(stored, name, shape, architecture.layers)
            tensors[name] = Stored(Path(name), shape, format_, reader(name, shape, format_))
        download = mock.Mock()
        with (
            mock.patch.multiple(Folder, download=download, tensors=lambda *_: dict(tensors)),
            mock.patch.object(Folder, "absent", ["model.safetensors"]),
            mock.patch("model.checkpoint.stored._WEIGHTS_PER_READ", 2**25),
            mock.patch.object(
                ModelLoader, "usable_ids", lambda _, size: frozenset(range(size - 115))
            ),
        ):
            yield folder, download
