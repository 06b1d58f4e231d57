"""Resolve a model name, path or hub id to its checkpoint files and LoRA adapters."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from model.checkpoint import choice, lora
from model.checkpoint.files import Checkpoint
from model.checkpoint.folder import has_weights
from model.checkpoint.hub import Repo
from model.checkpoint.shards import read_json
from model.errors import LoadError
from model.sizes import as_size

NO_ADAPTER = "none"  # as a --lora value, skips the adapter in the model's own folder
_DEMO = Path(__file__).parents[1] / "demo"
BUNDLED = {
    "demo": _DEMO / "llada",
    "demo-causal": _DEMO / "causal",
    "demo-dflash": _DEMO / "dflash",
}


@dataclass
class Locator:
    report: Callable[[str], None] = lambda _: None
    room: float = float("inf")  # free memory in bytes; a larger GGUF file is not downloaded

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
        folder, repo = self._folder(source, None, "--lora")
        if not (folder / lora.CONFIG).exists():
            raise LoadError(f"{source} has no {lora.CONFIG}. Give --lora a PEFT adapter's folder")
        return lora.Lora(folder, repo)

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
        if ":" in source and not path.exists():
            location, _, tag = source.rpartition(":")
        folder, repo = self._folder(location, revision, "--model")
        files = repo.files if repo else {entry.name for entry in folder.iterdir()}
        has_config = {"config.json", lora.CONFIG} & files
        if tag or (choice.models_in(files) and not (has_config and has_weights(folder, repo))):
            file = choice.choose(location, files, tag)
            if repo and (absent := [f for f in choice.parts_of(file) if not (folder / f).exists()]):
                self._download(repo, absent)
            return folder / file, None
        if not has_config:
            steps = sorted(folder.glob("checkpoint-*/*config.json"), key=os.path.getmtime)
            advice = f"Try --model {steps[-1].parent}" if steps else "Check --model"
            raise LoadError(f"{source} has neither a config.json nor a GGUF file. {advice}")
        return folder, repo

    def _download(self, repo: Repo, files: list[str]) -> None:
        if (size := sum(repo.missing(files).values())) > self.room:
            raise LoadError(
                f"not enough memory: {files[0]} has {as_size(size)}, but only "
                f"{as_size(self.room)} is free. Choose a smaller type, or try --device cpu"
            )
        repo.download(files, self.report)

    @staticmethod
    def _folder(source: str, revision: str | None, flag: str) -> tuple[Path, Repo | None]:
        path = BUNDLED.get(source) or Path(source).expanduser()
        if path.is_dir():
            return path.resolve(), None
        if path.exists():
            raise LoadError(f"{source} is a file. Give {flag} the folder that holds it")
        if source.startswith((".", "/", "~")) or source.lower().endswith(".gguf"):
            raise LoadError(f"{source} does not exist. Check {flag}")
        repo = Repo(re.sub(r"^(https://)?(hf|huggingface)\.co/", "", source), revision)
        return repo.folder, repo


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
