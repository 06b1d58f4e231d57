"""`unmask list` shows the cached models that unmask can run."""

from __future__ import annotations

import json

from api.cli.child import become
from api.cli.options import ListOptions


def main(options: ListOptions) -> None:
    become("engine.worker.downloads", "list", json.dumps({"as_json": options.json}))
