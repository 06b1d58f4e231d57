"""Inception's routes for editors: `/v1/fim/completions` and `/v1/edit/completions`."""

from __future__ import annotations

import re
from typing import Annotated, Any, ClassVar, NamedTuple

from api.http.protocols.adapter import GenerationRequest
from api.http.protocols.openai_replies import ChatCompletion
from api.http.protocols.openai_requests import Choices, CompletionRequest
from api.http.protocols.spellings import TranslatedFields, require_neutral
from api.http.protocols.validation import Json, checked
from engine import InvalidRequest, SamplingParams
from engine.frontend.requests.replies import Append
from engine.params.conversation import MESSAGES
from engine.params.kinds import TEXT

_CURSOR = "<|cursor|>"
_REGION = "code_to_edit"


class FimRequest(CompletionRequest):
    """As a completion request, but always a fill."""

    suffix: Annotated[str, checked(TEXT)] = ""
    default_fill_tokens: ClassVar[int | None] = None


class Region(NamedTuple):
    """The editable region's text on each side of the cursor."""

    before: str
    after: str


class EditRequest(Choices, GenerationRequest):
    """One message with tagged parts. The region to edit gets a fill at its cursor."""

    messages: Annotated[tuple[Json, ...], checked(MESSAGES)]

    @classmethod
    def translate(cls, body: TranslatedFields) -> None:
        for name in ("stream", "logprobs"):
            require_neutral(body.fields, name, False)
        for name in ("tools", "response_format"):
            require_neutral(body.fields, name)

    @property
    def text(self) -> str:
        if len(self.messages) > 1 or not isinstance(self.messages[0]["content"], str):
            raise InvalidRequest("messages must be one message of text", "messages")
        return self.messages[0]["content"]

    @property
    def region(self) -> Region:
        before, has_cursor, after = _split(self.text, _REGION)[1].partition(_CURSOR)
        if not has_cursor:
            problem = f"messages needs a {_CURSOR} between <|{_REGION}|> and <|/{_REGION}|>"
            raise InvalidRequest(problem, "messages")
        return Region(before, after)

    def choices(self) -> list[SamplingParams]:
        region = self.region
        file = re.sub(r"\Acurrent_file_path:.*\n", "", _split(self.text, "current_file_content")[1])
        above, inside, below = _split(file, _REGION)
        if not inside:  # the region stands apart from the file, so look for its text there
            text = region.before + _CURSOR + region.after
            above, is_found, below = file.partition(text)
            if not is_found and any(region):
                above, is_found, below = file.partition(region.before + region.after)
            above = above if is_found else ""
        fill = {
            "prompt": above + region.before,
            "suffix": region.after + below,
            "input_extra": self._other_files(),
        }
        return self.repeated(self.engine_fields(), [fill])

    def _other_files(self) -> list[Json]:
        files = []
        tag = "recently_viewed_code_snippet"
        opener = f"<|{tag}|>"
        for rest in self.text.split(opener)[1:]:
            snippet = _split(opener + rest, tag)[1]
            named = re.match(r"code_snippet_file_path: (.*?)\r?\n", snippet)
            name, start = (named[1], named.end()) if named else ("", 0)
            if snippet:
                files.append({"filename": name, "text": snippet[start:]})
        if (history := _split(self.text, "edit_diff_history")[1]).strip():
            files.append({"filename": "recent edits", "text": history})
        return files


def _split(text: str, tag: str) -> tuple[str, str, str]:
    """Return the text before, inside and after the first part with that tag."""
    before, _, rest = text.partition(f"<|{tag}|>")
    inside, is_closed, after = rest.partition(f"<|/{tag}|>")
    if not is_closed:
        return text, "", ""
    return before, re.sub(r"\A\r?\n|\r?\n\Z", "", inside), after


class EditCompletion(ChatCompletion):
    """The reply is the whole region, in a code fence."""

    id_prefix = "cmpl-"
    response_object = "edit.completion"

    def __init__(self, request: Any, model: str) -> None:
        super().__init__(request, model)
        self._region = request.region

    def _content(self, index: int, append: Append, is_first: bool) -> Json:
        before, after = self._region
        return {
            "message": {"role": "assistant", "content": f"```\n{before}{append.text}{after}\n```"}
        }
