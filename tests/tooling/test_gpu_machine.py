"""The rules of support/gpu_machine.py, on tests that break them and tests that keep them."""

import os
import re
import subprocess
import sys
from pathlib import Path

TESTS = """
import jax, numpy as np, pytest

def test_a_mesh(): jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
def test_a_second_device(): jax.devices()[1]
def test_pmap(): jax.pmap(abs)(np.ones(2))
def test_the_cpus_by_name(): jax.devices("cpu")[1]

@pytest.mark.devices(4)
def test_a_marked_mesh(): test_a_mesh()

@pytest.mark.devices(5)
def test_too_few(): jax.devices()[4]

@pytest.mark.gpu
def test_marked_for_a_card(): pytest.skip()

@pytest.mark.skipif(True, reason="needs a GPU")
def test_waiting_for_a_card(): pass
"""


def test_what_could_not_pass_on_one_gpu_fails_without_one(tmp_path):
    (tmp_path / "test_rules.py").write_text(TESTS)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "pytest", "-v", "-p", "conftest"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300).stdout
    assert dict(re.findall(r"^test_rules.py::test_(\w+) (\w+)", output, re.MULTILINE)) == {
        "a_mesh": "FAILED",
        "a_second_device": "FAILED",
        "pmap": "FAILED",
        "the_cpus_by_name": "PASSED",
        "a_marked_mesh": "PASSED",
        "too_few": "SKIPPED",
        "marked_for_a_card": "FAILED",
        "waiting_for_a_card": "ERROR",
    }
