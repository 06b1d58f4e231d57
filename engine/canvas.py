"""A canvas is a reply's tokens by position. The parent, the worker and constraints all use it."""

from collections.abc import Sequence

OPEN = -1  # a position that is still masked; no token can be mistaken for it


def resized(canvas: Sequence[int], gaps: Sequence[range], sizes: Sequence[int]) -> tuple[int, ...]:
    """Return the canvas with each of `gaps` shrunk to the matching entry of `sizes`."""
    dropped = {at for gap, size in zip(gaps, sizes, strict=True) for at in gap[size:]}
    return tuple(token for at, token in enumerate(canvas) if at not in dropped)
