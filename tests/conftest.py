import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

# Compiling small programs is most of the suite's time, and XLA's older CPU code generator takes a third as long.
# Newer versions of JAX, on which CI repeats the subset, run with their defaults.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1")

# For `benchmarks`. It goes last, so that the checkout's jax_deform does not hide the installed one.
sys.path.append(str(Path(__file__).parents[1]))

# Sharding tests need several devices, and the count is fixed once a backend starts.
jax.config.update("jax_num_cpu_devices", 4)

pytest.register_assert_rewrite("support")

from support.gpu_machine import pytest_runtest_makereport, visible_devices  # noqa: E402, F401


def pytest_ignore_collect(collection_path, config):
    """The oracles import their packages, so that a missing one fails. Runs that do not ask for them need none."""
    markers = config.getoption("markexpr")
    if collection_path.name == "torchax_example":  # It has a venv of its own, so only its own marker asks for it.
        return markers != "torchax" or None
    asked = not markers or "oracle" in markers.replace("not oracle", "")
    return (collection_path.name == "oracles" and not asked) or None


@pytest.fixture(params=["native", "xla"])
def implementation(request):
    return request.param


@pytest.fixture(scope="session")
def examples_folder():
    return Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="session")
def load_example(examples_folder):
    """Loads a script by path, as the repository's root need not be importable."""
    return lambda name: SimpleNamespace(**runpy.run_path(str(examples_folder / f"{name}.py")))
