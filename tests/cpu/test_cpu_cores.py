"""A workspace has room for the cores that XLA uses, which may be few of the machine's."""

import os
import sys
from pathlib import Path

import pytest
from support.checks import cpu_only
from support.processes import run_script

from jax_deform._backends.cores import usable_cores


@pytest.mark.parametrize(
    ("pjrt_nproc", "nproc", "expected"),
    [
        (None, None, 2),
        ("5", "9", 5),
        (None, "9", 9),
        (" +5\n", None, 5),
        ("", "9", 9),
        ("1.5", "all", 2),
        ("1_0", "99999999999", 2),
        ("0", "9", 1),
        ("-3", None, 1),
    ],
)
def test_the_variables_come_before_the_affinity(pjrt_nproc, nproc, expected, monkeypatch):
    variables = {"PJRT_NPROC": pjrt_nproc, "NPROC": nproc}
    monkeypatch.setattr(os, "environ", {name: value for name, value in variables.items() if value is not None})
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {6, 7}, raising=False)
    assert usable_cores.__wrapped__() == expected


@cpu_only("only the CPU kernels run on XLA's thread pool")
@pytest.mark.skipif(sys.platform != "linux", reason="pins a process, and counts threads in /proc")
@pytest.mark.parametrize(("nproc", "threads"), [("", 1), ("5", 5)])
def test_a_process_pinned_after_its_imports_plans_for_the_threads_of_xla(nproc, threads):
    found = run_script(Path(__file__).with_name("pinned_process.py"), PJRT_NPROC="", NPROC=nproc)
    assert found["threads"] == threads
    assert found["bytes"] == found["bytes_for_those_threads"] < found["bytes_for_128"]
