"""Choose the kernel for each operation of the Triton back end, from a list of candidates.

Each candidate is checked against torch's reference kernels on the model's own shapes, and its tiles
are autotuned. The first that passes is used. On a GPU without tensor cores torch may be faster, so
there the candidate is also timed against torch.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from model.backends.base import Backend
from model.backends.layouts import layout_of
from model.backends.mixed import METHODS, MixedBackend
from model.backends.torch.backend import TorchBackend
from model.backends.triton.backend import TritonBackend
from model.backends.triton.card import TUNED_ROWS, Card
from model.backends.triton.compiler import Launch, compile_all
from model.errors import LoadError
from model.runtime import hardware, races
from model.runtime.choices import Choice, Guard
from model.runtime.plan import Plan
from model.runtime.quotas import usable_cores
from model.runtime.trials import Case, Cases, Trials
from model.runtime.winners import Winners

log = logging.getLogger("unmask.notices")

_INTERPRETED_ROWS = (3,)
_L2_MULTIPLE = 2.5  # timed copies of a weight fill this many times the L2 cache
# The row counts at which Triton is timed against torch: a step and a prefill.
_TIMED_ROWS = (32, 512)
_STEPS_PER_BLOCK = 8
_MAX_COMPILE_PROCESSES = 16  # each process takes a few hundred megabytes


class KernelCandidate(NamedTuple):
    name: str
    backend: Backend


class Chooser:
    def __init__(
        self,
        plan: Plan,
        guard: Guard,
        torch_backend: Callable[[], TorchBackend],
        report: Callable[[str], None],
    ) -> None:
        """`torch_backend` lazily builds the fallback back end, with torch's fastest kernels."""
        self.plan = plan
        self.guard = guard
        self.torch_backend = torch_backend
        self.report = report
        self.card = card = Card(plan.device, plan.dtype)
        has_groups = any(layout_of(format_).has_groups for format_ in plan.formats())
        card.rounds_activations = has_groups and card.has_fast_int8 and plan.dtype.itemsize == 2
        self.triton = TritonBackend(card, plan.quantize)
        self.reference = TorchBackend(plan.device, plan.dtype)
        self.winners = None
        self.trials = Trials(plan, _INTERPRETED_ROWS)
        if plan.device.type == "cuda":
            self.winners = Winners(plan.device, plan.dtype)
            cold_bytes = _L2_MULTIPLE * torch.cuda.get_device_properties(plan.device).L2_cache_size
            self.trials = Trials(plan, TUNED_ROWS, int(cold_bytes))
        self.choices: list[Choice] = []
        # "triton" or "torch", for each operation where both were timed.
        self._fastest: dict[str, str] = {}

    @torch.inference_mode()
    def choose(self) -> Backend:
        backend = MixedBackend(self.triton, self.plan.device)
        operations = self.trials.operations()
        if self.winners:
            self._compile([cases for name, cases in operations.items() if self._may_run(name)])
        began = time.monotonic()
        for number, (name, cases) in enumerate(operations.items(), 1):
            self.report(
                f"checking and tuning kernels: {_label(name)}, {number} of {len(operations)}"
            )
            backend.use(name, self._choose(name, cases))
            hardware.return_freed_memory()
        self.guard.suspect("")
        if self.winners:
            self.winners.save(self.card.tiles | self._fastest)
            log.debug("checking and tuning took %.1f s", time.monotonic() - began)
        return backend

    def _may_run(self, suspect: str) -> bool:
        return suspect not in self.guard.excluded

    def _compile(self, operations: list[Cases]) -> None:
        """Record every kernel launch that the trials will make, and compile them in parallel."""
        assert self.winners
        card = self.card
        launches: list[Launch] = []
        card.recorded = launches
        has_untuned_tiles = False
        for cases in operations:
            with suppress(Exception):  # the operation's trial will hit the same error and report it
                for case in cases(self.triton):
                    self._load_cached_tiles(case)
                    case.results()
                    for key, tiles in case.tuned:
                        if key not in card.tiles:
                            has_untuned_tiles = True
                            for tile in tiles:
                                card.tiles[key] = tile
                                case.results()
                            del card.tiles[key]
        card.recorded = None

        def on_progress(done: int, total: int) -> None:
            self.report(f"compiling kernels: {done} of {total}")
            self.guard.beat()

        if has_untuned_tiles:  # otherwise an earlier start has already compiled them
            began = time.monotonic()
            processes = min(usable_cores(), _MAX_COMPILE_PROCESSES)
            compile_all(launches, card.capability, processes, on_progress)
            log.debug("compiling took %.1f s", time.monotonic() - began)

    def _load_cached_tiles(self, case: Case) -> None:
        if not self.winners:
            return
        for key, tiles in case.tuned:
            if tile := self.winners.among(key, tiles):
                self.card.tiles[key] = tile

    def _triton_candidates(self, operation: str) -> Iterator[KernelCandidate]:
        yield KernelCandidate("triton", self.triton)
        formats = self.plan.formats("experts") if operation == "experts" else [operation]
        needs_dequantization = any(
            layout_of(format_).is_packed for format_ in formats if format_ not in METHODS
        )
        if needs_dequantization and self.triton.uses_ptx:
            without_ptx = TritonBackend(self.card, self.plan.quantize, allows_ptx=False)
            yield KernelCandidate("triton without PTX", without_ptx)

    def _choose(self, operation: str, cases: Cases) -> Backend:
        label = _label(operation)
        problems = []
        for name, backend in self._triton_candidates(operation):
            suspect = operation + name.removeprefix("triton")
            if not self._may_run(suspect):
                problems.append(f"{name} took an earlier worker down")
                continue
            self.guard.suspect(suspect)
            try:
                self._check_and_tune(operation, cases, backend)
            except races.KernelCheckError as wrong:
                problems.append(f"{name} {wrong}")
                continue
            if self._torch_is_faster(operation, cases, backend):
                self.choices.append(Choice(label, "torch", "it is faster here"))
                return self.torch_backend()
            self._record_choice(label, name, problems)
            return backend
        if self.plan.kernels == "triton" and self._may_run(operation):
            raise LoadError(f"--kernels triton cannot run {label}: {problems[0]}. Leave it out")
        self._record_choice(label, "torch", problems)
        return self.torch_backend()

    def _record_choice(self, label: str, kernel: str, problems: list[str]) -> None:
        self.choices.append(Choice(label, kernel, "; ".join(problems) or "it agrees with torch"))
        if problems:
            log.warning("%s is used for %s, because %s", kernel, label, "; ".join(problems))

    def _check_and_tune(self, operation: str, cases: Cases, backend: Backend) -> None:
        # A near tie can round another way in int8, or send a row to another expert.
        is_exact = self.plan.dtype == torch.float32 and operation not in ("int8", "experts")
        tolerance = 1e-3 if is_exact else 0.03
        stopwatch = races.Stopwatch() if self.winners else None
        try:
            for case, reference in zip(cases(backend), cases(self.reference), strict=True):
                expected = reference.results()
                self._load_cached_tiles(case)
                if stopwatch:
                    races.race(case, expected, tolerance, self.card.tiles, stopwatch.seconds_of)
                races.check(case, expected, tolerance)
                self.guard.beat()
        except races.KernelCheckError:
            raise
        except Exception as failure:  # raised while packing weights or capturing a graph
            if hardware.is_out_of_memory(failure):
                raise
            raise races.KernelCheckError(
                races.describe_failure(failure, self.plan.device)
            ) from failure

    def _torch_is_faster(self, operation: str, cases: Cases, triton_backend: Backend) -> bool:
        if self.card.has_tensor_cores or self.plan.kernels != "auto" or not self.winners:
            return False
        if operation not in ("attention", "experts") and operation in METHODS:
            return False  # this operation does not use tensor cores

        def block_seconds(backend: Backend) -> float:
            stopwatch = races.Stopwatch()
            timed = (case for case in cases(backend) if case.rows in _TIMED_ROWS)
            return sum(
                stopwatch.seconds_of(case, in_graph=backend.is_capturable)
                * (_STEPS_PER_BLOCK - 1 if case.rows == _TIMED_ROWS[0] else 1)
                for case in timed
            )

        key = f"{operation} of {self.plan.architecture.sizes.total()} weights"
        winner = self.winners.among(key, ["triton", "torch"])
        if not winner:
            is_slower = block_seconds(triton_backend) > block_seconds(self.torch_backend())
            winner = "torch" if is_slower else "triton"
        self._fastest[key] = winner
        return winner == "torch"


def _label(operation: str) -> str:
    if operation in METHODS:
        return operation
    return "unquantized matmuls" if operation == "none" else f"{operation} matmuls"
