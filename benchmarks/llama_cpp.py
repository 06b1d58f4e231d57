"""This module runs llama.cpp's programs, from a build that you point it to, on the same weights."""

from __future__ import annotations

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.checkpoints import cached
from tests.support.gguf_writer import write_gguf


class Passes(NamedTuple):
    seconds: dict[int, float]  # by the number of rows
    bytes: int


class LlamaCpp:
    def __init__(self, programs: Path) -> None:
        self.programs = programs
        self.threads = torch.get_num_threads()

    def passes(self, folder: Path, kind: str) -> Passes:
        """Time passes of 1, 32 and 256 rows, with its flash attention on or off as is faster."""
        flags = "-p 32,256 -n 16 -r 1 -fa 0,1 -o json".split()
        runs = json.loads(self._run("llama-bench", folder, kind, *flags).stdout)
        seconds: dict[int, float] = {}
        for run in runs:
            rows = run["n_prompt"] or 1
            time = run["avg_ns"] / 1e9 / (run["n_gen"] or 1)
            seconds[rows] = min(time, seconds.get(rows, time))
        return Passes(seconds, runs[0]["model_size"])

    def perplexity(self, folder: Path, kind: str, text: str, window: int, windows: int) -> float:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            print(text, file=file, flush=True)
            flags = "-f", file.name, "-c", window, "-b", window, "--chunks", windows
            return _figure(r"PPL = ([\d.]+)", self._run("llama-perplexity", folder, kind, *flags))

    def workload_seconds(self, folder: Path, kind: str) -> float:
        """Return its own time for the standard workload, without loading."""
        # It shares its steps among the blocks of prompt and canvas together, so 256 gives each of
        # the four real blocks 32. -ub is the length of both, and " the" is one token.
        flags = "-ub 256 -b 256 -c 256 --diffusion-block-length 32 --diffusion-steps 256 --temp 0"
        done = self._run("llama-diffusion-cli", folder, kind, "-p", " the" * 128, *flags.split())
        return _figure(r"total time: ([\d.]+)ms", done) / 1000

    def _run(
        self, program: str, folder: Path, kind: str, *flags: object
    ) -> subprocess.CompletedProcess[str]:
        file = self.file(folder, kind)
        return _call(self.programs / program, "-m", file, "-t", self.threads, *flags)

    def file(self, folder: Path, kind: str) -> Path:
        """`kind` is one of llama-quantize's types. A GGUF file stands for itself."""
        if folder.is_file():
            return folder

        def make(into: Path) -> None:
            into.mkdir(parents=True)
            if kind == "BF16":
                write_gguf(folder, into / "model.gguf", {"": "BF16"}, pre="smollm")
            else:
                source = self.file(folder, "BF16")
                _call(self.programs / "llama-quantize", source, into / "model.gguf", kind)

        return cached(f"{folder.name}-{kind}", make) / "model.gguf"


def _call(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done


def _figure(pattern: str, done: subprocess.CompletedProcess[str]) -> float:
    return float(re.findall(pattern, done.stdout + done.stderr)[-1])
