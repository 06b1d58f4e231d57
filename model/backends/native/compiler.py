"""This module builds native.c for this CPU, once, and binds its functions."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from model.backends.cache import cache_folder

log = logging.getLogger("unmask.model")

_SOURCE = Path(__file__).with_name("native.c")
_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
_SIGNATURES = {
    "linear": "ppipiiii",
    "linear_int8": "ppppppiiiii",
    "quantize": "pppiiii",
    "rms_norm": "pppiid",
    "read_rows": "pppiiii",
    "rope": "ppppppiiiiiiid",
    "swiglu": "ppii",
    "attend": "pppppppiiiiiii",
}


@functools.cache
def native_library(target: str = "-march=native") -> ctypes.CDLL | None:
    """Give the compiled kernels. On a machine that cannot build them, warn and give None."""
    try:
        library = _load([*shlex.split(os.environ.get("CC") or "cc"), target, *_FLAGS])
    except (OSError, subprocess.SubprocessError) as error:
        lines = (getattr(error, "stderr", None) or str(error)).strip().splitlines()
        detail = next((line for line in lines if "error" in line), lines[0])
        log.warning(
            "the CPU kernels could not be compiled (%s), so torch's slower ones are used. "
            "Install gcc to get them, or pass --kernels torch to silence this",
            detail,
        )
        return None
    for name, signature in _SIGNATURES.items():
        if function := getattr(library, name, None):
            function.argtypes = [_TYPES[kind] for kind in signature]
    return library


def _load(command: list[str]) -> ctypes.CDLL:
    # The macros name the compiler and the CPU's features, so a home folder can serve many hosts.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = [file.read_text() for file in sorted(_SOURCE.parent.glob("*.c"))]
    recipe = repr((command, sorted(macros.splitlines()), sources))
    home = cache_folder()
    cached = home / f"native-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    try:
        return ctypes.CDLL(str(cached))
    except OSError:  # not built yet, or damaged
        pass
    try:
        home.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=home)
    except OSError:  # a read-only home: build at every start
        scratch = tempfile.TemporaryDirectory()
    with scratch as folder:
        built = Path(folder, cached.name)
        _run([*command, str(_SOURCE), "-o", str(built), "-lm"])
        if built.parent.parent == home:
            built = built.replace(cached)
        return ctypes.CDLL(str(built))


def _run(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout
