"""The weights of the pixels that a sample reads along one axis, and how an image repeats past its edges."""

import jax.numpy as jnp
from jax import Array
from jax.core import max_dim

Filter = tuple[tuple[float, ...], ...]

# A filter has a row for each of the consecutive pixels that a sample reads along one axis. The row is that pixel's
# weight as a polynomial in the position's fraction, highest power first. An even number of pixels lies around the
# position, and an odd number around the nearest pixel, where the fraction is that of the position plus a half.
LINEAR: Filter = ((-1.0, 1.0), (1.0, 0.0))
# Keys' cubic, with a = -0.75.
CUBIC: Filter = ((-0.75, 1.5, -0.75, 0.0), (1.25, -2.25, 0.0, 1.0), (-1.25, 1.5, 0.75, 0.0), (0.75, -0.75, 0.0, 0.0))


def repeats(boundary: str) -> bool:
    """Whether the boundary wraps or mirrors an axis, which then has a `period`."""
    return boundary not in ("zeros", "edge")


def period(boundary: str, size: int) -> int:
    """After how many pixels an axis of `size` pixels repeats. Under a boundary that does not repeat, this is `size`."""
    return {"reflect": max_dim(2 * size - 2, 1), "symmetric": 2 * size}.get(boundary, size)


def pixel_at(boundary: str, positions: Array, size: Array, period: Array) -> Array:
    """The pixel that each whole position reads. Outside a "zeros" axis, the caller must ignore the answer."""
    if not repeats(boundary):
        return jnp.clip(positions, 0, size - 1)
    positions = positions % period
    return jnp.where(positions < size, positions, period - positions - int(boundary == "symmetric"))
