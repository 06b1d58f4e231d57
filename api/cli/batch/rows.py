"""The batch's input rows, and the tasks that turn each row into engine requests."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, time
from typing import Any, NamedTuple

from engine import InvalidRequest, Reply, SamplingParams
from engine.params.fields import check_fields, is_chat
from engine.params.kinds import OBJECT, refuse

Json = dict[str, Any]
Key = tuple[str, int]  # a column's heading, and how many earlier columns have that heading

LABELS = ("custom_id", "id")  # columns with the user's id for a row, copied to the output


class Cell(NamedTuple):
    text: str  # used for request fields, labels and the row's digest
    value: Any  # the typed value, used for the export
    style: str = "General"  # a workbook's number format
    fault: str = ""  # why the cell cannot be used in a prompt
    shown: str | None = None  # used in prompts, if the number format changes how it looks

    @property
    def unstripped(self) -> str:
        return self.value if isinstance(self.value, str) else self.text

    @classmethod
    def of(cls, value: Any) -> Cell:
        match value:
            case None:
                return cls("", None)
            case float() if math.isnan(value):
                return cls("", None)
            case float():
                return cls(str(int(value)) if value % 1 == 0 else f"{value:.15g}", value)
            case datetime() if value.time() == time() and not value.tzinfo:
                return cls(str(value.date()), value)
            case bytes() if not is_undecoded(text := value.decode(errors="surrogateescape")):
                return cls.of(text)
            case bytes():
                return cls("", f"{len(value)} bytes", fault="is not text")
            case bool():
                return cls(json.dumps(value), value)
            case list() | dict():
                return cls.of(json.dumps(value, ensure_ascii=False, default=str))
        return cls(str(value).strip(), value)


class Row(NamedTuple):
    line: int  # the row's first line in the input
    fields: Json
    error: InvalidRequest | None = None  # why it could not be read
    cells: Mapping[Key, Cell] = {}  # all of its columns
    shown_prompt: str | None = None  # the prompt with the cells' number formats applied

    @property
    def label(self) -> str | int | None:
        label = next((self.fields[name] for name in LABELS if name in self.fields), None)
        return label if isinstance(label, str | int) else None

    @property
    def digest(self) -> str:
        """A hash of the fields. It is part of the output format, so it must never change."""
        return hashlib.sha256(json.dumps(self.fields, sort_keys=True).encode()).hexdigest()[:16]


def keyed(headings: Sequence[str]) -> list[Key]:
    return [(heading, headings[:n].count(heading)) for n, heading in enumerate(headings)]


def is_undecoded(value: Any) -> bool:
    """Return whether `value` has surrogates, as `surrogateescape` leaves for undecodable bytes."""
    return bool(re.search("[\udc80-\udcff]", json.dumps(value, ensure_ascii=False)))


class RowDefaults(NamedTuple):
    """Defaults from the command line, for every row that does not set its own."""

    seed: int = 0  # each row's seed is derived from this
    system: str | None = None
    json_schema: Json | None = None

    def apply(self, params: SamplingParams) -> SamplingParams:
        if self.system and not is_chat(params) and params.prompt:
            raise InvalidRequest("--system needs a chat, and this prompt has no template", "raw")
        if self.system and is_chat(params):
            messages = params.messages or [{"role": "user", "content": params.prompt}]
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": self.system}, *messages]
            params = replace(params, prompt=None, messages=messages)
        if self.json_schema is not None and not params.constraint_field:
            show_schema = is_chat(params) and params.show_schema is not False
            params = replace(params, json_schema=self.json_schema, show_schema=show_schema)
        return params


class Task:
    """The engine requests for a row, one per choice. An invalid row raises `InvalidRequest`."""

    def __init__(self, row: Row, number: int, common: RowDefaults) -> None:
        if row.error:
            raise row.error
        fields = {name: value for name, value in row.fields.items() if name not in LABELS}
        if row.shown_prompt is not None:
            fields["prompt"] = row.shown_prompt
        self._openai: Any = None
        if "body" in fields:  # a line of an OpenAI batch file, the only kind that needs pydantic
            from api.http.protocols.openai_requests import ChatRequest, CompletionRequest

            body = OBJECT.check("body", fields["body"])
            model = ChatRequest if _is_chat_line(fields.get("url"), body) else CompletionRequest
            self._openai = model.read(_seeded(body, number, common.seed))
            choices = self._openai.choices()
            name = self._openai.request_id
        else:
            choices = [SamplingParams(**check_fields(_seeded(fields, number, common.seed)))]
            name = choices[0].request_id
        self._id = name or f"row-{number}"
        self.choices = [_without_id_or_stream(common.apply(params)) for params in choices]

    def result(self, replies: list[Reply]) -> Json:
        answers = [
            vars(reply) | {"id": self._id, "text": self._text(index, reply)}
            for index, reply in enumerate(replies)
        ]
        if len(answers) > 1:
            return answers[0] | {"choices": answers}
        return answers[0]

    def _text(self, index: int, reply: Reply) -> str:
        request = self._openai
        echoed = request.prompt[index // request.n] if getattr(request, "echo", False) else ""
        return echoed + reply.text


def _without_id_or_stream(params: SamplingParams) -> SamplingParams:
    """Rows may share an id, but in-flight requests may not. Nothing here reads a stream."""
    if params.request_id is None and not params.stream:
        return params
    return replace(params, stream=False, request_id=None)


def _seeded(fields: Json, number: int, base_seed: int) -> Json:
    """Add a seed that is the same in every run, but differs between rows with the same prompt."""
    if fields.get("seed") is not None:
        return fields
    digest = hashlib.sha256(f"{base_seed}:{number}".encode()).digest()
    return fields | {"seed": int.from_bytes(digest[:4], "big")}


def _is_chat_line(url: Any, body: Json) -> bool:
    if url is None:
        return "messages" in body
    path = str(url).rstrip("/")
    if not path.endswith("/completions"):
        refuse("url", "/v1/chat/completions or /v1/completions", url)
    return path.endswith("/chat/completions")
