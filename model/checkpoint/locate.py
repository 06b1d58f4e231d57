"""This module turns what the user calls a model into its files and its adapters."""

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

NO_ADAPTER = "none"  # among adapters, this passes over the one in the model's own folder
_DEMO = Path(__file__).parents[1] / "demo"
BUNDLED = {
    "demo": _DEMO / "llada",
    "demo-causal": _DEMO / "causal",
    "demo-dflash": _DEMO / "dflash",
}


@dataclass
class Locator:
    report: Callable[[str], None] = lambda _: None
    room: float = float("inf")  # bytes of memory. A larger GGUF file is not downloaded

    def checkpoint(
        self,
        source: str,
        revision: str | None = None,
        name: str = "",
        attention: str = "auto",
        loras: Sequence[str] = (),
    ) -> Checkpoint:
        """`source` is a bundled model, a path or a hub id. `name` is what the user called it."""
        path, repo = self._find(source, revision)
        named = [self._adapter(each) for each in loras if each != NO_ADAPTER]
        own: list[lora.Adapter] = []
        base = ""
        if (path / lora.CONFIG).exists():
            has_weights_too = (path / "config.json").exists() and has_weights(path, repo)
            is_decided = NO_ADAPTER in loras or path in [each.path for each in named]
            if not has_weights_too:
                adapter = lora.Adapter(path, repo)
                own = [] if is_decided else [adapter]
                base = adapter.base
                path, repo = self._base_of(adapter)
            elif not is_decided:
                own = [_adapter_beside_its_base(source, path, repo)]
        adapters = list({each.path: each for each in (*own, *named)}.values())
        names = [base, name or source, "" if repo else os.path.abspath(source)]
        return Checkpoint(path, repo, names, attention, adapters)

    def _adapter(self, source: str) -> lora.Adapter:
        folder, repo = self._folder(source, None, "--lora")
        if not (folder / lora.CONFIG).exists():
            raise LoadError(f"{source} has no {lora.CONFIG}. Give --lora a PEFT adapter's folder")
        return lora.Adapter(folder, repo)

    def _base_of(self, adapter: lora.Adapter) -> tuple[Path, Repo | None]:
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
        """Give a folder or a GGUF file."""
        if (path := Path(source).expanduser()).is_file() and source not in BUNDLED:
            if not _is_gguf(path):
                raise LoadError(
                    f"{source} is a file, but no GGUF. Give --model the folder with config.json"
                )
            return path.absolute(), None  # its parts lie beside the link, if it is one
        place, _, tag = (
            source.rpartition(":") if ":" in source and not path.exists() else (source, "", "")
        )
        folder, repo = self._folder(place, revision, "--model")
        files = repo.files if repo else {each.name for each in folder.iterdir()}
        is_described = {"config.json", lora.CONFIG} & files
        if tag or (choice.models_in(files) and not (is_described and has_weights(folder, repo))):
            file = choice.choose(place, files, tag)
            if repo and (absent := [f for f in choice.parts_of(file) if not (folder / f).exists()]):
                self._download(repo, absent)
            return folder / file, None
        if not is_described:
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


def _adapter_beside_its_base(source: str, path: Path, repo: Repo | None) -> lora.Adapter:
    """Unless the adapter names these very weights, they may already hold its change."""
    base = str(read_json(path / lora.CONFIG).get("base_model_name_or_path") or "")
    if base and (base == (repo and repo.name) or Path(base).expanduser().resolve() == path):
        return lora.Adapter(path, repo)
    raise LoadError(
        f"{source} has whole weights, and also an adapter for {base or 'an unnamed base'}. "
        f"If the adapter is merged into those weights already, pass --lora {NO_ADAPTER}. "
        f"If it is not, pass --lora {source}"
    )


def _is_gguf(file: Path) -> bool:
    """Ollama keeps its files under their hashes, so the name need not tell."""
    if file.suffix.lower() == ".gguf" or not os.access(file, os.R_OK):
        return True
    with file.open("rb") as opened:
        return opened.read(4) == b"GGUF"
