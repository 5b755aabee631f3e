"""Runs Python in a new process, for what only a first call or the environment decides."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_python(*arguments, **environment):
    """Returns what it printed, and fails the test if it fails."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def run_code(code, **environment):
    return run_python("-c", textwrap.dedent(code), **environment).strip()
