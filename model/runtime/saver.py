"""Quantize a checkpoint as the loader would, and write the result atomically."""

from __future__ import annotations

import fcntl
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from model.checkpoint import saved
from model.checkpoint.tower import OLD_PROCESSOR_FILE, PROCESSOR_FILE
from model.errors import LoadError
from model.runtime.loader import WeightReader
from model.sizes import as_size

_SHARD_BYTES = 10**9


@contextmanager
def new_folder(output: Path, size: int) -> Iterator[Path]:
    """Yield a hidden folder to fill. On success, fsync its files and rename it to `output`."""
    partial = output.with_name(f".{output.name}.unmask-partial")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        lock = os.open(partial, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise LoadError(f"another run is writing {output}. Wait for it") from error
    except OSError as error:
        raise LoadError(f"cannot write {output}: {error.strerror}. Check -o") from error
    try:
        for stale in partial.iterdir():  # left by a run that was killed
            if stale.is_dir():
                shutil.rmtree(stale)
            else:
                stale.unlink()
        if size > (free := shutil.disk_usage(partial).free):
            raise LoadError(
                f"{output} needs {as_size(size)} of disk, but {as_size(free)} is free. "
                "Make room, or choose another -o"
            )
        yield partial
        for file in partial.rglob("*.*"):
            file.chmod(partial.stat().st_mode & 0o666)  # safetensors makes its files private
            with file.open("rb") as written:
                os.fsync(written.fileno())
        partial.rename(output)
    except (OSError, SafetensorError) as error:
        raise LoadError(f"cannot write {output}: {error}. Nothing was saved") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        os.close(lock)


def save(
    reader: WeightReader, source: str, folder: Path, progress: Callable[[float], None]
) -> None:
    shard: dict[str, Tensor] = {}
    weight_map: dict[str, str] = {}
    sizes: list[int] = []

    def flush() -> None:
        file = f"model-{len(sizes) + 1:05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, file))
        sizes.append(sum(tensor.nbytes for tensor in shard.values()))
        shard.clear()

    for tensors in _tensors(reader):
        if sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            flush()
        shard |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        progress(reader.done)
    flush()

    files = reader.checkpoint.files
    arch = reader.plan.architecture
    routers = (p for p in arch.parameters().values() if p.kind == "router")
    unquantized = [
        name.removesuffix(".weight")
        for router in routers
        for name in router.tensors
        if name.endswith(".weight")
    ]
    if arch.tied:
        unquantized.append(arch.names["head"])
    if tower := reader.checkpoint.tower:
        unquantized += [name.removesuffix(".weight") for name in tower.tensors]
        for name in (PROCESSOR_FILE, OLD_PROCESSOR_FILE):
            if (tower.folder / name).exists():
                shutil.copyfile(tower.folder / name, folder / name)
    config = {key: value for key, value in files.config.items() if key != "transformers_weights"}
    config |= saved.config_keys(reader.plan.quantize, source, unquantized)
    index = {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
    for name, content in {
        "config.json": config,
        "generation_config.json": files.generation,
        "model.safetensors.index.json": index,
    }.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _tensors(reader: WeightReader) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors to save, under the checkpoint's names.

    A tied head is not saved. It is quantized from the embedding at each start.
    """
    parameters = reader.plan.architecture.parameters()
    if embedding := parameters.pop("embedding", None):
        ((name, shape),) = embedding.tensors.items()
        yield saved.tensors_of(name, shape, reader.checkpoint.tensors[name].whole())
    if (tower := reader.checkpoint.tower) and not tower.is_quantized:
        yield {name: tensor.copied() for name, tensor in tower.tensors.items()}
    for _, parameter, (weight,) in reader.read(parameters):
        first = 0
        for name, shape in parameter.tensors.items():
            rows = math.prod(shape[:-1] or shape)
            yield saved.tensors_of(name, shape, weight[first : first + rows])
            first += rows
