"""Pooling from a pyramid, against the oracle's pooling of each box from its own map."""

import functools

import jax
import numpy as np
import pytest
from support import operators as op
from support.case import Case
from support.checks import assert_close, assert_equal, cpu_only, quick_jit

import jax_deform

SCALES = 1 / 4, 1 / 8, 1 / 16


def pyramid(sizes=((9, 12), (5, 6), (3, 3)), batch=2, channels=3):
    """The boxes overhang their maps, so that samples meet every edge."""
    rng, case = np.random.default_rng(0), op.roi_align((batch,), (9, 12), queries=8, spatial_scale=1 / 4)
    maps = [np.float32(rng.normal(size=(batch, *size, channels))) for size in sizes]
    return maps, case.arrays["boxes"], case.arrays["offset"], rng.integers(0, len(sizes), (batch, 8))


def pool(maps, boxes, offset=None, **options):
    defaults = {"output_size": (2, 4), "spatial_scale": SCALES, "offset_scale": 0.125}
    return jax_deform.deform_roi_align(maps, boxes, offset, **defaults | options)


@op.native_in_subset
@pytest.mark.parametrize(
    ("sizes", "scales", "options"),
    [
        (((9, 12), (5, 6), (3, 3)), SCALES, {}),
        (((2, 7), (9, 4), (1, 1), (6, 6)), (0.125, 0.25, 0.5, 0.125), {"sampling_ratio": 0, "aligned": False}),
        (((9, 12),), (0.25,), {}),
    ],
    ids=["usual", "any order and adaptive", "one map"],
)
def test_results_and_gradients(sizes, scales, options, implementation):
    maps, boxes, offset, level = pyramid(sizes)
    cotangent = np.float32(np.random.default_rng(1).normal(size=(2, 8, 2, 4, 3)))
    expected_y, expected_dx, expected_doffset = 0, [], 0
    for number, (x, scale) in enumerate(zip(maps, scales, strict=True)):
        own, settings = (level == number)[..., None, None, None], {"output_size": (2, 4), "offset_scale": 0.125}
        arrays = {"x": x, "boxes": boxes, "offset": offset}
        y, pullback = Case("deform_roi_align", arrays, settings | options | {"spatial_scale": scale}, 1).analytic()
        gradients = pullback(own * cotangent)
        expected_y, expected_doffset = expected_y + own * y, expected_doffset + gradients["offset"]
        expected_dx.append(gradients["x"])

    def passes(maps, offset, level):
        settings = options | {"spatial_scale": scales, "level": level, "implementation": implementation}
        y, pullback = jax.vjp(lambda maps, offset: pool(maps, boxes, offset, **settings), maps, offset)
        return y, *pullback(cotangent)

    assert_close(quick_jit(passes)(maps, offset, level), (expected_y, expected_dx, expected_doffset))


def chosen_levels(boxes, scales):
    maps = [np.full((4, 4, 1), number, np.float32) for number in range(len(scales))]
    centred = [[-width / 2, -height / 2, width / 2, height / 2] for width, height in boxes]
    y = jax_deform.deform_roi_align(maps, centred, output_size=1, spatial_scale=scales, sampling_ratio=1)
    return y.ravel().tolist()


def test_the_rule_for_levels():
    boxes = [
        (224, 224),
        (223, 225),
        (112, 448),
        (111, 112),
        (112, 112),
        (448, 448),
        (5000, 5000),
        (0, 900),
        (-900, 900),
    ]
    assert chosen_levels(boxes, (1 / 4, 1 / 8, 1 / 16, 1 / 32)) == [2, 1, 2, 0, 1, 3, 3, 0, 0]
    assert chosen_levels(boxes, np.array([1 / 16, 1 / 8])) == [0, 1, 0, 1, 1, 0, 0, 1, 1]


def test_no_value_crosses_between_maps(implementation):
    maps, boxes, offset, _ = pyramid()
    for number in range(3):
        spoilt = [x if other == number else np.full_like(x, np.nan) for other, x in enumerate(maps)]

        def total(maps, offset, number=number):
            return pool(maps, boxes, offset, level=np.full((1, 8), number), implementation=implementation).sum()

        passes = quick_jit(jax.value_and_grad(total, 1))
        assert_equal(passes(spoilt, offset), passes(maps, offset))


def test_a_level_out_of_range_or_a_bad_box_gives_nan_there_alone(implementation):
    maps, boxes, _, level = pyramid()
    expected = np.array(pool(maps, boxes, level=level, implementation=implementation))
    level[0, :3], boxes[1, 0, 2] = (-1, 3, 2**31 - 1), np.inf
    expected[0, :3] = expected[1, 0] = np.nan
    y, pullback = jax.vjp(lambda maps: pool(maps, boxes, level=level, implementation=implementation), maps)
    assert_equal(y, expected)
    assert all(np.isfinite(dx).all() for dx in pullback(np.ones_like(y))[0])
    assert np.isnan(pool(maps, boxes, implementation=implementation)).any((2, 3, 4)).sum() == 1


def test_empty_lists_mixed_dtypes_and_traced_scales(implementation):
    maps, boxes, _, level = pyramid()
    function = functools.partial(pool, implementation=implementation)
    assert function(maps, boxes[:, :0], level=[[], []]).shape == (2, 0, 2, 4, 3)
    assert function([x[:0] for x in maps], boxes[:0]).shape == (0, 8, 2, 4, 3)
    assert function((maps[0].astype("float16"), *maps[1:]), boxes).dtype == "float32"
    gradient = jax.grad(lambda scales: function(maps, boxes, level=level, spatial_scale=scales).sum())(np.array(SCALES))
    alone = jax.grad(lambda scale: function(maps[1], boxes, spatial_scale=scale)[level == 1].sum())(SCALES[1])
    assert_close(gradient[1], alone)


def test_gradients_of_one_map_and_a_vmap_over_one(implementation):
    maps, boxes, offset, level = pyramid()

    def of_one(x):
        return pool([maps[0], x, maps[2]], boxes, offset, level=level, implementation=implementation)

    def alone(x):
        y = pool(x, boxes, offset, spatial_scale=SCALES[1], implementation=implementation)
        return np.float32(level == 1)[..., None, None, None] * y

    def derivatives(function):
        gradient = jax.grad(lambda x: (function(x) ** 2).sum())
        return quick_jit(lambda x: (jax.jvp(function, (x,), (x,))[1], jax.jvp(gradient, (x,), (x + 1,))))(maps[1])

    assert_close(derivatives(of_one), derivatives(alone))
    assert_close(jax.vmap(of_one)(np.stack([maps[1], 0 * maps[1]]))[0], of_one(maps[1]))


@cpu_only("the other back ends join the maps")
def test_the_cpu_kernels_copy_no_map():
    maps = [jax.ShapeDtypeStruct((800 // stride, 1344 // stride, 256), "float32") for stride in (4, 8, 16)]

    def passes(maps, boxes, cotangent):
        y, pullback = jax.vjp(lambda maps: pool(maps, boxes, output_size=7), maps)
        return y, pullback(cotangent)

    others = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((512, 4), (512, 7, 7, 256)))
    assert jax.jit(passes).lower(maps, *others).compile().memory_analysis().temp_size_in_bytes < 16e6


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"spatial_scale": 0.25}, TypeError, "pass a sequence as spatial_scale"),
        ({"maps": np.ones((2, 4, 4, 3))}, TypeError, "pass one number as spatial_scale"),
        ({"maps": np.ones((2, 4, 4, 3)), "spatial_scale": 1, "level": 0}, ValueError, "level was given with one"),
        ({"maps": {"p2": np.ones((2, 4, 4, 3))}}, TypeError, r"pass list\(x.values\(\)\)"),
        ({"spatial_scale": SCALES[:2]}, ValueError, "as many maps, at least one, got 3 and 2"),
        ({"spatial_scale": (0.25, 0.125, 0.03125)}, ValueError, "pass level"),
        ({"spatial_scale": (0.3, 0.15, 0.075)}, ValueError, "pass level"),
        ({"spatial_scale": (0.25, "a", 1)}, TypeError, "spatial_scale must be a real number"),
        ({"level": np.zeros((2, 8))}, TypeError, "level must be integers"),
        ({"level": np.zeros(8, int)}, ValueError, r"level must have shape \(\*batch, R\)"),
        ({"maps": [np.ones((2, 4, 4, width)) for width in (3, 3, 2)]}, ValueError, "same batch axes and channels"),
    ],
)
def test_bad_arguments(changes, error, words):
    maps, boxes, *_ = pyramid()
    with pytest.raises(error, match=words):
        pool(**{"maps": maps, "boxes": boxes} | changes)
