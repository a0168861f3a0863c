"""The interpolating splines against SciPy's, and what each method does to a blob that it moves many times."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from support import operators as op
from support.checks import assert_close, assert_equal, quick_jit

import jax_deform
from jax_deform import compat

PADDING = 60  # SciPy is inexact on tiny images and far outside, so it reads one that NumPy has padded by this much.
TOLERANCES = {"float32": 5e-5, "float64": 1e-10}
SCIPY_MODES = {"zeros": "grid-constant", "edge": "nearest", "wrap": "grid-wrap", "reflect": "mirror"}
SCIPY_MODES["symmetric"] = "reflect"


def by_scipy(x, points, degree, boundary, fill=0):
    for axis, name in enumerate([boundary] * x.ndim if isinstance(boundary, str) else boundary):
        widths = [(PADDING * (other == axis),) * 2 for other in range(x.ndim)]
        x = np.pad(x, widths, constant_values=fill) if name == "zeros" else np.pad(x, widths, name)
    return ndimage.map_coordinates(x, np.transpose(points) + PADDING, order=degree, mode="mirror")


def image_and_points(size, reach=6):
    """The points are multiples of 1/64, so float32 holds them."""
    rng = np.random.default_rng(size)
    points = rng.integers(-64 * reach, 64 * (np.array(size) + reach), (40, len(size))) / 64
    return rng.normal(size=size).astype(np.float32).astype(np.float64), points


def ours(x, points, degree, **options):
    return jax_deform.sample_points(x[..., None], points, method=f"spline{degree}", **options)[:, 0]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("boundary", op.BOUNDARIES)
def test_every_degree_and_boundary(boundary, dtype):
    x, points = image_and_points((7,), reach=25)
    with jax.enable_x64(dtype == "float64"):
        every = quick_jit(lambda *arrays: [ours(*arrays, degree, boundary=boundary) for degree in range(2, 6)])
        found = every(x.astype(dtype), points.astype(dtype))
    assert {y.dtype.name for y in found} == {dtype}
    expected = [by_scipy(x, points, degree, boundary) for degree in range(2, 6)]
    assert_close(found, expected, TOLERANCES[dtype], scale=np.abs(x).max())


@op.native_in_subset
@pytest.mark.parametrize(
    ("degree", "size", "boundary", "fill"),
    [
        (2, (1, 2), "reflect", 0),
        (3, (6, 5), "zeros", 2.5),
        (3, (3, 1, 4), ("edge", "symmetric", "zeros"), -1.0),
        (4, (5, 9), ("wrap", "edge"), 0),
        (5, (4, 3), ("zeros", "reflect"), 0),
    ],
    ids=str,
)
def test_results_and_gradients(degree, size, boundary, fill, implementation):
    (x, points), rng = image_and_points(size), np.random.default_rng(1)
    oracle = functools.partial(by_scipy, degree=degree, boundary=boundary, fill=fill)
    function = functools.partial(ours, degree=degree, boundary=boundary, fill_value=fill, implementation=implementation)
    cotangent, direction = rng.normal(size=len(points)), rng.normal(size=size)

    def passes(x, points, cotangent):
        y, pullback = jax.vjp(function, x, points)
        return y, *pullback(cotangent)

    y, dx, dpoints = quick_jit(passes)(*map(np.float32, (x, points, cotangent)))
    expected = oracle(x, points)
    slopes = [(oracle(x, points + step) - oracle(x, points - step)) / 2e-6 for step in 1e-6 * np.eye(len(size))]
    assert_close((y, dpoints), (expected, np.stack(slopes, -1) * cotangent[:, None]), 5e-5)
    change = (oracle(x + direction, points) - expected) @ cotangent
    assert_close(np.vdot(dx, direction), change, 5e-5, scale=np.abs(dx).sum())


def test_warp_resample_and_points_agree_and_keep_the_pixels():
    x, flow = op.warp().arrays.values()
    positions = np.moveaxis(np.indices((4, 5)), 0, -1) + flow
    expected = [by_scipy(np.float64(x[1, ..., 2]), positions[1].reshape(-1, 2), 3, "edge")]
    options = {"method": "Spline3", "boundary": "edge"}
    for y in jax_deform.warp(x, flow, **options), jax_deform.resample(x, positions, **options):
        assert_close([y[1, ..., 2].ravel()], expected, 5e-5)
    assert_close(jax_deform.warp(x, 0 * flow, **options), x)


def test_a_small_flow_keeps_its_precision_past_the_margin():
    ramp = np.arange(-100, 100, dtype=np.float32)[:, None]
    assert_close(jax_deform.warp(ramp, [[1e-6]], method="spline3")[100], [1e-6], scale=0.05)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "uint8"])
def test_coefficients_are_in_float32(dtype):
    x, points = image_and_points((30,))
    x = np.abs(50 * x).astype(jnp.dtype(dtype))
    y, expected = ours(x, points, 5, boundary="wrap"), by_scipy(np.float64(x), points, 5, "wrap")
    assert y.dtype == ("float32" if dtype == "uint8" else dtype)
    np.testing.assert_allclose(np.float64(y), expected, rtol=float(jnp.finfo(y.dtype).eps), atol=1e-3)
    assert jax_deform.spline_coefficients(x[:, None], 5, rank=1, boundary="wrap").dtype == "float32"


@pytest.mark.parametrize("fill", [np.nan, -np.inf])
def test_a_non_finite_fill_marks_what_linear_samples_mark(fill):
    x, points = image_and_points((5, 6), reach=2)
    points[:3] = (0, 0), (4, 5), (4, 5.25)
    marked = ~np.isfinite(jax_deform.sample_points(x[..., None], points, fill_value=fill)[:, 0])
    assert marked[:3].tolist() == [False, False, True]
    assert_close(ours(x, points, 3, fill_value=fill), np.where(marked, fill, ours(x, points, 3)))
    assert np.isfinite(jax.grad(lambda points: ours(x, points, 3, fill_value=fill).sum())(points)).all()


def test_a_traced_fill_has_a_gradient_and_a_huge_one_stays_near_the_border():
    x, points = image_and_points((5,), reach=25)
    gradient = jax.grad(lambda fill: ours(x, points, 3, fill_value=fill).sum())(1.0)
    assert_close(gradient, by_scipy(0 * x, points, 3, "zeros", fill=1).sum(), 5e-5)
    assert_close(ours(np.ones(99), [[49.5]], 3, fill_value=1e30), [1])


def test_bad_pixels_and_coordinates_stay_where_they_are(implementation):
    x = np.where(np.arange(200) == 30, np.nan, 1)
    y = ours(x, [[31], [100], [np.nan], [np.inf], [1e30], [-3e9]], 3, boundary="edge", implementation=implementation)
    assert_close(y, [np.nan, 1, np.nan, np.nan, 1, 1])


@pytest.mark.parametrize(("degree", "boundary"), [(2, "wrap"), (3, "reflect"), (5, "symmetric")])
def test_coefficients_are_scipys_and_serve_many_reads(degree, boundary):
    x = np.random.default_rng(0).normal(size=(2, 40, 30, 3)).astype(np.float32)
    coefficients, expected = jax_deform.spline_coefficients(x, degree, rank=2, boundary=boundary), np.float64(x)
    for axis in 1, 2:
        expected = ndimage.spline_filter1d(expected, degree, axis, mode=SCIPY_MODES[boundary])
    assert_close(coefficients, expected, 5e-5)
    read = functools.partial(jax_deform.warp, flow=np.full((1, 1, 1, 2), -2.3), boundary=boundary)
    assert_close(read(coefficients, method=f"bspline{degree}"), read(x, method=f"spline{degree}"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"degree": 1}, "degree must be 2, 3, 4 or 5"),
        ({"rank": 4}, "rank must be 1, 2 or 3"),
        ({"rank": 3}, "x must have shape"),
        ({"boundary": "zeros"}, "method='spline3'"),
        ({"boundary": ("wrap", "edge")}, "boundary must be 'wrap'"),
    ],
)
def test_coefficients_refuse(changes, words):
    with pytest.raises(ValueError, match=words):
        jax_deform.spline_coefficients(np.ones((4, 4, 1)), **{"degree": 3, "rank": 2, "boundary": "wrap"} | changes)


def test_splats_refuse_splines_and_name_the_method_that_works():
    for function in jax_deform.splat, functools.partial(jax_deform.splat_points, shape=3):
        with pytest.raises(ValueError, match="pass method='bspline3'"):
            function(np.ones((3, 1)), np.ones((3, 1)), method="spline3")
        assert_close(function(np.ones((3, 1)), np.ones((3, 1)), method="bspline3", boundary="wrap").sum(), 3)


@pytest.mark.parametrize(
    ("method", "distance"),
    [("cubic", 54), *((name, 40) for name in ("linear", "catmull_rom", "bspline3", "spline2", "spline3", "spline5"))],
)
def test_how_far_a_blob_travels_in_400_steps_of_a_tenth_of_a_pixel(method, distance):
    pixels = np.arange(256, dtype=np.float32)[:, None]
    step = functools.partial(jax_deform.warp, flow=[[-0.1]], method=method, boundary="wrap")
    blob = jax.lax.fori_loop(0, 400, lambda _, x: step(x), np.exp(-(((pixels - 100) / 6) ** 2)))
    assert abs((blob * pixels).sum() / blob.sum() - 100 - distance) < (0.5 if method == "cubic" else 0.01)


@pytest.mark.parametrize("prefilter", [True, False])
@pytest.mark.parametrize(
    ("order", "boundary"), [(2, "symmetric"), (3, "zeros"), (3, "reflect"), (4, "wrap"), (5, "edge")]
)
def test_map_coordinates(order, boundary, prefilter):
    x, points = image_and_points((20, 24), reach=2)
    options = {"order": order, "mode": SCIPY_MODES[boundary], "cval": 1.5, "prefilter": prefilter}
    y = compat.map_coordinates(x, points.T, **options)
    inside = ((points >= 0) & (points <= (19, 23))).all(-1)
    assert_close(y[inside], ndimage.map_coordinates(x, points[inside].T, **options), 5e-5)
    if prefilter:
        assert_close(y, by_scipy(x, points, order, boundary, fill=1.5), 5e-5)
    jax_name = options["mode"].removeprefix("grid-").upper()
    assert_equal(compat.map_coordinates(x, points.T, **options | {"mode": jax_name}), y)


@pytest.mark.parametrize("order", [0, 1, 3])
def test_map_coordinates_of_complex_images(order):
    x, points = image_and_points((6, 5), reach=2)
    z, points = x + 1j * x[::-1], points + 1 / 256
    function = functools.partial(compat.map_coordinates, coordinates=points.T, order=order, cval=1 - 2j)
    y, expected = function(z), ndimage.map_coordinates(z, points.T, order=order, mode="grid-constant", cval=1 - 2j)
    assert y.dtype == "complex64" and "jax_deform" in str(jax.make_jaxpr(function)(z))
    assert_close((y.real, y.imag), (expected.real, expected.imag), 5e-5)
    change = ndimage.map_coordinates(z, points.T, order=order, mode="grid-constant").sum().real
    assert_close((jax.grad(lambda z: function(z).real.sum())(z) * z).real.sum(), change, 5e-5)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32"])
def test_map_coordinates_rounds_and_saturates_integers(dtype):
    limits = np.iinfo(dtype)
    x, points = np.repeat([limits.min, limits.max], 20).astype(dtype), np.array([[18.5, 20.5, 19.25]])
    y = compat.map_coordinates(x, points, 3, "mirror")
    assert y.dtype == dtype and y[:2].tolist() == [limits.min, limits.max]
    assert abs(int(y[2]) - int(ndimage.map_coordinates(x, points, order=3, mode="mirror")[2])) <= limits.max * 1e-6


def test_map_coordinates_takes_integer_coordinates_booleans_and_a_fractional_cval():
    x = np.arange(5, dtype=np.int32)
    assert compat.map_coordinates(x, [[2, 2**30 + 3]], 3, "wrap").tolist() == [2, (2**30 + 3) % 5]
    assert compat.map_coordinates(x, [[-40, 3]], 3, cval=7.9).tolist() == [8, 3]
    with jax.enable_x64():
        assert (compat.map_coordinates(x + 2**28, [x], 3, "mirror") == x + 2**28).all()
    assert compat.map_coordinates(x > 2, [[1.3, 2.3, 2.7]], 3).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("x", "coordinates", "error", "words"),
    [
        (np.ones((2,) * 4), [0.5] * 4, ValueError, "1, 2 or 3 axes"),
        (np.ones(0), [0.5], ValueError, "not be empty"),
        (np.ones(3), [0.5, 0.5], ValueError, "one array for each of the 1 axes"),
        (np.ones(3), [0.5j], TypeError, "integers or real floats"),
        (np.ones(3, jnp.float8_e4m3fn), [0.5], TypeError, "at least 16 bits"),
    ],
)
def test_map_coordinates_refuses_what_has_no_spline(x, coordinates, error, words):
    with pytest.raises(error, match=words):
        compat.map_coordinates(x, coordinates, 3)
