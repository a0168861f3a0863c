"""What is particular to the depth-aware convolution."""

import dataclasses

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_close, assert_equal, check, forward, run


def without_depth(case):
    options = {name: value for name, value in case.options.items() if name not in ("alpha", "gated")}
    return dataclasses.replace(case.replace(depth=None, depth_offset=None), operator="deform_conv", options=options)


def flat(case, depth):
    """With arbitrary offsets, which unlike the builder's do not interpolate exactly by luck."""
    offset = np.random.default_rng(1).normal(0, 3, case.arrays["offset"].shape).astype(np.float32)
    offset.flat[:3] = 1e30, -3e9, -1e-9
    depth_offset = 0 * case.arrays["depth_offset"]
    return case.replace(offset=offset, depth=np.full_like(case.arrays["depth"], depth), depth_offset=depth_offset)


@pytest.mark.parametrize("absent", [(), ("mask", "depth_offset")], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_constant_depth_gives_deform_conv_bit_for_bit(dtype, absent, implementation):
    for depth in (0, 0.1, 3.7, 65432.1):
        case = flat(op.depth(), depth).astype(dtype).replace(**dict.fromkeys(absent))
        assert_equal(forward(case, implementation), forward(without_depth(case), implementation))


def test_constant_depth_gives_the_gradients_of_deform_conv():
    case = flat(op.depth(), 3.7)
    _, expected = run(without_depth(case))
    assert_close(run(case)[1], expected | {"depth": np.zeros((2, 4, 5, 1))})


def test_a_gated_window_on_constant_depth_ignores_its_offsets():
    case = flat(op.depth(gated=True, padding="VALID"), 3.7)
    assert_equal(forward(case), forward(without_depth(case).replace(offset=0 * case.arrays["offset"])))


@op.each("depth", "gated_depth")
def test_centres_outside_the_image_and_no_optional_arrays(build):
    case = build((1,), window=(2, 3), padding=3, kernel_dilation=(3, 1)).replace(
        mask=None, bias=None, depth_offset=None
    )
    y, _ = check(case)
    assert_close(y, case.by_loops())


@op.each("depth", "gated_depth")
def test_a_missing_depth_spoils_only_the_windows_that_read_it(build):
    case = build()
    case = case.replace(offset=0 * case.arrays["offset"], depth_offset=0 * case.arrays["depth_offset"])
    case.arrays["depth"][0, 1, 3] = np.nan
    expected = np.zeros((2, 4, 5), bool)
    expected[0, :3, 2:] = True
    assert_equal(np.isnan(run(case)[0]).any(-1), expected)


def test_alpha_can_be_learnt():
    case = op.depth((1,), gated=True)
    slope = jax.jit(jax.grad(lambda alpha: case.with_options(alpha=alpha).function()(case.arrays).sum()))(0.75)
    ahead, behind = (case.with_options(alpha=0.75 + step).analytic()[0].sum() for step in (1e-6, -1e-6))
    assert_close(slope, (ahead - behind) / 2e-6, 1e-4)
