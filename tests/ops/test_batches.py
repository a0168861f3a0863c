"""Batch axes: none, several, empty, long and broadcast."""

import numpy as np
import pytest
from support import operators as op
from support.checks import assert_close, assert_equal, check, cpu_only, forward, result_type, run


@pytest.mark.parametrize("batch", [(), (2, 1, 3)], ids=str)
@op.each(*op.DISTINCT)
def test_any_number_of_batch_axes(build, batch):
    check(build(batch))


@op.each()
def test_each_argument_broadcasts(build):
    case = build((2, 3))
    for number, name in enumerate(case.batched):
        case = case.shared(name, number % 2)
    check(case)


@op.each("conv", "transposed")
def test_broadcasting_in_xla(build):
    case = build((2, 3), window=2)
    check(case.shared("x", 1).shared("offset", 0, 2).shared(case.weights, 0, 1, 3), "xla")


@op.each("depth", "gated_depth")
def test_depth_operands_broadcast_over_pixels(build):
    check(build().shared("offset", 1).shared("mask", 2).shared("depth_offset", 1, 2).shared("depth", 0))


@pytest.mark.parametrize("size", [1, 33, 80, 154])
@op.each("conv", "transposed", "aggregate", "attention")
def test_any_batch_size(build, size):
    check(build((size,)))


@cpu_only("only the CPU kernels promise these bits")
@op.cases(
    **{name: build((33,)) for name, build in op.OPERATORS.items()},
    tiled=op.conv((7,), (13, 11), 40, features=33),
    tiled_transposed=op.transposed((7,), (13, 11), 40, features=33),
    long_sums=op.transposed((4,), (30, 30), 2, window=9, features=3, groups=1),
    narrow=op.conv((7,), (13, 11), 24, features=24, feature_group_count=12),
)
def test_an_images_bits_do_not_depend_on_its_batch(case):
    together = forward(case)
    for index in range(0, len(together), 3):
        assert_equal(forward(case.example(index)), together[index])


@cpu_only("only the CPU kernels promise these bits")
@pytest.mark.parametrize("boundary", ["zeros", "edge"])
@op.cases(
    conv=op.conv(size=(9, 8), channels=16),
    half=op.conv(size=(9, 8), channels=6).astype("float16"),
    aggregate=op.aggregate(channels=64),
    one_channel=op.warp(size=(9, 8), channels=1),
    volume=op.warp(size=(3, 4, 5), channels=3),
    splat=op.splat(size=(9, 8), channels=4),
    correlate=op.correlate(channels=16),
)
def test_an_images_bits_do_not_depend_on_a_nan_in_its_batch(case, boundary):
    """The NaN sends the whole batch to another pass."""
    case = case.with_options(boundary=boundary)
    x = case.arrays["x"].copy()
    x[1] = np.nan
    assert forward(case.replace(x=x))[0].tobytes() == forward(case)[0].tobytes()


def assert_empty_with_zero_gradients(case, implementation):
    y, gradients = run(case, implementation)
    assert y.size == 0
    assert_equal(gradients, {name: np.zeros(case.arrays[name].shape) for name in case.floats})


@op.each()
def test_an_empty_batch(build, implementation):
    assert result_type(build((0,))).shape == (0, *result_type(build()).shape[1:])
    assert_empty_with_zero_gradients(build((0,)), implementation)


@op.each(*op.WITH_QUERIES)
def test_no_queries_or_boxes(build, implementation):
    assert result_type(build(queries=0)).shape[:2] == (2, 0)
    assert_empty_with_zero_gradients(build(queries=0), implementation)


@op.native_in_subset
@op.cases(
    shared_offset=op.conv((0,)).replace(offset=op.conv((1,)).arrays["offset"]),
    shared_image=op.sample((0,)).replace(x=op.sample((1,)).arrays["x"]),
    no_queries=op.sample(queries=0),
    window_larger_than_the_image=op.conv(size=(2, 5), padding="VALID"),
    aggregation_window=op.aggregate(size=(2, 5), padding="VALID"),
    depth_window=op.depth(size=(2, 5), padding="VALID"),
)
def test_what_an_empty_result_never_read_gets_a_zero_gradient(case, implementation):
    assert_empty_with_zero_gradients(case, implementation)


def test_more_images_than_a_cuda_grid_has_rows():
    case = op.conv((66_000,), (1, 2), 2, window=(1, 2), features=2, groups=1)
    y, gradients = run(case, cotangent=np.ones((66_000, 1, 2, 2), np.float32))
    for index in (0, 65_535, 65_536, 65_999):
        expected, pullback = case.example(index).analytic()
        assert_close(y[index], expected)
        for name in case.batched:
            assert_close(gradients[name][index], pullback(np.ones_like(expected))[name])
    assert_equal(gradients["bias"], np.full(2, 132_000))
