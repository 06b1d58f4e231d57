"""Resolve a model name, path or hub id to its checkpoint files and LoRA adapters."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from model.checkpoint import choice, lora
from model.checkpoint.files import Checkpoint
from model.checkpoint.folder import has_file, has_weights, weight_map
from model.checkpoint.hub import MAIN, Cache, Repo
from model.checkpoint.shards import read_json
from model.errors import LoadError

log = logging.getLogger("unmask.notices")

NO_ADAPTER = "none"  # as a --lora value, skips the adapter in the model's own folder
_DEMO = Path(__file__).parents[1] / "demo"
BUNDLED = {
    "demo": _DEMO / "llada",
    "demo-causal": _DEMO / "causal",
    "demo-dflash": _DEMO / "dflash",
}
# Picks a model or an adapter among the files of a folder or of a repository's snapshot.
Chooser = Callable[[Path, Repo | None], Path]


@dataclass
class Locator:
    report: Callable[[str], None] = lambda _: None
    asks_hub: Literal["if not cached", "always", "never"] = "if not cached"

    def checkpoint(
        self,
        source: str,
        revision: str | None = None,
        name: str = "",
        attention: str = "auto",
        loras: Sequence[str] = (),
    ) -> Checkpoint:
        """Return the checkpoint for `source`, which is a bundled model, a path or a hub id.

        `name` is what the user called the model.
        """
        path, repo = self._find(source, revision)
        requested = [self._adapter(entry) for entry in loras if entry != NO_ADAPTER]
        implicit: list[lora.Lora] = []
        base = ""
        if (path / lora.CONFIG).exists():
            has_weights_too = (path / "config.json").exists() and has_weights(path, repo)
            user_has_chosen = NO_ADAPTER in loras or path in [entry.path for entry in requested]
            if not has_weights_too:
                adapter = lora.Lora(path, repo)
                implicit = [] if user_has_chosen else [adapter]
                base = adapter.base
                path, repo = self._base_of(adapter)
            elif not user_has_chosen:
                implicit = [_adapter_beside_its_base(source, path, repo)]
        adapters = list({entry.path: entry for entry in (*implicit, *requested)}.values())
        names = [base, name or source, "" if repo else os.path.abspath(source)]
        return Checkpoint(path, repo, names, attention, adapters)

    def _adapter(self, source: str) -> lora.Lora:
        def choose(folder: Path, repo: Repo | None) -> Path:
            if not has_file(folder, repo, lora.CONFIG):
                raise LoadError(
                    f"{source} has no {lora.CONFIG}. Give --lora a PEFT adapter's folder"
                )
            return folder

        return lora.Lora(*self._choose_in(source, None, "--lora", choose))

    def _base_of(self, adapter: lora.Lora) -> tuple[Path, Repo | None]:
        try:
            if not adapter.base:
                raise LoadError("it names none")
            return self._find(adapter.base, adapter.revision)
        except LoadError as error:
            raise LoadError(
                f"{adapter.path} holds only an adapter, and its base model was not found "
                f"({error}). Run: unmask serve --model BASE --lora {adapter.path}"
            ) from error

    def _find(self, source: str, revision: str | None) -> tuple[Path, Repo | None]:
        """Return a folder or a GGUF file."""
        if (path := Path(source).expanduser()).is_file() and source not in BUNDLED:
            if not _is_gguf(path):
                raise LoadError(
                    f"{source} is a file, but no GGUF. Give --model the folder with config.json"
                )
            # Do not resolve symlinks: the other parts are next to the link.
            return path.absolute(), None
        location = source
        tag = ""
        if ":" in source.removeprefix("https://") and not path.exists():
            location, _, tag = source.rpartition(":")
        return self._choose_in(location, revision, "--model", partial(_model_in, location, tag))

    def _choose_in(
        self, source: str, revision: str | None, flag: str, choose: Chooser
    ) -> tuple[Path, Repo | None]:
        """Return what `choose` picks from a folder, or from a hub repository."""
        path = BUNDLED.get(source) or Path(source).expanduser()
        if path.is_dir():
            return choose(path.resolve(), None), None
        if path.exists():
            raise LoadError(f"{source} is a file. Give {flag} the folder that holds it")
        if source.startswith((".", "/", "~")) or source.lower().endswith(".gguf"):
            raise LoadError(f"{source} does not exist. Check {flag}")
        cache = Cache(re.sub(r"^(https://)?(hf|huggingface)\.co/", "", source))
        if self.asks_hub != "always" and (cached := self._cached(cache, revision, choose)):
            return cached
        if self.asks_hub == "never":
            raise LoadError(f"{source} is not in the cache")
        repo = cache.latest(revision)
        if (path := choose(repo.folder, repo)) == repo.folder:
            repo.download_settings(self.report)
        return path, repo

    def _cached(
        self, cache: Cache, revision: str | None, choose: Chooser
    ) -> tuple[Path, Repo] | None:
        for repo in cache.snapshots(revision):
            with suppress(LoadError):
                path = choose(repo.folder, repo)
                if not all(file.exists() for file in _required_files(path, repo)):
                    continue
                if repo.commit != cache.refs.get(revision or MAIN, revision):
                    log.info("%s is cached at an earlier commit, %s", repo.name, repo.commit[:7])
                if path == repo.folder and self.asks_hub != "never":
                    repo.complete_settings(self.report)
                return path, repo
        return None


def _model_in(source: str, tag: str, folder: Path, repo: Repo | None) -> Path:
    """Return the folder itself, or one of its GGUF files."""
    files = set(repo.files) if repo else {entry.name for entry in folder.iterdir()}
    has_config = {"config.json", lora.CONFIG} & files
    if tag or (choice.models_in(files) and not (has_config and has_weights(folder, repo))):
        return folder / choice.choose(source, files, tag)
    if not has_config:
        steps = sorted(folder.glob("checkpoint-*/*config.json"), key=os.path.getmtime)
        advice = f"Try --model {steps[-1].parent}" if steps else "Check --model"
        raise LoadError(f"{source} has neither a config.json nor a GGUF file. {advice}")
    return folder


def _required_files(path: Path, repo: Repo) -> list[Path]:
    """Return the files that must be cached for a model or an adapter to count as cached."""
    if path != repo.folder:
        return [path.with_name(part) for part in choice.parts_of(path.name)]
    names = [lora.CONFIG, lora.WEIGHTS] if lora.CONFIG in repo.files else []
    if not names or ("config.json" in repo.files and has_weights(path, repo)):
        names += set(weight_map(path, repo).values())
    return [path / name for name in names]


def smaller_files(checkpoint: Checkpoint) -> dict[str, Callable[[], Checkpoint]]:
    """Return the smaller GGUF files beside a GGUF checkpoint, from the smallest up.

    Each key is a value for --model. A file's header is fetched only when its function is called.
    A model that is already downloaded needs no network, so it is offered only files on disk.
    """
    if checkpoint.path.is_dir():
        return {}
    repo = checkpoint.repo
    folder = repo.folder if repo else checkpoint.path.parent
    sizes = (
        repo.files
        if repo
        else {f.name: f.stat().st_size for f in folder.glob("*.gguf") if f.is_file()}
    )
    models = choice.models_in(sizes)

    def size_of(file: str) -> int:
        return sum(sizes.get(part, 0) for part in choice.parts_of(file))

    def source_of(name: str) -> str:
        return f"{repo.name}:{choice.tag_of(name, models)}" if repo else str(folder / models[name])

    own_size = size_of(checkpoint.path.relative_to(folder).as_posix())
    remote = None if checkpoint.is_downloaded else repo
    return {
        source_of(name): partial(
            Checkpoint, folder / file, remote, [source_of(name)], adapters=checkpoint.adapters
        )
        for name, file in sorted(models.items(), key=lambda model: size_of(model[1]))
        if size_of(file) < own_size and (remote or (folder / file).exists())
    }


def _adapter_beside_its_base(source: str, path: Path, repo: Repo | None) -> lora.Lora:
    """Return the adapter in a folder that also has full weights, if it names them as its base.

    Otherwise raise LoadError, because the adapter may already be merged into those weights.
    """
    base = str(read_json(path / lora.CONFIG).get("base_model_name_or_path") or "")
    if base and (base == (repo and repo.name) or Path(base).expanduser().resolve() == path):
        return lora.Lora(path, repo)
    raise LoadError(
        f"{source} has whole weights, and also an adapter for {base or 'an unnamed base'}. "
        f"If the adapter is merged into those weights already, pass --lora {NO_ADAPTER}. "
        f"If it is not, pass --lora {source}"
    )


def _is_gguf(file: Path) -> bool:
    """Check the suffix, then the magic bytes, since Ollama names its files by hash."""
    if file.suffix.lower() == ".gguf" or not os.access(file, os.R_OK):
        return True
    with file.open("rb") as opened:
        return opened.read(4) == b"GGUF"
