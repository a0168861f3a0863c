"""`compat.map_coordinates` against JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import ndimage
from support.checks import TOLERANCES, assert_close, quick_jit, random_like

from jax_deform import compat

MODES = ("constant", "nearest", "wrap", "mirror", "reflect")


def arguments(shape, dtype="float32", coordinates="float32"):
    """Quarters of a pixel, which every dtype holds. So many are halves or integers, inside the image and far out."""
    rng = np.random.default_rng(0)
    image = rng.uniform(0, 100, shape) if np.dtype(jnp.dtype(dtype)).kind in "iu" else rng.normal(size=shape)
    reach = np.where(np.arange(120) % 4, 1, 20)
    axes = [(rng.integers(-4 * reach, 4 * (size + reach)) / 4).astype(jnp.dtype(coordinates)) for size in shape]
    return image.astype(jnp.dtype(dtype)), axes


def with_gradients(function, image, axes):
    y, pullback = jax.vjp(function, image, axes)
    return y, pullback(random_like(y))


def runs_on_kernels(*args, **options):
    return "jax_deform" in str(jax.make_jaxpr(lambda: compat.map_coordinates(*args, **options))())


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(
    ("shape", "implementation"),
    [((6,), "native"), pytest.param((4, 5), "native", marks=pytest.mark.subset), ((3, 1, 2), "native"), ((5,), "xla")],
    ids=str,
)
def test_results_and_gradients_in_every_mode(shape, order, implementation):
    def every_mode(function):
        calls = [functools.partial(function, order=order, mode=mode, cval=1.5) for mode in MODES]
        return quick_jit(lambda *arrays: [with_gradients(call, *arrays) for call in calls])(*arguments(shape))

    ours = functools.partial(compat.map_coordinates, implementation=implementation)
    assert_close(every_mode(ours), every_mode(ndimage.map_coordinates))
    assert all(runs_on_kernels(*arguments(shape), order, mode) for mode in MODES)


@pytest.mark.parametrize(
    ("dtype", "coordinates"),
    [("float64", "float64"), ("float32", "float64"), ("float16", "float32"), ("bfloat16", "bfloat16")],
)
def test_float_dtypes(dtype, coordinates):
    image, axes = arguments((4, 5), dtype, coordinates)
    with jax.enable_x64():
        ours, theirs = (
            quick_jit(functools.partial(with_gradients, functools.partial(function, order=1, cval=2.0)))(image, axes)
            for function in (compat.map_coordinates, ndimage.map_coordinates)
        )
    assert jax.tree.map(lambda a: a.dtype, ours) == jax.tree.map(lambda a: a.dtype, theirs)
    assert_close(ours, theirs, TOLERANCES[dtype])


def assert_same_as_jax(*args, **options):
    ours, theirs = compat.map_coordinates(*args, **options), ndimage.map_coordinates(*args, **options)
    np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


@pytest.mark.parametrize(("dtype", "order"), [("uint8", 1), ("int32", 1), ("int16", 0), ("bool", 1)])
def test_integers_are_rounded_back(dtype, order):
    image, axes = arguments((4, 5), "int32")
    image = (image > 50) if dtype == "bool" else (image - 50).astype(dtype)
    assert runs_on_kernels(image, axes, order)
    assert_same_as_jax(image, axes, order, cval=7.9)


@pytest.mark.parametrize("mode", MODES)
def test_integer_coordinates_are_exact_and_coordinates_broadcast(mode):
    rows = np.int32([0, 2, -1, 2**24 + 1, -(2**24) - 3, 2**29 + 1])[:, None]
    image = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert runs_on_kernels(image, [rows, 0.5], 1, mode)
    assert_same_as_jax(image, [rows, np.float32([0.5, 3])], 1, mode)


def test_other_ways_to_pass_the_arguments():
    image = np.arange(12.0).reshape(3, 4)
    assert_same_as_jax(image, [1.5, 2], 1)
    assert_same_as_jax(image, np.full((2, 3, 1, 2), 0.5), order=1, mode="wrap")
    assert_same_as_jax(input=image.tolist(), coordinates=[[0.5, 1], [2, 9]], order=0, cval=np.float32(-1))
    assert_same_as_jax(image, np.zeros((2, 0)), 1, cval=1)


def test_a_nan_cval_marks_the_samples_that_reach_outside():
    image, axes = arguments((4, 4))
    assert_same_as_jax(np.round(image), [axis + 0.125 for axis in axes], 1, cval=np.nan)
    corner = compat.map_coordinates(image, [3.0, 3.0], 1, cval=np.nan)  # JAX's is NaN: 0 times the NaN beyond it.
    assert corner == image[3, 3]


def test_cval_may_be_traced():
    gradient = jax.grad(lambda cval: compat.map_coordinates(np.ones(3), [[-0.25, 1, 9]], 1, cval=cval).sum())
    assert gradient(0.0) == 1.25


@pytest.mark.parametrize(
    ("shape", "dtype", "coordinates"),
    [
        ((2,) * 4, "float32", "float32"),
        ((4,), "int32", "int32"),
        ((4,), "int32", "float16"),
    ],
    ids=str,
)
def test_what_the_kernels_do_not_cover_goes_to_jax(shape, dtype, coordinates):
    image, axes = arguments(shape, dtype, coordinates)
    assert not runs_on_kernels(image, axes, 0)
    assert_same_as_jax(image, axes, 0, "wrap")


def test_symbolic_sizes_go_to_jax():
    image, axes = arguments((4, 5))
    function = jax.jit(lambda image: compat.map_coordinates(image, axes, 1))
    program = jax.export.export(function)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("h, w"), np.float32))
    assert_close(program.call(image), ndimage.map_coordinates(image, axes, 1))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"order": 6}, ValueError, "order must be"),
        ({"mode": "edge"}, ValueError, "mode must be one of"),
        ({"coordinates": [0.5]}, ValueError, "coordinates must"),
        ({"cval": [1, 2]}, ValueError, "cval must be a scalar"),
        ({"cval": 1j}, TypeError, "cval must be real"),
        ({"implementation": "cuda"}, ValueError, "implementation must"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        compat.map_coordinates(**{"input": np.ones((2, 2)), "coordinates": [0.5, 0.5], "order": 1} | changes)


def test_under_nested_vmaps_with_strict_promotion():
    """Over channels, points and frames, as a point tracker calls it."""
    rng = np.random.default_rng(0)
    video, points = rng.normal(size=(2, 4, 5, 3)).astype(np.float32), rng.uniform(-1, 5, (2, 6, 2)).astype(np.float32)

    def passes(function):
        each_channel = jax.vmap(functools.partial(function, order=1, cval=2.0), (-1, None), -1)
        return quick_jit(functools.partial(with_gradients, jax.vmap(jax.vmap(each_channel, (None, 0)))))(video, points)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        ours = passes(compat.map_coordinates)
    assert_close(ours, passes(ndimage.map_coordinates))
