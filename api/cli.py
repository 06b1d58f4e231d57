"""The `unmask` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    if sys.platform == "win32":
        sys.exit("unmask does not run on Windows itself. Use WSL2: https://aka.ms/wsl")
    from api.commands.proposer_options import ProposerOptions
    from api.settings import ServerOptions, add_flags, read_options
    from benchmarks.options import BenchOptions
    from engine import EngineError, InvalidRequest
    from engine.options import EngineOptions, Options

    # Each command's options, the module whose `main` takes them, and what it is for.
    commands: dict[str, tuple[list[type[Options]], str, str]] = {
        "serve": (
            [EngineOptions, ServerOptions],
            "api.server",
            "serve a model over HTTP (the default)",
        ),
        "bench": (
            [EngineOptions, BenchOptions],
            "benchmarks.bench",
            "measure this machine's speed with a model",
        ),
        "proposer": ([ProposerOptions], "api.commands.proposer", "serve drafts over gRPC"),
    }
    parser = argparse.ArgumentParser(
        prog="unmask", description="A fast server for diffusion language models."
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (tables, _, about) in commands.items():
        subparser = subparsers.add_parser(
            name,
            help=about,
            description=f"{name}: {about}. The commands are {', '.join(commands)}.",
            epilog="Each flag can also be set as UNMASK_<FLAG>, such as UNMASK_MAX_QUEUE=16.",
            allow_abbrev=False,  # or a new flag could break an old command
        )
        for table in tables:
            add_flags(subparser, table, "engine" if table is EngineOptions else name)

    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or words[0].startswith("-"):
        words.insert(0, "serve")
    flags = parser.parse_args(words)
    tables, module, _ = commands[flags.command]
    try:
        options = [read_options(table, flags) for table in tables]
        importlib.import_module(module).main(*options)
    except EngineError as error:
        parser.exit(2 if isinstance(error, InvalidRequest) else 1, f"unmask: {error}\n")
    except KeyboardInterrupt:
        sys.exit(130)
