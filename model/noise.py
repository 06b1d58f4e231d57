"""Stateless random numbers, derived from seed, position and step.

There is no RNG state, so scheduling cannot change a seeded reply.
"""

import hashlib
import struct


def noise_key(purpose: bytes, seed: int, position: int, step: int) -> int:
    """Return 63 well-mixed bits. Draws for different purposes are independent."""
    digest = hashlib.blake2b(struct.pack("<3q", seed, position, step), digest_size=8, key=purpose)
    return int.from_bytes(digest.digest(), "little") >> 1


def uniform(purpose: bytes, seed: int, position: int, step: int) -> float:
    """Draw from the open interval (0, 1)."""
    return ((noise_key(purpose, seed, position, step) >> 11) + 0.5) / 2**52
