"""The `unmask` command: parses the flags, and passes them to a subcommand's `main`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    if sys.platform == "win32":
        sys.exit("unmask does not run on Windows itself. Use WSL2: https://aka.ms/wsl")
    from api.cli import options as cli_options
    from api.settings import ServedOptions, ServerOptions, add_flags, read_options
    from engine import EngineError, InvalidRequest
    from engine.params.options import EngineOptions, Options
    from engine.version import VERSION

    # For each command: its options classes, the module whose `main` takes them, and its help text.
    commands: dict[str, tuple[list[type[Options]], str, str]] = {
        "serve": (
            [ServedOptions, ServerOptions],
            "api.cli.serve",
            "serve a model over HTTP (the default)",
        ),
        "ps": ([cli_options.PsOptions], "api.cli.ps", "show which models a server has loaded"),
        "chat": (
            [cli_options.ClientOptions, cli_options.RequestOptions, EngineOptions],
            "api.cli.chat",
            "talk to a model, and watch it fill in its answers",
        ),
        "generate": (
            [cli_options.GenerateOptions, cli_options.RequestOptions, EngineOptions],
            "api.cli.generate",
            "print the answer to one prompt",
        ),
        "batch": (
            [cli_options.BatchOptions, cli_options.DecodingOptions, cli_options.BatchEngineOptions],
            "api.cli.batch.command",
            "answer a file of prompts, and resume if it was stopped",
        ),
        "bench": (
            [EngineOptions, cli_options.BenchOptions],
            "api.cli.bench",
            "measure this machine's speed with a model",
        ),
        "pull": ([cli_options.PullOptions], "api.cli.pull", "download a model, or update it"),
        "list": ([cli_options.ListOptions], "api.cli.listing", "show the models that are cached"),
        "quantize": (
            [cli_options.QuantizeOptions],
            "api.cli.quantize",
            "save a model in int4, int8 or fp8, so that it starts quickly",
        ),
        "proposer": ([cli_options.ProposerOptions], "api.cli.proposer", "serve drafts over gRPC"),
    }
    titles: dict[type, str] = dict.fromkeys(
        [EngineOptions, ServedOptions, cli_options.BatchEngineOptions], "engine"
    )
    titles |= dict.fromkeys([cli_options.DecodingOptions, cli_options.RequestOptions], "decoding")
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
            allow_abbrev=False,  # otherwise a new flag could make an old abbreviation ambiguous
        )
        for table in tables:
            add_flags(subparser, table, titles.get(table, name))

    argv = list(sys.argv[1:] if arguments is None else arguments)
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version")):
        argv.insert(0, "serve")
    flags = parser.parse_args(argv)
    tables, module, _ = commands[flags.command]
    try:
        options = [read_options(table, flags) for table in tables]
        importlib.import_module(module).main(*options)
    except EngineError as error:
        parser.exit(2 if isinstance(error, InvalidRequest) else 1, f"unmask: {error}\n")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # The reader closed the pipe. Redirect stdout, or Python's flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:  # e.g. stdout is a file on a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        parser.exit(1, f"unmask: {error}\n")
