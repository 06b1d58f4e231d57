"""The docs name all of the public surface, and their links lead somewhere."""

import dataclasses
import json
import re

import pytest

import engine
from api.cli.options import (
    BatchOptions,
    BenchOptions,
    GenerateOptions,
    ProposerOptions,
    QuantizeOptions,
)
from api.settings import ServerOptions
from engine.params.adaptive_config import check_config
from engine.params.options import EngineOptions
from engine.worker.speculation.controller import AdaptiveController
from tests.support.fixtures import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def names(*tables):
    return [field.name for table in tables for field in dataclasses.fields(table)]


def flags(*tables):
    fields = (field for table in tables for field in dataclasses.fields(table))
    return [f"--{f.name}".replace("_", "-") for f in fields if not f.metadata.get("positional")]


def missing(page, words):
    return unnamed((ROOT / "docs" / page).read_text(), words)


def unnamed(text, words):
    return [word for word in words if not re.search(rf"`{word}(?![\w-])", text)]


def test_a_longer_name_does_not_stand_for_a_shorter_one():
    text = "`--draft-length`, `top_p` and `--mock --port 0`"
    assert unnamed(text, ["--draft", "--draft-length", "top", "--mock"]) == ["--draft", "top"]


def test_every_field_flag_and_name_is_documented():
    assert missing("configuration.md", flags(EngineOptions, ServerOptions, BenchOptions)) == []
    assert missing("terminal.md", flags(GenerateOptions)) == []
    assert missing("checkpoints.md", flags(QuantizeOptions)) == []
    assert missing("batch.md", flags(BatchOptions)) == []
    assert missing("drafting.md", flags(ProposerOptions)) == []
    assert missing("structure.md", names(engine.ScoreParams, engine.Scores, engine.Score)) == []
    assert missing("api.md", names(engine.SamplingParams, engine.Reply, engine.Snapshot)) == []
    assert missing("python.md", engine.__all__) == []


def test_the_adaptive_config_that_is_shown_is_the_built_in_one():
    shown = re.search(r"```json(.*?)```", (ROOT / "docs" / "drafting.md").read_text(), re.DOTALL)[1]
    ours = AdaptiveController()
    theirs = AdaptiveController(check_config("it", json.loads(shown)))
    assert ours.slots == theirs.slots


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
