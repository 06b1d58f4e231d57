"""Compile the C kernels for this CPU, cache the library, and bind its functions with ctypes."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from model.backends.cache import cache_folder

log = logging.getLogger("unmask.notices")

SOURCE = Path(__file__).parent / "c" / "kernels.c"
FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC"]
HOST = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
# The argument types of each function: p is a pointer, i an int64 and d a double.
SIGNATURES = {
    "has_bfloat16_dot": "",
    "packed_words": "p",
    "pack": "ppppi",
    "read_rows": "ppppi",
    "quantize_rows": "pppiii",
    "quantize_int4": "ppppppiii",
    "linear": "ppppii",
    "experts": "pppppppppppiiiiiiiiid",
    "rms_norm": "pppiid",
    "rope": "ppppppiiiiiiiiid",
    "swiglu": "ppiii",
    "attend": "pppppppiiiiiiiid",
    "sample": "ppppiiiid",
}


@functools.cache
def native_library(target: str = HOST) -> ctypes.CDLL | None:
    """Return the compiled kernels, or warn and return None if this machine cannot build them."""
    try:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        library = _load([*compiler, *target.split(), *FLAGS, *_openmp_flags()])
    except (OSError, subprocess.SubprocessError) as error:
        output = error.stderr if isinstance(error, subprocess.CalledProcessError) else ""
        lines = (output.strip() or str(error)).splitlines()
        detail = next((line for line in lines if "error" in line), lines[0])
        advice = "Install gcc to get them"
        if disk_full := re.search("No space left|quota exceeded|No usable temp", "".join(lines)):
            detail = next(line for line in lines if disk_full[0] in line)
            advice = f"Make room in {os.environ.get('TMPDIR', '/tmp')} to get them"
        log.warning(
            "the CPU kernels could not be compiled (%s), so torch's slower ones are used. "
            "%s, or pass --kernels torch to silence this",
            detail,
            advice,
        )
        return None
    for name, signature in SIGNATURES.items():
        getattr(library, name).argtypes = [_TYPES[kind] for kind in signature]
    library.packed_words.restype = ctypes.c_int64
    return library


def _openmp_flags() -> list[str]:
    if sys.platform != "darwin":
        return ["-fopenmp"]
    # Apple's clang has no OpenMP library, so the kernels use the one that torch has loaded.
    headers = Path(torch.__file__).with_name("include")
    return ["-Xpreprocessor", "-fopenmp", f"-I{headers}", "-Wl,-undefined,dynamic_lookup"]


def _load(command: list[str]) -> ctypes.CDLL:
    # The predefined macros identify the compiler and the CPU's features. They are part of the cache
    # key, so hosts can share a home folder.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = [file.read_text() for file in sorted(SOURCE.parent.glob("*.[ch]"))]
    cache_key = _digest(repr((command, sorted(macros.splitlines()), sources)).encode())
    # Loading a corrupt library can crash the process, so its file name includes a checksum.
    for cached in cache_folder().glob(f"native-{cache_key}-*.so"):
        with suppress(OSError):
            if cached.stem.endswith(_digest(cached.read_bytes())):
                return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "native.so")
        _run([*command, str(SOURCE), "-o", str(built), "-lm"])
        return ctypes.CDLL(str(_store_in_cache(built, f"native-{cache_key}")))


def _store_in_cache(built: Path, name: str) -> Path:
    """Copy a library to the cache and return the copy's path, or `built` if that fails."""
    content = built.read_bytes()
    destination = cache_folder() / f"{name}-{_digest(content)}.so"
    temporary = destination.with_suffix(f".{os.getpid()}")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(content)
        return temporary.replace(destination)
    except OSError as error:
        message = "the CPU kernels cannot be kept in %s (%s), so each start compiles them"
        log.warning(message, destination.parent, error.strerror)
        with suppress(OSError):
            temporary.unlink()
        return built


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=900).stdout
