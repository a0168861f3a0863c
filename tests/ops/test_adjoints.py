"""`splat` and `deform_correlate`, beyond what every operator must pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_close, assert_equal, both_passes, check, cpu_only, forward, temporary_bytes

import jax_deform


@pytest.mark.subset
@pytest.mark.parametrize("method", ["linear", "nearest", "cubic"])
def test_splat_is_the_adjoint_of_warp(method):
    case = op.splat(method=method, boundary=("zeros", "reflect"))
    (x, flow), other = case.arrays.values(), op.splat(seed=1).arrays["x"]
    y, _ = check(case)
    assert_close(y, case.by_loops())
    assert_close(np.vdot(y, other), np.vdot(x, jax_deform.warp(other, flow, **case.options)), scale=np.abs(y).sum())


def test_one_flow_for_every_pixel(implementation):
    check(op.splat(size=(5,)).shared("flow", 0, 1), implementation)


@pytest.mark.parametrize("method", ["linear", "nearest", "cubic"])
def test_a_lost_pixel_writes_nan_to_its_own_place_alone(method, implementation):
    flow = np.float32([1, 1, np.inf, 1, np.nan, 0])[:, None]
    y = jax_deform.splat(np.ones((6, 1)), flow, method=method, implementation=implementation)
    assert_equal(y[:, 0], np.array([0, 1, np.nan, 0, np.nan, 1]))


def test_no_nan_crosses_a_weight_of_zero(implementation):
    x = np.arange(18, dtype=np.float32).reshape(3, 3, 2)
    x[1, 1] = np.nan, np.inf
    assert_equal(jax_deform.splat(x, np.zeros((3, 3, 2)), implementation=implementation), x)
    pixels = np.moveaxis(np.indices((3, 3)), 0, -1).reshape(1, 1, 9, 2)
    y = jax_deform.deform_correlate(x, pixels, np.ones((1, 2)), implementation=implementation)
    assert_equal(y.reshape(3, 3), x.sum(-1))


def test_the_border_and_its_slopes(implementation):
    def total(positions):
        y = jax_deform.deform_correlate([[10], [20], [40], [80]], positions, [[2]], implementation=implementation)
        return y.sum(), y

    slopes, y = jax.grad(total, has_aux=True)(np.float32([-1, -0.5, 1, 3, 3.5, 4]).reshape(1, 1, 6, 1))
    assert_equal(
        (y.ravel(), slopes.ravel()), (2 * np.array([0, 5, 20, 80, 40, 0]), 2 * np.array([10, 10, 20, -80, -80, 0]))
    )


def test_half_precision_keeps_its_sums_and_coordinates(implementation):
    ones, options = jnp.ones((1000, 1), jnp.bfloat16), {"implementation": implementation}
    assert jax_deform.splat(ones, -np.arange(1000.0)[:, None], **options)[0, 0] == 1000
    assert jax_deform.deform_correlate(ones.T, np.zeros((1, 1, 1, 1)), ones.T, **options).item() == 1000
    stripes = jnp.resize(jnp.array([0, 1], jnp.bfloat16), (4100, 1))
    y = jax_deform.splat(stripes, jnp.full((1, 1), -0.25, jnp.bfloat16), **options)
    assert_equal(y[:, 0], np.resize([0.25, 0.75], 4100))


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (7, 1), (9, 3), (40, 2), (32, 32)])
def test_odd_widths(channels, groups):
    check(op.correlate(channels=channels, groups=groups))
    check(op.splat(channels=channels))


def test_every_pixel_aimed_at_one_place():
    case = op.splat((), (64, 64), 3)
    check(case.replace(flow=np.float32(20.25 - np.moveaxis(np.indices((64, 64)), 0, -1))))


def test_x_and_query_promote():
    assert forward(op.correlate().astype("bfloat16", query="float32")).dtype == np.float32


def test_a_query_must_have_the_images_channels():
    case = op.correlate()
    with pytest.raises(ValueError, match=r"query must have shape \(\*batch, Q, C\) = \(2, 7, 4\), got \(2, 7, 2\)"):
        forward(case.replace(query=case.arrays["query"][..., :2]))


@cpu_only("reads the CPU's memory plan")
def test_correlation_holds_no_samples():
    shapes = {"x": (46, 62, 256), "positions": (2852, 1, 81, 2), "query": (2852, 256), "y": (2852, 1, 81)}
    types = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    y, passes = types.pop("y"), both_passes(lambda arrays: jax_deform.deform_correlate(**arrays), tuple(types))
    assert temporary_bytes(jax.jit(passes).lower(types, y).compile()) < 32e6  # The samples would take 237 MB.
