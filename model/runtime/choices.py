"""What kernel selection reports to the parent: the kernel under test, and the final choices."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

EVERY_KERNEL = "triton"  # the suspect for a crash while all Triton kernels run together


class Guard(NamedTuple):
    """Tells the parent which kernel is running, so that it can be excluded after a crash."""

    suspect: Callable[[str], None] = lambda _: None
    # The kernels that were running when earlier workers died.
    excluded: frozenset[str] = frozenset()
    beat: Callable[[], None] = lambda: None  # a heartbeat, to show that a long trial has not hung


class Choice(NamedTuple):
    operation: str
    kernel: str
    reason: str
