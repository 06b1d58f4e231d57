"""The on-disk autotuning cache. Later starts skip tuning and get bitwise identical results."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from model.backends.cache import cache_folder
from model.runtime import hardware

log = logging.getLogger("unmask.notices")

_KERNELS = Path(__file__).parents[1] / "backends" / "triton"


class Winners:
    """Cached tuning results.

    Models share one file per combination of GPU, driver, dtype, library versions and kernel source.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        card = torch.cuda.get_device_properties(device)
        setup = [card.name, card.multi_processor_count, hardware.driver_version(), str(dtype)]
        setup += [torch.__version__, metadata.version("triton")]
        digest = hashlib.sha256(repr(setup).encode())
        for source in sorted(_KERNELS.glob("*.py")):
            digest.update(source.read_bytes())
        self.path = cache_folder() / "tuning" / f"{digest.hexdigest()[:16]}.json"
        self._cached = self._read()

    def among(self, key: str, candidates: Sequence[Any]) -> Any:
        """Return the candidate that is cached as the winner for `key`, or None."""
        cached = self._cached.get(key)
        return next((candidate for candidate in candidates if str(candidate) == cached), None)

    def save(self, winners: Mapping[str, Any]) -> None:
        fresh = {key: str(winner) for key, winner in winners.items()}
        if fresh.items() <= self._cached.items():
            return
        self._cached = self._read() | fresh  # another server may have added its own meanwhile
        partial = self.path.with_suffix(f".{os.getpid()}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(self._cached, indent=0))
            partial.replace(self.path)
        except OSError as error:
            log.warning("the tuning cannot be kept, so the next start repeats it: %s", error)

    def _read(self) -> dict[str, str]:
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (OSError, TypeError, ValueError):  # a missing or damaged file means tuning again
            return {}
