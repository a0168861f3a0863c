"""Shapes that reach each CUDA kernel, and the two ways to the image's gradient."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.checks import (
    TOLERANCES,
    assert_close,
    assert_equal,
    both_passes,
    check,
    expectation,
    forward,
    quick_jit,
    run,
)

from jax_deform._backends.cuda import handlers
from jax_deform._core.call import GatherOperands
from jax_deform._core.geometry import Geometry
from jax_deform._primitives.operations import gather

pytestmark = [pytest.mark.subset, pytest.mark.usefixtures("cuda_kernels")]

SMALL = {"size": (3, 4), "window": 2}


@op.cases(
    wide_lanes=op.conv(channels=24, **SMALL),
    several_turns=op.conv((1,), channels=140, groups=1, **SMALL),
    planes_across_groups=op.conv(channels=48, features=4, feature_group_count=2, groups=3, **SMALL).astype("bfloat16"),
    depthwise=op.conv(channels=16, features=32, feature_group_count=16, **SMALL).astype("float16"),
    sums_in_several_turns=op.sample((1,), channels=35, groups=1, queries=5, points=37),
)
def test_lanes_and_layouts(case):
    check(case)


@op.cases(
    line=op.conv(size=(9,), channels=8, boundary="edge").astype("float64"),
    planes=op.conv(channels=16, feature_group_count=2, boundary=("wrap", "zeros"), **SMALL),
    volume=op.aggregate(size=(2, 3, 2), channels=6, window=2, boundary=("zeros", "edge", "wrap")),
    single_pixels=op.sample(size=(1, 1, 1), boundary=("zeros", "edge", "wrap"), queries=40),
    odd_seams=op.sample((1,), (3, 5), boundary="wrap", queries=600),
    levels=op.attention(channels=16, smaller=((2, 2), (1, 3))).astype("bfloat16", locations="float32"),
    shared_image=op.aggregate((2, 3), **SMALL).shared("x", 1).shared("offset", 0, 2),
    more_tiles_than_threads=op.sample((1,), (70, 70), channels=1, groups=1, queries=2100, points=128),
)
def test_sorted_gradient(case):
    check(case.with_options(reproducible=True))


@op.cases(
    one_lane=op.aggregate(channels=8, **SMALL),
    spare_lanes=op.conv(channels=24, groups=1, **SMALL).astype("bfloat16"),
)
def test_a_card_without_vector_atomics(twin, case):
    twin.vector_atomics = False
    check(case)


@pytest.mark.parametrize(("dtype", "width"), [("float32", 8), ("bfloat16", 8), ("float16", 32)])
def test_vector_atomics_fill_their_sectors(twin, dtype, width):
    """Every sample has four corners, and no two windows read one pixel at once. The poll for crowds finds none."""
    case = op.aggregate((1,), (64, 65), channels=width, groups=1, window=2, boundary="wrap")
    check(case.replace(offset=np.full_like(case.arrays["offset"], 0.5)).astype(dtype), wanted=("x",))
    assert twin.vector_atomic_bytes == 32 * twin.vector_atomic_sectors == 64 * 65 * 4 * 4 * width * 4


@pytest.mark.parametrize("reproducible", [False, True])
def test_the_columns_of_a_visit_that_needs_no_dot_products(reproducible):
    check(op.conv(channels=16, reproducible=reproducible, **SMALL).astype("bfloat16"), wanted=("x", "kernel"))


def test_a_corner_of_weight_zero_stays_out_of_the_kernel_gradient():
    case = op.conv((1,), (4,), channels=1, features=1, groups=1, window=1, strides=2).replace(mask=None)
    case = case.replace(x=np.float32([[[1], [np.nan], [2], [np.inf]]]), offset=0 * case.arrays["offset"])
    _, gradients = run(case, cotangent=np.ones((1, 2, 1), np.float32))
    assert_equal(gradients["kernel"], [[[3]]])


def test_more_windows_than_one_launch_takes(twin):
    twin.max_windows_per_launch = 15
    check(op.aggregate((3,), **SMALL))
    assert twin.launches == 1 + 2 * 6  # A memset, and each pass takes 7 of the 36 output pixels at a time.


def both_passes_of_gather(geometry, operands, cotangent, implementation, reproducible=False):
    def function(operands):
        return gather(geometry, operands, implementation=implementation, reproducible=reproducible)

    y, pullback = jax.vjp(function, operands)
    return y, pullback(cotangent)[0]


def points(levels, taps, boundary, channels=8, dtype="float32", **changes):
    """Two groups of 40 queries, from over two periods before the largest level to as far after it."""
    geometry, rng = Geometry.points(levels, 40, taps, boundary), np.random.default_rng(0)
    shape, reach = (2, *geometry.output_shape, 2, geometry.taps), np.max(levels, 0)
    spread = rng.choice([0.6, 5], (*shape, 1), p=[0.7, 0.3])
    positions = np.round(8 * reach * (0.5 + spread * rng.uniform(-1, 1, (*shape, geometry.rank)))) / 8
    arrays = rng.normal(size=(2, geometry.input_pixels, channels)), positions, rng.normal(size=shape)
    cotangent = rng.normal(size=(2, *geometry.output_shape, channels)).astype(dtype)
    return dataclasses.replace(geometry, **changes), GatherOperands(*(a.astype(dtype) for a in arrays)), cotangent


@op.cases(
    mirrors=points([(4, 5)], (3,), ("reflect", "symmetric")),
    short_mirrors=points([(1, 2), (2, 1)], (2, 2), ("symmetric", "reflect"), channels=6),
    taps_for_each_level=points([(4, 5), (3, 2), (2, 2)], (1, 4, 2), "zeros", channels=32),
    slope=points([(4, 5)], (3,), ("reflect", "zeros"), derivatives=(1, 0)),
    slopes=points([(2, 3, 3)], (2,), ("wrap", "edge", "symmetric"), channels=2, derivatives=(0, 1, 1)),
    cubic=points([(4, 5)], (1,), ("zeros", "reflect"), channels=24, method="cubic"),
    nearest=points([(4, 5)], (3,), ("wrap", "zeros"), method="nearest"),
    three_pixels=points([(4, 5)], (2,), ("reflect", "zeros"), method="bspline2", derivatives=(1, 0)),
    five_pixels=points([(7, 5)], (1,), ("wrap", "edge"), method="bspline4"),
    six_pixels=points([(6,), (3,)], (2, 1), "symmetric", method="bspline5", derivatives=(2,)),
    cubic_line=points([(6,), (1,)], (2, 1), "wrap", dtype="float64", method="cubic", derivatives=(3,)),
    cubic_derivatives=points([(3, 4)], (2,), ("edge", "symmetric"), channels=6, method="cubic", derivatives=(2, 1)),
)
def test_every_kind_of_sample_on_both_paths(case):
    geometry, operands, cotangent = case

    @quick_jit
    def results(*arrays):
        paths = ("xla", False), ("native", False), ("native", True)
        return [both_passes_of_gather(geometry, *arrays, *path) for path in paths]

    with jax.enable_x64(cotangent.dtype == np.float64):
        expected, *paths = results(operands, cotangent)
    assert_close(paths, [expected] * 2, TOLERANCES[cotangent.dtype.name])


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_cubic_volume_is_a_product_of_lines(reproducible):
    """The "xla" path takes long to compile for 64 corners, so the oracle is Keys' formula on each axis."""
    geometry, operands, cotangent = points([(3, 4, 2)], (2,), "zeros", method="cubic")

    def by_formula(operands):
        x, positions, mask = operands
        t = [abs(positions[:, 0, 0, ..., axis, None] - np.arange(n)) for axis, n in enumerate((3, 4, 2))]
        near, far = ([1.25, -2.25, 0, 1], [-0.75, 3.75, -6, 3])
        weights = [
            (d < 1) * jnp.polyval(np.array(near), d) + (d >= 1) * (d < 2) * jnp.polyval(np.array(far), d) for d in t
        ]
        image = x.reshape(2, 3, 4, 2, 2, -1)
        y = jnp.einsum("bijkgc,bqgpi,bqgpj,bqgpk,bqgp->bqgc", image, *weights, mask[:, 0, 0], precision="highest")
        return y.reshape(cotangent.shape)

    @quick_jit
    def results(operands, cotangent):
        y, pullback = jax.vjp(by_formula, operands)
        return both_passes_of_gather(geometry, operands, cotangent, "native", reproducible), (y, *pullback(cotangent))

    assert_close(*results(operands, cotangent))


@pytest.mark.parametrize("method", ["linear", "cubic"])
def test_integer_and_non_finite_positions(method):
    geometry = dataclasses.replace(Geometry.points([(5, 5)], 4, (1,), "reflect"), method=method)
    x = np.full((5, 5), np.nan, np.float32)
    x[2] = 0, 1, 2, 3, 4
    positions = np.float32([[2, 2], [6, 1], [np.inf, 1], [2, np.nan]]).reshape(1, 4, 1, 1, 2)
    operands, cotangent = GatherOperands(x.reshape(25, 1), positions), np.ones((1, 4, 1), np.float32)
    y, gradients = quick_jit(lambda *arrays: both_passes_of_gather(geometry, *arrays, "native"))(operands, cotangent)
    assert_equal(y.ravel(), [2, 1, np.nan, np.nan])
    assert_equal(
        gradients.offset[0, :2, 0, 0, 1], [1.5 if method == "cubic" else 1] * 2
    )  # The other rows do not reach it.
    assert_equal(np.flatnonzero(gradients.x), [11, 12])


@op.cases(atomic=op.aggregate((3,), **SMALL), sorted=op.aggregate((3,), reproducible=True, **SMALL))
def test_a_symbolic_batch(case):
    cotangent, expected = expectation(case)
    (batch,) = jax.export.symbolic_shape("batch")
    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype), (case.arrays, cotangent))
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(name) for name in (handlers.FORWARD, handlers.BACKWARD)]
    exported = jax.export.export(jax.jit(both_passes(case.function(), case.floats)), disabled_checks=unchecked)(*types)
    assert f"@{handlers.BACKWARD}" in exported.mlir_module()
    assert_close(exported.call(case.arrays, cotangent), expected)


def test_long_sums_do_not_drift():
    """One pixel, many taps and one weight for all queries. Term by term, these sums would be over 0.01% off."""
    for queries, taps in ((1, 2**16), (2**16, 1)):
        case = op.sample((1,), (1,), channels=1, groups=1, queries=queries, points=taps)
        weights = np.full((1, 1, 1, taps), 0.1, np.float32)
        case = case.replace(x=np.ones((1, 1, 1), np.float32), positions=0 * case.arrays["positions"], weights=weights)
        y, gradients = run(case, cotangent=np.full((1, queries, 1), 0.9, np.float32))
        np.testing.assert_allclose(y, 0.1 * taps, rtol=1e-5)
        np.testing.assert_allclose(gradients["x"], 0.09 * 2**16, rtol=1e-5)
        np.testing.assert_allclose(gradients["weights"], 0.9 * queries, rtol=1e-5)


def test_an_inf_among_many_taps_stays_inf():
    y = forward(
        op.sample((1,), (1,), 1, groups=1, queries=1, points=200, boundary="edge").replace(
            x=np.full((1, 1, 1), np.inf, np.float32), weights=None
        )
    )
    assert_equal(y, [[[np.inf]]])


def crowded(queries, position=(1.25, 2.5)):
    """All samples but a few share one cell."""
    case = op.sample((1,), channels=8, queries=queries, points=9)
    positions = case.arrays["positions"].copy()
    positions[:, 5:] = position
    return case.replace(positions=positions)


@pytest.mark.parametrize("reproducible", [False, True])
def test_collapse(reproducible):
    check(crowded(300).with_options(reproducible=reproducible), wanted=("x",))


def test_no_thread_sums_a_crowded_cell_alone(twin):
    check(crowded(4096).with_options(reproducible=True), wanted=("x",))
    # Of a group's 36,864 samples, a thread loads at most 62, and 4 corners of 62 small nodes and of 36 large ones.
    assert 32 <= twin.busiest_thread <= 62 + 4 * (62 + 36) + 5 * 9 + 4  # Then the other samples, and its 4 stores.


@pytest.mark.parametrize("reproducible", [False, True])
def test_corners_of_weight_zero_and_lost_samples_add_nothing(reproducible):
    case = crowded(40, position=(1, 2)).with_options(reproducible=reproducible)
    case.arrays["positions"][:, :5] = np.array([np.nan, np.inf, -np.inf, np.nan, np.inf])[:, None, None, None]
    y, gradients = run(case.replace(weights=None), cotangent=np.full((1, 40, 8), np.inf, np.float32), wanted=("x",))
    expected = np.zeros((1, 4, 5, 8))
    expected[0, 1, 2] = np.inf
    assert_equal(gradients["x"], expected)
    assert np.isnan(y[:, :5]).all()
    assert np.isfinite(y[:, 5:]).all()


def bits_in_each_order(twin, case):
    """For each result, the distinct values that it takes as the order of blocks and threads changes."""
    runs = []
    for seed in range(3):
        twin.order = seed
        y, gradients = run(case)
        runs.append({"y": y, **gradients})
    return {name: len({each[name].tobytes() for each in runs}) for name in runs[0]}


@op.cases(conv=op.conv(size=(9, 8), channels=16).shared("offset", 0, 2).shared("mask", 1), crowded=crowded(300))
def test_only_atomics_depend_on_the_order(twin, case):
    assert set(bits_in_each_order(twin, case.with_options(reproducible=True)).values()) == {1}
    assert [name for name, count in bits_in_each_order(twin, case).items() if count > 1] == ["x"]


def test_more_images_than_a_grid_has_rows():
    one = op.sample((1,), (2,), channels=1, groups=1, queries=1, points=1, boundary="wrap")
    scales = np.arange(70_000, dtype=np.float32)[:, None, None]
    y = forward(one.replace(x=one.arrays["x"] * scales))
    np.testing.assert_allclose(y, one.by_loops() * scales, rtol=1e-5)


def test_a_launch_on_another_stream_fails(twin):
    twin.default_stream = True
    with pytest.raises(jax.errors.JaxRuntimeError, match="a launch is not on the stream that XLA gave"):
        forward(op.sample())


def test_a_memset_on_another_stream_fails(twin):
    twin.default_stream = True
    with pytest.raises(jax.errors.JaxRuntimeError, match="a memset is not on the stream that XLA gave"):
        forward(op.transposed(**SMALL))
