"""With implementation="xla", a pixel that very many samples meet keeps its gradient within 0.1%."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.checks import check

import jax_deform

TERM = np.float32(0.1)  # Not a power of two, which would add up exactly for longer.
XLA = {"implementation": "xla"}


def gradient_of(function):
    return jax.jit(jax.grad(lambda x: (TERM * function(x)).sum()))


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_every_tap_beyond_one_corner(symbolic):
    offset, kernel, x = np.full((1, 1, 1, 9, 2), -1e4, np.float32), np.ones((3, 3, 1, 1)), jnp.ones((540, 960, 1))
    gradient = gradient_of(lambda x: jax_deform.deform_conv(x, offset, kernel, boundary="edge", **XLA))
    if symbolic:
        gradient = jax.export.export(gradient)(jax.export.symbolic_args_specs(x, "h, w, 1")).call
    dx = np.asarray(gradient(x))
    assert dx[0, 0, 0] == pytest.approx(0.1 * 9 * x.size, rel=1e-3)
    assert np.count_nonzero(dx) == 1


@pytest.mark.parametrize(("size", "method"), [((600_000,), "cubic"), ((700, 900), "linear"), ((80, 90, 85), "linear")])
def test_every_third_sample_among_others(size, method):
    flow = np.zeros((*size, len(size)), np.float32)
    flow.reshape(-1, len(size))[::3] = -1e7
    gradient = gradient_of(lambda x: jax_deform.warp(x, flow, method=method, boundary="edge", **XLA))
    dx = np.asarray(gradient(jnp.ones((*size, 2)))).reshape(-1, 2)
    np.testing.assert_allclose(dx[0], 0.1 * len(dx) / 3, rtol=1e-3)
    np.testing.assert_allclose(dx[1:], np.outer(np.arange(1, len(dx)) % 3 != 0, [TERM, TERM]), rtol=1e-6)


def test_crowds_of_every_size_in_each_image_and_group():
    counts = 2 ** np.arange(10, 20)
    pixels = np.random.default_rng(0).permutation(np.repeat(np.arange(10), counts))
    firsts = np.array([[0, 100], [5000, 50]])  # For each image and group.
    positions = np.float32(firsts[:, None] + pixels[:, None])[..., None, None]
    dx = gradient_of(lambda x: jax_deform.deform_sample(x, positions, **XLA))(jnp.ones((2, 2**20, 2)))
    for (image, group), first in np.ndenumerate(firsts):
        np.testing.assert_allclose(dx[image, first : first + 10, group], 0.1 * counts, rtol=1e-3)


@pytest.mark.parametrize("crowd", [0, 200_000])
def test_fewer_samples_than_pixels(crowd):
    pixels = np.random.default_rng(0).permutation(np.r_[np.zeros(crowd), 1 + np.arange(250_000 - crowd)])
    gradient = gradient_of(lambda x: jax_deform.resample(x, np.float32(pixels[:, None]), **XLA))
    assert "stablehlo.case" in gradient.lower(jnp.ones((2**20, 1))).as_text()  # It looks for a crowd first.
    dx = gradient(jnp.ones((2**20, 1)))
    np.testing.assert_allclose(dx[:, 0], 0.1 * np.bincount(pixels.astype(int), minlength=2**20), rtol=1e-3)


def test_a_splat_of_a_whole_image_into_one_pixel():
    flow = np.float32([3, 4] - np.moveaxis(np.indices((1000, 1000)), 0, -1))
    assert jax_deform.splat(jnp.full((1000, 1000, 1), TERM), flow, **XLA)[3, 4, 0] == pytest.approx(1e5, rel=1e-3)


@pytest.mark.parametrize("sampling_ratio", [2, 0])
def test_boxes_that_pad_a_list(sampling_ratio):
    boxes, options = np.zeros((10_000, 4), np.float32), {"output_size": 7, "sampling_ratio": sampling_ratio}
    boxes[:, 2:] = 0.25
    dx = gradient_of(lambda x: jax_deform.deform_roi_align(x, boxes, **options, **XLA))(jnp.ones((400, 400, 1)))
    assert dx[0, 0, 0] == pytest.approx(0.1 * 49 * len(boxes), rel=1e-3)


@pytest.mark.parametrize("shared", [False, True], ids=["own_images", "shared_image"])
def test_the_crowded_pixels_and_all_the_others(shared):
    case = op.conv((2,), (40, 40), 6, features=4, groups=3, boundary="edge")
    case.arrays["offset"][:, ::2] = -1e4
    check(case.shared("x", 0) if shared else case, "xla", wanted=("x",))
