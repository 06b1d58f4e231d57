"""Describe a device and measure its memory bandwidth. `unmask bench` runs this in a subprocess."""

import json
import sys
import time
from contextlib import suppress
from importlib import metadata

import torch

from model.runtime import hardware


def describe(device: torch.device) -> str:
    words = [f"torch {torch.__version__}"]
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        words.insert(
            0, f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB"
        )
        if driver := hardware.driver_version():
            words.append(f"driver {driver}")
        with suppress(metadata.PackageNotFoundError):
            words.append(f"Triton {metadata.version('triton')}")
    return ", ".join(words)


def bytes_per_second(device: torch.device) -> float:
    block = torch.ones(2**28, device=device)  # 1 GiB, far more than any cache
    repeats = 1 if block.is_cpu else 8
    seconds = []
    for _ in range(10):
        began = time.perf_counter()
        sums = [block.sum() for _ in range(repeats)]
        sums[-1].item()  # wait for the device
        seconds.append((time.perf_counter() - began) / repeats)
    return block.nbytes / min(seconds)


if __name__ == "__main__":
    chosen = torch.device(json.load(sys.stdin)["device"])
    print(json.dumps({"hardware": describe(chosen), "bytes_per_second": bytes_per_second(chosen)}))
