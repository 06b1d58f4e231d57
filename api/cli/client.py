"""A client asks a model in the same way, whether it is behind `--url` or in our own engine."""

from __future__ import annotations

import json
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError

from api.cli.console import note, own_engine, wait_for_model
from api.cli.options import ClientOptions
from engine import EngineError, EngineUnavailable, InvalidRequest, LLMEngine, SamplingParams
from engine.params.options import EngineOptions

Json = dict[str, Any]
Events = Generator[Json, None, None]  # as `/generate` streams them; to close it is to abort

_SILENCE_SECONDS = 60  # a live stream has a keep-alive every few seconds


class Local:
    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine

    def health(self) -> Json:
        return self._engine.health()

    def events(self, fields: Json) -> Events:
        request = self._engine.submit_request(None, SamplingParams(**fields, stream=True))
        try:
            for event in request:
                yield {"event": event.event, **vars(event)}
        finally:
            request.cancel()


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        # OpenAI's clients are given the address with /v1, so that is the one people have at hand.
        self._url, self._api_key = url.rstrip("/").removesuffix("/v1"), api_key

    def health(self) -> Json:
        with self._call("/health") as response:
            report = _object(response.read(2**16))
            if "model_loaded" not in report:
                raise self._refusal(response.status, report)
        return report

    def events(self, fields: Json) -> Events:
        with self._call("/generate", fields | {"stream": True}) as response:
            if response.status != 200:
                raise self._refusal(response.status, _object(response.read(2**16)))
            for line in response:
                event = _object(line[5:]) if line.startswith(b"data:") else {}
                if event.get("event") == "error":
                    raise EngineError(event["message"])
                if event:
                    yield event
                if event.get("event") == "final":
                    return
        raise EngineUnavailable(f"{self._url} hung up before the answer was complete")

    @contextmanager
    def _call(self, path: str, body: Json | None = None) -> Iterator[HTTPResponse]:
        try:
            request = urllib.request.Request(
                self._url + path,
                json.dumps(body).encode() if body else None,
                {"Content-Type": "application/json"},
            )
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
            try:
                response = urllib.request.urlopen(request, timeout=_SILENCE_SECONDS)
            except HTTPError as refusal:
                response = refusal
            with response:
                yield response
        except InvalidRequest:  # the server's refusal, which is a ValueError too
            raise
        except (OSError, HTTPException, ValueError) as error:
            raise EngineUnavailable(
                f"no answer from {self._url} ({getattr(error, 'reason', error)}). "
                "Check --url, and that `unmask serve` runs there"
            ) from None

    def _refusal(self, status: int | None, body: Json) -> EngineError:
        error = body.get("error")
        if status == 401:
            return InvalidRequest("the server wants its API key. Set UNMASK_API_KEY or --api-key")
        if not isinstance(error, dict) or "message" not in error:
            return EngineError(f"{self._url} answers with HTTP {status}, and not as unmask does")
        kind = InvalidRequest if status == 400 else EngineError
        return kind(str(error["message"]), error.get("param"), error.get("code"))


Client = Local | Remote


@contextmanager
def connect(options: ClientOptions, engine_options: EngineOptions) -> Iterator[Client]:
    """Give the client that the options ask for, once its model is serving."""
    if not options.url:
        with own_engine(engine_options) as engine:
            yield Local(engine)
        return
    plain = vars(EngineOptions())
    if names := [name for name, value in vars(engine_options).items() if value != plain[name]]:
        flags = ", ".join(f"--{name}".replace("_", "-") for name in names)
        note(f"with --url the server's own settings apply, and not {flags}")
    remote = Remote(options.url, options.api_key)
    if (report := remote.health())["status"] in ("loading", "restarting"):
        note(f"waiting for the server, which is {report['status']}")
    wait_for_model(remote.health)
    yield remote


def opening(options: ClientOptions) -> list[Json]:
    return [{"role": "system", "content": options.system}] if options.system else []


def _object(data: bytes) -> Json:
    try:
        value = json.loads(data)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
