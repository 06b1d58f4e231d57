"""State shared by all parts of one request's checker, including its work budget."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class TooCostly(Exception):
    """One operation has exceeded its work budget."""


class Unsupported(Exception):
    """A part of a schema cannot be checked, so no value is allowed there."""


class Context:
    def __init__(self, marker_texts: Mapping[int, str] | None = None) -> None:
        """`marker_texts` maps each marker's byte to the text that it stands for inside a string."""
        self.marker_texts = marker_texts or {}
        # Once steering has begun, new text must also be conventional: only listed keys, a
        # discriminator tag for a union, and the common form of a string format.
        self.is_steered = False
        self.is_closing = False  # whether we are seeking an ending for a reply at its token limit
        self.position = 0  # of the byte that is being read
        self.problem = ""  # why a part of the schema was last found to be unsupported
        # Work is counted instead of timed, so that the output does not depend on the machine's
        # speed.
        self.work = 0
        self._limit = math.inf

    def spend(self, work: int = 1) -> None:
        """Charge work against the budget. One unit is about a microsecond."""
        self.work += work
        if self.work > self._limit:
            raise TooCostly

    @contextmanager
    def limited_to(self, work: int) -> Iterator[None]:
        outer_limit = self._limit
        self._limit = self.work + work
        try:
            yield
        except RecursionError:
            raise TooCostly from None
        finally:
            self._limit = outer_limit
