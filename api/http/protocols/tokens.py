"""Request models for `/tokenize` and `/detokenize`, which follow vLLM's API."""

from __future__ import annotations

from typing import Annotated, Any

from api.http.protocols.adapter import ModelField, from_table
from api.http.protocols.spellings import require_neutral
from api.http.protocols.validation import Json, checked
from engine import SamplingParams
from engine.params.kinds import BOOLEAN, TEXT, list_of
from engine.params.prompts import TOKEN_ID

_CHAT_FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)
_ChatFields: Any = from_table("TokenizedChat", ModelField, _CHAT_FIELDS)


class TokenizeRequest(_ChatFields):
    """A prompt is tokenized as it is, and messages with the chat template."""

    prompt: Annotated[str | None, checked(TEXT)] = None
    add_special_tokens: Annotated[bool, checked(BOOLEAN)] = True
    return_token_strs: Annotated[bool, checked(BOOLEAN)] = False

    @classmethod
    def normalize(cls, fields: Json) -> Json:
        require_neutral(fields, "chat_template")
        if "messages" in fields:  # the chat template adds the special tokens
            require_neutral(fields, "add_special_tokens", False)
        return fields

    def params(self) -> SamplingParams:
        chat = {name: getattr(self, name) for name in _CHAT_FIELDS}
        return SamplingParams(prompt=self.prompt, raw=self.prompt is not None, **chat)


class DetokenizeRequest(ModelField):
    """Special tokens are spelled out."""

    tokens: Annotated[tuple[int, ...], checked(list_of(TOKEN_ID, most=2**20))]
