"""Shapes that reach each CUDA kernel, and the two ways to the image's gradient."""

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_equal, check, forward, run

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
    levels=op.attention(channels=16, smaller=((2, 2), (1, 3))).astype("bfloat16", locations="float32"),
    shared_image=op.aggregate((2, 3), **SMALL).shared("x", 1).shared("offset", 0, 2),
    more_tiles_than_threads=op.sample((1,), (70, 70), channels=1, groups=1, queries=2100, points=128),
)
def test_sorted_gradient(case):
    check(case.with_options(reproducible=True))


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
    twin.twin_take_busiest_thread()
    check(crowded(4096).with_options(reproducible=True), wanted=("x",))
    assert 32 <= twin.twin_take_busiest_thread() < 4 * 62  # Of 36,864 samples a group.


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
        twin.twin_set_order(seed)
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
    twin.twin_hand_out_default_stream(True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="a launch is not on the stream that XLA gave"):
        forward(op.sample())


def test_a_memset_on_another_stream_fails(twin):
    twin.twin_hand_out_default_stream(True)
    with pytest.raises(jax.errors.JaxRuntimeError, match="a memset is not on the stream that XLA gave"):
        forward(op.transposed(**SMALL))
