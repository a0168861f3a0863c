"""Runs a test file as a script, for settings that a process reads only once."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path


def run_script(path, **variables):
    """Returns the JSON that it prints. The timeout only turns a deadlock into a failure."""
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    child = subprocess.run([sys.executable, path], env=environment, capture_output=True, text=True, timeout=900)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


def pool_threads():
    """How many threads XLA's pool has in this process, on Linux."""
    count = 0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # Other threads come and go.
            count += "XLAEigen" in (thread / "comm").read_text()
    return count
