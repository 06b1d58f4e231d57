"""Validated access to a checkpoint's config.json."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NoReturn

from model.errors import LoadError


class Config:
    """A config.json, plus the generation config, model names and --attention that go with it."""

    def __init__(
        self,
        values: Mapping[str, Any],
        generation: Mapping[str, Any] | None = None,
        names: Sequence[str] = (),
        attention: str = "auto",
    ) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self.generation = {k: v for k, v in (generation or {}).items() if v is not None}
        # Names from the config come first, since a folder is easily renamed.
        saved = self.get("unmask")
        config_names = [
            self.get("_name_or_path"),
            saved.get("source") if isinstance(saved, dict) else None,
        ]
        self.names = [
            _name_in(name) for name in (*config_names, *names) if name and isinstance(name, str)
        ]
        self.attention = attention  # as the user gave it
        classes = self.get("architectures")
        self.class_name = str(classes[0]) if isinstance(classes, list) and classes else "none"

    def named(self, pattern: str) -> list[str]:
        """Return the pattern's matches in the first of the model's names that has any."""
        return next(filter(None, (re.findall(pattern, name) for name in self.names)), [])

    def with_keys_of(self, key: str) -> Config:
        nested = self.get(key, {})
        if not isinstance(nested, dict):
            self.refuse(key, "an object")
        return Config(self._values | nested)

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        # Layers and experts are enumerated one by one, so an absurd count would hang the load.
        maximum = 2**10 if key.endswith(("layers", "experts")) else 2**31
        if type(value) is not int or not 1 <= value <= maximum:
            self.refuse(key, f"a positive whole number, up to {maximum}")
        return value

    def size_up_to(self, key: str, most: int, default: int | None = None) -> int:
        if (value := self.size(key, default)) > most:
            self.refuse(key, f"at most {most}")
        return value

    def count(self, key: str) -> int:
        """Return a size that may be zero, which is also its default."""
        return 0 if self.get(key, 0) == 0 else self.size(key)

    def integers(self, key: str, default: list[int]) -> list[int]:
        values = self.get(key, default)
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            self.refuse(key, "a list of whole numbers")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "a positive number")
        return float(value)

    def choice(self, key: str, options: list[str], default: str) -> str:
        if (value := self.get(key, default)) not in options:
            raise LoadError(
                f"config.json sets {key} to {json.dumps(value)}, but only {', '.join(options)} "
                "are implemented. Choose a checkpoint without that option"
            )
        return value

    def mask(self, default: int | str) -> int | str:
        if "mask_token_id" not in self._values:
            return default
        if not (ids := self._token_ids("mask_token_id", self._values["mask_token_id"])):
            self.refuse("mask_token_id", "a token id")
        return ids[0]

    def stop_ids(self, text: Config | None = None) -> tuple[int, ...]:
        """Return the EOS ids of both config.json and generation_config.json, which often disagree.

        `text` is the part of the config that has the vocabulary, if that is nested.
        """
        found = (source.get("eos_token_id", []) for source in (self._values, self.generation))
        return tuple(id_ for ids in found for id_ in (text or self)._token_ids("eos_token_id", ids))

    def _token_ids(self, key: str, value: Any) -> list[int]:
        ids = value if isinstance(value, list) else [value]
        limit = self.size("vocab_size")
        if any(type(id_) is not int or not 0 <= id_ < limit for id_ in ids):
            self.refuse(key, f"a token id below {limit}")
        return ids

    def divisor(self, key: str, of: int, default: int | None = None) -> int:
        value = self.size(key, default)
        if of % value:
            self.refuse(key, f"a divisor of {of}")
        return value

    def require(self, **implemented: Any) -> None:
        """Raise LoadError unless each option is absent or has the one value that is implemented."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                raise LoadError(
                    f"config.json sets {key} to {json.dumps(self.get(key))}, but only "
                    f"{json.dumps(value)} is implemented. Choose a checkpoint without that option"
                )

    def refuse(self, key: str, expected: str) -> NoReturn:
        found = json.dumps(self.get(key)) if key in self._values else "missing"
        raise LoadError(
            f"{key} in config.json is {found}, but must be {expected}. "
            "Restore the file from the model's source"
        )


def _name_in(path: str) -> str:
    """Return the last part of a path or hub id, skipping snapshot and checkpoint-N folders."""
    parts = PurePath(path.lower()).parts
    meaningful = [p for p in parts if not re.fullmatch(r"snapshots|[0-9a-f]{40}|checkpoint-\w+", p)]
    return (meaningful or [""])[-1]
