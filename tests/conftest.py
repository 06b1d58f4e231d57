import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from tests.support.fixtures import RANDOM_LLADA
from tests.support.server import Server

os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # less than a server's, since tests share the cores
if not shutil.which("nvidia-smi") or metadata.version("torch").endswith("+cpu"):
    os.environ["TRITON_INTERPRET"] = "1"  # before anything can import Triton

EXACT = ("--device", "cpu", "--dtype", "float32")


@pytest.fixture(scope="session")
def demo():
    with Server("--model", "demo", *EXACT) as server:
        yield server


@pytest.fixture(scope="session")
def noise():
    """Random weights, whose output changes with any slip in the algorithm."""
    with Server("--model", RANDOM_LLADA, *EXACT) as server:
        yield server


@pytest.fixture(scope="session")
def mock():
    with Server("--mock") as server:
        yield server


@pytest.fixture(scope="session")
def seeing_gemma(tmp_path_factory):
    from tests.support.vision import make_seeing_gemma

    return make_seeing_gemma(tmp_path_factory.mktemp("seeing-gemma"))


@pytest.fixture(scope="session")
def seeing(seeing_gemma):
    defaults = '{"max_denoising_steps": 2, "temperature": 0, "max_tokens": 16}'
    with Server("--model", seeing_gemma, "--default-params", defaults, *EXACT) as server:
        yield server


@pytest.fixture(scope="session", params=["tuned", "eager"])
def runner(request):
    from tests.support.models import load_runner  # torch must be imported after that is set

    return load_runner(RANDOM_LLADA, eager=request.param == "eager")


@pytest.fixture
def untried(monkeypatch):
    """Triton's kernels skip their trials, which are slow under the interpreter."""
    from model.runtime.candidates import Chooser

    monkeypatch.setattr(Chooser, "_compile", lambda *_: None)
    monkeypatch.setattr(Chooser, "_check_and_tune", lambda *_: None)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(32) as pool:
        yield pool


@pytest.fixture(scope="session")
def drafted():
    """The demo's left-to-right twin, with the demo as its drafter."""
    with Server(
        "--model", "demo-causal", "--draft", "demo", "--draft-length", 15, *EXACT
    ) as server:
        yield server


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run the slow cases too")


def pytest_collection_modifyitems(config, items):
    """Triton's interpreter and compiler are slow, so by default a fixed sample of cases runs."""

    def is_kept(item):
        mark = item.get_closest_marker("sampled")
        if item.get_closest_marker("exhaustive"):
            return False
        return not mark or zlib.crc32(item.name.encode()) % mark.kwargs["one_in"] == 0

    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
        items[:] = filter(is_kept, items)
    # The longest files begin first, so that no worker is left to run one alone at the end.
    items.sort(key=lambda item: not any(word in item.path.name for word in ("triton", "dry_run")))
