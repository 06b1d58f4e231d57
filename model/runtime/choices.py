"""What the choice of kernels tells the parent: before a trial, and afterwards."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

EVERY_KERNEL = "triton"  # is suspected once they all run together


class Guard(NamedTuple):
    """A kernel can take its process down, so the parent is told which ones are running."""

    suspect: Callable[[str], None] = lambda _: None
    excluded: frozenset[str] = frozenset()  # the suspects when earlier workers died
    beat: Callable[[], None] = lambda: None  # says that a long trial has not frozen


class Choice(NamedTuple):
    operation: str
    kernel: str
    reason: str
