"""`unmask chat` runs an interactive conversation, and shows each reply as it is denoised."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from api.cli.canvas import Canvas
from api.cli.client import Client, Json, connect, initial_messages
from api.cli.console import note, printable, stderr
from api.cli.options import ClientOptions, explicit_fields
from engine import EngineError
from engine.params.options import EngineOptions, Options

_HELP = "Ctrl-C stops an answer, /clear forgets the conversation, and /exit or Ctrl-D leaves."


def main(options: ClientOptions, decoding: Options, engine_options: EngineOptions) -> None:
    fields = explicit_fields(decoding) | {"open_ended": True, "token_details": True}
    screen = Console()
    messages = initial_messages(options)
    is_interactive = sys.stdin.isatty()
    with connect(options, engine_options) as client:
        if is_interactive:
            _print_dim(f"{client.health()['model']}. {_HELP}")
        lines = _interactive_lines() if is_interactive else filter(None, map(str.strip, sys.stdin))
        for line in lines:
            if line in ("/exit", "/quit"):
                return
            if line == "/help":
                _print_dim(_HELP)
            elif line == "/clear":
                messages = initial_messages(options)
                _print_dim("The conversation is forgotten.")
            else:
                with_question = [*messages, {"role": "user", "content": line}]
                try:
                    answer = _answer(client, fields | {"messages": with_question}, screen)
                    messages = [*with_question, {"role": "assistant", "content": answer}]
                except (KeyboardInterrupt, EngineError) as error:
                    if not is_interactive:  # the remaining piped lines assume this turn's answer
                        raise
                    _explain(error)


def _interactive_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # gives `input` line editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
    while True:
        try:
            if line := input("> ").strip():
                yield line
        except KeyboardInterrupt:
            _print_dim("\nCtrl-D leaves.")
        except EOFError:
            print()
            return


def _answer(client: Client, fields: Json, screen: Console) -> str:
    client.load()
    canvas = Canvas()
    try:
        with Live(canvas, console=screen, transient=True, refresh_per_second=20):
            with closing(client.events(fields)) as events:
                for event in events:
                    canvas.tokens = event.get("tokens") or ()
    except (KeyboardInterrupt, EngineError):
        if canvas.tokens and screen.is_terminal:
            screen.print(canvas.text())
        raise
    if event.get("reasoning"):
        _print_dim(event["reasoning"] + "\n")
    screen.print(Text(printable(event["text"])), soft_wrap=True)
    ending = {"length": ", cut short", "abort": ", aborted"}.get(event["finish_reason"], "")
    count = event["usage"]["completion_tokens"]
    tokens = "1 token" if count == 1 else f"{count} tokens"
    passes = "1 pass" if event["nfe"] == 1 else f"{event['nfe']} passes"
    _print_dim(f"{tokens} in {passes}, {event['timings']['generate_s']:.2f} s{ending}")
    return event["text"]


def _explain(error: BaseException) -> None:
    if not isinstance(error, EngineError):
        _print_dim("Stopped. This turn is left out of the conversation.")
    elif error.code == "context_length_exceeded":
        note(f"{error}. /clear starts a new conversation")
    else:
        note(str(error))


def _print_dim(message: str) -> None:
    stderr.print(Text(printable(message), "dim"))
