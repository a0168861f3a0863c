"""Deformable pooling over regions of interest."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, Ints, flag, integer, is_sequence, per_axis, real_number
from jax_deform._core.arrays import Batch, accumulation_dtype, check_divides, promoted, real_array, zero_unless
from jax_deform._core.compilation import on_host, one_program
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import LARGEST_FLOAT32_INTEGER, MAX_COORDINATE, MAX_PIXELS, check_column, check_limit
from jax_deform._core.nans import nan_unless
from jax_deform._core.regions import Pooling, PoolOperands, Pyramid
from jax_deform._ops import pyramid
from jax_deform._ops.box_rounding import settle_ties, start_and_size
from jax_deform._primitives import symbolic_limits
from jax_deform._primitives.operations import pool

_FARTHEST_CORNER = 2.0**60  # Outside any image, yet widths and their gradients stay finite.
_FARTHEST_SAMPLE = 2.0**100
_LONGEST_FLOAT32_AXIS = LARGEST_FLOAT32_INTEGER // 2  # Boxes start at half pixels, which float32 rounds past this.


class _Regions(NamedTuple):
    """Arrays of (*batch, R, 2), in pixels of x and in the order (y, x)."""

    start: Array
    size: Array
    counts: Array  # How many samples each bin has.


def _boxes(batch: Batch, boxes: Any) -> Array:
    return lax.stop_gradient(batch.operand("boxes", boxes, {"R": None, "4": 4}))


def _limited(values: Array, farthest: float, finite: Array) -> Array:
    """`values` within ±`farthest`, and NaN where `finite` is False."""
    number = values.dtype.type
    return nan_unless(finite, lax.clamp(number(-farthest), values, number(farthest)))


def _corners(boxes: Array, dtype: jnp.dtype, height: int, width: int) -> tuple[Array, Array]:
    """(y1, x1) and (y2, x2); both NaN if the box is not finite."""
    if dtype == jnp.float32:
        limit = "unless the boxes are float64, the map's longer axis", max_dim(height, width), _LONGEST_FLOAT32_AXIS
        check_limit(*limit)
        boxes = symbolic_limits.limited(*limit, boxes)
    boxes = boxes.astype(dtype)
    finite = jnp.isfinite(boxes).all(-1, keepdims=True)
    boxes = _limited(boxes, _FARTHEST_CORNER, finite)
    return boxes[..., 1::-1], boxes[..., :1:-1]


def _bin_geometry(pooling: Pooling, regions: int, maps: Sequence[Ints], channels: int) -> Geometry:
    """Call this before making any array, because it checks the size limits."""
    check_column(1 if pooling.adaptive else math.prod(pooling.samples), channels)
    return Geometry.points(maps, regions * math.prod(pooling.box_bins), (1,) + (0,) * (len(maps) - 1))


def _bins(
    batch: Batch,
    x: Array | Pyramid,
    regions: _Regions,
    shift: Array,
    planes: Array,
    first_step: float,
    ties_on_map: Ints | None = None,
) -> PoolOperands:
    """`shift` broadcasts to (*batch, R, Ph, Pw, classes, 2), in pixels, and `planes` to (*batch, R, Ph, Pw).

    A bin's first sample lies `first_step` of a step inside the bin. With `ties_on_map`, the shape of the map, a sample
    on its margin is kept or dropped as in torchvision.
    """
    start, size, counts = (array[..., None, None, None, :] for array in regions)
    numbers = batch.shared(jnp.moveaxis(jnp.indices(planes.shape[-2:], start.dtype), 0, -1)[None, :, :, None])
    first = numbers * counts + first_step
    if ties_on_map is not None:
        start, size, first = settle_ties(start, size, counts, first, numbers, planes.shape[-2:], ties_on_map)
    zeros = jnp.zeros_like(first)
    plane = zeros[..., :1] + planes[..., None, None]
    offset, grid = zeros + start + shift, jnp.concatenate([zeros + size, zeros + counts, first, plane], -1)
    count, classes = math.prod(offset.shape[batch.rank : batch.rank + 3]), offset.shape[-2]
    return PoolOperands(x, batch.reshape(offset, 1, count, classes, 1, 2), None, batch.reshape(grid, 1, count, 7))


def _scale(name: str, value: Any, dtype: jnp.dtype) -> Array:
    return jnp.asarray(real_number(name, value)).astype(dtype)


def _shift(regions: _Regions, offset: Array, offset_scale: Any) -> Array:
    """Offsets of shape (*batch, R, Ph, Pw, classes, 2) in pixels. A finite offset stays finite."""
    dtype = regions.size.dtype
    shift = _scale("offset_scale", offset_scale, dtype) * regions.size[..., None, None, None, :] * offset.astype(dtype)
    return _limited(shift, _FARTHEST_SAMPLE, jnp.isfinite(offset))


def _stretched(array: Array, axis: int, count: int) -> Array:
    """Element i of the `count` along `axis` is `array`'s element `i * parts // count`. A single part stays single."""
    if (parts := array.shape[axis]) in (1, count):
        return array
    pieces, begin = [], 0
    while begin < count:  # Slices and repeats, unlike a gather, keep their sharding on an explicit mesh.
        part = begin * parts // count
        end = -(-(part + 1) * count // parts)
        pieces.append(jnp.repeat(lax.index_in_dim(array, part, axis), end - begin, axis))
        begin = end
    return jnp.concatenate(pieces, axis)


@one_program(arrays=("x", "boxes", "offset"), numbers=("spatial_scale", "offset_scale"))
def deform_psroi_pool(
    x: ArrayLike,
    boxes: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    output_size: IntOrInts,
    group_size: int,
    spatial_scale: float = 1.0,
    samples_per_bin: int = 4,
    offset_scale: float = 0.1,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """Deformable position-sensitive RoI pooling (DeformablePSROIAlign), from the DCN papers.

    Each bin is the mean of its samples that lie within half a pixel of the image, or 0 if there are none.

    Args:
        x: `(*batch, H, W, D * group_size**2)`. Bin (i, j) of output channel d reads channel
            `(d * group_size + i * group_size // Ph) * group_size + j * group_size // Pw`.
        boxes: `(*batch, R, 4)` as (x1, y1, x2, y2) in image pixels, which are rounded. Its gradient is zero.
        offset: `(*batch, R, Qh, Qw, classes, 2)` as (dy, dx), in units of `offset_scale` times the box's size. Its `Qh`
            by `Qw` grid is stretched over the bins, and `classes` divides `D`. None means zero.
        output_size: The bins of each box: an int or `(Ph, Pw)`.
        group_size: The side of the grid of positions that have channels of their own. R-FCN sets it to `output_size`; 1
            pools every channel everywhere.
        spatial_scale: Pixels of `x` per image pixel, such as 1 / 16 for a feature map of stride 16.
        samples_per_bin: The number of samples along each axis of a bin.
        offset_scale: The share of the box's height or width by which an offset of 1 moves a bin.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, R, Ph, Pw, D)`, in the dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import deform_psroi_pool
        >>> x = jnp.ones((1, 6, 6, 1)) * jnp.arange(4.0)  # Each channel holds its own number.
        >>> boxes = jnp.array([[[1.0, 1.0, 4.0, 4.0]]])
        >>> offset = jnp.zeros((1, 1, 2, 2, 1, 2))
        >>> deform_psroi_pool(x, boxes, offset, output_size=2, group_size=2).reshape(2, 2).tolist()
        [[0.0, 1.0], [2.0, 3.0]]
    """
    bins = per_axis("output_size", output_size, 2)
    side, samples = integer("group_size", group_size), integer("samples_per_bin", samples_per_bin)
    batch = Batch("x", x, ["H", "W", "C"])
    height, width, channels = batch.example_shape
    check_divides("the square of group_size", side**2, channels, "the channels of x")
    features = channels // side**2
    boxes = _boxes(batch, boxes)
    regions = boxes.shape[-2]
    if offset is None:
        offset = batch.shared(jnp.zeros((1, 1, 1, 1, 2), jnp.float32))
    offset = batch.operand("offset", offset, {"R": regions, "Qh": None, "Qw": None, "classes": None, "2": 2}, shared=1)
    check_divides(f"the number of classes in offset of shape {offset.shape}", offset.shape[-2], features, "D")
    if 0 in offset.shape[-4:-2]:
        raise ValueError(f"offset must have at least one row Qh and one column Qw, got shape {offset.shape}")
    pooling = Pooling(bins, (samples, samples), adaptive=False, margin=0.5, mean_of_kept=True, planes=side**2)
    check_limit("the number of pixels in x times the square of group_size", height * width * side**2, MAX_PIXELS)
    geometry = _bin_geometry(pooling, regions, [(height, width)], features)
    (x,) = promoted(batch.array)

    dtype = accumulation_dtype(x, boxes, offset)
    scale = _scale("spatial_scale", spatial_scale, dtype)
    corners = _corners(boxes, dtype, height, width)
    low, high = (lax.round(corner, lax.RoundingMethod.AWAY_FROM_ZERO) for corner in corners)
    start = low * scale - 0.5
    size = jnp.maximum((high + 1) * scale - 0.5 - start, dtype.type(0.1))
    placed = _Regions(start, size, jnp.full_like(start, samples))
    offset = _stretched(_stretched(offset.astype(dtype), -4, bins[0]), -3, bins[1])
    shift = _shift(placed, offset, offset_scale)

    # Each bin's channels become one plane of a volume.
    volume = jnp.moveaxis(batch.reshape(x, height * width, features, side**2), -1, batch.rank)
    volume = batch.reshape(volume, side**2 * height * width, features)
    planes = _stretched(_stretched(lax.iota(dtype, side**2).reshape(side, side), 0, bins[0]), 1, bins[1])
    operands = _bins(batch, volume, placed, shift, batch.shared(jnp.broadcast_to(planes, (1, *bins))), first_step=0)
    y = pool(geometry, pooling, operands, implementation=implementation, reproducible=reproducible)
    return batch.reshape(y, regions, *bins, features)


def _enough_samples(size: Array, bins: Ints) -> Array:
    """ceil(size / bins), or 0. `jnp.ceil` could be 1 too high, since XLA divides by a rounded reciprocal."""
    parts = np.array(bins, size.dtype, ndmin=size.ndim)
    nearest = jnp.round(size / parts)
    return jnp.maximum(jnp.where(nearest * parts < size, nearest + 1, nearest), size.dtype.type(0))


def deform_roi_align(
    x: ArrayLike | Sequence[ArrayLike],
    boxes: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    output_size: IntOrInts,
    spatial_scale: float | Sequence[float] = 1.0,
    level: ArrayLike | None = None,
    sampling_ratio: int = 2,
    aligned: bool = True,
    offset_scale: float = 0.1,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """RoIAlign with an offset for each bin (mmcv's DeformRoIPool), from one map or from a feature pyramid.

    Without offsets it is torchvision's `roi_align`, whose defaults are `sampling_ratio=-1, aligned=False`. A sample
    more than a pixel outside the image counts as 0 in its bin's mean.

    Args:
        x: `(*batch, H, W, C)`: the feature map. For a pyramid, a list of such maps with the same batch and channels.
        boxes: `(*batch, R, 4)`: each image's `R` boxes, as (x1, y1, x2, y2) in image pixels. Its gradient is zero.
        offset: `(*batch, R, Ph, Pw, 2)` as (dy, dx), in units of `offset_scale` times the box's size. None means zero.
        output_size: The bins of each box: an int or `(Ph, Pw)`.
        spatial_scale: Pixels of `x` per image pixel, such as 1 / 16 for a feature map of stride 16. For a pyramid, a
            sequence with a number for each map.
        level: `(*batch, R)` integers: the index in `x` of the map that each box is pooled from. One out of range gives
            NaN. None chooses by each box's area, as torchvision's `MultiScaleRoIAlign` does, which needs static scales
            that are successive powers of two.
        sampling_ratio: Samples along each axis of a bin. 0 or -1 adapts to each box: a bin has `ceil(height / Ph)` by
            `ceil(width / Pw)` samples, and a bin with none is 0.
        aligned: If True, a box starts at `x1 * spatial_scale - 0.5`, since its pixel centres lie at halves. If False it
            starts at `x1 * spatial_scale`, and is at least a pixel wide and high.
        offset_scale: The share of the box's height or width by which an offset of 1 moves a bin.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, R, Ph, Pw, C)`, in the dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import deform_roi_align
        >>> x = jnp.tile(jnp.arange(8.0)[:, None], (1, 4, 1, 1))  # Each pixel holds its own x.
        >>> boxes = jnp.array([[[0.0, 0.0, 4.0, 4.0]]])
        >>> offset = jnp.array([[0.0, 0.0], [0.0, 1.0]]).reshape(1, 1, 1, 2, 2)  # Moves the second bin on from 2.5.
        >>> deform_roi_align(x, boxes, offset, output_size=(1, 2), offset_scale=0.5).ravel().tolist()
        [0.5, 4.5]
    """
    options = {
        "output_size": output_size,
        "sampling_ratio": sampling_ratio,
        "aligned": aligned,
        "offset_scale": offset_scale,
        "implementation": implementation,
        "reproducible": reproducible,
    }
    scales: Any = spatial_scale
    if not is_sequence(scales):
        pyramid.check_single_map(x, level)
        return _align_on_map(x, boxes, offset, spatial_scale=scales, **options)
    pyramid.check_one_map_per_scale(x, scales := on_host(scales))
    exponents = pyramid.stride_exponents(scales) if level is None else None
    return _align_on_pyramid(x, boxes, offset, level, scales, exponents, **options)


@one_program(arrays=("x", "boxes", "offset"), numbers=("spatial_scale", "offset_scale"))
def _align_on_map(x: Any, boxes: Any, offset: Any, **options: Any) -> Array:
    return align_regions(Batch("x", x, ["H", "W", "C"]), boxes, offset, **options)


@one_program(
    arrays=("x", "boxes", "offset", "level"),
    numbers=("spatial_scale", "offset_scale"),
    sequences=("x", "spatial_scale"),
)
def _align_on_pyramid(
    x: Any, boxes: Any, offset: Any, level: Any, spatial_scale: Any, exponents: Ints | None, **options: Any
) -> Array:
    """Without `level`, the maps' `exponents` choose it."""
    maps = pyramid.checked_maps(x)
    batch = Batch("x[0]", maps[0], ["H", "W", "C"])
    boxes = _boxes(batch, boxes)
    if exponents is not None:
        level = pyramid.levels_by_area(boxes, exponents)
    else:
        if not jnp.isdtype((level := real_array("level", level)).dtype, "integral") and level.size:
            raise TypeError(f"level must be integers, the index in x of each box's map, got {level.dtype}")
        level = batch.operand("level", level, {"R": boxes.shape[-2]})
        in_range = (level >= 0) & (level < len(maps))
        boxes, level = nan_unless(in_range[..., None], boxes), zero_unless(in_range, level)
    return align_regions(batch, boxes, offset, spatial_scale=spatial_scale, level=level, maps=maps, **options)


def align_regions(
    batch: Batch,
    boxes: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    image_of_box: Array | None = None,
    level: Array | None = None,
    maps: Sequence[Array] = (),
    output_size: IntOrInts,
    spatial_scale: Any,
    sampling_ratio: int,
    aligned: bool,
    offset_scale: float = 0,
    implementation: str | None,
    reproducible: bool,
) -> Array:
    """`deform_roi_align` of `batch.array`.

    With `image_of_box`, an example is a stack of images, (N, H, W, C), and box r reads image `image_of_box[r]`. That
    serves torchvision's signature, which has no `offset` and whose arrays had their channels first.

    With `level`, box r reads `maps[level[r]]`. `batch.array` is then the first map, and `spatial_scale` a sequence.
    """
    bins = per_axis("output_size", output_size, 2)
    samples, aligned = integer("sampling_ratio", sampling_ratio, -1), flag("aligned", aligned)
    boxes = _boxes(batch, boxes)
    regions = boxes.shape[-2]
    if offset is None:
        offset = batch.shared(jnp.zeros((1, 1, 1, 2), jnp.float32))
    offset = batch.operand("offset", offset, {"R": regions, "Ph": bins[0], "Pw": bins[1], "2": 2}, shared=3)
    *stack, height, width, channels = batch.example_shape
    sizes = [each.shape[-3:-1] for each in maps] or [(height, width)]
    height, width = map(sum, zip(*sizes, strict=True))  # However a back end lays the maps out, they fit in this.
    # Adaptive samples are over half a pixel apart, which bounds how many of them can be near the image.
    most = (samples, samples) if samples > 0 else (2 * height + 6, 2 * width + 6)
    for count in most:
        check_limit("the number of samples along one axis of a bin", count, MAX_COORDINATE)
    pooling = Pooling(
        bins,
        most,
        adaptive=samples < 1,
        margin=1,
        mean_of_kept=False,
        planes=math.prod(stack),
        channels_first=image_of_box is not None,
    )
    geometry = _bin_geometry(pooling, regions, sizes, channels)
    (x,) = promoted(batch.array)

    dtype = accumulation_dtype(x, boxes, offset)
    scale, *other_scales = (
        _scale("spatial_scale", each, dtype) for each in (spatial_scale if maps else [spatial_scale])
    )
    planes = batch.shared(jnp.zeros((1, *bins), dtype))
    if level is not None:
        planes = planes + level.astype(dtype)[..., None, None]
        for number, other in enumerate(other_scales, 1):
            scale = jnp.where(level[..., None] == number, other, scale)
    if image_of_box is not None:
        planes = planes + image_of_box.astype(dtype)[:, None, None]
    start, size = start_and_size(*_corners(boxes, dtype, height, width), scale, aligned)
    placed = _Regions(start, size, _enough_samples(size, bins) if pooling.adaptive else jnp.full_like(size, samples))
    shift = _shift(placed, offset[..., None, :], offset_scale)
    flat = [batch.reshape(each, math.prod(each.shape[batch.rank : -1]), channels) for each in maps or [x]]
    x = Pyramid(tuple(flat)) if maps else flat[0]
    operands = _bins(
        batch, x, placed, shift, planes, first_step=0.5, ties_on_map=None if image_of_box is None else (height, width)
    )
    y = pool(geometry, pooling, operands, implementation=implementation, reproducible=reproducible)
    return batch.reshape(y, regions, *bins, channels)
