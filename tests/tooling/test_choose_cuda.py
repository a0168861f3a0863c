"""Which builds have the CUDA kernels, and what the others say. A mock stands in for nvcc."""

import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from jax_deform._backends.cuda import missing

MOCK_NVCC = Path(__file__).with_name("mock-nvcc")
PROJECT = f"""
cmake_minimum_required(VERSION 3.24)
project(choice LANGUAGES NONE)
set(cuda_choice ${{JAX_DEFORM_CUDA}})
include("{Path(__file__).parents[2] / "csrc/choose_cuda.cmake"}")
"""


@pytest.fixture
def configure(tmp_path):
    """Gives CMake's exit status and its output on one line. The mock is the first nvcc on PATH."""
    if not shutil.which("cmake"):
        pytest.skip("needs CMake on PATH")
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "nvcc").symlink_to(MOCK_NVCC)

    def configure(choice, **variables):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDACXX": ""} | variables
        command = ["cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DJAX_DEFORM_CUDA={choice}"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return configure


@pytest.mark.parametrize(
    ("choice", "variables", "reason"),
    [
        ("AUTO", {}, "/nvcc is from CUDA 12.0, and the kernels need 12.1 or later"),
        ("AUTO", {"MOCK_CUDA_RELEASE": "9.2", "CUDACXX": f"{MOCK_NVCC} -w"}, "/mock-nvcc is from CUDA 9.2"),
        ("AUTO", {"MOCK_CUDA_RELEASE": "13.0"}, "nvcc could not compile a test program"),
        ("AUTO", {"CUDACXX": "/nowhere/nvcc"}, "no nvcc was found"),
        ("OFF", {}, "JAX_DEFORM_CUDA was OFF"),
    ],
    ids=["old", "named_by_cudacxx", "broken", "absent", "off"],
)
def test_the_build_goes_on_for_the_cpu_alone(configure, choice, variables, reason):
    status, output = configure(choice, **variables)
    assert status == 0, output
    assert reason in output.split("Building for the CPU alone:")[1]


def test_on_names_the_version_needed(configure):
    status, output = configure("ON")
    assert status != 0
    assert "is from CUDA 12.0, and the kernels need 12.1 or later" in output
    assert "JAX_DEFORM_CUDA=PYPI" in output


def test_on_accepts_the_oldest_version(configure):
    status, output = configure("ON", MOCK_CUDA_RELEASE="12.1")
    assert status == 0, output
    assert "CPU alone" not in output


@pytest.mark.parametrize(
    ("build", "error", "cause"),
    [
        (
            types.SimpleNamespace(WHY_NO_CUDA="nvcc is old"),
            ModuleNotFoundError(),
            "no CUDA kernels, because nvcc is old",
        ),
        (None, ModuleNotFoundError(), "no CUDA kernels"),
        (None, ImportError("jaxlib is old"), "jaxlib is old"),
    ],
    ids=["recorded", "not_installed", "built_but_not_loaded"],
)
def test_the_user_gets_the_cause_and_the_command(monkeypatch, build, error, cause):
    monkeypatch.setitem(sys.modules, "jax_deform._build", build)
    assert f"{cause}. To build them, run `JAX_DEFORM_CUDA=PYPI pip install .`" in missing.explain(error)
