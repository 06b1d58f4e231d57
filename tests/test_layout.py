"""Imports run one way, and the parent process stays free of the model."""

import ast
import subprocess
import sys

import pytest

from tests.support.fixtures import ROOT

# For each folder, the parts of this project that it may import. The first match counts.
ALLOWED = {
    "model": ("model",),
    "engine/worker": ("engine", "model"),
    "engine": ("engine",),
    "api/cli/__init__.py": ("api", "engine", "benchmarks.options"),
    "api": ("api", "engine"),
    "run.py": ("api",),
}
OURS = ("api", "engine", "model", "benchmarks", "tests")
SOURCES = [
    ROOT / "run.py",
    *(file for top in ("api", "engine", "model") for file in (ROOT / top).rglob("*.py")),
]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    wrong = []
    for file in SOURCES:
        path = str(file.relative_to(ROOT))
        allowed = next(names for folder, names in ALLOWED.items() if path.startswith(folder))
        for name in imports(file):
            if name.startswith("engine.worker") and not path.startswith("engine/worker"):
                is_right = (path, name) == ("engine/frontend/process.py", "engine.worker.entry")
            else:
                is_right = name.partition(".")[0] not in OURS or name.startswith(allowed)
            if not is_right:
                wrong.append((path, name))
    assert len(SOURCES) > 100 and wrong == []


@pytest.mark.parametrize(
    "modules, absent",
    [
        (
            "api.cli.serve, api.cli.proposer, api.cli.chat, engine.frontend.replicas.engine",
            {"torch", "model", "ray"},
        ),
        (
            "api.cli.serve, engine.worker.loop",
            {"numpy", "grpc", "jsonschema", "rich"},
        ),  # all that --mock runs
        ("engine.worker.startup, benchmarks.bench", {"flask", "pydantic", "grpc", "jsonschema"}),
    ],
)
def test_a_process_loads_only_what_it_needs(modules, absent):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert absent.isdisjoint(loaded)
