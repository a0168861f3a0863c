"""Runs a test file as a script, for settings that a process reads only once."""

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
