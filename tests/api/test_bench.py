"""`unmask bench` times each setting beside the published algorithm."""

import json
import subprocess

from tests.support.server import RUN, environment


def test_bench_sets_each_setting_beside_the_baseline(tmp_path):
    (tmp_path / "model.py").write_text("raise SystemExit('this is the user\\'s own model.py')")
    flags = "bench --model demo --quantize int4 --max-tokens 32 --runs 1 --json"
    done = subprocess.run(
        [*RUN, *flags.split()],
        env=environment(PYTHONPATH=str(tmp_path)),
        cwd=tmp_path,
        capture_output=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    (step,) = report["steps"]
    (baseline, *ours) = report["results"]
    assert "torch" in report["hardware"] and "int4" in step["kernels"] and step["rows"] >= 32
    assert step["read_seconds"] == step["bytes"] / report["bytes_per_second"] > 0
    assert baseline["setting"].startswith("baseline") and baseline["passes"] == 32
    assert [row["setting"].partition(",")[0] for row in ours] == ["int4"] * 3
    assert all(row["speedup"] == baseline["seconds"] / row["seconds"] for row in ours)
