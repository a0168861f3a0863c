"""Deformable position-sensitive RoI pooling."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, integer, per_axis
from jax_deform._core.arrays import Batch, accumulation_dtype, check_divides, promoted
from jax_deform._core.compilation import one_program
from jax_deform._core.limits import MAX_PIXELS, check_limit
from jax_deform._core.regions import Pooling
from jax_deform._ops.bins import (
    Regions,
    bin_geometry,
    bin_shifts,
    box_corners,
    checked_boxes,
    pool_operands,
    scale_operand,
)
from jax_deform._primitives.operations import pool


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
    boxes = checked_boxes(batch, boxes)
    regions = boxes.shape[-2]
    if offset is None:
        offset = batch.shared(jnp.zeros((1, 1, 1, 1, 2), jnp.float32))
    offset = batch.operand("offset", offset, {"R": regions, "Qh": None, "Qw": None, "classes": None, "2": 2}, shared=1)
    check_divides(f"the number of classes in offset of shape {offset.shape}", offset.shape[-2], features, "D")
    if 0 in offset.shape[-4:-2]:
        raise ValueError(f"offset must have at least one row Qh and one column Qw, got shape {offset.shape}")
    pooling = Pooling(bins, (samples, samples), adaptive=False, margin=0.5, mean_of_kept=True, planes=side**2)
    check_limit("the number of pixels in x times the square of group_size", height * width * side**2, MAX_PIXELS)
    geometry = bin_geometry(pooling, regions, [(height, width)], features)
    (x,) = promoted(batch.array)

    dtype = accumulation_dtype(x, boxes, offset)
    scale = scale_operand("spatial_scale", spatial_scale, dtype)
    corners = box_corners(boxes, dtype, height, width)
    low, high = (lax.round(corner, lax.RoundingMethod.AWAY_FROM_ZERO) for corner in corners)
    start = low * scale - 0.5
    size = jnp.maximum((high + 1) * scale - 0.5 - start, dtype.type(0.1))
    placed = Regions(start, size, jnp.full_like(start, samples))
    offset = _stretched(_stretched(offset.astype(dtype), -4, bins[0]), -3, bins[1])
    shift = bin_shifts(placed, offset, offset_scale)

    # Each bin's channels become one plane of a volume.
    volume = jnp.moveaxis(batch.reshape(x, height * width, features, side**2), -1, batch.rank)
    volume = batch.reshape(volume, side**2 * height * width, features)
    planes = _stretched(_stretched(lax.iota(dtype, side**2).reshape(side, side), 0, bins[0]), 1, bins[1])
    operands = pool_operands(
        batch, volume, placed, shift, batch.shared(jnp.broadcast_to(planes, (1, *bins))), first_step=0
    )
    y = pool(geometry, pooling, operands, implementation=implementation, reproducible=reproducible)
    return batch.reshape(y, regions, *bins, features)
