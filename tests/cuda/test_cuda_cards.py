"""A card that the build has no machine code for.

On a GPU each test compiles the handlers again, which takes minutes. Without one, the twin stands in for each build.
"""

import shutil
import subprocess

import jax
import pytest
from support import operators as op
from support.checks import check, forward, on_cpu
from twin import library

from jax_deform._backends.cuda import handlers

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not on_cpu() and not shutil.which("nvcc"), reason="needs nvcc"),
]


def compile_handlers(path, architecture, code):
    flags = ["-std=c++17", "-shared", "-Xcompiler=-fPIC", f"-gencode=arch={architecture},code={code}"]
    includes = [f"-I{library.CSRC}", "-isystem", jax.ffi.include_dir()]
    subprocess.run(["nvcc", *flags, *includes, *library.handler_sources(), "-o", path], check=True)
    return path


@pytest.fixture
def use_build(cuda_kernels, request, tmp_path, monkeypatch):
    """Sends the custom calls to another build, whose targets are registered under a prefix."""
    custom_call = handlers.custom_call

    def use(architecture, code):
        if on_cpu():
            library.register(library.build(), "cpu", prefix=code)
            request.getfixturevalue("twin").wrong_card = code.startswith("sm_")
        else:
            library.register(compile_handlers(tmp_path / f"{code}.so", architecture, code), "CUDA", prefix=code)
        monkeypatch.setattr(handlers, "custom_call", lambda target, *rest: custom_call(code + target, *rest))
        jax.clear_caches()

    yield use
    jax.clear_caches()


def test_ptx_alone_runs(use_build):
    use_build("compute_75", "compute_75")
    for reproducible in (False, True):
        case = op.conv(channels=16, reproducible=reproducible).astype("bfloat16")
        assert f"@compute_75{handlers.FORWARD}" in jax.jit(case.function()).lower(case.arrays).as_text()
        check(case)


def test_machine_code_for_another_card_is_an_error(use_build):
    other = "80" if on_cpu() or not jax.devices()[0].compute_capability.startswith("8.") else "90"
    use_build(f"compute_{other}", f"sm_{other}")
    with pytest.raises(jax.errors.JaxRuntimeError, match="launch failed with cudaErrorNoKernelImageForDevice"):
        forward(op.conv())
