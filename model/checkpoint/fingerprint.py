"""Hash a model's files, to detect whether their contents have changed."""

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
    """Return a hash of the files. Batch outputs record it, so it must be stable across releases."""
    digests = [_digest_of(file.resolve()) for file in files if file.exists()]
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16]


def _digest_of(file: Path) -> str:
    """Return a file's digest. A large file's is cached by device, inode, size and ctime."""
    # The hub cache names blobs by hash.
    if file.parent.name == "blobs" and _SHA256.fullmatch(file.name):
        return file.name
    status = file.stat()
    key = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
    cache_file = cache_folder() / "fingerprints" / key
    with suppress(OSError):
        if _SHA256.fullmatch(digest := cache_file.read_text()):
            return digest
    with ThreadPoolExecutor(8) as pool:
        pieces = pool.map(partial(_digest_of_piece, file), range(0, status.st_size, _PIECE_BYTES))
        digest = hashlib.sha256(b"".join(pieces)).hexdigest()
    if status.st_size > _PIECE_BYTES:
        with suppress(OSError):
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            cache_file.write_text(digest)
    return digest


def _digest_of_piece(file: Path, start: int) -> bytes:
    with file.open("rb") as opened:
        opened.seek(start)
        return hashlib.sha256(opened.read(_PIECE_BYTES)).digest()
