"""A row of the batch's input becomes a task, which holds the engine requests for that row."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any

from engine import InvalidRequest, Reply, SamplingParams
from engine.params.fields import check_fields
from engine.params.kinds import OBJECT, refuse

Json = dict[str, Any]

LABELS = ("custom_id", "id")  # the user's name for a row, which goes to the output


@dataclass(frozen=True)
class Row:
    line: int  # where it begins
    fields: Json = field(default_factory=dict)
    error: InvalidRequest | None = None  # why it could not be read

    @property
    def label(self) -> str | int | None:
        label = next((self.fields[name] for name in LABELS if name in self.fields), None)
        return label if isinstance(label, str | int) else None

    @property
    def digest(self) -> str:
        """The digest is part of the output's format, so every release must compute the same."""
        return hashlib.sha256(json.dumps(self.fields, sort_keys=True).encode()).hexdigest()[:16]


class Task:
    """A task holds one request for each choice of a row. A bad row raises `InvalidRequest`."""

    def __init__(self, row: Row, number: int, base_seed: int) -> None:
        if row.error:
            raise row.error
        fields = {name: value for name, value in row.fields.items() if name not in LABELS}
        self._openai = None
        if "body" in fields:  # a line of an OpenAI batch file, the only kind that needs pydantic
            from api.http.protocols.openai_requests import ChatRequest, CompletionRequest

            body = OBJECT.check("body", fields["body"])
            model = ChatRequest if _is_chat(fields.get("url"), body) else CompletionRequest
            self._openai = model.parse(_seeded(body, number, base_seed))
            choices, name = self._openai.choices(), self._openai.request_id
        else:
            choices = [SamplingParams(**check_fields(_seeded(fields, number, base_seed)))]
            name = choices[0].request_id
        self._id = name or f"row-{number}"
        # Two rows may have one id, which two requests under way may not.
        self.choices = [replace(params, stream=False, request_id=None) for params in choices]

    def result(self, replies: list[Reply]) -> Json:
        answers = [
            vars(reply) | {"id": self._id, "text": self._text(index, reply)}
            for index, reply in enumerate(replies)
        ]
        return answers[0] | ({"choices": answers} if answers[1:] else {})

    def _text(self, index: int, reply: Reply) -> str:
        echoed = self._openai.echoed(index) if self._openai else ""
        return echoed + (reply.fills[0] if self._openai and reply.fills else reply.text)


def _seeded(fields: Json, number: int, base_seed: int) -> Json:
    """Add a seed that is the same in every run, and differs between rows with one prompt."""
    if fields.get("seed") is not None:
        return fields
    digest = hashlib.sha256(f"{base_seed}:{number}".encode()).digest()
    return fields | {"seed": int.from_bytes(digest[:4], "big")}


def _is_chat(url: Any, body: Json) -> bool:
    if url is None:
        return "messages" in body
    path = str(url).rstrip("/")
    if not path.endswith("/completions"):
        refuse("url", "/v1/chat/completions or /v1/completions", url)
    return path.endswith("/chat/completions")
