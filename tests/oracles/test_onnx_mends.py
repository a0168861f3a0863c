"""Each mend of jax2onnx works, and is still needed. When jax2onnx gets a case right, take that case's mend out."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.jax2onnx_faults import CASES, check

from jax_deform.onnx._mends.registry import MENDS

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def right_without_mends():
    """In a process of its own, because the mends cannot be undone."""
    program = [sys.executable, "-m", "support.jax2onnx_faults"]
    return subprocess.run(program, cwd=Path(__file__).parents[1], check=True, capture_output=True, text=True).stdout


def test_every_mend_has_a_case():
    assert {name.split("/")[0] for name in CASES} == MENDS


@pytest.mark.parametrize("name", CASES)
def test_a_mend_works(name):
    check(name)


@pytest.mark.parametrize("name", CASES)
def test_a_mend_is_still_needed(name, right_without_mends):
    assert name not in right_without_mends.split()
