"""The CPU handlers, called directly, refuse what the Python layer would never send them."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_deform  # noqa: F401  Registers the handlers.

pytestmark = pytest.mark.subset

ABSENT = np.zeros(0, np.uint8)
INPUTS = ("x", "offset", "mask", "kernel", "bias")
GEOMETRY = {
    "levels": [4, 5],
    "output_shape": [4, 5],
    "kernel_shape": [1, 2],
    "strides": [1, 1],
    "pad_low": [0, 0],
    "dilation": [1, 1],
    "boundary": [0, 2],
    "filters": [-1, 1, 1, 0] * 2,
    "filter_denominator": [1],
    "never_negative": [0, 0],
    "level_taps": [2],
}
OPTIONS = {"may_round_samples": True, "may_approximate": False, "ignores_batch": False}


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def call(backward, **changes):
    """A valid call on two images of 6 channels, but for `changes`. None leaves an attribute out."""
    arrays = {
        "x": ones(2, 20, 6),
        "offset": 0 * ones(2, 4, 5, 3, 2, 2),
        "mask": ones(2, 4, 5, 3, 2),
        "kernel": ones(1, 2, 3, 4),
        "bias": ones(1, 4),
    }
    arrays |= {f"d{name}": array for name, array in arrays.items()}
    arrays |= {"y": ones(2, 4, 5, 4), "workspace": ones(1 << 20, dtype=np.uint8)} | changes
    attributes = {name: changes.get(name, value) for name, value in GEOMETRY.items()}
    attributes = {name: np.asarray(value) for name, value in attributes.items() if value is not None} | OPTIONS
    operands, results = ((*INPUTS, "y"), [f"d{name}" for name in INPUTS]) if backward else (INPUTS, ["y"])
    types = [jax.ShapeDtypeStruct(arrays[name].shape, arrays[name].dtype) for name in (*results, "workspace")]
    handler = jax.ffi.ffi_call(f"jax_deform_cpu_{'backward' if backward else 'forward'}", types)
    with jax.default_device(jax.devices("cpu")[0]):
        return [np.asarray(result) for result in handler(*(arrays[name] for name in operands), **attributes)]


def test_the_unchanged_call_is_valid():
    np.testing.assert_array_equal(call(backward=False)[0], 2 * 3 + 1)
    dx, _, _, dkernel, dbias, _ = call(backward=True)
    np.testing.assert_array_equal(dx, 2 * 2)
    np.testing.assert_array_equal(dkernel, 2 * 20)
    np.testing.assert_array_equal(dbias, 2 * 20)


EITHER_PASS = [
    ({"x": ones(2, 19, 6), "dx": ABSENT}, "x must be a batch"),
    ({"x": ones(3, 20, 6), "dx": ABSENT}, "must be a batch"),
    ({"x": ones(), "dx": ABSENT}, "x must have 1 batch axes"),
    ({"x": ones(2, 20, 0), "dx": ABSENT}, "taps times channels"),
    ({"x": ones(2, 20, 6, dtype=np.int32)}, "x must be float32"),
    ({"x": ABSENT}, "x is needed"),
    ({"offset": ABSENT}, "a call without an offset is a plain convolution"),
    ({"offset": ones(2, 4, 5, 3, 2, 1), "doffset": ABSENT}, "offset must be a batch"),
    ({"offset": ones(2, 4, 4, 3, 2, 2), "doffset": ABSENT}, "offset must be a batch"),
    ({"offset": ones(2, 4, 5, 4, 2, 2), "doffset": ABSENT}, "groups must divide"),
    ({"offset": ones(2, 4, 5, 0, 2, 2), "doffset": ABSENT}, "groups must divide"),
    ({"mask": ones(2, 4, 5, 1, 2), "dmask": ABSENT}, "mask must be a batch"),
    ({"kernel": ones(1, 3, 3, 4), "dkernel": ABSENT}, "kernel must be a batch"),
    ({"kernel": ones(1, 2, 4, 4)}, "equal groups"),
    ({"kernel": ones(1, 2, 0, 4)}, "equal groups"),
    ({"kernel": ones(1, 2, 2, 4)}, "equal groups"),
    ({"kernel": ABSENT}, "a bias needs a kernel"),
    ({"bias": ones(1, 5), "dbias": ABSENT}, "bias must be a batch"),
    ({"y": ones(2, 4, 5, 5)}, "must be a batch"),
    ({"y": ABSENT}, "must be present"),
    ({"workspace": ones(100, dtype=np.uint8)}, "workspace needs at least"),
    ({"levels": [4, 6]}, "x must be a batch"),
    ({"levels": [4, 0]}, "levels must lie between"),
    ({"levels": [2**20, 2**20]}, "levels must have at most"),
    ({"levels": [4, 5, 1]}, "levels must hold"),
    ({"levels": [1, 5] * 4}, "level_taps must share"),
    ({"level_taps": [5]}, "level_taps must share"),
    ({"filters": [1, 0, 0]}, "filters must hold a square table"),
    ({"filters": [0] * 98}, "with 1 to 6 rows"),
    ({"filter_denominator": [0]}, "filter_denominator must be one positive"),
    ({"output_shape": [1, 1, 4, 5]}, "1 to 3 axes"),
    ({"output_shape": [-4, -5]}, "output_shape must lie between"),
    ({"kernel_shape": [2**20, 2**20]}, "kernel_shape must have at most"),
    ({"strides": [1]}, "strides must have 2 values"),
    ({"strides": [1, 2**28]}, "the window must stay within"),
    ({"pad_low": [0, -(2**40)]}, "pad_low must lie between"),
    ({"dilation": [1.0, 1.0]}, "dilation is missing or has the wrong type"),
    ({"boundary": [0, 5]}, "boundary must lie between"),
    ({"boundary": None}, "boundary is missing"),
]
CASES = [
    *((backward, *case) for case in EITHER_PASS for backward in (False, True)),
    (False, {"y": ones(1, 4, 5, 4)}, "y must have the whole batch"),
    (True, {"dx": ones(1, 20, 6)}, "dx must have the shape of x"),
    (True, {"doffset": ones(2, 1, 5, 3, 2, 2)}, "doffset must have the shape of offset"),
    (True, {"mask": ABSENT}, "dmask must have the shape of mask"),
    (True, {"dkernel": ones(1, 2, 3, 2)}, "dkernel must have the shape of kernel"),
    (True, {"dbias": ones(2, 4)}, "dbias must have the shape of bias"),
    (True, {"dkernel": ones(1, 2, 3, 4, dtype=np.float16)}, "dkernel is a sum"),
    (True, {"x": ones(1, 20, 6), "dx": ones(1, 20, 6, dtype=np.float16)}, "dx is a sum"),
    (True, {"mask": ones(2, 1, 5, 3, 2), "dmask": ones(2, 1, 5, 3, 2, dtype=np.float16)}, "dmask is a sum"),
    (True, {"x": ABSENT, "doffset": ABSENT, "dmask": ABSENT}, "x is needed"),
]


@pytest.mark.parametrize(("backward", "changes", "message"), CASES)
def test_inconsistent_call_is_an_error(backward, changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call(backward, **changes)


def chosen_instruction_set(name, folder):
    code = "from jax_deform._backends import cpu; print(cpu.extension.instruction_set)"
    environment = os.environ | {"JAX_DEFORM_ISA": name}
    return subprocess.run([sys.executable, "-c", code], env=environment, cwd=folder, capture_output=True, text=True)


def test_environment_lowers_the_instruction_set(tmp_path):
    assert chosen_instruction_set("Baseline", tmp_path).stdout.strip() == "baseline"
    assert "avx2, avx512 or avx512_bf16, got 'sse'" in chosen_instruction_set("sse", tmp_path).stderr
