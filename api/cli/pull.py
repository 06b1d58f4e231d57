"""`unmask pull` downloads a model, or updates the cached one."""

from __future__ import annotations

import json

from api.cli.child import become
from api.cli.options import PullOptions


def main(options: PullOptions) -> None:
    become("engine.worker.downloads", "pull", json.dumps(vars(options)))
