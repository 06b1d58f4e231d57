"""With `--url`, a server takes the engine's place behind the feeder."""

from __future__ import annotations

import dataclasses
import threading
import time
from contextlib import closing

from api.cli.batch.rows import Json
from api.cli.client import Remote
from api.cli.options import given
from engine import EngineError, EngineUnavailable, QueueFull, Reply, Request, SamplingParams
from engine.frontend.status import STARTING, unavailable
from engine.params.fields import DECODING_FIELDS
from engine.params.resolution import overlay

_PAUSE_SECONDS = 0.5
_REPLY_FIELDS = [field.name for field in dataclasses.fields(Reply)]


class RemoteEngine:
    batch_limit = 32  # which leaves most of a default queue to the server's other clients

    def __init__(self, remote: Remote, defaults: Json) -> None:
        self._remote, health = remote, remote.health()
        self._served = _settings(health)
        self.settings = self._served | {"defaults": defaults}
        # As in --default-params, one that the model has no use for is passed over.
        self._defaults = {name: defaults[name] for name in defaults if name in health["defaults"]}

    def wait_until_ready(self) -> None:
        while (health := self._remote.health())["status"] in STARTING:
            time.sleep(_PAUSE_SECONDS)
        if health["status"] != "ok":
            raise unavailable(health["status"], str(health.get("error")))
        if _settings(health) != self._served:
            raise EngineUnavailable("the server now has another model, or other defaults")

    def submit_request(self, request_id: None, params: SamplingParams) -> Request[Reply]:
        fields = overlay(self._defaults, given(params)) | {"stream_mode": "block_append"}
        return _RemoteRequest(self._remote, fields)


class _RemoteRequest(Request[Reply]):
    def __init__(self, remote: Remote, fields: Json) -> None:
        super().__init__("", 0, lambda _: None)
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
                time.sleep(_PAUSE_SECONDS)
            except EngineError as error:
                self.end(EngineUnavailable(str(error)) if error.code == "unauthorized" else error)
            except Exception as error:  # an answer that is not ours
                self.end(EngineUnavailable(f"the server's answer cannot be read: {error}"))


def _settings(health: Json) -> Json:
    """A default is left out while it is the table's own, so that a new field changes nothing."""
    usual: Json = {name: (None, [], field["fallback"]) for name, field in DECODING_FIELDS.items()}
    own = {
        name: each for name, each in health["defaults"].items() if each not in usual.get(name, ())
    }
    served = {name: health.get(name) for name in ("model", "fingerprint", "attention", "dtype")}
    return served | {"server_defaults": own}
