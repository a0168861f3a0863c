"""`jax.debug_nans` with `jax.disable_jit` looks at every intermediate array, and finite arguments must make no NaN."""

import contextlib

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_close, both_passes, expectation

import jax_deform
from jax_deform import compat


@contextlib.contextmanager
def checking_every_step():
    with jax.debug_nans(True), jax.disable_jit():
        yield


@op.cases(
    **{name: build() for name, build in op.OPERATORS.items()},
    discrete=op.attention(method="discrete"),
    filled=op.warp(method="nearest", fill_value=3),
)
def test_operators(case):
    cotangent, expected = expectation(case)
    with checking_every_step():
        found = both_passes(case.function(), case.floats)(case.arrays, cotangent)
    assert_close(found, expected)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


_IMAGE, _GRID = normal(1, 2, 3, 3), normal(1, 2, 2, 2)
_COMPAT = {
    "grid_sample": (compat.grid_sample, [_IMAGE, _GRID]),
    "reflected": (lambda *arrays: compat.grid_sample(*arrays, "bilinear", "reflection", True), [_IMAGE, _GRID]),
    "roi_align": (lambda *arrays: compat.roi_align(*arrays, 2), [_IMAGE, np.float32([[0, 0, 1, 2, 1]])]),
    "map_coordinates": (lambda *arrays: compat.map_coordinates(*arrays, 1, cval=1), [normal(3), normal(1, 4)]),
    "deform_conv2d": (compat.deform_conv2d, [_IMAGE, normal(1, 18, 1, 1), _IMAGE]),
    "dcnv3": (
        lambda *arrays: compat.dcnv3(*arrays, 3, groups=1, offset_scale=2, remove_center=True),
        [normal(1, 3, 3, 2), normal(1, 1, 1, 16), normal(1, 1, 1, 8)],
    ),
    "dcnv4": (lambda *arrays: compat.dcnv4(*arrays, 3, groups=1), [normal(1, 3, 3, 2), normal(1, 1, 1, 27)]),
}


@pytest.mark.parametrize(("function", "arrays"), _COMPAT.values(), ids=_COMPAT)
def test_compat(function, arrays):
    passes = jax.value_and_grad(lambda arrays: function(*arrays).sum())
    with checking_every_step():
        found = passes(arrays)
    assert_close(found, jax.jit(passes)(arrays))


def test_a_nan_coordinate_is_still_reported():
    x, flow = np.ones((3, 1), np.float32), np.float32([[0], [np.nan], [0]])
    with checking_every_step(), pytest.raises(FloatingPointError):
        jax_deform.splat(x, flow)
