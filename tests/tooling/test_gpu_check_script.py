"""scripts/gpu-check.sh, in a small checkout whose wheel has a package that only prints a line."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAIN = "print('the wheel ran')\n"
WHEEL = {
    "jax_deform/__init__.py": "",
    "jax_deform/__main__.py": MAIN,
    "jax_deform/_build.py": "",
    "jax_deform-0.dist-info/METADATA": "Metadata-Version: 2.1\nName: jax_deform\nVersion: 0\n",
    "jax_deform-0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "jax_deform-0.dist-info/RECORD": "",
}
CHECKOUT = {
    "jax_deform/__init__.py": "",
    "jax_deform/__main__.py": MAIN,
    "csrc/kernel.cu": "",
    **dict.fromkeys(["README.md", "pyproject.toml", "docs/index.md", "examples/one.py", "tests/test_one.py"], ""),
    f"dist/csrc-for-{sysconfig.get_python_version()}/kernel.cu": "",
}


@pytest.fixture
def gpu_check(tmp_path):
    for folder in ("benchmarks", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name, text in CHECKOUT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    with zipfile.ZipFile(tmp_path / "dist/jax_deform-0-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)

    def run(choice):
        environment = os.environ | {"PYTHON": sys.executable, "REHEARSE": "1", "OUT": str(tmp_path / "out")}
        command = [tmp_path / "scripts/gpu-check.sh", choice]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return run


def test_a_fresh_wheel_runs(gpu_check, tmp_path):
    done = gpu_check("self-check")
    assert done.returncode == 0, done.stdout
    assert "the wheel ran" in (tmp_path / "out/gpu-check-self-check.md").read_text()


@pytest.mark.parametrize("edited", ["csrc/kernel.cu", "csrc/new.h", "jax_deform/__main__.py"])
def test_a_stale_wheel_is_refused(gpu_check, tmp_path, edited):
    (tmp_path / edited).write_text("changed")
    done = gpu_check("self-check")
    assert done.returncode == 1
    assert Path(edited).name in done.stdout
    assert "not of this checkout; run 'make gpu-rebuild'" in done.stdout


def test_an_unknown_stage_gets_the_list(gpu_check):
    done = gpu_check("kernel")
    assert done.returncode == 1
    assert "no stage is called 'kernel'; choose one of: first-contact all" in done.stdout
