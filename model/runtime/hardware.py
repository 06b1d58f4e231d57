"""Query the machine's devices, free memory and supported dtypes."""

from __future__ import annotations

import ctypes
import logging
import os
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from model.errors import LoadError
from model.runtime.quotas import free_host_bytes

log = logging.getLogger("unmask.notices")

_NVIDIA_DRIVER = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
# Hardware requirements, by the major CUDA version that torch was built with.
_CUDA_REQUIREMENTS = {
    "12": "NVIDIA driver 525 or later, and a card that this build has kernels for",
    "13": "NVIDIA driver 580 or later, and a Turing card (sm_75, RTX 20) or newer",
}
# The out-of-memory messages that the CPU allocator, CUDA and cuBLAS put in a plain RuntimeError.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def choose_device(name: str, *, require_gpu: bool = False) -> torch.device:
    """Resolve --device.

    With `require_gpu`, an unusable NVIDIA GPU is an error even for `auto`.
    """
    if name == "mps" and not torch.backends.mps.is_available():
        raise LoadError("this machine has no MPS device. Use --device cpu")
    if name in ("cpu", "mps"):
        return torch.device(name)
    index = int(name.partition(":")[2] or 0)
    problem = _cuda_problem(index)
    if problem is None:
        torch.cuda.set_device(index)
        # cuDNN attention spends 400 ms planning for each new sequence length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return torch.device("cuda", index)
    if name != "auto" or _has_nvidia_card():
        message = f"the GPU cannot be used: {problem}"
        if name != "auto" or require_gpu:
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
        with warnings.catch_warnings(action="ignore"):  # the exception repeats the warning
            check_device(torch.device("cuda", index))
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        needs = _CUDA_REQUIREMENTS.get(
            (torch.version.cuda or "").partition(".")[0], "a recent NVIDIA driver"
        )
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


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return psutil.virtual_memory().total


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """Return the peak CUDA memory that `work` allocates, beyond what was already allocated."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def return_freed_memory() -> None:
    """Release the freed memory that torch's CUDA allocator and glibc's heap are holding on to."""
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        message in str(error) for message in _OUT_OF_MEMORY
    )
