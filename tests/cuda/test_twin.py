"""The twin itself: it runs ordinary CUDA, and finds the faults that docs/maintainers/cuda-kernels.md lists."""

import subprocess
from pathlib import Path

from twin import library


def test_right_and_wrong_kernels(tmp_path):
    program, sources = tmp_path / "check", [Path(__file__).with_name("twin_check.cc"), library.FOLDER / "grid.cc"]
    subprocess.run([*library.compiler(), *sources, "-o", program], check=True)
    lines = subprocess.run([program], check=True, capture_output=True, text=True).stdout.splitlines()
    assert set(lines) - {f"missing barrier: {2 * sum(range(96))}"} == {
        "missing barrier: NaN",
        "shuffle after return: some threads wait at a barrier that others never reach",
        "divergent barriers: threads wait for each other at different barriers",
        "misaligned load: misaligned address",
        "read-only load: a store follows a read-only load",
        "sectors for 32 bytes: 2",
        "shared memory: a block has more than 48 KB of shared memory",
        "large block: a launch has an invalid configuration",
        f"right: {2 * sum(range(96))}",
    }
