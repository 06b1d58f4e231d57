"""On a server with several models, each log line begins with its model's name."""

from __future__ import annotations

import logging
from collections.abc import MutableMapping
from typing import Any


class ModelLog(logging.LoggerAdapter[logging.Logger]):
    def __init__(self, logger: logging.Logger, model: str | None = None) -> None:
        super().__init__(logger)
        self.prefix = f"[{model}] " if model else ""

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        return self.prefix.replace("%", "%%") + msg, kwargs
