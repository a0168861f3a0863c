"""`pytest -p twin.plugin` runs whatever asks for the native CPU kernels on the CUDA kernels' host twin."""

import re
from unittest import mock

import jax
import pytest

from twin import library


def pytest_configure():
    jax.config.update("jax_platforms", "cpu")


def pytest_report_header():
    return "native kernels: the host twin of the CUDA kernels"


@pytest.fixture(scope="session", autouse=True)
def _twin_as_native_kernels():
    from support import transforms

    def handler_calls(hlo, direction):
        return re.findall(f'target="jax_deform_cuda_gather_{direction}"', hlo)

    library.load()
    # `assert_trains_on_kernels` must look for the CUDA handlers.
    with library.cuda_lowering("cpu"), mock.patch.object(transforms, "kernel_calls", handler_calls):
        yield


def pytest_sessionstart():
    """The twin runs on the CPU, but does not make the CPU kernels' promises."""
    from support import checks  # Not before tests/conftest.py has asked for its asserts to be rewritten.

    checks.on_cpu_kernels = lambda: False
