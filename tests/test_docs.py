"""The docs name all of the public surface, and their links lead somewhere."""

import dataclasses
import re

import pytest

import engine
from api.settings import ServerOptions
from benchmarks.options import BenchOptions
from engine.options import EngineOptions
from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def names(*tables):
    return [field.name for table in tables for field in dataclasses.fields(table)]


def missing(page, words):
    text = (ROOT / "docs" / page).read_text()
    return [word for word in words if not re.search(rf"`{word}\b", text)]


def test_every_field_flag_and_name_is_documented():
    flags = [
        f"--{name}".replace("_", "-") for name in names(EngineOptions, ServerOptions, BenchOptions)
    ]
    assert missing("configuration.md", flags) == []
    assert missing("api.md", names(engine.SamplingParams, engine.Reply, engine.Snapshot)) == []
    assert missing("python.md", engine.__all__) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
