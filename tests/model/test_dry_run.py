"""The user's own set-up, LLaDA-8B on one CUDA card, on fake tensors."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.fixtures import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++, for a device guard")


def dry_run(**settings):
    command = [sys.executable, "-m", "tests.support.dry_run", json.dumps(settings)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "unusable" not in done.stderr, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("gigabytes", "quantize", "least_cache"),
    [(24, "none", 4096), (12, "int8", 3000), (6.9, "int4", 1800)],
)
def test_llada_8b_starts_and_serves_inside_the_card(gigabytes, quantize, least_cache):
    run = dry_run(gigabytes=gigabytes, quantize=quantize, few_graphs=True)
    assert (run["dtype"], run["served"], run["graphs"]) == ("bfloat16", 9, 2)
    assert run["cache_tokens"] >= least_cache
    assert run["streams"] == 2  # the default one, and one for all captures
    assert (run["step"]["replays"], run["step"]["syncs"]) == (1, ["tolist"])
    # The plan is true: it counts the weights and the graphs, and its reserve is left over.
    assert abs(run["unaccounted_bytes"]) < 0.005 * run["weight_bytes"]
    assert 0 < run["graph_bytes"][0] <= run["graph_bytes"][1]
    assert run["most_bytes"] < gigabytes * 1e9 - 300e6


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gigabytes": 12}, "--device cuda:0 --quantize int8"),
        ({"gigabytes": 6, "quantize": "int4"}, "needs 6.4 GB in int4"),
        ({"gigabytes": 24, "cache_tokens": 20_000}, "with --cache-tokens 20000"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_download(settings, words):
    run = dry_run(**settings)
    assert words in run["refusal"] and not run["downloaded"]
