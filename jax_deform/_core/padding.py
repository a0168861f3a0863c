"""Extends an image past its edges, as a boundary says."""

import jax.numpy as jnp
from jax import Array, lax

from jax_deform._core import interpolation
from jax_deform._core.arguments import is_static
from jax_deform._core.arrays import constant


def padded(image: Array, axis: int, boundary: str, low: int, high: int, fill: Array | None = None) -> Array:
    """`image` with `low` more pixels before one axis and `high` after it. A scalar `fill` replaces "zeros".

    Negative amounts crop. A slice does that, because XLA may fold a negative `lax.pad` into a convolution.
    """
    size = image.shape[axis]

    def outside(start: int, count: int) -> Array:
        if boundary == "zeros":
            zeros = jnp.repeat(jnp.zeros_like(lax.slice_in_dim(image, 0, 1, axis=axis)), count, axis)
            return zeros if fill is None else zeros + fill
        period = interpolation.period(boundary, size)
        # Past the edge, pixels recur. Their copies are tiled, because a tile's gradient is a far better sum than a
        # scatter's.
        recurrence = period if interpolation.repeats(boundary) else 1
        distinct = min(count, recurrence) if is_static(count, recurrence) else count
        positions = lax.iota(jnp.int32, distinct) + constant(start, jnp.int32)
        pixels = interpolation.pixel_at(boundary, positions, constant(size, jnp.int32), constant(period, jnp.int32))
        part = jnp.take(image, pixels, axis=axis, mode="clip")
        if distinct == count:
            return part
        tiles = [-(-count // distinct) if other == axis else 1 for other in range(image.ndim)]
        return lax.slice_in_dim(jnp.tile(part, tiles), 0, count, axis=axis)

    if not is_static(low, high):  # Only "SAME" and "SAME_LOWER" pad by symbolic amounts, and they never crop.
        return jnp.concatenate([outside(-low, low), image, outside(size, high)], axis)
    before, after = max(low, 0), max(high, 0)
    image = jnp.concatenate([outside(-before, before), image, outside(size, after)], axis)
    return lax.slice_in_dim(image, max(-low, 0), image.shape[axis] + min(high, 0), axis=axis)
