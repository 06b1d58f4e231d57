"""Decode an image from a request into the pixels that the model reads.

Only data in the request is read. No URL is fetched, and no path is opened.
"""

from __future__ import annotations

import base64
import hashlib
import math
import re
import threading
from collections import OrderedDict

from engine.errors import UnreadableImage
from engine.messages import Picture, VisionInfo

MAX_IMAGE_BYTES = 32 * 2**20
_CACHED_PICTURES = 32
_DATA_URL = re.compile(r"\s*data:[^,]{0,200},", re.IGNORECASE)
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]*:", re.IGNORECASE)


class PictureReader:
    """Keeps the most recent pictures, since a client sends its whole history with each turn."""

    def __init__(self, vision: VisionInfo) -> None:
        self.vision = vision
        self._recent: OrderedDict[bytes, Picture] = OrderedDict()  # by the hash of their data
        self._lock = threading.Lock()  # a photo takes hundreds of megabytes while it is decoded

    def read(self, source: str) -> Picture:
        data = _data_of(source)
        key = hashlib.sha256(data).digest()
        with self._lock:
            picture = self._recent.pop(key, None) or self._decode(data)
            self._recent[key] = picture
            if len(self._recent) > _CACHED_PICTURES:
                self._recent.popitem(last=False)
        return picture

    def _decode(self, data: bytes) -> Picture:
        from engine.text import image_files  # so that a server with no images never imports Pillow

        image = image_files.decoded(data)
        side = self.vision.side
        across, down = _size_in_tokens(*image.size, side, self.vision.max_tokens)
        size = across * side, down * side
        pixels = image.resize(size, image_files.RESAMPLING).tobytes()
        digest = hashlib.sha256(repr(size).encode() + pixels).digest()
        return Picture(size, pixels, int.from_bytes(digest), tokens=across * down)


def _size_in_tokens(width: int, height: int, side: int, max_tokens: int) -> tuple[int, int]:
    """Return the largest grid of tokens with the image's shape, as Gemma's processor rounds it.

    The processor itself imports torch. Resizing here keeps a photo's pixels out of the worker.
    """
    scale = math.sqrt(max_tokens * side**2 / (width * height))
    across = math.floor(scale * width / side)
    down = math.floor(scale * height / side)
    if not down:
        return min(width // height, max_tokens), 1
    if not across:
        return 1, min(height // width, max_tokens)
    return across, down


def _data_of(source: str) -> bytes:
    header = _DATA_URL.match(source)
    if not header and _URL.match(source):
        raise UnreadableImage("is a URL, and this server fetches none. Send its data in base64")
    start = header.end() if header else 0
    if len(source) - start > 4 * math.ceil(MAX_IMAGE_BYTES / 3):
        raise UnreadableImage(f"is larger than {MAX_IMAGE_BYTES} bytes")
    try:
        # The extra padding is for clients that leave it out.
        return base64.urlsafe_b64decode(source[start:] + "==")
    except ValueError:
        raise UnreadableImage("is not data in base64") from None
