"""The `unmask` command reads its flags here, and passes them to a subcommand's `main`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    if sys.platform == "win32":
        sys.exit("unmask does not run on Windows itself. Use WSL2: https://aka.ms/wsl")
    from api.cli import options as own
    from api.settings import ServerOptions, add_flags, read_options
    from engine import EngineError, InvalidRequest
    from engine.params.options import EngineOptions, Options
    from engine.version import VERSION

    # Each command's options, the module whose `main` takes them, and what it is for.
    commands: dict[str, tuple[list[type[Options]], str, str]] = {
        "serve": (
            [EngineOptions, ServerOptions],
            "api.cli.serve",
            "serve a model over HTTP (the default)",
        ),
        "chat": (
            [own.ClientOptions, own.RequestOptions, EngineOptions],
            "api.cli.chat",
            "talk to a model, and watch it fill in its answers",
        ),
        "generate": (
            [own.GenerateOptions, own.RequestOptions, EngineOptions],
            "api.cli.generate",
            "print the answer to one prompt",
        ),
        "batch": (
            [own.BatchOptions, own.DecodingOptions, own.BatchEngineOptions],
            "api.cli.batch.command",
            "answer a file of prompts, and resume if it was stopped",
        ),
        "bench": (
            [EngineOptions, own.BenchOptions],
            "api.cli.bench",
            "measure this machine's speed with a model",
        ),
        "quantize": (
            [own.QuantizeOptions],
            "api.cli.quantize",
            "save a model in int4, int8 or fp8, so that it starts quickly",
        ),
        "proposer": ([own.ProposerOptions], "api.cli.proposer", "serve drafts over gRPC"),
    }
    titles: dict[type, str] = dict.fromkeys([EngineOptions, own.BatchEngineOptions], "engine")
    titles |= dict.fromkeys([own.DecodingOptions, own.RequestOptions], "decoding")
    parser = argparse.ArgumentParser(
        prog="unmask",
        description="A fast server for diffusion language models.",
        epilog="With no command, it serves. `unmask COMMAND --help` lists that command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"unmask {VERSION}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (tables, _, about) in commands.items():
        subparser = subparsers.add_parser(
            name,
            help=about,
            description=f"{name}: {about}.",
            epilog="Each flag can also be set as UNMASK_<FLAG>, such as UNMASK_MAX_QUEUE=16.",
            allow_abbrev=False,  # or a new flag could break an old command
        )
        for table in tables:
            add_flags(subparser, table, titles.get(table, name))

    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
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
    except BrokenPipeError:
        # The reader has what it wants. Python would flush again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:  # such as a full disk behind standard output
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        parser.exit(1, f"unmask: {error}\n")
