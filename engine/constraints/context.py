"""What all parts of one request's checker share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class TooCostly(Exception):
    """One operation has taken more work than it may."""


class Unsupported(Exception):
    """A part of a schema cannot be checked, so no value is allowed there."""


class Context:
    def __init__(self, marker_texts: Mapping[int, str] | None = None) -> None:
        """`marker_texts` has the text that each marker's byte stands for inside a string."""
        self.marker_texts = marker_texts or {}
        # Once the model has been steered, what is new must also be usual: listed keys, a tag for
        # a union, and the common form of a format.
        self.is_steered = False
        self.is_closing = False  # whether endings are sought for a reply that has no more room
        self.position = 0  # of the byte that is being read
        self.problem = ""  # why a part of the schema was last found to be unsupported
        # Work is counted and not timed, so that a reply does not depend on the machine.
        self.work = 0
        self._limit = math.inf

    def spend(self, work: int = 1) -> None:
        """A unit of work takes about a microsecond."""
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
