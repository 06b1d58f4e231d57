"""With `--url`, a remote server stands in for the engine that the feeder submits to."""

from __future__ import annotations

import dataclasses
import threading
import time
from contextlib import closing

from api.cli.batch.rows import Json
from api.cli.client import Remote
from api.cli.options import explicit_fields
from engine import EngineError, EngineUnavailable, QueueFull, Reply, Request, SamplingParams
from engine.frontend.status import STARTING, unavailable
from engine.params.fields import DECODING_FIELDS
from engine.params.resolution import overlay

_RETRY_SECONDS = 0.5
_REPLY_FIELDS = [field.name for field in dataclasses.fields(Reply)]


class RemoteEngine:
    batch_limit = 32  # leaves most of a default-sized queue for the server's other clients

    def __init__(self, remote: Remote, defaults: Json) -> None:
        self._remote = remote
        health = remote.health()
        self._served = _settings(health)
        self.settings = self._served | {"defaults": defaults}
        # As with --default-params, drop the defaults that this model does not use.
        self._defaults = {name: defaults[name] for name in defaults if name in health["defaults"]}

    def wait_until_ready(self) -> None:
        while (health := self._remote.health())["status"] in STARTING:
            time.sleep(_RETRY_SECONDS)
        if health["status"] != "ok":
            raise unavailable(health["status"], str(health.get("error")))
        if _settings(health) != self._served:
            raise EngineUnavailable("the server now has another model, or other defaults")

    def submit_request(self, request_id: None, params: SamplingParams) -> Request[Reply]:
        fields = overlay(self._defaults, explicit_fields(params)) | {"stream_mode": "block_append"}
        return _RemoteRequest(self._remote, fields)


class _RemoteRequest(Request[Reply]):
    def __init__(self, remote: Remote, fields: Json) -> None:
        super().__init__("", key=0, on_end=lambda _: None)
        threading.Thread(target=self._run, args=(remote, fields), daemon=True).start()

    def cancel(self) -> None:
        self.end(EngineUnavailable("the batch has stopped"))

    def _run(self, remote: Remote, fields: Json) -> None:
        while not self.outcome:
            try:
                with closing(remote.events(fields)) as events:
                    last = next(e for e in events if e["event"] == "final" or self.outcome)
                if last.get("finish_reason") == "abort":
                    raise EngineError("the request was aborted on the server", code="aborted")
                self.end(Reply(**{name: last[name] for name in _REPLY_FIELDS if name in last}))
            except QueueFull:
                time.sleep(_RETRY_SECONDS)
            except EngineError as error:
                self.end(EngineUnavailable(str(error)) if error.code == "unauthorized" else error)
            except Exception as error:  # the response is not in unmask's format
                self.end(EngineUnavailable(f"the server's answer cannot be read: {error}"))


def _settings(health: Json) -> Json:
    """Return the server's settings that affect results.

    Defaults that equal the built-in ones are omitted, so that a release that adds a field can
    still resume an earlier batch.
    """
    built_in: Json = {
        name: (None, [], field["fallback"]) for name, field in DECODING_FIELDS.items()
    }
    changed = {
        name: value
        for name, value in health["defaults"].items()
        if value not in built_in.get(name, ())
    }
    served = {name: health.get(name) for name in ("model", "fingerprint", "attention", "dtype")}
    return served | {"server_defaults": changed}
