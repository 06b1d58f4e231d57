"""Download from the Hugging Face hub, and turn its failures into actionable errors."""

from __future__ import annotations

import errno
import hashlib
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers, disable_progress_bars

from model.errors import LoadError
from model.sizes import as_size

# Never *.py, *.bin or *.pt: remote code is not run, and weights are not unpickled.
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", ".gitattributes"]
_REPORT_SECONDS = 0.5


class Repo:
    """A hub repository.

    Its small files are fetched into `folder` right away, unless they are cached. Its weights are
    fetched on demand.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        disable_progress_bars()
        with _as_load_errors(name, revision):
            self.folder = Path(
                hf.snapshot_download(
                    name, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"
                )
            )
            # The client skips this if there are no small files.
            self.folder.mkdir(parents=True, exist_ok=True)
        self._commit = self.folder.name
        cached = (file for file in self.folder.rglob("*") if file.is_file())
        self.files = {file.relative_to(self.folder).as_posix() for file in cached}
        with suppress(Exception):  # offline, only the cached files are listed
            listed = hf.model_info(name, revision=self._commit, timeout=10).siblings
            self.files |= {file.rfilename for file in listed or ()}

    def missing(self, files: list[str]) -> dict[str, int]:
        """Return the size of each file that is not in the cache, under this or any other commit."""
        with _as_load_errors(self.name, self._commit):
            found = [
                hf.hf_hub_download(self.name, file, revision=self._commit, dry_run=True)
                for file in files
            ]
        return {file.filename: file.file_size or 0 for file in found if file.will_download}

    def download(self, files: list[str], report: Callable[[str], None]) -> None:
        with _as_load_errors(self.name, self._commit):
            blobs = [_Blob(self, file, size) for file, size in self.missing(files).items()]
        total = sum(blob.size for blob in blobs)
        free = shutil.disk_usage(self.folder).free
        if (needed := total - sum(blob.done for blob in blobs)) > free:
            raise LoadError(
                f"{self.name} needs {as_size(needed)} of disk, but {self.folder.parents[2]} "
                f"has {as_size(free)} free. Make room, or download to another disk: "
                f"HF_HOME=/a/larger/disk unmask serve --model {self.name}"
            )
        pool = ThreadPoolExecutor(4)
        unit, unit_name = (1e9, "GB") if total >= 1e9 else (1e6, "MB")
        with _as_load_errors(self.name, self._commit):
            jobs = [pool.submit(blob.fetch) for blob in blobs]
            while blobs:
                done = sum(blob.done for blob in blobs)
                report(
                    f"downloading {self.name}: {done / unit:.2f} of {total / unit:.2f} "
                    f"{unit_name} ({done / max(total, 1):.0%})"
                )
                if not wait(jobs, _REPORT_SECONDS).not_done:
                    break
            pool.shutdown()
            for job in jobs:
                job.result()
            for file in files:  # the blobs are cached now, so this only links them into the folder
                hf.hf_hub_download(self.name, file, revision=self._commit)


class _Blob:
    """A resumable download of one file into the hub's cache.

    The hub client would restart an interrupted download from the beginning.
    """

    def __init__(self, repo: Repo, file: str, size: int) -> None:
        self.size = size
        self._url = hf.hf_hub_url(repo.name, file, revision=repo.folder.name)
        home = repo.folder.parents[1]
        self._etag = hf.get_hf_file_metadata(self._url).etag or ""
        if not self._etag.isalnum():
            raise ValueError(f"the hub gives {file} no hash")
        self._file = home / "blobs" / self._etag
        self._name = file
        self._partial = self._file.with_suffix(".incomplete")
        # The same lock file that the hub client uses.
        self._lock = home.parent / ".locks" / home.name / f"{self._etag}.lock"

    @property
    def done(self) -> int:
        with suppress(FileNotFoundError):
            return self._partial.stat().st_size
        return self.size if self._file.exists() else 0

    def fetch(self) -> None:
        for folder in (self._lock.parent, self._file.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(self._lock):
            for abandoned in self._file.parent.glob(f"{self._etag}.*.incomplete"):
                abandoned.unlink()
            if self._file.exists():
                return
            with self._partial.open("ab") as file:
                if file.tell() < self.size:
                    headers = build_hf_headers()
                    http_get(self._url, file, resume_size=file.tell(), headers=headers)
            if not self._is_intact():
                self._partial.unlink()
                raise ValueError(f"{self._name} arrived damaged")
            self._partial.rename(self._file)

    def _is_intact(self) -> bool:
        if len(self._etag) != 64:  # only a large (LFS) file's ETag is the SHA-256 of its bytes
            return self.done == self.size
        with self._partial.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self._etag


@contextmanager
def _as_load_errors(repo: str, revision: str | None) -> Iterator[None]:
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
        if (reason := _why_unwritable(error)) is not None:
            raise LoadError(
                f"cannot write {repo} to {hf.constants.HF_HUB_CACHE}: {reason}. Make room, or "
                "set HF_HOME to another folder"
            ) from error
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise LoadError(
            f"{repo} is not in the cache, and could not be downloaded ({cause}). Check the "
            "network and HF_HUB_OFFLINE, or give --model a folder that holds the checkpoint"
        ) from error


def _why_unwritable(error: BaseException) -> str | None:
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG, errno.ENOTDIR)
    return error.strerror if isinstance(error, OSError) and error.errno in codes else None
