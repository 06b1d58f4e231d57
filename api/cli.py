"""The `unmask` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    if sys.platform == "win32":
        sys.exit("unmask does not run on Windows itself. Use WSL2: https://aka.ms/wsl")
    from api.settings import ServerOptions, add_flags, read_options
    from engine import InvalidRequest
    from engine.options import EngineOptions

    parser = argparse.ArgumentParser(
        prog="unmask", description="A fast server for diffusion language models."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    serve = commands.add_parser(
        "serve",
        help="serve a model over HTTP (the default)",
        epilog="Each flag can also be set as UNMASK_<FLAG>, such as UNMASK_MAX_QUEUE=16.",
        allow_abbrev=False,  # or a new flag could break an old command
    )
    add_flags(serve, EngineOptions, "engine")
    add_flags(serve, ServerOptions, "server")

    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or words[0].startswith("-"):
        words.insert(0, "serve")
    flags = parser.parse_args(words)
    try:
        engine_options = read_options(EngineOptions, flags)
        server_options = read_options(ServerOptions, flags)
    except InvalidRequest as error:
        parser.exit(2, f"unmask: {error}\n")

    from api.server import serve_forever

    serve_forever(engine_options, server_options)
