"""What is particular to the two RoI poolings: their boxes."""

import math
from fractions import Fraction
from functools import partial

import jax
import numpy as np
import pytest
from support import operators as op
from support.case import Case
from support.checks import assert_close, assert_equal, check, forward, quick_jit, random_like, run
from support.transforms import (
    assert_no_data_moves,
    batch_specs,
    compile_and_compare,
    each_axis_type,
    make_mesh,
    needs_four_devices,
    placed,
)

import jax_deform
from jax_deform import compat

each_pooling = op.each("psroi_pool", "roi_align", "adaptive")
USUAL = [0, 0, 3, 3]


def with_boxes(case, *boxes):
    """Three boxes for each image."""
    return case.replace(boxes=np.resize(np.float32(boxes), (2, 3, 4)))


@pytest.mark.parametrize(
    "boxes",
    [
        pytest.param([[4, 3, 1, 0], [1, 3, 4, 0], [4, 0, 1, 3]], id="inverted"),
        pytest.param([[2, 2, 2, 2], [0, 0, 0, 0], [1, 1.25, 4, 1.25]], id="empty"),
        pytest.param([[-3, -2, 2, 2], [3, 2, 9, 8], [-8, -8, 16, 16]], id="overhanging"),
        pytest.param([[-0.5, -1.5, 2.5, 1.5], [0.5, 1.5, 3.5, 2.5], [-2.5, 0.5, -0.5, 4.5]], id="halves"),
    ],
)
@op.native_in_subset
@each_pooling
def test_unusual_boxes(build, boxes, implementation):
    case = with_boxes(build(), *boxes)
    y, _ = check(case, implementation)
    assert_close(y, case.by_loops())


@each_pooling
def test_boxes_outside_the_image_give_zero(build, implementation):
    case = with_boxes(build(), [20, 20, 30, 30], [-30, 0, -20, 3], [1e30, 1e30, 3e38, 3e38])
    case.arrays["x"][:] = np.nan  # No pixel is read at all.
    y, gradients = run(case, implementation)
    assert not y.any()
    assert not gradients["x"].any()


@op.native_in_subset
@each_pooling
def test_huge_boxes_give_finite_results(build, implementation):
    y, gradients = run(with_boxes(build(), [-3e38, -3e38, 3e38, 3e38], [0, 0, 1e30, 3e9], USUAL), implementation)
    assert all(np.isfinite(array).all() for array in (y, *gradients.values()))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@op.native_in_subset
@each_pooling
def test_a_non_finite_box_spoils_only_itself(build, value, implementation):
    expected, expected_gradients = run(build(), implementation)
    spoilt = np.array([[False, True, False], [False] * 3])
    for corner in range(4):
        case = build()
        case.arrays["boxes"][0, 1, corner] = value
        y, gradients = run(case, implementation)
        assert_equal(y, np.where(spoilt[..., None, None, None], np.nan, expected))
        assert_equal(gradients["offset"][~spoilt], expected_gradients["offset"][~spoilt])
        assert np.isfinite(gradients["x"]).all()
        assert not gradients["boxes"].any()


@each_pooling
def test_no_offset_means_zero_and_samples_on_the_limits_are_kept(build):
    """Bins of these boxes sample at exactly -1, -0.5, size - 0.5 and size."""
    case = with_boxes(build(), [0, 0, 7, 7], [-1, -1, 7, 3], [-0.75, -1, 3.25, 3], [2, 1, 10, 9], [1, 2, 9, 6], USUAL)
    y, _ = check(case.replace(offset=None))
    assert_close(y, case.replace(offset=None).by_loops())
    assert_equal(y, forward(case.replace(offset=0 * case.arrays["offset"])))


@pytest.mark.parametrize(
    "options",
    [
        {"group_size": 1, "output_size": 2},
        {"group_size": 3, "output_size": 3},
        {"group_size": 3, "output_size": (2, 7)},
    ],
    ids=str,
)
def test_each_bin_reads_its_own_channels(options):
    side, (rows, columns) = options["group_size"], np.broadcast_to(options["output_size"], 2)
    x = np.broadcast_to(np.arange(2.0 * side**2), (6, 6, 2 * side**2))
    i, j, d = np.indices((rows, columns, 2))
    y = jax.jit(lambda x: jax_deform.deform_psroi_pool(x, [[1, 1, 4, 4]], **options))(x)
    assert_close(y[0], (d * side + i * side // rows) * side + j * side // columns)


def test_a_missing_value_stays_in_its_own_bin(implementation):
    case = with_boxes(op.psroi_pool(), USUAL)
    case.arrays["x"][..., 5] = np.nan  # Output channel 1, in the top right quarter.
    expected = np.zeros((2, 3, 2, 4, 4), bool)
    expected[:, :, 0, 2:, 1] = True
    y, gradients = run(case.replace(offset=0 * case.arrays["offset"]), implementation)
    assert_equal(np.isnan(y), expected)
    reading = np.zeros((2, 3, 2, 2, 2), bool)
    reading[:, :, 0, 1, 0] = True  # That quarter's offset, for the class of channels 0 and 1.
    assert_equal(np.isnan(gradients["offset"]).any(-1), reading)


@op.native_in_subset
def test_adaptive_bins_of_very_different_sizes(implementation):
    boxes = [[0, 0, 40, 33], [3, 4, 4, 5], [-25, 2, 70, 3], [5, 5, 5, 9], [9, 9, 2, 1], [6, -40, 8.5, 90]]
    case = op.roi_align(size=(33, 40), channels=2, output_size=(2, 1), sampling_ratio=0)
    check(with_boxes(case, *boxes).shared("x", 0), implementation)


def test_a_whole_number_of_pixels_in_a_bin_is_not_rounded_up(implementation):
    """A pixel of width more would change every sample."""
    case = op.roi_align((1,), (2, 64), 1, queries=9, output_size=(1, 7), sampling_ratio=0).replace(offset=None)
    case = case.replace(boxes=np.float32([[[0.25, 0, 0.25 + 7 * pixels, 2] for pixels in range(1, 10)]]))
    assert_close(forward(case, implementation), case.by_loops())


@pytest.mark.parametrize("reach", [2**10, 2**20])
def test_an_adaptive_box_far_larger_than_the_image_counts_all_its_samples(reach, implementation):
    """Its samples are a pixel apart, and 6 by 7 of them lie within a pixel of the image."""
    options = {"output_size": 1, "sampling_ratio": 0, "implementation": implementation}
    y = jax_deform.deform_roi_align(np.ones((4, 5, 1)), [[-reach, -reach, reach, reach]], **options)
    assert_close(y.ravel(), np.array([6 * 7 / (2 * reach) ** 2]))


@each_pooling
def test_the_scales_can_be_learnt(build, implementation):
    case, scales = build(), {"spatial_scale": 0.77, "offset_scale": 0.13}

    def loss(scales):
        return case.with_options(**scales).function(implementation)(case.arrays).sum()

    slopes = quick_jit(jax.grad(loss))(scales)
    for name, value in scales.items():
        ahead, behind = (case.with_options(**scales | {name: value + step}).by_loops().sum() for step in (1e-7, -1e-7))
        assert_close(slopes[name], (ahead - behind) / 2e-7, 1e-4, name)


@needs_four_devices
@each_axis_type
@op.each("psroi_pool", "adaptive")
def test_the_spatial_scale_of_a_sharded_batch(build, axis_type):
    case, mesh = build((4,)), make_mesh(axis_type, a=4)
    slope = jax.grad(lambda scale, arrays: case.with_options(spatial_scale=scale).function()(arrays).sum())
    ahead, behind = (case.with_options(spatial_scale=0.77 + step).analytic()[0].sum() for step in (1e-7, -1e-7))
    with jax.set_mesh(mesh):
        arguments = 0.77, placed(case.arrays, mesh, batch_specs(case))
        assert_no_data_moves(compile_and_compare(slope, arguments, (ahead - behind) / 2e-7, 1e-4).as_text())


def test_the_gradient_of_an_adaptive_scale_on_a_ramp():
    """Each of the four bins is the x of its centre, and those are 8 * scale - 0.5 and 16 * scale - 0.5."""
    x, options = np.indices((32, 32, 1))[1], {"output_size": 2, "sampling_ratio": 0}
    slope = jax.grad(lambda s: jax_deform.deform_roi_align(x, [[4, 4, 20, 20]], spatial_scale=s, **options).sum())(0.9)
    assert_close(slope, 48)


@pytest.mark.parametrize(
    ("build", "implementation"),
    [(op.psroi_pool, "native"), (op.OPERATORS["adaptive"], "native"), (op.OPERATORS["adaptive"], "xla")],
    ids=["psroi_pool", "adaptive", "adaptive-xla"],
)
def test_higher_derivatives_in_the_spatial_scale(build, implementation):
    """Between the scales at which a sample crosses a pixel, the result is a quadratic in the scale."""
    case, scales, step = build((1,)), np.float32([0.77, 1.21]), 1e-5
    cotangent = random_like(case.by_loops(), np.float32)

    def loss(scale, x):
        y = case.with_options(spatial_scale=scale).function(implementation)(case.arrays | {"x": x})
        return (y * cotangent).sum()

    def derivatives(scale):
        slope, x = jax.grad(loss), case.arrays["x"]
        curvature, of_x = jax.grad(slope, (0, 1))(scale, x)
        return jax.jacfwd(loss)(scale, x), curvature, jax.jacfwd(slope)(scale, x), of_x

    def expected(scale):
        oracles = [case.with_options(spatial_scale=float(scale) + d).analytic() for d in (-step, 0, step)]
        behind, here, ahead = ((y * cotangent).sum() for y, _ in oracles)
        curvature = (ahead - 2 * here + behind) / step**2
        of_x = (oracles[2][1](cotangent)["x"] - oracles[0][1](cotangent)["x"]) / (2 * step)
        return (ahead - behind) / (2 * step), curvature, curvature, of_x

    stacked = tuple(map(np.array, zip(*map(expected, scales), strict=True)))
    assert_close(quick_jit(jax.vmap(derivatives))(scales), stacked, 1e-4)


@pytest.mark.parametrize("ratio", [2, 3, 0])
def test_a_sample_on_a_pixel_has_the_right_hand_slope(ratio, implementation):
    """Steps in sevenths are rounded, yet many of these samples lie exactly on a pixel or on the margin."""
    spans = [(x1, width) for x1 in (-8, -3, 0, 3) for width in range(1, 50)]
    boxes = np.float32([[x1, 0, x1 + width, 1] for x1, width in spans])
    x, options = np.arange(1.0, 41)[None, :, None] ** 2, {"sampling_ratio": ratio, "implementation": implementation}

    def pool(offset):
        return jax_deform.deform_roi_align(x, boxes, offset, output_size=(1, 7), offset_scale=1, **options)

    values, slopes = np.zeros((2, len(spans), 7))
    for box, (x1, width) in enumerate(spans):
        count = ratio or -(-width // 7)
        for j, u in np.ndindex(7, count):
            at = x1 - Fraction(1, 2) + Fraction(2 * (j * count + u) + 1, 14 * count) * width
            values[box, j] += np.interp(float(at), np.arange(40), x.ravel()) / count if -1 <= at <= 40 else 0
            slopes[box, j] += (2 * math.floor(at) + 3) * width / count if 0 <= at < 39 else 0
    y, pullback = jax.vjp(pool, np.zeros((len(spans), 1, 7, 2), np.float32))
    assert_close(y[:, 0, :, 0], values)
    assert_close(pullback(np.ones_like(y))[0][:, 0, :, 1], slopes)


@op.cases(
    psroi_pool=Case("deform_psroi_pool", op.psroi_pool().arrays, {"output_size": 3, "group_size": 2}, 1),
    roi_align=Case("deform_roi_align", op.roi_align().arrays, {"output_size": (2, 4)}, 1),
)
def test_default_options(case):
    assert_close(forward(case), case.by_loops())


def test_an_axis_too_long_for_float32_boxes_is_refused_and_float64_boxes_are_exact():
    x, start = np.zeros((1, 2**23 + 8, 1), np.float32), 2**23 + 3
    x[0, -8:, 0], boxes = np.arange(8), np.int32([[start, 0, start + 1, 1]])
    align = partial(jax_deform.deform_roi_align, output_size=1)
    pool = partial(jax_deform.deform_psroi_pool, output_size=1, group_size=1)
    types = jax.export.symbolic_args_specs((x, boxes), ("1, w, 1", "1, 4"))
    exported = jax.export.export(jax.jit(partial(align, implementation="xla")))(*types).call
    for function in (align, pool, exported, lambda x, boxes: compat.roi_align(x[None, None, ..., 0], [boxes], 1)):
        with pytest.raises(ValueError) as refusal:
            function(x, boxes)
        assert "unless the boxes are float64" in str(refusal.value.__cause__ or refusal.value)
    with jax.enable_x64():
        assert align(x, boxes.astype(np.float64)).item() == 3
