"""A row's columns either set a request's fields, or fill in the `--template`."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from api.cli.batch.rows import LABELS, Cell, Json
from api.cli.console import note
from api.cli.options import BatchOptions
from engine import InvalidRequest
from engine.params.fields import FIELDS

_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,\d\d?")  # 1,000 is ambiguous, so it is rejected
# Doubled braces are literal. So are braces that contain quotes, as in a JSON example.
_PLACEHOLDER = re.compile(r'\{(\{[^{}]*\})\}|\{([^{}"\n]+)\}')


def plain_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.lstrip("\ufeff").strip().lower())


class Columns:
    """Maps input columns to request fields. Column names are normalized by `plain_name`."""

    def __init__(self, options: BatchOptions) -> None:
        self.source = options.input
        self.template = options.template
        self._prompt = plain_name(options.prompt_column)
        self._fields = {name: name for name in (*FIELDS, *LABELS) if name != "prompt"}
        self._fields[self._prompt] = "prompt"
        self.needed = [self._prompt]
        self._seen_empty = set[str]()
        if self.template:
            self.needed = [plain_name(n) for _, n in _PLACEHOLDER.findall(self.template) if n]
            if not self.needed:
                raise InvalidRequest("--template names no column. Write one as {title}")
            if self._prompt != "prompt":
                raise InvalidRequest("give --template or --prompt-column, not both")
        self.read = {*self.needed, *(LABELS if self.template else self._fields)}

    def are_in(self, names: Collection[str]) -> bool:
        """Return whether a header with these names has all the columns that a prompt needs."""
        is_chat = "messages" in names and self._prompt == "prompt" and not self.template
        return is_chat or all(name in names for name in self.needed)

    def missing(self, found: str, names: Collection[str]) -> InvalidRequest:
        lacking = ", ".join(name for name in dict.fromkeys(self.needed) if name not in names)
        advice = (
            "Check --template; {{ and }} are plain braces"
            if self.template
            else "Name the column with --prompt-column, build prompts with --template, or, if "
            "each line is a prompt, pass --format text"
        )
        return InvalidRequest(f"{self.source} has no column named {lacking}: {found}. {advice}")

    def fields(self, cells: Mapping[str, Cell]) -> Json:
        """Return the request fields for one row. Raise `InvalidRequest` if a cell is unusable."""
        for name, cell in cells.items():
            if cell.fault and name in self.read:
                raise InvalidRequest(f"its {name} {cell.fault}", code="invalid_cell")
        texts = {name: cell.text for name, cell in cells.items() if name in self.read and cell.text}
        if not self.template:
            return {self._fields[n]: _value(self._fields[n], text) for n, text in texts.items()}
        if texts.keys().isdisjoint(self.needed):
            raise InvalidRequest("all the cells of --template are empty", code="invalid_cell")
        for name in [name for name in self.needed if name not in {*texts, *self._seen_empty}]:
            self._seen_empty.add(name)
            note(f"some rows have no {name}, so its place in their prompts is empty")
        labels = {name: texts[name] for name in LABELS if name in texts}
        return {"prompt": self._fill_template(texts)} | labels

    def shown_prompt(self, cells: Mapping[str, Cell]) -> str | None:
        """Return the prompt with number formats applied, or None if no cell has one."""
        used = {name: cells[name] for name in self.needed if name in cells}
        if not any(cell.shown for cell in used.values()):
            return None
        texts = {name: cell.shown or cell.text for name, cell in used.items()}
        return self._fill_template(texts) if self.template else texts[self._prompt]

    def _fill_template(self, texts: Mapping[str, str]) -> str:
        assert self.template
        return _PLACEHOLDER.sub(lambda m: m[1] or texts.get(plain_name(m[2]), ""), self.template)


def _value(name: str, cell: str) -> Any:
    """Convert a cell to its field's type. On failure, return the text for validation to reject."""
    if name == "prompt" or name in LABELS:
        return cell
    kind = FIELDS[name]["kind"]
    match kind.schema.get("type"):
        case "number" | "integer":
            plain = cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
            for convert in (int, float):
                with suppress(ValueError):
                    return convert(plain)
        case "boolean" | "string":
            return kind.parse(cell)
        case _ if cell[0] in "[{":
            with suppress(ValueError, RecursionError):
                return json.loads(cell)
    return cell
