"""Deformable RoIAlign, from one map or from a pyramid."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, Ints, flag, integer, is_sequence, per_axis
from jax_deform._core.arrays import Batch, accumulation_dtype, promoted, real_array, zero_unless
from jax_deform._core.compilation import on_host, one_program
from jax_deform._core.limits import MAX_COORDINATE, check_limit
from jax_deform._core.nans import nan_unless
from jax_deform._core.regions import Pooling, Pyramid
from jax_deform._ops import pyramid
from jax_deform._ops.bins import (
    Regions,
    bin_geometry,
    bin_shifts,
    box_corners,
    checked_boxes,
    pool_operands,
    scale_operand,
)
from jax_deform._ops.box_rounding import start_and_size
from jax_deform._primitives.operations import pool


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
    boxes = checked_boxes(batch, boxes)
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
    boxes = checked_boxes(batch, boxes)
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
    geometry = bin_geometry(pooling, regions, sizes, channels)
    (x,) = promoted(batch.array)

    dtype = accumulation_dtype(x, boxes, offset)
    scale, *other_scales = (
        scale_operand("spatial_scale", each, dtype) for each in (spatial_scale if maps else [spatial_scale])
    )
    planes = batch.shared(jnp.zeros((1, *bins), dtype))
    if level is not None:
        planes = planes + level.astype(dtype)[..., None, None]
        for number, other in enumerate(other_scales, 1):
            scale = jnp.where(level[..., None] == number, other, scale)
    if image_of_box is not None:
        planes = planes + image_of_box.astype(dtype)[:, None, None]
    start, size = start_and_size(*box_corners(boxes, dtype, height, width), scale, aligned)
    placed = Regions(start, size, _enough_samples(size, bins) if pooling.adaptive else jnp.full_like(size, samples))
    shift = bin_shifts(placed, offset[..., None, :], offset_scale)
    flat = [batch.reshape(each, math.prod(each.shape[batch.rank : -1]), channels) for each in maps or [x]]
    x = Pyramid(tuple(flat)) if maps else flat[0]
    operands = pool_operands(
        batch, x, placed, shift, planes, first_step=0.5, ties_on_map=None if image_of_box is None else (height, width)
    )
    y = pool(geometry, pooling, operands, implementation=implementation, reproducible=reproducible)
    return batch.reshape(y, regions, *bins, channels)
