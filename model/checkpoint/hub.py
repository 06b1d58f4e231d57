"""This module downloads from the Hugging Face hub, and puts its failures in a user's words."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from model.errors import LoadError

# Never *.py, *.bin or *.pt: remote code is not run, and weights are not unpickled.
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt"]


def download_description(repo: str, revision: str | None) -> Path:
    """Fetch all but the weights, or find them in the cache, and give the snapshot's folder."""
    with _explained(repo, revision):
        folder = snapshot_download(
            repo, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"
        )
    return Path(folder)


def remote_bytes(repo: str, snapshot: Path, files: list[str]) -> int:
    with _explained(repo, snapshot.name):
        found = snapshot_download(repo, revision=snapshot.name, allow_patterns=files, dry_run=True)
    return sum(file.file_size or 0 for file in found)


def download_weights(repo: str, snapshot: Path, files: list[str], size: int) -> None:
    free = shutil.disk_usage(snapshot).free
    if size > free:
        raise LoadError(
            f"{repo} needs {size / 1e9:.1f} GB of disk, but {snapshot.parents[2]} has "
            f"{free / 1e9:.1f} GB free. Make room, or download to another disk: "
            f"HF_HOME=/a/larger/disk unmask serve --model {repo}"
        )
    with _explained(repo, snapshot.name):
        snapshot_download(repo, revision=snapshot.name, allow_patterns=files)


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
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
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise LoadError(
            f"{repo} is not in the cache, and could not be downloaded ({cause}). Check the "
            "network and HF_HUB_OFFLINE, or give --model a folder that holds the checkpoint"
        ) from error
