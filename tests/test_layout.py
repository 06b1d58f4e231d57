"""Imports run one way and never in a circle, and each process loads only what it needs.

Only methods and families tell one way of decoding from another.
"""

import ast
import re
import subprocess
import sys
import tomllib
from graphlib import CycleError, TopologicalSorter

import pytest

from engine.worker.methods import METHODS
from model.networks import NETWORKS
from model.networks.dflash import DFlash
from tests.support.fixtures import ROOT

PACKAGES = ["api", "engine", "model"]
# For each part of the project, the parts that it may import. The first match counts.
ALLOWED = {
    "model": ["model"],
    "engine.worker": ["engine", "engine.worker", "model"],
    "engine.frontend": ["engine", "engine.frontend"],
    "engine": ["engine"],
    "api": ["api", "engine", "engine.frontend"],
    "run": ["api"],
    "tests": ["tests", *PACKAGES, "engine.frontend", "engine.worker"],
    "benchmarks": ["benchmarks", "tests", *PACKAGES, "engine.frontend", "engine.worker"],
}


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


def imported_names(file):
    """Give every name that a file imports, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def import_graph(root):
    """Map each of the project's modules to those of them that it imports."""
    paths = [
        *root.glob("run.py"),
        *(file for top in ALLOWED for file in root.glob(f"{top}/**/*.py")),
    ]
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }

    def module_of(name):
        return name if not name or name in files else module_of(name.rpartition(".")[0])

    return {name: set(map(module_of, imported_names(file))) - {""} for name, file in files.items()}


def wrong_way(graph):
    def part(module):
        return next(name for name in ALLOWED if is_within(module, name))

    def is_allowed(module, target):
        if module == "engine":  # which exports the frontend's names
            return part(target) in ALLOWED["engine.frontend"]
        # The names that `engine` itself exports are the frontend's.
        return ("engine.frontend" if target == "engine" else part(target)) in ALLOWED[part(module)]

    edges = ((module, target) for module in graph for target in graph[module])
    return sorted(edge for edge in edges if not is_allowed(*edge))


def cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return sorted(set(error.args[1]))
    return []


@pytest.fixture(scope="module")
def graph():
    return import_graph(ROOT)


def test_imports_run_one_way_but_for_the_start_of_the_worker(graph):
    assert wrong_way(graph) == [("engine.frontend.process", "engine.worker.entry")]


def test_torch_stays_in_the_worker_and_the_web_stack_in_the_api():
    for file in (file for package in PACKAGES for file in (ROOT / package).rglob("*.py")):
        path = str(file.relative_to(ROOT))
        libraries = {n.partition(".")[0] for n in imported_names(file)}
        assert path.startswith("api") or libraries.isdisjoint({"flask", "pydantic"}), path
        assert path.startswith(("model", "engine/worker")) or "torch" not in libraries, path


def test_no_import_runs_in_a_circle(graph):
    assert cycle(graph) == []


def test_planted_faults_are_found(tmp_path):
    for name, source in {
        "api/a.py": "def later():\n    from api import b",
        "api/b.py": "if TYPE_CHECKING:\n    from api.c import Name",
        "api/c.py": "import json, api.a, model.d",
        "model/d.py": "",
        "engine/frontend/e.py": "",
        "engine/worker/f.py": "import model.d, engine.frontend.e",
        "benchmarks/g.py": "import api.a",
        "tests/h.py": "from benchmarks import g",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    planted = import_graph(tmp_path)
    assert cycle(planted) == ["api.a", "api.b", "api.c"]
    assert wrong_way(planted) == [
        ("api.c", "model.d"),
        ("engine.worker.f", "engine.frontend.e"),
        ("tests.h", "benchmarks.g"),
    ]


def names_compared(source):
    """Return the lines that branch on the name of a method or a family, or on a network's class."""
    names = {*METHODS, *NETWORKS}
    classes = {each.__name__ for each in (*NETWORKS.values(), *METHODS.values(), DFlash)}

    def is_a_name(node):
        text = ast.unparse(node)
        return bool(re.search(r"(family\.(name|method)|method\.name|\.network)$", text))

    def holds_one(node):
        return any(
            getattr(each, "value", None) in names for each in ast.walk(node) if is_text(each)
        )

    def is_text(node):
        return isinstance(node, ast.Constant) and isinstance(node.value, str)

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            is_attention = any(ast.unparse(side).endswith("attention") for side in sides)
            if any(map(is_a_name, sides)) or (any(map(holds_one, sides)) and not is_attention):
                yield node.lineno
        elif isinstance(node, ast.Match) and is_a_name(node.subject):
            yield node.lineno
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
            named = re.findall(r"\w+", ast.unparse(node.args[1]))
            if classes.intersection(named):
                yield node.lineno


def test_only_methods_and_families_know_one_from_another():
    found = [
        f"{file.relative_to(ROOT)}:{line}"
        for package in PACKAGES
        for file in (ROOT / package).rglob("*.py")
        if file.parent.name not in ("methods", "families", "demo")
        for line in names_compared(file.read_text())
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        'kind == "renoising"',
        'info.kind in ("causal", "editing")',
        "self.family.name != other",
        'shape.network == "gemma"',
        "isinstance(network, (Decoder, Gemma))",
        "match family.method:\n    case _: pass",
    ],
)
def test_a_planted_comparison_is_found(source):
    assert list(names_compared(source)) == [1]


def test_the_wheel_holds_the_product_alone():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    assert build["targets"]["wheel"] == {"packages": PACKAGES}


@pytest.mark.parametrize(
    "modules, absent",
    [
        (
            "api.cli.serve, api.cli.proposer, api.cli.chat, engine.frontend.replicas.engine",
            {"torch", "model", "ray"},
        ),
        # These are all that --mock needs to start.
        ("api.cli.serve, engine.worker.loop", {"numpy", "grpc", "jsonschema", "rich", "pydantic"}),
        (
            "engine.worker.startup, engine.worker.baseline, api.cli.bench, api.settings",
            {"flask", "pydantic", "grpc", "jsonschema", "prometheus_client"},
        ),
    ],
)
def test_a_process_loads_only_what_it_needs(modules, absent):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert absent.isdisjoint(loaded)
