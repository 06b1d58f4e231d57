"""Runs schemathesis on /openapi.json, against the demo model."""

from __future__ import annotations

import subprocess
import sys
import tempfile

from benchmarks.harness import Server

# Valid requests are not required to succeed: the schema cannot say "divisible by block_length".
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance"
)

if __name__ == "__main__":
    with Server("--model", "demo") as server, tempfile.TemporaryDirectory() as scratch:
        url = f"http://127.0.0.1:{server.port}/openapi.json"
        flags = f"--checks {CHECKS} --max-examples 100 --seed 0 --request-timeout 300"
        command = [sys.executable, "-m", "schemathesis.cli", "run", url, *flags.split()]
        sys.exit(subprocess.run(command, cwd=scratch, timeout=1800).returncode)
