"""Runs the dry run and the compiler, each of which needs a process of its own."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.fixtures import ROOT

needs_gxx = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++, for a device guard")


def lines_of(module, *arguments):
    command = [sys.executable, "-m", f"tests.support.{module}", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "unusable" not in done.stderr, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def dry_runs(*settings):
    return lines_of("dry_run", *(json.dumps({"few_graphs": True} | each) for each in settings))


def compile_ahead(capability, *settings):
    return lines_of("compile_ahead", str(capability), *map(json.dumps, settings))
