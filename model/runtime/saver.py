"""The saver quantizes a checkpoint as the loader would, and writes it whole or not at all."""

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
from model.errors import LoadError
from model.runtime.loader import Reader
from model.sizes import as_size

_SHARD_BYTES = 10**9


@contextmanager
def new_folder(output: Path, size: int) -> Iterator[Path]:
    """Give a hidden folder to fill, which becomes `output` once all of it is on the disk."""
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
        for left in partial.iterdir():  # by a run that was killed
            shutil.rmtree(left) if left.is_dir() else left.unlink()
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


def save(reader: Reader, source: str, folder: Path, progress: Callable[[float], None]) -> None:
    shard: dict[str, Tensor] = {}
    weight_map: dict[str, str] = {}
    sizes: list[int] = []

    def flush() -> None:
        file = f"model-{len(sizes) + 1:05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, file))
        sizes.append(sum(each.nbytes for each in shard.values()))
        shard.clear()

    for tensors in _tensors(reader):
        if sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            flush()
        shard |= {name: each.to("cpu", copy=True) for name, each in tensors.items()}
        progress(reader.done)
    flush()

    files, shape = reader.checkpoint.files, reader.plan.architecture
    routers = (p for p in shape.parameters().values() if p.kind == "router")
    whole = [n.removesuffix(".weight") for p in routers for n in p.tensors if n.endswith(".weight")]
    keys = saved.config_keys(
        reader.plan.quantize, source, whole + [shape.names["head"]] * shape.tied
    )
    index = {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
    for name, content in {
        "config.json": {k: v for k, v in files.config.items() if k != "transformers_weights"}
        | keys,
        "generation_config.json": files.generation,
        "model.safetensors.index.json": index,
    }.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _tensors(reader: Reader) -> Iterator[dict[str, Tensor]]:
    """Give them under the checkpoint's own names. A tied head is rounded again at each start."""
    parameters = reader.plan.architecture.parameters()
    if embedding := parameters.pop("embedding", None):
        ((name, shape),) = embedding.tensors.items()
        yield saved.tensors_of(name, shape, reader.checkpoint.tensors[name].whole())
    for _, parameter, (weight,) in reader.read(parameters):
        first = 0
        for name, shape in parameter.tensors.items():
            rows = math.prod(shape[:-1] or shape)
            yield saved.tensors_of(name, shape, weight[first : first + rows])
            first += rows
