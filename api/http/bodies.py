"""Reads a request's body as JSON, regardless of its Content-Type."""

from __future__ import annotations

import json
import math
import re
import threading
from contextlib import nullcontext
from tempfile import SpooledTemporaryFile
from typing import Any

from flask import request
from werkzeug.exceptions import RequestEntityTooLarge

from engine import InvalidRequest
from engine.params.kinds import reject_conflicting_keys, show

MAX_BODY_BYTES = 4 * 2**20  # not counting the data of images and other attachments
MAX_BYTES_WITH_IMAGES = 128 * 2**20
# How an attachment begins in base64, plain or URL-safe. JSON may escape a slash. Formats that we
# cannot read count too, since a client replays them in its history.
_SIGNATURES = {
    "a data URL": rb"data:[a-z]+\\?/",
    "PNG": rb"iVBORw0KGg",
    "JPEG": rb"\\?/9j\\?/|_9j_",
    "GIF": rb"R0lGOD",
    "WebP and WAV": rb"UklGR",
    "BMP": rb"Qk[0-3]",
    "TIFF": rb"SUkqA|TU0AK",
    "HEIC and AVIF": rb"AAAA\wGZ0eX",
    "PDF": rb"JVBERi0",
}
_IMAGE_START = re.compile(rb'[",](?:%b)' % b"|".join(_SIGNATURES.values()))
_BYTES_PER_IMAGE = 256  # each image counts as this much text, which bounds their number
_SMALL_BYTES = 2**16
_LARGE_BYTES = 2**18
_MAX_DIGITS = 4000
# Parsing and tokenizing a large body takes many times its size in memory and holds the GIL, so
# only a few are processed at once.
_LARGE_BODY_SLOTS = threading.Semaphore(2)


def read_object() -> dict[str, Any]:
    raw = _read()
    try:
        body = json.loads(raw, object_pairs_hook=reject_conflicting_keys, parse_int=_parse_int)
    except RecursionError:
        raise _invalid("is nested too deeply") from None
    except InvalidRequest:
        raise
    except UnicodeDecodeError as error:
        raise _invalid(f"is not UTF-8, at byte {error.start}") from None
    except ValueError as error:
        raise _invalid(f"is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise _invalid(f'must be an object like {{"prompt": "Hello"}}, not {show(body)}')
    return body


def release_slot(_: object = None) -> None:
    """Release this request's large-body slot, if any, once it is admitted or answered."""
    if request.environ.pop("unmask.has_large_body_slot", False):
        _LARGE_BODY_SLOTS.release()


def _read() -> bytes:
    """Read the body, spooling it to disk as it arrives. A large body then waits for a slot."""
    too_large = RequestEntityTooLarge(
        f"the body is larger than {MAX_BODY_BYTES} bytes apart from its images, or than "
        f"{MAX_BYTES_WITH_IMAGES} with them"
    )
    if (request.content_length or 0) > MAX_BYTES_WITH_IMAGES:
        raise too_large
    with SpooledTemporaryFile(_SMALL_BYTES) as file:
        with request.environ.get("unmask.awaiting_body", nullcontext)():
            while chunk := _read_chunk():
                file.write(chunk)
                if file.tell() > MAX_BYTES_WITH_IMAGES:  # a chunked body declares no length
                    raise too_large
        if file.tell() < (request.content_length or 0):
            raise _invalid("did not arrive whole")
        if file.tell() > _LARGE_BYTES:
            request.environ["unmask.has_large_body_slot"] = _LARGE_BODY_SLOTS.acquire()
        file.seek(0)
        body = file.read()
    if len(body) > MAX_BODY_BYTES and not _is_small_without_images(body):
        raise too_large
    return body


def _is_small_without_images(body: bytes) -> bool:
    """Stop at the limit, so that a large body of text is not searched to its end."""
    position = 0
    allowance = MAX_BODY_BYTES
    while found := _IMAGE_START.search(body, position, position + allowance):
        allowance -= found.start() - position + _BYTES_PER_IMAGE
        position = body.find(b'"', found.end())
        if position < 0 or allowance < 0:
            return False
    return len(body) - position <= allowance


def _read_chunk() -> bytes:
    try:
        return request.stream.read(_SMALL_BYTES)
    except OSError as error:
        raise _invalid("did not arrive whole") from error


def _parse_int(digits: str) -> float:
    """Python refuses to parse a huge integer. Return infinity, so its field rejects it by name."""
    return int(digits) if len(digits) <= _MAX_DIGITS else math.inf


def _invalid(problem: str) -> InvalidRequest:
    return InvalidRequest(f"the body {problem}", code="invalid_json")
