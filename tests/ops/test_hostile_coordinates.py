"""Any offset, position or location is safe."""

import numpy as np
import pytest
from support import operators as op
from support.checks import assert_close, assert_equal, check, forward, run
from support.windows import tap_grid

DIVERGED = [65086, 3e9, -3e9, 1e30, -1e30, 2**31, -(2**31), 2**30 + 128, 3e38, -3e38]
NON_FINITE = [np.nan, np.inf, -np.inf]


def sprinkled(case, values, name=None):
    """With `values` spread over an array of coordinates."""
    name = name or case.coordinates
    array = case.arrays[name].copy()
    with np.errstate(over="ignore"):
        array.flat[np.random.default_rng(0).choice(array.size, len(values), replace=False)] = values
    return case.replace(**{name: array})


@op.each(*op.WITH_COORDINATES)
def test_diverged_coordinates(build, implementation):
    y, gradients = check(sprinkled(build(), DIVERGED[:-2]), implementation)
    assert all(np.isfinite(array).all() for array in (y, *gradients.values()))


@op.each(*op.WITH_COORDINATES)
def test_the_largest_finite_coordinates_give_finite_results(build, implementation):
    case = sprinkled(build(), DIVERGED[-2:] * 5)
    y, gradients = run(case, implementation)
    assert_close(y, case.analytic()[0])
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@op.each("conv", "sample", "aggregate", "cubic", "warp", "splat", "correlate", "attention", "psroi_pool")
def test_samples_far_outside_are_zero(build, implementation):
    case = build()
    far = np.resize(np.float32(DIVERGED), case.arrays[case.coordinates].shape)
    y, gradients = run(case.replace(**{case.coordinates: far}), implementation)
    assert_equal(y, np.broadcast_to(case.arrays.get("bias", 0), y.shape))
    assert not any(gradient.any() for name, gradient in gradients.items() if name != "bias")


@pytest.mark.parametrize("value", NON_FINITE)
@op.each(*op.WITH_COORDINATES)
def test_a_non_finite_coordinate_spoils_only_its_own_position(build, value, implementation):
    case = build()
    coordinates = case.arrays[case.coordinates].copy()
    place = np.unravel_index((coordinates[0].size // 2 + 8) % coordinates[0].size, coordinates.shape)
    coordinates[place] = value
    y, gradients = check(case.replace(**{case.coordinates: coordinates}), implementation)
    clean_y, clean_gradients = run(case, implementation)
    spoilt = np.isnan(y).any(-1)
    assert 1 <= spoilt.sum() <= (2 if "group_size" in case.options else 1)  # One of its offsets moves two bins.
    if build not in (op.transposed, op.splat):  # A lost tap is missing from the pixels where it did land.
        assert_equal(y[~spoilt], clean_y[~spoilt])
    for name in set(case.batched) & set(gradients):
        assert_close(gradients[name][1], clean_gradients[name][1], what=name)


@pytest.mark.subset
@pytest.mark.parametrize(
    ("size", "boundary", "dtype"),
    [
        ((9,), "wrap", "float32"),
        ((3, 4), "zeros", "float16"),
        ((3, 4), "edge", "float32"),
        ((3, 5), "wrap", "float64"),
        ((2, 3, 2), ("wrap", "edge", "zeros"), "bfloat16"),
        ((4, 1), ("reflect", "symmetric"), "float32"),
        ((1, 3), ("reflect", "symmetric"), "float32"),
    ],
    ids=str,
)
@op.each("conv", "transposed", "aggregate", "cubic")
def test_every_boundary(build, size, boundary, dtype):
    case = build(size=size, boundary=boundary, **{"queries": 9} if build is op.OPERATORS["cubic"] else {"window": 2})
    case = case.astype(dtype)
    check(sprinkled(case, DIVERGED))
    check(sprinkled(case, NON_FINITE))


@pytest.mark.parametrize("boundary", [("edge", "wrap"), ("reflect", "symmetric")], ids="-".join)
def test_every_boundary_in_xla(boundary):
    check(sprinkled(op.sample(boundary=boundary), DIVERGED + NON_FINITE), "xla")


@pytest.mark.parametrize("boundary", ["zeros", ("edge", "wrap"), ("reflect", "symmetric")], ids=str)
def test_float64_coordinates_past_float32(boundary, implementation):
    case = op.sample(boundary=boundary).astype("float32", positions="float64")
    check(sprinkled(case, [1e300, -1e300, 2**40 + 0.25, -(2**40) - 0.25, 1e39]), implementation)


@op.cases(
    nearest=op.resample(method="nearest", boundary="wrap", queries=9),
    nearest_warp=op.warp(method="nearest", boundary=("reflect", "edge")),
    discrete=op.attention(method="discrete"),
)
def test_rounded_coordinates(case, implementation):
    y, _ = check(sprinkled(case, DIVERGED + NON_FINITE), implementation)
    assert np.isnan(y).any(-1).sum() == len(NON_FINITE)


def test_a_zero_weight_does_not_hide_a_non_finite_position(implementation):
    case = op.sample()
    case.arrays["positions"][1, 2, 0, 1], case.arrays["weights"][1, 2, 0, 1] = np.nan, 0
    assert_equal(np.argwhere(np.isnan(run(case, implementation)[0])), np.array([[1, 2, 0], [1, 2, 1]]))


@op.each("depth", "gated_depth")
def test_hostile_depth_offsets(build):
    case = build()
    extremes = sprinkled(case, [2**31 - 1, -(2**31)], "depth_offset")
    assert_close(forward(extremes), extremes.analytic()[0])
    case = case.replace(depth_offset=case.arrays["depth_offset"].astype(np.float32))
    y, _ = check(sprinkled(case, DIVERGED[:5] + NON_FINITE, "depth_offset"))
    assert np.isnan(y).any(-1).sum() == len(NON_FINITE)
    wide = sprinkled(case.astype("float32", depth_offset="float64"), [1e300, -1e39], "depth_offset")
    assert_close(forward(wide), wide.analytic()[0])


@op.each("conv", "transposed", "aggregate")
def test_every_tap_aimed_at_one_pixel(build):
    case = build((1,), (64, 64), 8)
    taps = tap_grid((64, 64), 3)[None, :, :, None]
    check(case.replace(offset=np.broadcast_to(np.float32(20.25 - taps), case.arrays["offset"].shape)))


def test_a_transposed_tap_that_is_lost_in_the_padding_still_shows(implementation):
    case = op.transposed((1,), groups=1)
    offset = np.zeros_like(case.arrays["offset"])
    offset[0, 0, 0, 0, 0, 0] = np.nan
    lost = np.isnan(forward(case.replace(offset=offset), implementation))
    assert lost[0, 0, 0].all()
    assert lost.sum() == lost.shape[-1]
