"""Fuzz the API with schemathesis and /openapi.json, on the demo model with a short context.

With the model's usual context of 4,096, a request for 64 full contexts is valid and takes minutes.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Server
from model.checkpoint.locate import BUNDLED

# Valid requests are not required to succeed: the schema cannot say "divisible by block_length".
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(BUNDLED["demo"], Path(scratch, "model"))
        config = json.loads((folder / "config.json").read_text()) | {"max_sequence_length": 192}
        (folder / "config.json").write_text(json.dumps(config))
        with Server("--model", folder) as server:
            url = f"http://127.0.0.1:{server.port}/openapi.json"
            flags = f"--checks {CHECKS} --max-examples 100 --seed 0 --request-timeout 300"
            command = [sys.executable, "-m", "schemathesis.cli", "run", url, *flags.split()]
            sys.exit(subprocess.run(command, cwd=scratch, timeout=1800).returncode)
