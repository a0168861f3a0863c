"""Pixels at which offsets aim far more samples than the shapes suggest, on the path with atomics."""

from functools import partial

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import check, result_type, run

from jax_deform._backends import cuda, slabs

pytestmark = [pytest.mark.subset, pytest.mark.usefixtures("cuda_kernels")]

TERM = 0.1  # Added one by one in float32, 30,000 of these are 0.03% off, and 600,000 are 0.5% off.


@pytest.fixture
def patch(monkeypatch):
    """Changes the lowering, which JAX would otherwise not run again."""
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()


def gradient_of_x(case):
    return run(case, cotangent=np.full(result_type(case).shape, TERM, np.float32), wanted=("x",))[1]["x"]


def aimed_at_the_first_pixel(size, window):
    case = op.conv((1,), size, channels=1, features=1, groups=1, window=window, boundary="edge")
    offset, kernel = np.full_like(case.arrays["offset"], -1e6), np.ones_like(case.arrays["kernel"])
    return case.replace(offset=offset, kernel=kernel, mask=None, bias=None)


def assert_first_pixel_has_all(dx, terms):
    np.testing.assert_allclose(dx.flat[0], terms * TERM, rtol=1e-5)
    assert np.count_nonzero(dx) == 1


def test_every_tap_of_an_image():
    assert_first_pixel_has_all(gradient_of_x(aimed_at_the_first_pixel((256, 256), 3)), 256 * 256 * 9)


def test_a_crowd_that_no_single_slab_shows(patch):
    patch(cuda, "BUDGET_BYTES", 1)
    patch(slabs, "_largest_slab", lambda work, *_: work.resized((1, 1500)))
    assert_first_pixel_has_all(gradient_of_x(aimed_at_the_first_pixel((40_000,), 1)), 40_000)


def test_one_point_of_each_query_among_ordinary_ones():
    """Each group has crowds of its own. A poll of evenly spaced samples would see only one point of one group."""
    case = op.sample((1,), (300,), channels=2, queries=30_000, points=2).replace(weights=None)
    case.arrays["positions"][0, :, :, 1, 0] = 7.25, 200
    expected = case.analytic()[1](np.full(result_type(case).shape, TERM))["x"]
    np.testing.assert_allclose(gradient_of_x(case), expected, rtol=1e-5)


@pytest.mark.parametrize("sampling_ratio", [1, 0], ids=["fixed", "adaptive"])
def test_boxes_on_one_pixel(sampling_ratio):
    case = op.roi_align((1,), (40, 40), channels=1, output_size=1, sampling_ratio=sampling_ratio)
    case = case.replace(boxes=np.tile(np.float32([0, 0, 1, 1]), (1, 30_000, 1)), offset=None)
    assert_first_pixel_has_all(gradient_of_x(case), 30_000)


def check_with_every_pixel_as_a_crowd(patch, case):
    """One of very many slabs polls every sample and needs one vote, so the tables are as full as they can be."""
    patch(slabs, "Slab", partial(slabs.Slab, covering_count=2**14))
    check(case)


@op.cases(
    several_turns=op.conv((1,), (3, 4), channels=280, window=2),
    half_precision=op.aggregate(size=(3, 4), channels=48, window=2).astype("bfloat16"),
    shared_volume=op.aggregate((2, 2), (2, 3, 2), channels=6, window=2, boundary="edge").shared("x", 0),
    cubic=op.resample(method="cubic"),
)
def test_every_pixel_as_a_crowd(patch, case):
    check_with_every_pixel_as_a_crowd(patch, case)


def test_a_crowd_takes_no_vector_atomic(twin, patch):
    check_with_every_pixel_as_a_crowd(patch, op.aggregate(size=(3, 4), channels=48, window=2).astype("bfloat16"))
    assert twin.launches == 1 + 5
    assert twin.vector_atomic_bytes == 0
