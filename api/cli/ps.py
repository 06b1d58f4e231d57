"""`unmask ps` prints a server's models, and which of them are in memory."""

from __future__ import annotations

import json

from api.cli.client import Json, Remote
from api.cli.console import printable
from api.cli.options import PsOptions
from engine.frontend.served import format_bytes

_HEADINGS = ["NAME", "STATE", "DEVICE", "SIZE", "REQUESTS", "UNLOADS IN", "DETAIL"]


def main(options: PsOptions) -> None:
    models = Remote(options.url, options.api_key).models()
    if options.json:
        print(json.dumps(models))
        return
    rows = [_HEADINGS, *map(_row, models)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(model: Json) -> list[str]:
    is_in_memory = model["state"] in ("loaded", "draining")
    seconds = model["unloads_in"]
    cells = [
        model["id"],
        model["state"],
        model["device"] if is_in_memory else "-",
        format_bytes(sum(model["memory"].values())) if is_in_memory else "-",
        str(model["requests"]),
        "-" if seconds is None else f"{seconds:.0f} s",
        model["detail"] or "",
    ]
    return [printable(" ".join(cell.split())) for cell in cells]
