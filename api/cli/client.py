"""One client interface for a remote server (`--url`) and for a local engine."""

from __future__ import annotations

import json
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any
from urllib.parse import urlencode

import requests

from api.cli.console import local_engine, note, stderr, wait_for_model
from api.cli.options import ClientOptions
from engine import (
    EngineError,
    EngineUnavailable,
    InvalidRequest,
    LLMEngine,
    QueueFull,
    SamplingParams,
)
from engine.params.options import EngineOptions

Json = dict[str, Any]
Events = Generator[Json, None, None]  # `/generate` events; closing the generator aborts

_TIMEOUT_SECONDS = 60  # a healthy stream sends a keep-alive every few seconds
_ERRORS = {400: InvalidRequest, 404: InvalidRequest, 429: QueueFull, 503: EngineUnavailable}


class Local:
    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine

    def health(self) -> Json:
        return self._engine.health()

    def load(self) -> None:
        wait_for_model(self.health)

    def events(self, fields: Json) -> Events:
        request = self._engine.submit_request(None, SamplingParams(**fields, stream=True))
        try:
            for event in request:
                yield {"event": event.event, **vars(event)}
        finally:
            request.cancel()


class Remote:
    def __init__(self, url: str, api_key: str | None, model: str | None = None) -> None:
        # Accept a URL that ends in /v1, since that is the form people use with OpenAI's clients.
        self._url = url.rstrip("/").removesuffix("/v1")
        self._api_key = api_key
        self._model = {"model": model or ""}  # an empty name means the default

    def health(self) -> Json:
        return self._fetch("model_loaded", "GET", "/health?" + urlencode(self._model))

    def models(self) -> list[Json]:
        return self._fetch("data", "GET", "/models")["data"]

    def load(self) -> None:
        """Wait until the model is in memory. That may take longer than a stream may be silent."""
        report = self.health()
        # A model that failed is tried again only when it is asked for.
        if report["status"] in ("ok", "failed") and not report["model_loaded"]:
            with stderr.status("loading the model"):
                self._fetch("success", "POST", "/models/load", self._model, timeout=None)
        wait_for_model(self.health)

    def _fetch(
        self,
        key: str,
        method: str,
        path: str,
        body: Json | None = None,
        timeout: float | None = _TIMEOUT_SECONDS,
    ) -> Json:
        """Return a reply, which must have this `key`."""
        with self._call(method, path, body, timeout) as response:
            if key not in (reply := _short_body(response)):
                raise self._error_for(response.status_code, reply)
        return reply

    def events(self, fields: Json) -> Events:
        with self._call("POST", "/generate", fields | self._model | {"stream": True}) as response:
            if response.status_code != 200:
                raise self._error_for(response.status_code, _short_body(response))
            for line in response.iter_lines(chunk_size=None):
                event = _parse_object(line[5:]) if line.startswith(b"data:") else {}
                if event.get("event") == "error":
                    is_lost = event.get("code") in ("worker_lost", EngineUnavailable.code)
                    raise _error(EngineUnavailable if is_lost else EngineError, event)
                if event:
                    yield event
                if event.get("event") == "final":
                    return
        raise EngineUnavailable(f"{self._url} hung up before the answer was complete")

    @contextmanager
    def _call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        timeout: float | None = _TIMEOUT_SECONDS,
    ) -> Iterator[requests.Response]:
        try:
            with requests.request(
                method,
                self._url + path,
                json=body,
                auth=self._authorize,
                stream=True,
                timeout=timeout,
            ) as response:
                yield response
        except requests.RequestException as error:
            cause: BaseException = error
            while deeper := cause.__cause__ or cause.__context__:
                cause = deeper
            raise EngineUnavailable(
                f"no answer from {self._url} ({cause}). "
                "Check --url, and that `unmask serve` runs there"
            ) from None

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._api_key:
            request.headers["Authorization"] = f"Bearer {self._api_key}"
        return request

    def _error_for(self, status: int, body: Json) -> EngineError:
        error = body.get("error")
        if status == 401:
            advice = "the server wants its API key. Set UNMASK_API_KEY or --api-key"
            return InvalidRequest(advice, code="unauthorized")
        if not isinstance(error, dict) or "message" not in error:
            kind = EngineUnavailable if status >= 500 else EngineError
            return kind(f"{self._url} answers with HTTP {status}, and not as unmask does")
        return _error(_ERRORS.get(status, EngineError), error)


Client = Local | Remote


@contextmanager
def connect(options: ClientOptions, engine_options: EngineOptions) -> Iterator[Client]:
    """Yield a remote or a local client, as the options say, once its model is ready."""
    if options.url:
        yield connect_remote(options, engine_options)
        return
    with local_engine(engine_options) as engine:
        yield Local(engine)


def connect_remote(
    options: ClientOptions, engine_options: EngineOptions, sent: Collection[str] = ()
) -> Remote:
    """Wait for the server at `--url`. Warn about engine options that it will not get.

    `sent` names the engine options that the caller does forward.
    """
    remote = Remote(options.url or "", options.api_key, engine_options.model)
    report = remote.health()
    if report["model"] == engine_options.model:
        sent = [*sent, "model"]
    defaults = vars(type(engine_options)())
    changed = [name for name, value in vars(engine_options).items() if value != defaults[name]]
    if flags := ", ".join(f"--{name}".replace("_", "-") for name in changed if name not in sent):
        note(f"with --url the server's own settings apply, and not {flags}")
    if report["status"] in ("loading", "restarting"):
        note(f"waiting for the server, which is {report['status']}")
    remote.load()
    return remote


def initial_messages(options: ClientOptions) -> list[Json]:
    return [{"role": "system", "content": options.system}] if options.system else []


def _error(kind: type[EngineError], body: Json) -> EngineError:
    return kind(str(body["message"]), body.get("param"), body.get("code"))


def _short_body(response: requests.Response) -> Json:
    """Read at most 64 KiB, since `--url` may point at something with an endless response."""
    return _parse_object(b"".join(islice(response.iter_content(2**10), 2**6)))


def _parse_object(data: bytes) -> Json:
    try:
        value = json.loads(data)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
