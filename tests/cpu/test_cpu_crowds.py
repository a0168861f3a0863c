"""Offsets that aim very many samples at one pixel, which shapes cannot show, still give it its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_equal, check, cpu_only, quick_jit, run
from support.cpu_algorithms import observed

import jax_deform

pytestmark = cpu_only("the CUDA kernels have tests of their own")

TERM = np.float32(0.1)  # Not a power of two, which would add up exactly for longer.


def _image_gradient(function, shape, dtype="float32"):
    return np.asarray(jax.jit(jax.grad(lambda x: (TERM * function(x)).sum()))(jnp.ones(shape, dtype)), np.float64)


@pytest.mark.parametrize("size", [(1080, 1920), (256, 256)], ids=str)
def test_every_tap_beyond_one_corner(size):
    offset = np.full((1, 1, 1, 9, 2), -1e4, np.float32)
    dx = _image_gradient(
        lambda x: jax_deform.deform_conv(x, offset, np.ones((3, 3, 1, 1)), boundary="edge"), (*size, 1)
    )
    assert dx[0, 0, 0] == pytest.approx(0.1 * 9 * np.prod(size), rel=1e-6)
    assert np.count_nonzero(dx) == 1


@pytest.mark.parametrize("method", ["linear", "cubic"])
@pytest.mark.parametrize("size", [(600_000,), (700, 900), (80, 90, 85)], ids=str)
def test_every_third_sample_among_others(size, method):
    flow = np.zeros((*size, len(size)), np.float32)
    flow.reshape(-1, len(size))[::3] = -1e7 - 0.5 * (len(size) == 1)
    dx = _image_gradient(lambda x: jax_deform.warp(x, flow, method=method, boundary="edge"), (*size, 2))
    np.testing.assert_allclose(dx.reshape(-1, 2)[0], 0.1 * np.prod(size) / 3, rtol=1e-5)


@pytest.mark.parametrize("method", ["linear", "cubic"])
def test_a_small_table_is_flushed_and_not_summed_again(method):
    positions = np.full((1000, 1000, 2), -3.5, np.float32)
    with observed() as ran:
        dx = _image_gradient(lambda x: jax_deform.resample(x, positions, method=method, boundary="edge"), (40, 40, 1))
    assert dx[0, 0, 0] == pytest.approx(1e5, rel=1e-3)
    assert "crowds" not in ran


def test_more_polled_pixels_than_counters():
    """Each box is one bin over the same 1,600 pixels."""
    boxes = np.tile(np.float32([0, 0, 40, 40]), (40_000, 1))
    dx = _image_gradient(lambda x: jax_deform.deform_roi_align(x, boxes, output_size=1, sampling_ratio=0), (80, 80, 1))
    np.testing.assert_allclose(dx[:40, :40], 0.1 * len(boxes) / 1600, rtol=1e-6)


def test_boxes_that_pad_a_list():
    boxes = np.zeros((20_000, 4), np.float32)
    dx = _image_gradient(lambda x: jax_deform.deform_roi_align(x, boxes, output_size=7), (400, 400, 1))
    assert dx[0, 0, 0] == pytest.approx(0.1 * 49 * len(boxes), rel=1e-6)


def _crowded(case):
    """Half the rows aim between the same few pixels, and the others beyond a corner."""
    coordinates = case.arrays[case.coordinates].copy()
    coordinates[:, ::2] = -1e4
    if case.coordinates == "positions":
        coordinates[:, 1::2] = 2.25
    return case.replace(**{case.coordinates: coordinates})


_CONV = op.conv((2,), (90, 90), 6, features=4, groups=3, feature_group_count=2, boundary="edge")


@op.cases(
    conv=_crowded(_CONV),
    half=_crowded(_CONV).astype("bfloat16"),
    shared_image=_crowded(_CONV).shared("x", 0),
    points=_crowded(op.sample((2,), (70, 60), 4, queries=30_000, boundary="edge")),
)
@pytest.mark.subset
def test_the_patched_pixels_and_all_the_others(case):
    with observed() as ran:
        check(case, wanted=("x",))
    assert "crowds" in ran


@pytest.mark.parametrize(("channels", "features"), [(4, 6), (16, 6), (16, 128)])
def test_a_crowd_in_every_row(channels, features):
    """A wide group's crowds are multiplied by the kernel last, unless they are too many."""
    offset, kernel = np.float32([0, -1e5]).reshape(1, 1, 1, 1, 2), np.ones((1, 9, channels, features), np.float32)
    offset = np.broadcast_to(offset, (1, 1, 1, 9, 2))
    dx = _image_gradient(lambda x: jax_deform.deform_conv(x, offset, kernel, boundary="edge"), (120, 4200, channels))
    np.testing.assert_allclose(dx[:, 0], 0.1 * features * 9 * 4200, rtol=1e-5)
    assert not dx[:, 1:].any()


def test_one_image_under_several_kernels():
    case = _crowded(_CONV).shared("x", 0).replace(bias=None)
    kernels = np.stack([case.arrays["kernel"], 2 * case.arrays["kernel"]])
    mapped = jax.vmap(lambda x, kernel: case.function()(case.arrays | {"x": x, "kernel": kernel}), (None, 0))
    dx = quick_jit(jax.grad(lambda x: mapped(x, kernels).sum()))(case.arrays["x"])
    y, pullback = case.analytic()
    np.testing.assert_allclose(dx[0, 0, 0], 3 * pullback(np.ones_like(y))["x"][0, 0, 0], rtol=1e-5)


def test_a_crowded_transposed_image_keeps_its_bits_in_a_batch():
    case = _crowded(op.transposed((3,), (90, 90), 2, features=2, boundary="edge"))
    assert_equal(run(case.example(2), wanted=("kernel",))[0], run(case, wanted=("kernel",))[0][2])
