"""Keep some of a layer's experts in pinned host memory, and the most used ones on the GPU.

After routing, one kernel copies the offloaded experts that have any rows into a staging buffer on
the GPU. It needs nothing from the host, so a step is still one CUDA graph. The grouped matmul could
read pinned memory in place, but it reads an expert again for each tile of rows, and each of those
reads would cross the bus.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.backends import pinned
from model.backends.layouts import staged_experts
from model.backends.triton.card import Card, wait_for_inputs
from model.backends.triton.packing import Planes

_CHUNK_WORDS = 8192  # per program. Many loads must be in flight to hide the bus's latency
_ALIGNMENT = 256


@triton.jit(do_not_specialize=["first_slot"])
def _fetch(
    host: tl.tensor, staging: tl.tensor, experts: tl.tensor, counts: tl.tensor, uses: tl.tensor,
    words: tl.tensor, first_slot: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Copy one plane. The grid is [chunks of an expert's words, experts from `first_slot` on]."""
    wait_for_inputs()
    if tl.load(counts + tl.load(experts + first_slot + tl.program_id(1))) > 0:
        word = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
        at = tl.program_id(1).to(tl.int64) * words + word
        tl.store(staging + at, tl.load(host + at, word < words), word < words)
    if uses is not None:
        if tl.program_id(0) + tl.program_id(1) == 0:
            expert = tl.arange(0, BLOCK)
            exists = expert < COUNT
            is_used = tl.load(counts + expert, exists, 0) > 0
            tl.store(uses + expert, tl.load(uses + expert, exists) + is_used.to(tl.int32), exists)


class SplitExperts:
    """One projection of a layer's experts, split between the GPU and the host.

    Experts lie in slots. The first `resident_count` slots are on the GPU, and the rest on the host.
    """

    def __init__(self, planes: Planes, count: int, offloaded: int, card: Card) -> None:
        self.card = card
        self.resident_count = count - offloaded
        device = planes.codes.device
        self._expert_in_slot = list(range(count))
        self.experts = torch.arange(count, dtype=torch.int32, device=device)  # the same, on the GPU
        self.uses = torch.zeros_like(self.experts)  # how many passes have used each expert
        self._resident: dict[str, Tensor] = {}
        self._host: dict[str, Tensor] = {}
        for name, plane in planes._asdict().items():
            if plane is not None:
                by_expert = plane.view(count, -1)
                self._resident[name] = by_expert[: self.resident_count].clone()
                self._host[name] = pinned.copy_of(by_expert[self.resident_count :])
        expert_bytes = sum(plane[0].nbytes for plane in self._host.values())
        self._at_once = staged_experts(expert_bytes, offloaded)
        card.reserve_staging(self._at_once * expert_bytes + len(self._host) * _ALIGNMENT)

    @property
    def resident(self) -> Planes:
        return Planes(**self._resident)

    def fetch(self, counts: Tensor) -> Iterator[tuple[Planes, range]]:
        """Copy the offloaded experts that have rows to the GPU, a range of slots at a time.

        Yield the planes and their slots. Each copy overwrites the one before.
        """
        for first in range(self.resident_count, len(counts), self._at_once):
            slots = range(first, min(first + self._at_once, len(counts)))
            yield self._fetch_slots(slots, counts), slots

    def _fetch_slots(self, slots: range, counts: Tensor) -> Planes:
        staged = {}
        start = 0
        first_row = slots.start - self.resident_count
        for name, plane in self._host.items():
            host = plane[first_row : first_row + len(slots)]
            staging = self.card.staging[start : start + host.nbytes]
            staged[name] = staging.view(host.dtype)
            start += _aligned(host.nbytes)
            words = host[0].nbytes // 4
            counts_uses = name == "codes" and first_row == 0  # once for each pass
            self.card.launch(
                _fetch, [triton.cdiv(words, _CHUNK_WORDS), len(slots)], host.view(torch.int32),
                staging.view(torch.int32), self.experts, counts, self.uses if counts_uses else None,
                words, slots.start, len(counts), triton.next_power_of_2(len(counts)), _CHUNK_WORDS,
                num_warps=8,
            )  # fmt: skip
        return Planes(**staged)

    def rebalance(self, uses: list[int], margin: int) -> None:
        """Swap each offloaded expert with a resident one that was used `margin` times less."""
        experts = self._expert_in_slot
        by_use = sorted(range(len(experts)), key=lambda slot: uses[experts[slot]])
        coldest = [slot for slot in by_use if slot < self.resident_count]
        hottest = [slot for slot in reversed(by_use) if slot >= self.resident_count]
        for cold, hot in zip(coldest, hottest, strict=False):
            if uses[experts[hot]] < uses[experts[cold]] + margin:
                break
            for name, resident in self._resident.items():
                host = self._host[name][hot - self.resident_count]
                leaving = resident[cold].to("cpu", copy=True)
                resident[cold].copy_(host)
                host.copy_(leaving)
            experts[cold], experts[hot] = experts[hot], experts[cold]
            self.experts[cold] = experts[cold]
            self.experts[hot] = experts[hot]


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
