"""`unmask generate` prints one reply on stdout, and everything else on stderr."""

from __future__ import annotations

import json
import sys
from contextlib import closing

from rich.text import Text

from api.cli.client import Json, connect, initial_messages
from api.cli.console import note, printable, stderr
from api.cli.options import GenerateOptions, explicit_fields
from engine import EngineError, InvalidRequest
from engine.params.options import EngineOptions, Options


def main(options: GenerateOptions, decoding: Options, engine_options: EngineOptions) -> None:
    fields = explicit_fields(decoding) | _prompt_fields(options)
    fields |= {"open_ended": True, "stream_mode": "block_append"}
    last_text = ""
    is_thinking = False
    with connect(options, engine_options) as client, closing(client.events(fields)) as events:
        for event in events:
            if event["event"] != "append" or options.json:
                continue
            if reasoning := event.get("reasoning"):
                stderr.print(Text(printable(reasoning), "dim"), end="", soft_wrap=True)
                is_thinking = True
            if is_thinking and (event["text"] or event["finished"]):
                stderr.print()
                is_thinking = False
            if event["text"]:
                last_text = event["text"]
                _write(last_text)
    if options.json:
        _write(json.dumps({name: value for name, value in event.items() if name != "event"}))
    if not last_text.endswith("\n"):
        _write("\n")
    if event["finish_reason"] == "abort":
        raise EngineError("the request was aborted on the server")
    if event["finish_reason"] == "length":
        note(f"the answer was cut at {event['usage']['completion_tokens']} tokens")


def _prompt_fields(options: GenerateOptions) -> Json:
    if not options.prompt and sys.stdin.isatty():
        raise InvalidRequest('give a prompt, as in: unmask generate "Count from 3 to 9."')
    words = options.prompt or ("-",)
    prompt = " ".join(_standard_input(options.raw) if word == "-" else word for word in words)
    if not prompt.strip():
        raise InvalidRequest("the prompt is empty")
    if not options.raw:
        return {"messages": [*initial_messages(options), {"role": "user", "content": prompt}]}
    if options.system:
        raise InvalidRequest("give --raw or --system, not both: a raw prompt has no messages")
    return {"prompt": prompt, "raw": True}


def _standard_input(raw: bool) -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"standard input is not UTF-8, at byte {error.start}") from None
    return text if raw else text.rstrip("\r\n")


def _write(text: str) -> None:
    """Write the model's text as UTF-8: unchanged to a pipe, and escaped to a terminal."""
    try:
        sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise EngineError(f"cannot write the answer: {error.strerror}") from None
