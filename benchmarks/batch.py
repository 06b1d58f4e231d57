"""This benchmark kills and resumes `unmask batch`, and times it against the engine alone.

python -m benchmarks.batch [ROWS]
"""

from __future__ import annotations

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from benchmarks.harness import machine, peak_bytes
from benchmarks.timing import Json
from engine import LLMEngine, Reply, Request, SamplingParams
from tests.support.fixtures import ROOT

ENGINE: Json = {"model": "demo", "device": "cpu", "dtype": "float32"}
# Sampled, so that the rows agree only if their derived seeds do.
DECODING: Json = {"max_tokens": 32, "threshold": 0.9, "temperature": 0.7}
ROUNDS = 3
KILL_AT = (0.2, 0.5, 0.8)
VARYING = ("timings", "nfe")  # self-speculation follows the clock, and changes no token


def run_command(
    source: Path, output: Path, kill_at: int | None = None, root: Path = ROOT
) -> tuple[float, int]:
    """Return the seconds from a loaded model to the last row, and the parent's peak memory."""
    flags = [f"--{name}={value}".replace("_", "-") for name, value in (ENGINE | DECODING).items()]
    command = [sys.executable, "run.py", "batch", str(source), "-o", str(output), *flags]
    output.touch()
    lines = 0
    peak = 0
    first_at = 0.0
    last_at = 0.0
    with (
        subprocess.Popen(command, cwd=root) as process,
        output.open("rb") as written,
    ):
        while process.poll() is None:
            time.sleep(0.02)
            if new := written.read().count(b"\n"):
                lines = lines + new
                last_at = time.perf_counter()
                first_at = first_at or last_at
                peak = _peak(process.pid) or peak
            if kill_at and lines >= kill_at:
                process.kill()
    if process.returncode != (-9 if kill_at else 0):
        sys.exit(f"the batch ended with status {process.returncode}")
    first = json.loads(output.read_bytes().partition(b"\n")[0])["timings"]
    return last_at - first_at + first["queue_s"] + first["generate_s"], peak


def run_engine(prompts: list[str], rows: list[Json]) -> float:
    """Run the rows through the Python API, with as many requests submitted as it admits."""
    with LLMEngine(**ENGINE, max_queue=4096) as engine:
        began = time.perf_counter()
        requests = deque[Request[Reply]]()
        for prompt, row in zip(prompts, rows, strict=True):
            if len(requests) == engine.options.request_limit:
                requests.popleft().result()
            params = SamplingParams(prompt=prompt, seed=row["params"]["seed"], **DECODING)
            requests.append(engine.submit_request(None, params))
        for request in requests:
            request.result()
        return time.perf_counter() - began


def _peak(pid: int) -> int:
    try:
        return peak_bytes(pid)
    except (OSError, IndexError):  # it has just ended
        return 0


def _rows(output: Path) -> list[Json]:
    rows = map(json.loads, output.read_text().splitlines())
    return [{name: row[name] for name in row if name not in VARYING} for row in rows]


def main(count: int = 5000) -> None:
    rng = random.Random(0)
    starts = (rng.randint(1, 90) for _ in range(count))
    prompts = [f"Count from {start} to {start + rng.randint(2, 9)}." for start in starts]
    with tempfile.TemporaryDirectory() as folder:
        source, whole, broken = (Path(folder, name) for name in ("in.txt", "whole", "broken"))
        source.write_text("\n".join(prompts))
        ours = []
        theirs = []
        for _ in range(ROUNDS):  # in turns, since the machine's speed drifts
            whole.unlink(missing_ok=True)
            seconds, peak = run_command(source, whole)
            expected = _rows(whole)
            ours.append(seconds)
            theirs.append(run_engine(prompts, expected))
        seconds = statistics.median(ours)
        engine_seconds = statistics.median(theirs)
        for share in KILL_AT:
            run_command(source, broken, kill_at=int(share * count))
        run_command(source, broken)
        resumed = _rows(broken)

    same = sum(a == b for a, b in zip(expected, resumed, strict=False))
    print(machine())
    print(f"killed {len(KILL_AT)} times: {len(resumed)} rows, {same} equal to the unbroken run's")
    print(f"unmask batch: {count / seconds:.0f} rows/s, with {peak / 1e6:.0f} MB in the parent")
    print(f"the Python API: {count / engine_seconds:.0f} rows/s")
    print(f"the batch has {engine_seconds / seconds:.0%} of the engine's throughput")
    if not same == len(resumed) == count:
        sys.exit("the rows differ")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
