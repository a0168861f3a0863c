"""Shapes that reach each path through the native kernels, and cross each of their block sizes."""

import pytest
from support import operators as op
from support.case import subsets
from support.checks import DTYPES, check

TINY = {"size": (3, 4), "window": (2, 2)}
POINTS = {"size": (3, 4), "queries": 5}


@pytest.mark.subset
@op.each()
def test_each_operator(build):
    check(build(batch=(1,)))


@pytest.mark.subset
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("size", "boundary", "channels"),
    [((9,), "wrap", 16), ((3, 4), ("edge", "zeros"), 38), ((2, 3, 2), ("zeros", "wrap", "edge"), 6)],
    ids=["1d", "2d", "3d"],
)
@op.each("conv", "sample")
def test_ranks_and_dtypes(build, size, boundary, channels, dtype):
    window = {"window": 2, "features": 17} if build is op.conv else {}
    check(build((1,), size, channels, boundary=boundary, **window).astype(dtype))


@pytest.mark.subset
@op.cases(
    **{f"{width}_a_group": op.conv(channels=2 * width, features=width, **TINY) for width in (1, 3, 7, 8, 20)},
    **{f"summing_{width}_a_group": op.aggregate(channels=2 * width, **TINY) for width in (1, 3, 7, 8, 20, 32)},
    wide=op.conv((1,), channels=80, features=70, groups=1, **TINY),
    crossed_groups=op.conv(channels=6, features=4, feature_group_count=2, groups=3, **TINY),
    wide_feature_groups=op.conv(channels=10, features=36, feature_group_count=2, groups=1, **TINY),
    narrow_feature_groups=op.conv((1,), channels=64, features=96, feature_group_count=32, groups=4, **TINY),
    many_offset_groups=op.conv((1,), channels=32, groups=32, **TINY),
    depthwise=op.conv(channels=19, features=19, feature_group_count=19, groups=1, **TINY),
    depthwise_multiplier=op.conv(channels=6, features=18, feature_group_count=6, groups=6, **TINY),
    depthwise_half=op.conv(channels=16, features=16, feature_group_count=16, **TINY).astype("bfloat16"),
    levels=op.attention(channels=16, smaller=((2, 2), (1, 3), (1, 1)), points=2, **POINTS),
    levels_half=op.attention(channels=6, **POINTS).astype("bfloat16", locations="float32"),
    transposed_1d=op.transposed(size=(7,), strides=2, boundary="edge").astype("float16"),
    transposed_grouped=op.transposed(channels=6, features=4, feature_group_count=2, groups=3, strides=2, **TINY),
    transposed_3d=op.transposed((1,), (2, 3, 2), window=2, features=17, boundary="wrap").astype("float64"),
    two_tiles=op.conv((1,), (9, 11), window=(1, 2), features=17, groups=1),
    reproducible=op.conv(reproducible=True, **TINY),
    reproducible_sum=op.sample(reproducible=True, **POINTS),
    reproducible_transposed=op.transposed(reproducible=True, **TINY),
)
def test_widths_and_groups(case):
    check(case)


@pytest.mark.subset
@op.cases(
    one_pixel=op.conv(size=(1, 1), padding=1),
    four_pixels=op.conv(size=(2, 2), padding=1),
    one_pixel_wrapped=op.aggregate(size=(1, 1), padding=1, boundary=("wrap", "edge")),
    one_pixel_transposed=op.transposed(size=(1, 1), padding=1),
    swapped_axes=op.conv((1,), (7, 6), window=(5, 1), strides=(2, 3), padding=(3, 1), kernel_dilation=(2, 1)),
    cropped=op.conv((1,), (6, 5), window=2, padding=((-2, 1), (0, -1))),
)
def test_geometries(case):
    check(case)


@pytest.mark.subset
@op.cases(
    offset_over_batch=op.conv(**TINY).shared("offset", 0),
    image_over_batch=op.conv(**TINY).shared("x", 0),
    rows_and_columns=op.conv(**TINY).shared("offset", 2).shared("mask", 0, 1),
    everything_in_half=op.conv(**TINY).shared("offset", 0, 1, 2).shared("mask", 0, 1, 2).astype("bfloat16"),
    crossed_batch_axes=op.aggregate((2, 3), **TINY).shared("x", 1).shared("offset", 0, 2).shared("weights", 1, 3),
    weights_over_queries=op.sample(**POINTS).shared("weights", 1).shared("positions", 0),
    transposed=op.transposed(**TINY).shared("x", 0).shared("mask", 1),
)
def test_broadcasting(case):
    check(case)


def _gradient_subsets(name, build):
    """Every subset; the cross-section has each gradient alone."""
    case = build(**TINY)
    return [
        pytest.param(case, wanted, id=f"{name}-{'-'.join(wanted)}", marks=[pytest.mark.subset] * (len(wanted) == 1))
        for wanted in subsets(case.floats)
    ]


@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        *_gradient_subsets("conv", op.conv),
        *_gradient_subsets("aggregate", op.aggregate),
        *_gradient_subsets("transposed", lambda **shape: op.transposed(**shape).replace(bias=None)),
    ],
)
def test_some_gradients(case, wanted):
    check(case, wanted=wanted)


@pytest.mark.subset
@op.cases(
    no_mask=op.conv(**TINY).replace(mask=None),
    no_bias=op.conv(**TINY).replace(bias=None),
    neither=op.conv(**TINY).replace(mask=None, bias=None),
    no_weights=op.sample(**POINTS).replace(weights=None),
    transposed=op.transposed(**TINY).replace(mask=None, bias=None),
)
def test_optional_operands(case):
    check(case)


LARGE = {
    **{f"{n}_pixels": (op.conv, {"size": (n,), "features": 33}) for n in (47, 95, 96, 97, 193)},
    **{f"{n}_deep": (op.conv, {"channels": n, "groups": 1, "window": 1, "features": 20}) for n in (255, 256, 257, 513)},
    **{f"{n}_outputs": (op.conv, {"features": n, "size": (10, 11)}) for n in (3, 4, 5, 15, 16, 31, 48, 65, 129, 300)},
    "taps_across_blocks": (op.conv, {"size": (13, 17), "channels": 60, "groups": 3, "features": 50}),
    "7x7": (op.conv, {"size": (13, 9), "window": 7, "channels": 12, "features": 40}),
    "resnext": (op.conv, {"size": (11, 13), "channels": 128, "features": 128, "feature_group_count": 8}),
    "narrow_groups": (op.conv, {"size": (15, 14), "channels": 96, "features": 64, "feature_group_count": 32}),
    "depthwise": (op.conv, {"size": (21, 19), "channels": 70, "features": 70, "feature_group_count": 70}),
    "slabs_in_one_image": (op.conv, {"batch": (1,), "size": (70, 61), "channels": 96, "features": 40}),
    "slabs_of_images": (op.conv, {"batch": (9,), "size": (23, 21), "channels": 96, "features": 24, "groups": 12}),
    "volume": (op.conv, {"size": (7, 6, 9), "channels": 10, "features": 18, "boundary": "edge"}),
    "transposed": (op.transposed, {"size": (45, 38), "channels": 40, "features": 270, "strides": 2}),
    "aggregate": (op.aggregate, {"size": (37, 41), "channels": 72, "groups": 4}),
    "many_points": (op.sample, {"size": (9, 9), "queries": 3, "points": 1100, "channels": 10}),
    "many_queries": (op.attention, {"size": (20, 23), "queries": 2500, "channels": 64, "smaller": ((9, 11), (5, 4))}),
}


@pytest.mark.parametrize("name", LARGE)
def test_block_boundaries(name):
    build, arguments = LARGE[name]
    check(build(**arguments))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", ["taps_across_blocks", "narrow_groups", "aggregate"])
def test_block_boundaries_in_other_dtypes(name, dtype):
    build, arguments = LARGE[name]
    check(build(**arguments).astype(dtype))


def test_shared_operands_are_summed_across_slabs():
    case = op.conv((2, 3), (30, 29), channels=64, features=20)
    check(case.shared("x", 1).shared("offset", 0, 2).shared("mask", 1, 3))
