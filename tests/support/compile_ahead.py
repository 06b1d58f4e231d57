"""Compiles Triton's kernels for a GPU that is not here, just as a launch would.

    python -m tests.support.compile_ahead 89 < variants.json

The variants are those of a dry run. It prints a line of JSON with each one's use of the card.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile

os.environ.pop("TRITON_INTERPRET", None)

import torch

import model.backends.triton  # noqa: F401 (it sets Triton's variables)

# isort: split
import triton
from triton.backends.compiler import GPUTarget


class NoDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def stand_in(value):
    if not isinstance(value, dict):
        return value
    return torch.empty(64, dtype=getattr(torch, value["dtype"]))[0 if value["aligned"] else 1 :]


def resources(module, name, arguments, options):
    function = getattr(importlib.import_module(module), name)
    kernel = function.warmup(*map(stand_in, arguments), grid=(1,), **options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        registers, stack = re.search(
            r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True)
        ).groups()
    ptx, constants = kernel.asm["ptx"], zip(function.params, arguments, strict=True)
    return {
        "kernel": [name, *(value for parameter, value in constants if parameter.is_constexpr)],
        "shared": kernel.metadata.shared,
        "registers": int(registers),
        "spilled": int(stack),
        "tensor_cores": bool(re.search(r"wgmma|tcgen05|mma\.sync", ptx)),
        "asynchronous_copies": ptx.count("cp.async.c"),
    }


if __name__ == "__main__":
    triton.runtime.driver.set_active(NoDriver(int(sys.argv[1])))
    for variant in json.load(sys.stdin):
        print(json.dumps(resources(*variant)), flush=True)
