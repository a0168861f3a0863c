"""From boxes and offsets to the bins that `pool` takes. Both region poolings share this."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jax_deform._core.arguments import Ints, real_number
from jax_deform._core.arrays import Batch
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import LARGEST_FLOAT32_INTEGER, check_column, check_limit
from jax_deform._core.nans import nan_unless
from jax_deform._core.regions import Pooling, PoolOperands, Pyramid
from jax_deform._ops.box_rounding import settle_ties
from jax_deform._primitives import symbolic_limits

_FARTHEST_CORNER = 2.0**60  # Outside any image, yet widths and their gradients stay finite.
_FARTHEST_SAMPLE = 2.0**100
_LONGEST_FLOAT32_AXIS = LARGEST_FLOAT32_INTEGER // 2  # Boxes start at half pixels, which float32 rounds past this.


class Regions(NamedTuple):
    """Arrays of (*batch, R, 2), in pixels of x and in the order (y, x)."""

    start: Array
    size: Array
    counts: Array  # How many samples each bin has.


def checked_boxes(batch: Batch, boxes: Any) -> Array:
    return lax.stop_gradient(batch.operand("boxes", boxes, {"R": None, "4": 4}))


def _limited(values: Array, farthest: float, finite: Array) -> Array:
    """`values` within ±`farthest`, and NaN where `finite` is False."""
    number = values.dtype.type
    return nan_unless(finite, lax.clamp(number(-farthest), values, number(farthest)))


def box_corners(boxes: Array, dtype: jnp.dtype, height: int, width: int) -> tuple[Array, Array]:
    """(y1, x1) and (y2, x2); both NaN if the box is not finite."""
    if dtype == jnp.float32:
        limit = "unless the boxes are float64, the map's longer axis", max_dim(height, width), _LONGEST_FLOAT32_AXIS
        check_limit(*limit)
        boxes = symbolic_limits.limited(*limit, boxes)
    boxes = boxes.astype(dtype)
    finite = jnp.isfinite(boxes).all(-1, keepdims=True)
    boxes = _limited(boxes, _FARTHEST_CORNER, finite)
    return boxes[..., 1::-1], boxes[..., :1:-1]


def bin_geometry(pooling: Pooling, regions: int, maps: Sequence[Ints], channels: int) -> Geometry:
    """Call this before making any array, because it checks the size limits."""
    check_column(1 if pooling.adaptive else math.prod(pooling.samples), channels)
    return Geometry.points(maps, regions * math.prod(pooling.box_bins), (1,) + (0,) * (len(maps) - 1))


def pool_operands(
    batch: Batch,
    x: Array | Pyramid,
    regions: Regions,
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


def scale_operand(name: str, value: Any, dtype: jnp.dtype) -> Array:
    return jnp.asarray(real_number(name, value)).astype(dtype)


def bin_shifts(regions: Regions, offset: Array, offset_scale: Any) -> Array:
    """Offsets of shape (*batch, R, Ph, Pw, classes, 2) in pixels. A finite offset stays finite."""
    dtype = regions.size.dtype
    shift = (
        scale_operand("offset_scale", offset_scale, dtype)
        * regions.size[..., None, None, None, :]
        * offset.astype(dtype)
    )
    # On an explicit mesh the mask must be sharded as the shift is, which it is not if only the boxes are.
    return _limited(shift, _FARTHEST_SAMPLE, jnp.isfinite(offset) & jnp.ones_like(shift, bool))
