"""Validate a message's content. It becomes a string or, if it has images, a list of parts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from engine.errors import InvalidRequest
from engine.params.kinds import TEXT, array_of, entries, list_of, object_of, refuse

Json = dict[str, Any]
Content = str | list[Json]

MAX_IMAGES = 16  # that the model sees in one request
IMAGES = list_of(TEXT, most=1024)
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_IMAGE_PARTS = ("image_url", "input_image", "image", "computer_screenshot")
_ONLY_TEXT = "this model reads only text"

_TEXT_PART = object_of(type={"const": "text"}, text=TEXT.schema)
_IMAGE_PART = object_of(type={"const": "image_url"}, image_url=object_of(url=TEXT.schema))
CONTENT_SCHEMA = {"anyOf": [TEXT.schema, array_of({"anyOf": [_TEXT_PART, _IMAGE_PART]})]}


def newest_turn(messages: Iterable[Mapping[str, Any]]) -> int:
    """Return the index of the last message that is not a system message or a final prefill.

    An earlier user message is history even if it has no answer. A client keeps a message that we
    refused, so refusing it again would end the session.
    """
    roles = [message.get("role") for message in messages]
    if roles[-1:] == ["assistant"]:
        roles.pop()
    while roles and roles[-1] in ("system", "developer"):
        roles.pop()
    return max(0, len(roles) - 1)


def history_text(name: str, value: Any) -> str:
    """Validate text from the history, replacing any lone surrogates.

    Clients truncate long tool results, which can split a character.
    """
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return TEXT.check(name, value)


def text_of(name: str, content: Any, is_new: bool = False) -> str:
    """Return the text of a string or a list of parts. Other parts are an error if `is_new`."""
    if isinstance(content, list):
        parts = entries(name, content, "text part")
        return "\n".join(_part_text(path, part, is_new) for path, part in parts)
    return TEXT.check(name, content) if is_new else history_text(name, content)


def content_of(name: str, role: str, content: Any, is_new: bool = False) -> Content:
    """Like `text_of`, but keep the images of a user's message or a tool's result."""
    if not isinstance(content, list):
        return text_of(name, content, is_new)
    parts = entries(name, content, "part")
    return joined(part_content(path, role, part, is_new) for path, part in parts)


def part_content(name: str, role: str, part: Json, is_new: bool = False) -> Content:
    if part.get("type") not in _IMAGE_PARTS or role not in ("user", "tool"):
        return _part_text(name, part, is_new)
    return [image_part(_source_of(part), is_new and not part.get("is_history"))]


def image_part(source: str, is_new: bool) -> Json:
    """An image of the history is marked, since it must never make a request fail."""
    part: Json = {"type": "image_url", "image_url": {"url": source}}
    return part if is_new else part | {"is_history": True}


def images_before(content: Content, sources: Sequence[str], is_new: bool = True) -> Content:
    """Return the content of a message whose images are listed apart from its text."""
    return joined([[image_part(source, is_new) for source in sources], content])


def is_new_image(image: Mapping[str, Any]) -> bool:
    return not image.get("is_history")


def _source_of(part: Json) -> str:
    """Return an image's data or URL, from wherever its protocol puts it."""
    holder = part.get("image_url") or part.get("source") or part.get("image") or part
    if isinstance(holder, dict):
        holder = holder.get("url") or holder.get("data")
    return holder if isinstance(holder, str) else ""


def _part_text(name: str, part: Json, is_new: bool) -> str:
    kind = part.get("type")
    if kind in _TEXT_PARTS:
        key = "refusal" if kind == "refusal" else "text"
        return (TEXT.check if is_new else history_text)(f"{name}.{key}", part.get(key))
    if is_new or not isinstance(kind, str):
        refuse(f"{name}.type", '"text", or in a user\'s message an image', kind)
    return placeholder(kind)


def placeholder(kind: str, reason: str = _ONLY_TEXT) -> str:
    """Return the text that replaces content of the history that the model is not shown."""
    noun = "image" if "image" in kind else history_text("type", kind[:40])
    return f"[{noun}: left out, since {reason}]"


def joined(contents: Iterable[Content]) -> Content:
    """Concatenate contents, with a line break between two texts."""
    pieces = [piece for content in contents for piece in _pieces(content)]
    parts: list[Json] = []
    for is_text, group in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        run = list(group)
        parts += [{"type": "text", "text": "\n".join(run)}] if is_text else run
    if all(part["type"] == "text" for part in parts):
        return parts[0]["text"] if parts else ""
    return parts


def _pieces(content: Content) -> list[Any]:
    """Return each text as a string, and each image as its part."""
    if isinstance(content, str):
        return [content]
    return [part["text"] if part["type"] == "text" else part for part in content]


def images_in(messages: Sequence[Mapping[str, Any]]) -> list[Json]:
    lists = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part for parts in lists for part in parts if part["type"] != "text"]


def with_images_replaced(
    messages: Sequence[Mapping[str, Any]], text_for: Callable[[int, Json], str]
) -> list[Mapping[str, Any]]:
    """Return messages of text alone. `text_for` gets each image's number and its part."""
    numbers = itertools.count()

    def as_text(piece: Any) -> str:
        return piece if isinstance(piece, str) else text_for(next(numbers), piece)

    return [
        {**message, "content": "\n".join(map(as_text, _pieces(message["content"])))}
        for message in messages
    ]


def without_images(
    messages: Sequence[Mapping[str, Any]], field: str, reason: str
) -> Sequence[Mapping[str, Any]]:
    """Prepare messages for a model that cannot see. `reason` says why it cannot."""
    if not (images := images_in(messages)):
        return messages
    if any(map(is_new_image, images)):
        problem = f"{field} has an image, but {reason}"
        raise InvalidRequest(problem, field, "unsupported_value")
    return with_images_replaced(messages, lambda *_: placeholder("image"))
