"""A fingerprint tells whether a model's files hold the same bytes as before."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from model.backends.cache import cache_folder

_PIECE_BYTES = 2**24
_SHA256 = re.compile("[0-9a-f]{64}")


def fingerprint(files: Sequence[Path]) -> str:
    """Batch outputs hold this, so every release must compute the same."""
    digests = [_digest_of(file.resolve()) for file in files if file.exists()]
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16]


def _digest_of(file: Path) -> str:
    """A large file is read once, and then known by its place on the disk and its last change."""
    if file.parent.name == "blobs" and _SHA256.fullmatch(file.name):  # in the hub's cache
        return file.name
    status = file.stat()
    key = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
    kept = cache_folder() / "fingerprints" / key
    with suppress(OSError):
        if _SHA256.fullmatch(digest := kept.read_text()):
            return digest
    with ThreadPoolExecutor(8) as pool:
        pieces = pool.map(partial(_digest_of_piece, file), range(0, status.st_size, _PIECE_BYTES))
        digest = hashlib.sha256(b"".join(pieces)).hexdigest()
    if status.st_size > _PIECE_BYTES:
        with suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(digest)
    return digest


def _digest_of_piece(file: Path, start: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(start)
        return hashlib.sha256(opened.read(_PIECE_BYTES)).digest()
