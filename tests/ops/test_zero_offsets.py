"""With zero offsets, a deformable convolution is the plain one."""

import os
import platform
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax
from support import operators as op
from support.checks import assert_close, assert_equal, cpu_only, forward
from support.windows import per_axis

import jax_deform


def at_rest(case):
    return case.replace(offset=np.zeros_like(case.arrays["offset"]), mask=None)


def in_small_integers(case):
    return case.replace(**{name: np.round(8 * case.arrays[name]) for name in ("x", "kernel", "bias")})


def lax_conv(case, x):
    kernel, options = case.arrays["kernel"], case.options
    rank, padding = kernel.ndim - 2, options.get("padding", "SAME")
    axes = "DHW"[-rank:]
    return lax.conv_general_dilated(
        x,
        kernel,
        per_axis(options.get("strides", 1), rank),
        padding if isinstance(padding, str) else [per_axis(side, 2) for side in per_axis(padding, rank)],
        rhs_dilation=per_axis(options.get("kernel_dilation", 1), rank),
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=options.get("feature_group_count", 1),
        precision="highest",
    )


def plain(case):
    return np.asarray(lax_conv(case, case.arrays["x"])) + case.arrays["bias"]


GEOMETRIES = {
    "same_strided_even": {"size": (6, 8), "strides": 2},
    "same_even_kernel": {"window": (2, 4)},
    "same_lower": {"size": (6, 5), "window": (3, 2), "strides": (2, 1), "padding": "SAME_LOWER"},
    "valid_dilated": {"size": (7, 8), "padding": "VALID", "kernel_dilation": (2, 3)},
    "negative_padding": {"size": (7, 6), "padding": ((-1, 2), (1, -2))},
    "grouped_1d": {"size": (9,), "padding": 2, "feature_group_count": 2},
    "depthwise_3d": {"size": (3, 4, 2), "window": (2, 3, 1), "strides": 2, "feature_group_count": 4, "features": 8},
}


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_exact_arithmetic_gives_the_same_bits(geometry, implementation):
    case = in_small_integers(at_rest(op.conv(**GEOMETRIES[geometry])))
    assert_equal(forward(case, implementation), plain(case))


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_transposed_is_the_plain_adjoint(geometry):
    case = in_small_integers(at_rest(op.transposed(**GEOMETRIES[geometry])))
    y = forward(case)
    (adjoint,) = jax.linear_transpose(lambda image: lax_conv(case, image), y)(case.arrays["x"])
    assert_equal(y, np.asarray(adjoint) + case.arrays["bias"])


@cpu_only("only on the CPU do XLA and the kernels sum a window in one order")
@pytest.mark.parametrize(
    "shape",
    [{}, {"size": (17, 12), "channels": 32, "features": 48}, {"size": (9, 9), "window": 5, "strides": 2}],
    ids=["small", "wide", "strided"],
)
def test_xla_has_the_bits_of_lax_in_float32(shape):
    case = at_rest(op.conv(**shape))
    assert_equal(forward(case, "xla"), plain(case))


def has_fused_multiply_add():
    """From the CPU and the environment, not from the kernels."""
    if platform.machine() in ("aarch64", "arm64"):
        return True
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return {"avx2", "fma"} <= flags and os.environ.get("JAX_DEFORM_ISA", "").lower() != "baseline"


@cpu_only("only on the CPU do XLA and the kernels sum a window in one order")
@pytest.mark.subset
def test_one_window_has_the_bits_of_lax(implementation):
    if implementation == "native" and not has_fused_multiply_add():
        pytest.skip("the CPU kernels' instruction set has no fused multiply-add")
    case = at_rest(op.conv((1,), (3, 3), 1, features=1, groups=1, padding="VALID"))
    rng = np.random.default_rng(0)
    for _ in range(100):
        case = case.replace(**{k: rng.random(case.arrays[k].shape, np.float32) for k in ("x", "kernel", "bias")})
        assert_equal(forward(case, implementation), plain(case))


@pytest.mark.parametrize(
    "shape",
    [
        {"channels": 256, "features": 32},
        {"channels": 64, "features": 64, "feature_group_count": 16},
        {"size": (4, 5, 4), "channels": 24},
    ],
    ids=["wide", "grouped", "3d"],
)
def test_rounding_error_is_at_most_twice_that_of_lax(shape, implementation):
    case = at_rest(op.conv(**{"size": (9, 8)} | shape))
    exact, _ = case.analytic()
    ours, theirs = (np.abs(y - exact).max() for y in (forward(case, implementation), plain(case)))
    assert ours <= max(2 * theirs, 1e-6 * np.abs(exact).max())


@op.native_in_subset
@pytest.mark.parametrize("feature_groups", [1, 2, 4])
def test_identity_kernel_with_half_a_mask(feature_groups, implementation):
    case = at_rest(op.conv(features=4, feature_group_count=feature_groups))
    kernel = np.zeros_like(case.arrays["kernel"])
    kernel[1, 1] = np.tile(np.eye(4 // feature_groups), feature_groups)
    case = case.replace(kernel=kernel, bias=None, mask=np.full((1, 1, 1, 2, 9), 0.5, np.float32))
    assert_equal(forward(case, implementation), case.arrays["x"] / 2)


@op.native_in_subset
@pytest.mark.parametrize("feature_groups", [1, 2])
def test_a_missing_pixel_spreads_as_in_the_plain_convolution(feature_groups, implementation):
    case = at_rest(op.conv(feature_group_count=feature_groups))
    case.arrays["x"][1, 1, 3, 0] = np.nan
    expected = np.zeros((2, 4, 5, 6), bool)
    expected[1, :3, 2:, : 6 // feature_groups] = True
    assert_equal(np.isnan(forward(case, implementation)), expected)


def test_a_missing_pixel_spreads_as_in_the_plain_transposed_convolution(implementation):
    case = at_rest(op.transposed(feature_group_count=2))
    case.arrays["x"][1, 1, 1, 0] = np.nan
    expected = np.zeros((2, 4, 5, 4), bool)
    expected[1, :3, :3, :2] = True
    assert_equal(np.isnan(forward(case, implementation)), expected)


def test_aggregation_with_equal_weights_is_a_box_filter(implementation):
    x = op.aggregate().arrays["x"]
    offset, weights = np.zeros((1, 1, 1, 1, 9, 2)), np.ones((1, 1, 1, 1, 9))
    y = jax_deform.deform_aggregate(x, offset, weights, 3, strides=2, implementation=implementation)
    assert_close(y, lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"))
