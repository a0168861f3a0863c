"""Every row of the table of filters, on every back end, against SciPy and JAX's own resizing."""

import jax
import numpy as np
import pytest
from scipy import ndimage
from support import operators as op
from support.checks import assert_close, assert_equal, check

import jax_deform
from jax_deform._core import interpolation

WIDE_METHODS = ("catmull_rom", "bspline2", "bspline3", "bspline4", "bspline5")
PADDING = 12  # SciPy is inexact outside an image, so it reads one that NumPy has padded by this much.


@op.native_in_subset
@pytest.mark.parametrize(
    ("degree", "size", "boundary"),
    [
        (2, (5, 6), "zeros"),
        (2, (4, 5, 3), "wrap"),
        (3, (2, 7), "edge"),
        (3, (3, 1, 4), "symmetric"),
        (4, (9,), "reflect"),
        (4, (5, 6), "wrap"),
        (5, (4, 5, 6), "zeros"),
        (5, (7, 2), "reflect"),
    ],
    ids=str,
)
def test_b_splines_are_scipys(degree, size, boundary, implementation):
    rng, rank = np.random.default_rng(0), len(size)
    x, cotangent = rng.normal(size=size), rng.normal(size=(2,) * (rank - 1) + (5,))
    positions = rng.uniform(-3, np.add(size, 2), (*cotangent.shape, rank))
    positions[..., 0, :] = np.round(2 * positions[..., 0, :]) / 2  # Where one polynomial piece meets the next.

    def oracle(x, positions):
        padded = np.pad(x, PADDING, "constant" if boundary == "zeros" else boundary)
        return ndimage.map_coordinates(padded, np.moveaxis(positions + PADDING, -1, 0), order=degree, prefilter=False)

    def ours(x, positions):
        options = {"method": f"bspline{degree}", "boundary": boundary, "implementation": implementation}
        return jax_deform.resample(x[..., None], positions, **options)[..., 0]

    y, pullback = jax.vjp(ours, np.float32(x), np.float32(positions))
    dx = [(oracle(pixel.reshape(size), positions) * cotangent).sum() for pixel in np.eye(x.size)]
    slopes = [(oracle(x, positions + step) - oracle(x, positions - step)) / 2e-6 for step in 1e-6 * np.eye(rank)]
    expected = oracle(x, positions), np.reshape(dx, size), np.stack(slopes, -1) * cotangent[..., None]
    assert_close((y, *pullback(np.float32(cotangent))), expected)


def test_catmull_rom_enlarges_as_jax_does(implementation):
    """Away from the border, where JAX rescales the weights."""
    x = np.random.default_rng(0).standard_normal((8, 9, 2), np.float32)
    positions = (np.moveaxis(np.indices((24, 27)), 0, -1) + 0.5) / 3 - 0.5
    y = jax_deform.resample(x, positions, method="catmull_rom", implementation=implementation)
    assert_close(y[5:-5, 5:-5], jax.image.resize(x, (24, 27, 2), "cubic")[5:-5, 5:-5])


@pytest.mark.subset
@pytest.mark.parametrize("method", WIDE_METHODS)
@pytest.mark.parametrize(
    ("build", "size", "channels", "boundary"),
    [(op.warp, (9, 21), 3, ("edge", "zeros")), (op.splat, (3, 5, 4), 22, "symmetric"), (op.resample, (40,), 2, "wrap")],
    ids=["warp", "splat", "resample"],
)
def test_each_operator(build, size, channels, boundary, method):
    check(build((2,), size, channels, method=method, boundary=boundary))


@pytest.mark.parametrize("degree", [2, 3, 4, 5])
def test_every_derivative_of_a_b_spline(degree, implementation):
    """The last derivative that is not zero is a difference of that order. It is the right-hand one at a knot."""
    x = np.random.default_rng(0).standard_normal(12, np.float32)

    def function(position):
        options = {"method": f"bspline{degree}", "implementation": implementation}
        return jax_deform.resample(x[:, None], position.reshape(1, 1), **options)[0, 0]

    for _ in range(degree):
        function = jax.jacfwd(function)
    knot = np.float32(3 + (degree - 1) / 2)
    assert_close(jax.jit(function)(knot), np.diff(x, degree)[3], 1e-4)


@pytest.mark.parametrize("method", WIDE_METHODS)
def test_a_nan_reaches_only_the_samples_that_give_it_weight(method, implementation):
    x = np.where(np.arange(11) == 5, np.nan, 1)[:, None]
    reach = 0 if method == "catmull_rom" else int(method[-1]) // 2
    y = jax_deform.warp(x, [[0]], method=method, boundary="edge", implementation=implementation)
    assert_equal(np.isnan(y[:, 0]), np.abs(np.arange(11) - 5) <= reach)


@pytest.mark.subset
def test_a_new_method_is_a_row_of_the_table(implementation, monkeypatch):
    """This filter takes the mean of the nearest pixel's two neighbours."""
    monkeypatch.setitem(interpolation.FILTERS, "beside", interpolation.Filter(2, ((0, 0, 1), (0, 0, 0), (0, 0, 1))))
    y = jax_deform.resample([[1], [2], [4], [8]], [[0.9], [2.4]], method="beside", implementation=implementation)
    assert_equal(y[:, 0], np.array([2.5, 5]))


@op.native_in_subset
@pytest.mark.parametrize("flow", [-0.5 + 2**-25, -0.5, -0.5 - 2**-24, 2**23 + 1, -(2**23) + 0.5])
def test_nearest_rounds_the_exact_position(flow, implementation):
    x = np.arange(7.0)[:, None]
    y = jax_deform.warp(x, np.float32([[flow]]), method="nearest", boundary="wrap", implementation=implementation)
    assert_equal(y, np.rint(x + flow) % 7)


@pytest.mark.parametrize("method", WIDE_METHODS)
def test_a_flow_that_is_not_finite_spoils_only_its_own_place(method, implementation):
    flow = np.where(np.arange(9) == 4, np.inf, 0.25)[:, None]
    y = jax_deform.splat(np.ones((9, 2)), flow, method=method, implementation=implementation)
    assert_equal(np.isnan(y), np.isinf(flow).repeat(2, 1))


@op.native_in_subset
@pytest.mark.parametrize("degree", [2, 3, 4, 5])
def test_no_weight_of_a_b_spline_is_negative(degree, implementation):
    """The first pixel's weight falls to zero at the next knot, where its polynomial cancels."""
    positions = (degree + 1) / 2 - np.geomspace(1e-6, 0.1, 500, dtype=np.float32)[:, None]
    options = {"method": f"bspline{degree}", "implementation": implementation}
    assert jax_deform.resample(np.eye(8)[:, :1], positions, **options).min() >= 0
    assert jax_deform.resample(np.zeros((8, 1)), positions - 1, fill_value=np.inf, **options).min() >= 0
