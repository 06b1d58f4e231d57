"""Talk to the Hugging Face hub with deadlines and retries, and explain its failures."""

from __future__ import annotations

import errno
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers

from model.errors import LoadError

log = logging.getLogger("unmask.notices")
T = TypeVar("T")

# The seconds to wait before each further try. A download that has begun is given more patience.
PAUSES = (0.5, 1.0)
_DOWNLOAD_PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG, errno.ENOTDIR)


def ask(call: Callable[[], T], pauses: tuple[float, ...] = PAUSES) -> T:
    """Return the result of a short call to the hub's client."""
    remaining = iter(pauses)
    while True:
        try:
            return _within_deadline(call)
        except Exception as error:
            _pause_or_raise(error, remaining)


def _within_deadline(call: Callable[[], T]) -> T:
    """Run the call on a thread that can be abandoned. Some of the client's calls never time out."""
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds := hf.constants.HF_HUB_ETAG_TIMEOUT)
    if not result.done():
        raise TimeoutError(f"the hub did not answer within {seconds} s")
    return result.result()


def stream(url: str, start: int, stop: int, size: int) -> Iterator[bytes]:
    """Yield bytes [start, stop) of a file of `size` bytes. After a failure, resume at that byte."""
    remaining = iter(_DOWNLOAD_PAUSES)
    furthest = start
    while start < stop:
        try:
            for piece in _request_range(url, start, stop, size):
                start += len(piece)
                yield piece
        except Exception as error:
            if start > furthest:  # only failures without progress between them count
                furthest = start
                remaining = iter(_DOWNLOAD_PAUSES)
            _pause_or_raise(error, remaining)


def _request_range(url: str, start: int, stop: int, size: int) -> Iterator[bytes]:
    last = stop - 1 if stop < size else ""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}
    timeout = hf.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with hf.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        hf.hf_raise_for_status(response)
        position = start if response.status_code == 206 else 0  # a proxy may ignore the range
        for piece in response.iter_bytes():
            yield piece[max(0, start - position) : stop - position]
            position += len(piece)
            if position >= stop:
                return
    raise ConnectionError("the hub's answer ended early")


def _pause_or_raise(error: Exception, pauses: Iterator[float]) -> None:
    if not _is_transient(error) or (pause := next(pauses, None)) is None:
        raise error
    log.info("a request to the hub failed (%s). Trying again", _cause(error))
    time.sleep(pause)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    is_final = isinstance(error, errors.OfflineModeIsEnabled | errors.HFValidationError)
    return not is_final and not _is_unwritable(error)


def _is_unwritable(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _UNWRITABLE


def _cause(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]


@contextmanager
def as_load_errors(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except errors.GatedRepoError as error:
        raise LoadError(
            f"{repo} is gated. Accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise LoadError(f"{repo} has no revision {revision!r}. Check --revision") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise LoadError(
            f"{repo!r} is neither a folder nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login`"
        ) from error
    except Exception as error:  # the hub's client lets its transports' own errors through
        if isinstance(error, OSError) and _is_unwritable(error):
            raise LoadError(
                f"cannot write {repo} to {hf.constants.HF_HUB_CACHE}: {error.strerror}. Make room, "
                "or set HF_HOME to another folder"
            ) from error
        raise LoadError(
            f"{repo} could not be downloaded ({_cause(error)}). Check the network and "
            "HF_HUB_OFFLINE, or use a model that `unmask list` shows"
        ) from error
