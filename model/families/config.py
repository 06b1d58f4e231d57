"""Checked reads from a checkpoint's config.json."""

from __future__ import annotations

import json
import math
from typing import Any, NoReturn

from model.errors import LoadError


class Config:
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            self._refuse(key, "a positive whole number")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self._refuse(key, "a positive number")
        return float(value)

    def token_ids(self, key: str, vocab_size: int) -> tuple[int, ...]:
        value = self.get(key)
        ids = tuple(value) if isinstance(value, list) else (value,)
        if not ids or any(type(id_) is not int or not 0 <= id_ < vocab_size for id_ in ids):
            self._refuse(key, f"a token id below {vocab_size}")
        return ids

    def divisor(self, key: str, of: int, default: int | None = None) -> int:
        value = self.size(key, default)
        if of % value:
            self._refuse(key, f"a divisor of {of}")
        return value

    def require(self, **implemented: Any) -> None:
        """Refuse options that would change the result, unless they are absent or as given."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                raise LoadError(
                    f"config.json sets {key} to {json.dumps(self.get(key))}, but only "
                    f"{json.dumps(value)} is implemented. Choose a checkpoint without that option"
                )

    def _refuse(self, key: str, expected: str) -> NoReturn:
        found = json.dumps(self.get(key)) if key in self._values else "missing"
        raise LoadError(
            f"{key} in config.json is {found}, but must be {expected}. "
            "Restore the file from the model's source"
        )
