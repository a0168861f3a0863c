"""The sampling engine's loops differ with the width and with the values, but their bits must not."""

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_equal, check, cpu_only

import jax_deform

pytestmark = [cpu_only("these are promises of the CPU kernels"), pytest.mark.subset]


def _arrays(size, channels):
    rng = np.random.default_rng(0)
    return [scale * rng.standard_normal((*size, n), np.float32) for scale, n in ((1, channels), (3, len(size)))]


@pytest.mark.parametrize("operator", [jax_deform.warp, jax_deform.splat])
@pytest.mark.parametrize("method", ["nearest", "linear", "bspline2", "cubic", "bspline5"])
@pytest.mark.parametrize(
    ("size", "boundary"), [((70,), "reflect"), ((7, 45), "zeros"), ((9, 40), "wrap"), ((3, 4, 19), "edge")], ids=str
)
def test_a_channel_has_the_same_bits_at_any_width_and_beside_a_nan(size, boundary, method, operator):
    x, flow = _arrays(size, 63)

    @jax.jit
    def results(x, flow):
        inputs = [x[..., :1], x[..., :2], x[..., :3], x[..., :6], x, x.at[..., 1].set(np.nan)]
        return [operator(image, flow, method=method, boundary=boundary)[..., 0] for image in inputs]

    assert len({np.asarray(result).tobytes() for result in results(x, flow)}) == 1


@pytest.mark.parametrize("channels", [1, 3, 9, 40])
@pytest.mark.parametrize("method", ["linear", "cubic"])
def test_a_nan_changes_no_bit_of_the_samples_that_do_not_read_it(method, channels):
    x, flow = _arrays((20, 30), channels)
    spoilt = x.copy()
    spoilt[0, 0], spoilt[9, 9] = np.nan, np.inf
    (clean, pull_clean), (y, pull) = (
        jax.vjp(lambda flow, image=image: jax_deform.warp(image, flow, method=method), flow) for image in (x, spoilt)
    )
    reads = np.asarray(jax_deform.warp(np.float32(spoilt != x), flow, method=method, implementation="xla") != 0)
    assert_equal(~np.isfinite(y), reads)
    assert_equal(y[~reads], clean[~reads])
    assert_equal(pull(clean)[0][~reads[..., 0]], pull_clean(clean)[0][~reads[..., 0]])


@pytest.mark.parametrize("method", ["linear", "bspline2", "bspline5"])
@pytest.mark.parametrize("other", [np.nan, 1e30])
def test_an_offset_that_is_far_or_nan_changes_no_bit_of_its_neighbours(other, method):
    x, flow = _arrays((40,), 2)[0], np.resize(np.float32([-1e-9, 2**-25 - 0.5]), (40, 1))
    changed = np.where(np.arange(40)[:, None] == 39, np.float32(other), flow)

    def results(flow):
        y, pullback = jax.vjp(lambda flow: jax_deform.warp(x, flow, method=method, boundary="wrap"), flow)
        return y[:39], pullback(x)[0][:39]

    assert_equal(results(changed), results(flow))


def test_a_float64_position_just_before_a_pixel_has_the_slope_before_it():
    with jax.enable_x64():
        x = np.arange(9, dtype=np.float32)[:, None] ** 2
        assert jax.grad(lambda at: jax_deform.resample(x, at).sum())(np.array([[5 - 1e-9]])) == 25 - 16


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_half_precision_image_with_a_gradient_in_float32(dtype):
    """The mapped images share x, so dx is in float32. The kernels then fold them into one image, and copy nothing."""
    case = op.conv((4,), (3, 200), 8, features=8, groups=1, padding="VALID").shared("x", 0)
    check(case.astype(dtype))


@pytest.mark.parametrize("position", [(-7, np.nan), (np.inf, -7)], ids=str)
def test_a_coordinate_that_is_not_finite_gives_nan_beside_one_that_is_outside(position):
    x, positions = np.ones((4, 4, 2), np.float32), np.float32(position).reshape(1, 1, 1, 2)
    assert np.isnan(jax_deform.deform_correlate(x, positions, np.ones((1, 2)))).all()
    assert np.isnan(jax.grad(lambda positions: jax_deform.deform_sample(x, positions).sum())(positions)).all()


def test_a_narrow_transposed_image_keeps_its_bits_in_a_batch():
    case = op.transposed((20,), (16, 18), 12, features=8, groups=1, strides=2)
    function = jax.jit(case.function())
    assert_equal(function(case.example(7).arrays), function(case.arrays)[7])
