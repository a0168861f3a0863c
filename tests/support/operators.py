"""A small random call of each operator. `OPERATORS` lists them all, for the tests that every one must pass.

Every builder takes `batch`, `size`, `channels` and `seed`. Keywords that it does not know go to the operator.
Where an operator computes positions from its arguments, those are short binary fractions: the positions are then
exact, so float32 and the float64 oracle agree on which side of a pixel's centre or an image's edge they fall.
"""

import dataclasses
import functools
import math

import numpy as np
import pytest

from support.case import Case
from support.windows import per_axis, tap_grid

WINDOW_OPTIONS = ("strides", "padding", "kernel_dilation")


def _case(operator, batch, arrays, options):
    present = {name: array for name, array in arrays.items() if array is not None}
    return Case(operator, present, options, len(batch)).astype("float32")


def _fractions(values, denominator):
    """Nearby odd multiples of 1 / denominator."""
    return (2 * np.floor(values * denominator / 2) + 1) / denominator


def _window_arrays(rng, batch, size, window, channels, groups, options):
    taps = tap_grid(size, window, **{name: options[name] for name in WINDOW_OPTIONS if name in options})
    shape = (*batch, *taps.shape[:-2], groups, taps.shape[-2])
    x = rng.normal(size=(*batch, *size, channels))
    return x, rng.normal(0, 1.5, (*shape, len(size))), rng.uniform(-0.5, 1.5, shape)


def conv(batch=(2,), size=(4, 5), channels=4, seed=0, window=3, features=6, groups=2, **options):
    rng = np.random.default_rng(seed)
    x, offset, mask = _window_arrays(rng, batch, size, window, channels, groups, options)
    shape = (*per_axis(window, len(size)), channels // options.get("feature_group_count", 1), features)
    kernel, bias = rng.normal(0, math.prod(shape[:-1]) ** -0.5, shape), rng.normal(size=features)
    return _case(
        "deform_conv", batch, {"x": x, "offset": offset, "mask": mask, "kernel": kernel, "bias": bias}, options
    )


def plain(*args, **options):
    return conv(*args, groups=1, **options).replace(offset=None, mask=None)


def transposed(batch=(2,), size=(4, 5), channels=4, seed=0, **options):
    """The adjoint of `conv` with the same arguments, so `size` and `channels` describe the result."""
    case, rng = conv(batch, size, channels, seed, **options), np.random.default_rng([seed, 1])
    x = rng.normal(size=(*case.arrays["mask"].shape[:-2], len(case.arrays["bias"])))
    arrays = case.arrays | {"x": x, "bias": rng.normal(size=channels)}
    return _case("deform_conv_transpose", batch, arrays, case.options | {"output_shape": size})


def sample(batch=(2,), size=(4, 5), channels=4, seed=0, groups=2, queries=7, points=3, **options):
    rng, shape = np.random.default_rng(seed), (*batch, queries, groups, points)
    x, positions = rng.normal(size=(*batch, *size, channels)), rng.uniform(-2, np.add(size, 1), (*shape, len(size)))
    return _case("deform_sample", batch, {"x": x, "positions": positions, "weights": rng.normal(size=shape)}, options)


def aggregate(batch=(2,), size=(4, 5), channels=4, seed=0, window=3, groups=2, **options):
    x, offset, weights = _window_arrays(np.random.default_rng(seed), batch, size, window, channels, groups, options)
    arrays = {"x": x, "offset": offset, "weights": weights}
    return _case("deform_aggregate", batch, arrays, options | {"kernel_size": window})


def resample(batch=(2,), size=(4, 5), channels=4, seed=0, queries=3, **options):
    rng, shape = np.random.default_rng(seed), (*batch, queries, *[2] * (len(size) - 1), len(size))
    arrays = {"x": rng.normal(size=(*batch, *size, channels)), "positions": rng.uniform(-3, np.add(size, 2), shape)}
    return _case("resample", batch, arrays, options)


def warp(batch=(2,), size=(4, 5), channels=4, seed=0, **options):
    rng = np.random.default_rng(seed)
    arrays = {"x": rng.normal(size=(*batch, *size, channels)), "flow": rng.normal(0, 1.5, (*batch, *size, len(size)))}
    return _case("warp", batch, arrays, options)


def splat(*args, **options):
    return dataclasses.replace(warp(*args, **options), operator="splat")


def correlate(batch=(2,), size=(4, 5), channels=4, seed=0, queries=7, **options):
    case = sample(batch, size, channels, seed, queries=queries, **options).replace(weights=None)
    query = np.random.default_rng([seed, 1]).normal(size=(*batch, queries, channels))
    return _case("deform_correlate", batch, case.arrays | {"query": query}, case.options)


def attention(batch=(2,), size=(4, 5), channels=4, seed=0, groups=2, queries=7, points=3, smaller=((3, 2),), **options):
    rng, levels, counts = np.random.default_rng(seed), (size, *smaller), options.get("points_per_level")
    shape = (*batch, queries, groups, *([sum(counts)] if counts else [len(levels), points]))
    arrays = {
        "value": rng.normal(size=(*batch, sum(map(math.prod, levels)), groups, channels // groups)),
        "locations": _fractions(rng.uniform(-0.25, 1.25, (*shape, len(size))), 128),
        "weights": rng.uniform(size=shape),
    }
    return _case("multi_scale_deform_attention", batch, arrays, options | {"spatial_shapes": levels})


def _pooling(operator, batch, size, channels, seed, queries, offset_shape, options):
    """The boxes overhang the image, and a few are inverted."""
    rng, extent = np.random.default_rng(seed), np.array(size[::-1]) / options.get("spatial_scale", 1)
    low = rng.uniform(-0.3, 0.6, (*batch, queries, 2)) * extent
    arrays = {
        "x": rng.normal(size=(*batch, *size, channels)),
        "boxes": np.round(4 * np.concatenate([low, low + rng.uniform(-0.1, 1, low.shape) * extent], -1)) / 4,
        "offset": _fractions(rng.uniform(-2, 2, (*batch, queries, *offset_shape, 2)), 64),
    }
    return _case(operator, batch, arrays, {"offset_scale": 0.125} | options)


def psroi_pool(batch=(2,), size=(4, 5), channels=4, seed=0, groups=2, queries=3, parts=(2, 2), **options):
    options = {"output_size": (2, 4), "group_size": 2, "samples_per_bin": 2} | options
    channels *= options["group_size"] ** 2
    return _pooling("deform_psroi_pool", batch, size, channels, seed, queries, (*parts, groups), options)


def roi_align(batch=(2,), size=(4, 5), channels=4, seed=0, queries=3, output_size=(2, 4), **options):
    options["output_size"] = output_size
    return _pooling("deform_roi_align", batch, size, channels, seed, queries, per_axis(output_size, 2), options)


def equi(batch=(2,), size=(4, 8), channels=4, seed=0, **options):
    case = conv(batch, size, channels, seed, groups=1, **options).replace(offset=None, mask=None)
    return _case("equi_conv", batch, case.arrays, case.options)


def depth(batch=(2,), size=(4, 5), channels=4, seed=0, gated=False, alpha=0.75, **options):
    case, rng = conv(batch, size, channels, seed, **options), np.random.default_rng([seed, 1])
    offset = case.arrays["offset"]
    arrays = case.arrays | {
        "offset": _fractions(offset, 64),
        "depth": rng.uniform(1, 3, (*batch, *size, 1)),
        "depth_offset": rng.integers(-1, 2, offset.shape[:-3] + offset.shape[-2:], np.int32),
    }
    return _case("depth_deform_conv", batch, arrays, case.options | {"gated": gated, "alpha": alpha})


OPERATORS = {
    "conv": conv,
    "plain": plain,
    "transposed": transposed,
    "sample": sample,
    "aggregate": aggregate,
    "cubic": functools.partial(resample, method="cubic"),
    "warp": warp,
    "splat": splat,
    "correlate": correlate,
    "attention": attention,
    "psroi_pool": psroi_pool,
    "roi_align": roi_align,
    "adaptive": functools.partial(roi_align, sampling_ratio=0, output_size=(2, 1)),
    "equi": equi,
    "depth": depth,
    "gated_depth": functools.partial(depth, gated=True),
}
WITH_COORDINATES = tuple(name for name in OPERATORS if name not in ("plain", "equi"))
# These also take `boundary`.
WITH_ANY_RANK = ("conv", "plain", "transposed", "sample", "aggregate", "cubic", "warp", "splat", "correlate")
WITH_KERNEL = ("conv", "plain", "transposed", "equi", "depth", "gated_depth")
# Leaves out those that share nearly all their code with another, for the tests that are slowest to compile.
DISTINCT = tuple(name for name in OPERATORS if name not in ("roi_align", "depth", "warp"))
WITH_QUERIES = ("sample", "correlate", "cubic", "attention", "psroi_pool", "roi_align", "adaptive")
WITH_GROUPS = tuple(
    name for name in OPERATORS if name not in ("plain", "cubic", "warp", "splat", "roi_align", "adaptive", "equi")
)
BOUNDARIES = ("zeros", "edge", "wrap", "reflect", "symmetric")


def cheapest(build, batch=(2,)):
    """In 1-D where the operator allows it, which halves the time that the plain-JAX path takes to compile."""
    return build(batch, (5,)) if any(build is OPERATORS[name] for name in WITH_ANY_RANK) else build(batch)


def each(*names):
    """Runs a test with the builder of each named operator, or of all, as `build`."""
    return pytest.mark.parametrize("build", [pytest.param(OPERATORS[name], id=name) for name in names or OPERATORS])


def cases(**named):
    """Runs a test with each of these as `case`."""
    return pytest.mark.parametrize("case", named.values(), ids=named)


# Runs a test on both implementations, but puts only the kernels in the cross-section.
native_in_subset = pytest.mark.parametrize("implementation", [pytest.param("native", marks=pytest.mark.subset), "xla"])
