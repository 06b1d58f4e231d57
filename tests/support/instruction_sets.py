"""The native kernels built for every instruction set: run on this CPU if it can, else emulated."""

import ctypes
import os
import platform
import shutil
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from model.backends.native import compiler

HERE = Path(__file__).parent
# For each, the flags of /proc/cpuinfo that it needs, the compiler's, and the macros that those set.
X86 = {
    "SSE2": ("sse2", "-march=x86-64", ""),
    "AVX2": ("avx2", "-march=x86-64-v3", "AVX AVX2 F16C"),
    "AVX-VNNI": ("avx_vnni", "-march=x86-64-v3 -mavxvnni", "AVX AVX2 F16C AVXVNNI"),
    "AVX-512": ("avx512bw", "-march=x86-64-v4", "AVX512BW"),
    "AVX-512 VNNI": ("avx512_vnni", "-march=x86-64-v4 -mavx512vnni", "AVX512BW AVX512VNNI"),
    "AVX-512 VNNI BF16": (
        "avx512_vnni avx512_bf16",
        "-march=x86-64-v4 -mavx512vnni -mavx512bf16",
        "AVX512BW AVX512VNNI AVX512BF16",
    ),
}
ARM = {"NEON": "-march=armv8-a", "NEON dot": "-march=armv8.2-a+dotprod"}
INSTRUCTION_SETS = [*X86, *ARM] if platform.machine() == "x86_64" else ["host"]
ARM_COMPILER = "aarch64-linux-gnu-gcc"


def _is_here(name):
    info = Path("/proc/cpuinfo")
    return set(X86[name][0].split()) <= set(info.read_text().split() if info.exists() else ())


def as_params():
    """Emulation is slow, so by default only this CPU's own sets and one of ARM's run."""
    slow = [n for n in INSTRUCTION_SETS if n == "NEON" or (n in X86 and not _is_here(n))]
    return [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in slow)) for n in INSTRUCTION_SETS]


def need(is_there, what):
    if not is_there:
        (pytest.fail if os.environ.get("UNMASK_TEST_EVERY_CPU") else pytest.skip)(f"needs {what}")


@contextmanager
def library_for(name):
    need(shutil.which("cc"), "a C compiler with OpenMP")
    if name in ARM:
        need(
            shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64"), f"{ARM_COMPILER} and qemu"
        )
        with _arm_library(ARM[name]) as library:
            yield library
    elif name in X86:
        _, flags, macros = X86[name]
        if not _is_here(name):
            need(Path("/usr/include/simde").exists(), "libsimde-dev")
            defines = " ".join(f"-D__{macro}__" for macro in macros.split())
            flags = f"-I{HERE / 'emulated'} -fno-inline -Wno-psabi {defines}"
        yield compiler.native_library(flags)
    else:
        yield compiler.native_library()


@contextmanager
def _arm_library(target):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        host = Path(folder, "host")
        for arguments in (
            [target, *compiler.FLAGS, "-fopenmp", compiler.SOURCE, "-o", library, "-lm"],
            [HERE / "arm_host.c", "-o", host],
        ):
            subprocess.run([ARM_COMPILER, *arguments], check=True)
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", host, library]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            remote = _Remote(process)
            with mock.patch.object(torch.Tensor, "data_ptr", lambda tensor: remote.note(tensor)):
                yield remote


class _Remote:
    """This looks like the library, and carries each call's tensors to arm_host.c and back."""

    def __init__(self, process):
        self.process = process
        self.storages = {}

    def note(self, tensor):
        storage = tensor.untyped_storage()
        address = storage.data_ptr() + tensor.storage_offset() * tensor.element_size()
        self.storages[address] = storage
        return address

    def __getattr__(self, name):
        return partial(self.call, name)

    def call(self, name, *arguments):
        real = 0.0
        values = []
        buffers = []
        sizes = {}
        for kind, value in zip(compiler.SIGNATURES[name], arguments, strict=True):
            if kind == "d":
                real = value
            elif kind == "p" and value:
                start = self.storages[value].data_ptr()
                sizes[start] = self.storages[value].nbytes()
                values.append(value - start)
                buffers.append(list(sizes).index(start))
            else:
                values.append(value or 0)
                buffers.append(-1)
        columns = (values, 0), (buffers, -1), (list(sizes.values()), 0)
        words = [word for each, filler in columns for word in each + [filler] * (20 - len(each))]
        self.process.stdin.write(struct.pack("32sd60q", name.encode(), real, *words))
        for start, size in sizes.items():
            self.process.stdin.write(ctypes.string_at(start, size))
        self.process.stdin.flush()
        (result,) = struct.unpack("q", self.process.stdout.read(8))
        for start, size in sizes.items():
            ctypes.memmove(start, self.process.stdout.read(size), size)
        self.storages.clear()
        return result if name == "packed_words" else result & 0xFFFFFFFF
