"""`sample_points` and `splat_points`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from support import operators as op
from support.checks import assert_close, assert_equal, quick_jit

import jax_deform


@op.native_in_subset
@pytest.mark.parametrize(
    ("size", "method", "order", "boundary"),
    [((7,), "nearest", 0, "edge"), ((4, 5), "linear", 1, "zeros"), ((3, 4, 2), "bspline2", 2, "wrap")],
    ids=str,
)
def test_both_are_one_matrix_of_scipys_weights(size, method, order, boundary, implementation):
    rng, options = np.random.default_rng(0), {"method": method, "boundary": boundary, "implementation": implementation}
    x, values = np.float32(rng.normal(size=(2, *size, 3))), np.float32(rng.normal(size=(2, 9, 3)))
    points = np.float32(rng.uniform(-2, np.add(size, 1), (2, 9, len(size))))
    mode = {"edge": "nearest", "zeros": "grid-constant", "wrap": "grid-wrap"}[boundary]

    def matrix(points):
        read = functools.partial(ndimage.map_coordinates, order=order, mode=mode, prefilter=False)
        return np.stack([read(pixel.reshape(size), np.moveaxis(points, -1, 0)) for pixel in np.eye(np.prod(size))], -1)

    def energy(points):
        return (matrix(points) @ x.reshape(2, -1, 3) * values).sum(-1)

    def passes(x, values, points):
        mesh, pullback = jax.vjp(functools.partial(jax_deform.splat_points, shape=size, **options), values, points)
        return jax_deform.sample_points(x, points, **options), mesh, *pullback(x)

    samples = matrix(points) @ x.reshape(2, -1, 3)
    mesh = (matrix(points).swapaxes(-1, -2) @ values).reshape(x.shape)
    slopes = np.stack([(energy(points + step) - energy(points - step)) / 2e-6 for step in 1e-6 * np.eye(len(size))], -1)
    assert_close(quick_jit(passes)(x, values, points), (samples, mesh, samples, slopes))


@pytest.mark.parametrize("method", ["linear", "nearest", "bspline3"])
@pytest.mark.parametrize("lost", [np.nan, -np.inf])
def test_a_non_finite_point_marks_only_its_images_first_pixel(lost, method, implementation):
    points = np.full((2, 3, 2), 2.25)
    points[1, 1, 0] = lost
    splat = functools.partial(jax_deform.splat_points, shape=(5, 5), method=method, implementation=implementation)
    expected = np.array(splat(np.ones((1, 1, 2)), points[:1, :1])) * np.reshape([3, 2], (2, 1, 1, 1))
    expected[1, 0, 0] = np.nan
    assert_close(splat(np.ones((2, 3, 2)), points), expected)


@pytest.mark.parametrize("boundary", op.BOUNDARIES)
def test_a_far_point_follows_the_boundary(boundary, implementation):
    mesh = jax_deform.splat_points([[1], [2]], [[3e9], [-1e30]], 4, boundary=boundary, implementation=implementation)
    assert mesh.dtype == "float32" and mesh.sum() == (0 if boundary == "zeros" else 3)


@pytest.mark.parametrize(("dtype", "count"), [("float32", 3_000_000), ("bfloat16", 4096)])
def test_many_points_in_one_pixel_keep_their_sum(dtype, count, implementation):
    values, points = jnp.full((count, 1), 0.1, dtype), np.full((count, 3), 1, np.float32)
    mesh = jax_deform.splat_points(values, points, (64, 64, 64), implementation=implementation)
    assert mesh.dtype == dtype
    np.testing.assert_allclose(float(mesh[1, 1, 1, 0]), count * float(values[0, 0]), rtol=1e-3)


def test_empty_lists_and_shared_operands(implementation):
    splat = functools.partial(jax_deform.splat_points, shape=(2, 3), implementation=implementation)
    assert_equal(splat(np.ones((2, 0, 4)), np.ones((2, 0, 2))), np.zeros((2, 2, 3, 4)))
    assert splat(np.ones((0, 5, 4)), np.ones((0, 5, 2))).shape == (0, 2, 3, 4)
    assert jax_deform.sample_points(np.ones((2, 3, 4)), np.ones((0, 2)), implementation=implementation).shape == (0, 4)
    assert splat([[[2.0]]], [[[0, 1]], [[1, 2]]]).reshape(2, 6).tolist() == [[0, 2, 0, 0, 0, 0], [0, 0, 0, 0, 0, 2]]


def test_labels_and_fills():
    labels = np.array([[7], [2**24 + 1]])
    assert jax_deform.sample_points(labels, [[0.8], [5]], method="nearest", fill_value=-1).tolist() == [
        [2**24 + 1],
        [-1],
    ]


@pytest.mark.parametrize(
    ("values", "points", "shape", "words"),
    [
        ((5,), (5, 2), (3, 3), r"pass values\[..., None\]"),
        ((2, 5), (2, 5, 2), (3, 3), r"pass values\[..., None\]"),
        ((5, 1), (4, 2), (3, 3), r"points must have shape \(\*batch, N, n\) = \(5, 2\)"),
        ((5, 1), (5, 2), (3, 3, 1), "shape must hold 2 spatial sizes"),
        ((5, 1), (5, 2), (3, 0), "shape must be at least 1"),
        ((5, 0), (5, 2), (3, 3), "at least one channel"),
        ((5, 1), (5, 4), (3,) * 4, "1, 2 or 3 coordinates"),
    ],
)
def test_bad_shapes(values, points, shape, words):
    with pytest.raises(ValueError, match=words):
        jax_deform.splat_points(np.ones(values), np.ones(points), shape)
