"""Choose which of a conversation's images the model sees, and find their places in the prompt."""

from __future__ import annotations

import math
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import InvalidRequest, UnreadableImage
from engine.messages import Picture, PlacedPicture
from engine.params.content import (
    MAX_IMAGES,
    images_in,
    is_new_image,
    placeholder,
    with_images_replaced,
)
from engine.text.pictures import PictureReader

Json = Mapping[str, Any]

# Old images are dropped in groups, since each drop changes the prompt and loses its cached prefix.
_DROPPED_AT_ONCE = 4


class Gallery:
    """One request's images. While messages are rearranged, each image is a mark in their text."""

    def __init__(self, messages: Sequence[Json], reader: PictureReader) -> None:
        self._messages = messages
        self._reader = reader
        self._images = images_in(messages)
        self._roles = [message["role"] for message in messages for _ in images_in([message])]
        self._old = sum(not is_new_image(image) for image in self._images)  # these come first
        if (count := len(self._images) - self._old) > MAX_IMAGES:
            problem = f"the last message has {count} images, but the limit is {MAX_IMAGES}"
            raise InvalidRequest(problem, "messages")
        self._dropped = 0
        self._hidden_roles: list[str] = []  # whose old images the template cannot show
        self.drop_oldest(len(self._images) - MAX_IMAGES)
        self._secret = secrets.token_hex(16)
        self._pictures: dict[int, Picture] = {}
        self._shown: list[Picture] = []  # in the order in which the template gets them

    def drop_oldest(self, count: int) -> bool:
        """Turn that many more of the history's images into placeholders. Say if any was left."""
        before = self._dropped
        rounded = math.ceil(max(0, count) / _DROPPED_AT_ONCE) * _DROPPED_AT_ONCE
        self._dropped = min(before + rounded, self._old)
        return self._dropped > before

    def hide_more(self) -> None:
        """Give up on the images that the template may have left out: first those of tools."""
        remaining = [role for role in ("tool", "user") if role not in self._hidden_roles]
        if not remaining:
            problem = "messages has an image, but the model's chat template does not show it"
            raise InvalidRequest(problem, "messages", "unsupported_value")
        self._hidden_roles.append(remaining[0])

    def marked_messages(self) -> list[Json]:
        return with_images_replaced(self._messages, self._mark)

    def with_parts(self, messages: Sequence[Json]) -> list[Json]:
        """Turn the marks into the image parts that a chat template expects."""
        self._shown = []
        return [{**message, "content": self._parts(message["content"])} for message in messages]

    def are_all_shown(self, ids: Sequence[int]) -> bool:
        return ids.count(self._reader.vision.placeholder) == len(self._shown)

    def place(self, ids: Sequence[int]) -> tuple[tuple[int, ...], tuple[PlacedPicture, ...]]:
        """Expand the token that the template wrote for each image to all of the image's tokens."""
        vision = self._reader.vision
        pictures = iter(self._shown)
        expanded: list[int] = []
        placed = []
        for token in ids:
            if token != vision.placeholder:
                expanded.append(token)
                continue
            picture = next(pictures)
            start = len(expanded) + 1
            placed.append(PlacedPicture(range(start, start + picture.tokens), picture))
            expanded += [vision.opener, *[token] * picture.tokens, vision.closer]
        return tuple(expanded), tuple(placed)

    def _mark(self, number: int, image: Json) -> str:
        if number < self._dropped:
            return placeholder("image", "the conversation has too many")
        if self._roles[number] in self._hidden_roles and not is_new_image(image):
            return placeholder("image", "the chat template cannot show it")
        try:
            self._pictures[number] = self._reader.read(image["image_url"]["url"])
        except UnreadableImage as error:
            if not is_new_image(image):  # a client cannot edit its history
                return placeholder("image", f"it {error}")
            problem = f"image {number - self._old + 1} of the last message {error}"
            raise InvalidRequest(problem, "messages", "invalid_image") from error
        return f"<{self._secret} {number}>"

    def _parts(self, text: str) -> str | list[Json]:
        first, *rest = re.split(rf"\n?<{self._secret} (\d+)>\n?", text)
        if not rest:
            return text
        parts: list[Json] = [{"type": "text", "text": first}]
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            self._shown.append(self._pictures[int(number)])
            parts += [{"type": "image"}, {"type": "text", "text": after}]
        return parts
