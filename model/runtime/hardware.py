"""This module finds what the machine offers: devices, memory and arithmetic."""

from __future__ import annotations

import ctypes
import logging
import os
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from model.errors import LoadError
from model.runtime.quotas import free_host_bytes

log = logging.getLogger("unmask.notices")

_NVIDIA_DRIVER = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
# By the major version of CUDA that torch was built with.
_NEEDS = {
    "12": "NVIDIA driver 525 or later, and a card that this build has kernels for",
    "13": "NVIDIA driver 580 or later, and a Turing card (sm_75, RTX 20) or newer",
}
# What the CPU's allocator, the CUDA runtime and cuBLAS say in a plain RuntimeError.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def choose_device(name: str, *, insist_on_gpu: bool = False) -> torch.device:
    """With `insist_on_gpu`, an NVIDIA card that torch cannot use is an error under `auto` too."""
    if name == "mps" and not torch.backends.mps.is_available():
        raise LoadError("this machine has no MPS device. Use --device cpu")
    if name in ("cpu", "mps"):
        return torch.device(name)
    index = int(name.partition(":")[2] or 0)
    problem = _cuda_problem(index)
    if problem is None:
        torch.cuda.set_device(index)
        torch.backends.cuda.enable_cudnn_sdp(False)  # which would plan each new length for 400 ms
        return torch.device("cuda", index)
    if name != "auto" or _has_nvidia_card():
        message = f"the GPU cannot be used: {problem}"
        if name != "auto" or insist_on_gpu:
            raise LoadError(f"{message}. Mend that, or use --device cpu")
        log.warning("%s. Running on the CPU", message)
    return torch.device("cpu")


def _has_nvidia_card() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(path.exists() for path in _NVIDIA_DRIVER)


def _cuda_problem(index: int) -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA (see pytorch.org/get-started)"
    try:
        with warnings.catch_warnings(action="ignore"):  # the error says the same
            check_device(torch.device("cuda", index))
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        needs = _NEEDS.get((torch.version.cuda or "").partition(".")[0], "a recent NVIDIA driver")
        return f"{cause} (torch {torch.__version__} needs {needs}; see `nvidia-smi`)"
    return None


def driver_version() -> str:
    """Return the version of NVIDIA's driver, or "" if `nvidia-smi` does not say."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).partition("\n")[0].strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def check_device(device: torch.device) -> None:
    """Raise if an earlier error has left the device unusable."""
    torch.ones(1, device=device).sum().item()


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return device.type == "cpu" and native is not None and native()


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return free_host_bytes()


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """Give the most memory that `work` takes on a CUDA device, over what is held before it."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def return_freed_memory() -> None:
    """glibc keeps the holes that temporary tensors leave between lasting ones."""
    torch.cuda.empty_cache()  # and so does torch on a GPU
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in _OUT_OF_MEMORY
    )
