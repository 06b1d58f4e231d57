"""Choose the kernel for each operation of the Triton back end, from a list of candidates.

Each candidate is checked against torch's plain kernels on the model's own shapes, and its tiles
are raced. The first that passes is used. Without tensor cores torch may well be faster, so there
the candidates are raced too.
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
_COLD = 2.5  # times the size of L2, which the copies of a weight fill
_TIMED_ROWS = (32, 512)  # at which candidates are raced against each other: a step and a prefill
_STEPS_IN_A_BLOCK = 8
_MOST_COMPILERS = 16  # each takes a few hundred megabytes


class Candidate(NamedTuple):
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
        """`torch_backend` has the best of torch's own kernels. It is made only if it is needed."""
        self.plan = plan
        self.guard = guard
        self.torch_backend = torch_backend
        self.report = report
        self.card = card = Card(plan.device, plan.dtype)
        has_groups = any(layout_of(each).has_groups for each in plan.formats())
        card.rounds_activations = has_groups and card.has_fast_int8 and plan.dtype.itemsize == 2
        self.triton = TritonBackend(card, plan.quantize)
        self.reference = TorchBackend(plan.device, plan.dtype)
        self.winners = None
        self.trials = Trials(plan, _INTERPRETED_ROWS)
        if plan.device.type == "cuda":
            self.winners = Winners(plan.device, plan.dtype)
            cold_bytes = _COLD * torch.cuda.get_device_properties(plan.device).L2_cache_size
            self.trials = Trials(plan, TUNED_ROWS, int(cold_bytes))
        self.choices: list[Choice] = []
        self._fastest: dict[str, str] = {}  # of the candidates, by operation, where they raced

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
        """Note every launch that the trials will make, and compile them all in parallel."""
        assert self.winners
        card = self.card
        launches: list[Launch] = []
        card.recorded = launches
        is_new = False
        for cases in operations:
            with suppress(Exception):  # which its trial will meet again, and report
                for case in cases(self.triton):
                    self._recall(case)
                    case.results()
                    for key, tiles in case.tuned:
                        if key not in card.tiles:
                            is_new = True
                            for card.tiles[key] in tiles:
                                case.results()
                            del card.tiles[key]
        card.recorded = None

        def on_progress(done: int, total: int) -> None:
            self.report(f"compiling kernels: {done} of {total}")
            self.guard.beat()

        if is_new:  # or else an earlier start has compiled them
            began = time.monotonic()
            processes = min(usable_cores(), _MOST_COMPILERS)
            compile_all(launches, card.capability, processes, on_progress)
            log.debug("compiling took %.1f s", time.monotonic() - began)

    def _recall(self, case: Case) -> None:
        for key, tiles in case.tuned if self.winners else ():
            assert self.winners
            if tile := self.winners.among(key, tiles):
                self.card.tiles[key] = tile

    def _triton_candidates(self, operation: str) -> Iterator[Candidate]:
        yield Candidate("triton", self.triton)
        formats = self.plan.formats("experts") if operation == "experts" else [operation]
        is_widened = any(layout_of(each).is_packed for each in formats if each not in METHODS)
        if is_widened and self.triton.uses_ptx:
            plain = TritonBackend(self.card, self.plan.quantize, allows_ptx=False)
            yield Candidate("triton without PTX", plain)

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
                self._try(operation, cases, backend)
            except races.Wrong as wrong:
                problems.append(f"{name} {wrong}")
                continue
            if self._torch_is_faster(operation, cases, backend):
                self.choices.append(Choice(label, "torch", "it is faster here"))
                return self.torch_backend()
            self._note(label, name, problems)
            return backend
        if self.plan.kernels == "triton" and self._may_run(operation):
            raise LoadError(f"--kernels triton cannot run {label}: {problems[0]}. Leave it out")
        self._note(label, "torch", problems)
        return self.torch_backend()

    def _note(self, label: str, kernel: str, problems: list[str]) -> None:
        self.choices.append(Choice(label, kernel, "; ".join(problems) or "it agrees with torch"))
        if problems:
            log.warning("%s is used for %s, because %s", kernel, label, "; ".join(problems))

    def _try(self, operation: str, cases: Cases, backend: Backend) -> None:
        # A near tie can round another way in int8, or send a row to another expert.
        is_exact = self.plan.dtype == torch.float32 and operation not in ("int8", "experts")
        tolerance = 1e-3 if is_exact else 0.03
        stopwatch = races.Stopwatch() if self.winners else None
        try:
            for case, reference in zip(cases(backend), cases(self.reference), strict=True):
                expected = reference.results()
                self._recall(case)
                if stopwatch:
                    races.race(case, expected, tolerance, self.card.tiles, stopwatch.seconds_of)
                races.check(case, expected, tolerance)
                self.guard.beat()
        except races.Wrong:
            raise
        except Exception as failure:  # in packing, or in a capture
            if hardware.is_out_of_memory(failure):
                raise
            raise races.Wrong(races.describe_failure(failure, self.plan.device)) from failure

    def _torch_is_faster(self, operation: str, cases: Cases, ours: Backend) -> bool:
        if self.card.has_tensor_cores or self.plan.kernels != "auto" or not self.winners:
            return False
        if operation not in ("attention", "experts") and operation in METHODS:
            return False  # tensor cores do not matter to it

        def block_seconds(backend: Backend) -> float:
            stopwatch = races.Stopwatch()
            timed = (case for case in cases(backend) if case.rows in _TIMED_ROWS)
            return sum(
                stopwatch.seconds_of(case, in_graph=backend.is_capturable)
                * (_STEPS_IN_A_BLOCK - 1 if case.rows == _TIMED_ROWS[0] else 1)
                for case in timed
            )

        key = f"{operation} of {self.plan.architecture.sizes.total()} weights"
        winner = self.winners.among(key, ["triton", "torch"])
        if not winner:
            is_slower = block_seconds(ours) > block_seconds(self.torch_backend())
            winner = "torch" if is_slower else "triton"
        self._fastest[key] = winner
        return winner == "torch"


def _label(operation: str) -> str:
    if operation in METHODS:
        return operation
    return "unquantized matmuls" if operation == "none" else f"{operation} matmuls"
