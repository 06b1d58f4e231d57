"""A hub repository's snapshots in Hugging Face's cache, and downloads into them."""

from __future__ import annotations

import hashlib
import logging
import shutil
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock, disable_progress_bars, validate_repo_id

from model.checkpoint import network
from model.errors import LoadError
from model.sizes import as_size

log = logging.getLogger("unmask.notices")

MAIN = "main"
# The small files that we read. Never code or pickles.
_VOCABULARY = {"vocab.json", "merges.txt"}  # read only if there is no tokenizer.json
_SETTINGS = _VOCABULARY | {
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "adapter_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
}
_REPORT_SECONDS = 0.5


def cached_names() -> list[str]:
    homes = Path(hf.constants.HF_HUB_CACHE).glob("models--*")
    return sorted(home.name.removeprefix("models--").replace("--", "/") for home in homes)


class Cache:
    """What the cache holds of one repository. Only `latest` uses the network."""

    def __init__(self, name: str) -> None:
        self.name = name
        with network.as_load_errors(name, None):
            validate_repo_id(name)
            root = Path(hf.constants.HF_HUB_CACHE).expanduser().resolve()
            self.home = root / repo_folder_name(repo_id=name, repo_type="model")
            refs = self.home / "refs"
            files = (file for file in sorted(refs.rglob("[!.]*")) if file.is_file())
            # The commit of each branch or tag. A file manager may have left other files here.
            self.refs = {
                file.relative_to(refs).as_posix(): file.read_text(errors="replace").strip()
                for file in files
            }
            folders = (folder for folder in self.home.glob("snapshots/*") if folder.is_dir())
            newest_first = sorted(folders, key=lambda folder: -folder.stat().st_mtime)
            self.commits = [folder.name for folder in newest_first]

    def snapshots(self, revision: str | None) -> list[Repo]:
        """Return the snapshots in which to look for the model, in order.

        Any program that reads one file of a newer upload moves `main` to it. The weights then stay
        behind in a snapshot that no ref names.
        """
        revision = revision or MAIN
        commits = [self.refs.get(revision, revision)]
        if revision == MAIN and MAIN in self.refs:
            commits += [commit for commit in self.commits if commit not in self.refs.values()]
        folders = (self.home / "snapshots" / commit for commit in commits if commit in self.commits)
        return [Repo(self.name, folder) for folder in folders]

    def latest(self, revision: str | None) -> Repo:
        """Ask the hub where the revision is now. Its ref moves once the weights are downloaded."""
        with network.as_load_errors(self.name, revision):
            commit = network.ask(partial(hf.model_info, self.name, revision=revision)).sha
            folder = network.ask(partial(_cache_listing, self.name, str(commit)))
        return Repo(self.name, folder, ref=None if revision == commit else revision or MAIN)


def _cache_listing(name: str, commit: str) -> Path:
    """Have the hub's client cache the list of a commit's files. Return the snapshot's folder."""
    disable_progress_bars()
    # The client would warn that no file is wanted.
    logging.getLogger(hf.snapshot_download.__module__).setLevel(logging.ERROR)
    folder = Path(hf.snapshot_download(name, revision=commit, ignore_patterns="*"))
    hf.get_cached_repo_tree(name, revision=commit)  # raises if the client fell back on its cache
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class Repo:
    """One commit of a hub repository. `folder` holds those of its `files` that are cached."""

    def __init__(self, name: str, folder: Path, ref: str | None = None) -> None:
        self.name = name
        self.folder = folder
        self.commit = folder.name
        self._ref = ref
        self._read_listing()

    def _read_listing(self) -> None:
        cached = (file for file in self.folder.rglob("*") if file.is_file())
        # Each file's size, by name.
        self.files = {f.relative_to(self.folder).as_posix(): f.stat().st_size for f in cached}
        self._is_listed = False  # a program that downloads single files caches no listing
        with suppress(errors.CachedRepoTreeNotFoundError):
            listed = hf.get_cached_repo_tree(self.name, revision=self.commit)
            self.files |= {file.path: file.size for file in listed if _stays_inside(file.path)}
            self._is_listed = True

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()

    def read(self, file: Path, start: int, count: int) -> bytes:
        """Fetch some bytes of a file without caching them. The file's end cuts them short."""
        size = self.files[name := self.name_of(file)]
        with network.as_load_errors(self.name, self.commit):
            return b"".join(network.stream(self.url(name), start, min(start + count, size), size))

    def url(self, file: str) -> str:
        return hf.hf_hub_url(self.name, file, revision=self.commit)

    def download_settings(self, report: Callable[[str], None]) -> None:
        """Download the small files that describe the model."""
        self._download(self._absent_settings(), report)

    def complete_settings(self, report: Callable[[str], None]) -> None:
        """Download any small files that were left out by the program that cached the weights.

        They come from the same commit. If the hub cannot be reached, go on without them.
        """
        has_tokenizer = not self.files.keys().isdisjoint({"tokenizer.json", "vocab.json"})
        may_lack_tokenizer = "config.json" in self.files and not (has_tokenizer or self._is_listed)
        if not (absent := self._absent_settings()) and not may_lack_tokenizer:
            return
        try:
            with network.as_load_errors(self.name, self.commit):
                network.ask(partial(hf.model_info, self.name, revision=self.commit), pauses=())
                network.ask(partial(_cache_listing, self.name, self.commit))
            self._read_listing()
            self.download_settings(report)
        except LoadError:
            log.warning(
                "%s starts without %s, which could not be downloaded. To try again, run: "
                "unmask pull %s",
                self.name,
                ", ".join(absent) or "a tokenizer",
                self.name,
            )

    def _absent_settings(self) -> list[str]:
        read = _SETTINGS - _VOCABULARY if "tokenizer.json" in self.files else _SETTINGS
        indexes = {name for name in self.files if name.endswith(".safetensors.index.json")}
        if "model.safetensors" in self.files:
            indexes.discard("model.safetensors.index.json")
        return self._absent(name for name in sorted(read | indexes) if "/" not in name)

    def _absent(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.files and not (self.folder / name).exists()]

    def download_weights(self, files: Iterable[Path], report: Callable[[str], None]) -> None:
        """Download the files. Only then does this commit replace the one that was cached."""
        self._download(self._absent(map(self.name_of, files)), report)
        if self._ref:
            ref = self.folder.parents[1] / "refs" / self._ref
            unfinished = self.folder.parents[1] / f"{uuid.uuid4().hex}.ref"
            with network.as_load_errors(self.name, self._ref):
                ref.parent.mkdir(parents=True, exist_ok=True)
                unfinished.write_text(self.commit)
                unfinished.replace(ref)

    def _download(self, files: list[str], report: Callable[[str], None]) -> None:
        if not files:
            return
        pool = ThreadPoolExecutor(4)
        with network.as_load_errors(self.name, self.commit):
            blobs = [blob for blob in pool.map(partial(_Blob, self), files) if not blob.is_cached]
            self._require_disk(sum(blob.size - blob.done for blob in blobs))
            jobs = [pool.submit(blob.fetch) for blob in blobs]
            while blobs:
                report(self._progress(blobs))
                if not wait(jobs, _REPORT_SECONDS).not_done:
                    break
            pool.shutdown()
            for job in jobs:
                job.result()
            for file in files:  # the blobs are cached now, so this only links them into the folder
                hf.hf_hub_download(self.name, file, revision=self.commit)

    def _require_disk(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise LoadError(
                f"{self.name} needs {as_size(needed)} of disk, but {self.folder.parents[2]} "
                f"has {as_size(free)} free. Make room, or download to another disk: "
                f"HF_HOME=/a/larger/disk unmask serve --model {self.name}"
            )

    def _progress(self, blobs: list[_Blob]) -> str:
        done = sum(blob.done for blob in blobs)
        total = sum(blob.size for blob in blobs)
        unit, unit_name = (1e9, "GB") if total >= 1e9 else (1e6, "MB")
        return (
            f"downloading {self.name}: {done / unit:.2f} of {total / unit:.2f} "
            f"{unit_name} ({done / max(total, 1):.0%})"
        )


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


class _Blob:
    """A download of one file into the hub's cache.

    The hub's client would restart an interrupted download from the beginning, give up on one 503,
    and check no hash.
    """

    def __init__(self, repo: Repo, file: str) -> None:
        self.size = repo.files[file]
        self._url = repo.url(file)
        home = repo.folder.parents[1]
        self._etag = network.ask(partial(hf.get_hf_file_metadata, self._url)).etag or ""
        if not self._etag.isalnum():
            raise ValueError(f"the hub gives {file} no hash")
        self._file = home / "blobs" / self._etag
        self._name = file
        self._partial = self._file.with_suffix(".incomplete")
        # The same lock file that the hub client uses.
        self._lock = home.parent / ".locks" / home.name / f"{self._etag}.lock"

    @property
    def is_cached(self) -> bool:
        return self._file.exists()

    @property
    def done(self) -> int:
        with suppress(FileNotFoundError):
            return self._partial.stat().st_size
        return self.size if self.is_cached else 0

    def fetch(self) -> None:
        for folder in (self._lock.parent, self._file.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(self._lock):
            for abandoned in self._file.parent.glob(f"{self._etag}.*.incomplete"):
                abandoned.unlink()
            if self.is_cached:
                return
            with self._partial.open("ab") as file:
                file.writelines(network.stream(self._url, file.tell(), self.size, self.size))
            if not self._is_intact():
                self._partial.unlink()
                raise ValueError(f"{self._name} arrived damaged")
            self._partial.rename(self._file)

    def _is_intact(self) -> bool:
        if len(self._etag) != 64:  # only a large (LFS) file's ETag is the SHA-256 of its bytes
            return self.done == self.size
        with self._partial.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self._etag
