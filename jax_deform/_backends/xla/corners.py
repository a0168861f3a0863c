"""The pixels that each sample reads, which are called its corners, and their weights."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from jax_deform._core import interpolation
from jax_deform._core.arguments import is_static
from jax_deform._core.arrays import accumulation_dtype, constant, zero_unless
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import FLOAT32_BITS, LARGEST_FLOAT32_INTEGER, MAX_COORDINATE

_FAR = 2 * MAX_COORDINATE + 128  # As `kFarOffset` in csrc/common/coordinates.h.


def _weights(geometry: Geometry, axis: int, fraction: Array) -> list[Array]:
    """The weights of the consecutive pixels that a sample reads along one axis. A NaN fraction makes them NaN."""
    one = 0 * lax.stop_gradient(fraction) + 1  # Even a constant weight must be NaN then.
    weights = []
    for polynomial in interpolation.CUBIC if geometry.cubic else interpolation.LINEAR:
        leading, *others = np.polyder(polynomial, geometry.derivatives[axis]).tolist()
        weights.append(functools.reduce(lambda total, term: total * fraction + term, others, leading * one))
    return weights


def _per_tap(geometry: Geometry, of_levels: Sequence[int]) -> Array:
    """A number for each level, as int32 that broadcasts to (*out, K, G)."""
    values = constant(of_levels, jnp.int32)
    if len(of_levels) > 1:
        values = jnp.concatenate([jnp.full(n, value) for n, value in zip(geometry.level_taps, values, strict=True)])
    return values.reshape(*[1] * geometry.rank, -1, 1)


def _axis_corners(geometry: Geometry, axis: int, offset: Array, dtype: jnp.dtype) -> list[tuple[Array, Array, Array]]:
    """The index, weight and validity of each neighbour along one axis."""
    boundary, finite = geometry.boundary[axis], jnp.isfinite(offset)
    sizes = [level[axis] for level in geometry.levels]
    size, periodic = _per_tap(geometry, sizes), interpolation.repeats(boundary)
    whole = jnp.floor(lax.stop_gradient(offset))
    fraction = (offset - whole).astype(dtype)  # A non-finite offset reaches the result as a NaN fraction.
    whole = zero_unless(finite, whole)
    if periodic:
        periods = [interpolation.period(boundary, n) for n in sizes]
        period = _per_tap(geometry, periods)
        whole = _remainder(whole, period, functools.reduce(max_dim, periods))
    base = geometry.tap_coordinates(axis).swapaxes(-1, -2)
    low = base + jnp.clip(whole, -_FAR, _FAR).astype(jnp.int32)
    corners = []
    for step, weight in enumerate(_weights(geometry, axis, fraction), -1 if geometry.cubic else 0):
        index = low + step
        valid = finite & (index >= 0) & (index < size) if boundary == "zeros" else finite
        if periodic:
            index = index % period
            index = jnp.where(index < size, index, period - index - int(boundary == "symmetric"))
        corners.append((jnp.clip(index, 0, size - 1), weight, valid))
    return corners


def _remainder(whole: Array, period: Array, longest: int) -> Array:
    """An int32 congruent to `whole` modulo `period`, exactly, however large `whole` is. `longest` may be symbolic."""

    def in_floats() -> Array:
        return lax.rem(whole, jnp.broadcast_to(period.astype(whole.dtype), whole.shape)).astype(jnp.int32)

    def in_integers() -> Array:
        """A large float32 is a 24-bit integer that has been doubled some number of times. Reduce after each."""
        mantissa, exponent = jnp.frexp(whole)
        doublings = exponent - FLOAT32_BITS
        start = jnp.where(doublings > 0, mantissa * LARGEST_FLOAT32_INTEGER, whole).astype(jnp.int32) % period
        most = np.finfo(np.float32).maxexp - FLOAT32_BITS
        return lax.fori_loop(0, most, lambda done, value: jnp.where(done < doublings, 2 * value % period, value), start)

    if whole.dtype == jnp.float64:
        return in_floats()
    if is_static(longest):
        return in_floats() if longest <= LARGEST_FLOAT32_INTEGER else in_integers()
    return lax.cond(period.max() <= LARGEST_FLOAT32_INTEGER, in_floats, in_integers)


def corners(geometry: Geometry, offset: Array, dtype: jnp.dtype) -> Iterator[tuple[Array, Array]]:
    """For each corner, its pixel (past the image if there is none) and weight, as (*out, K, G)."""
    offset = offset.astype(accumulation_dtype(offset, np.empty(0, dtype))).swapaxes(-2, -3)
    sizes = [_per_tap(geometry, [level[axis] for level in geometry.levels]) for axis in range(geometry.rank)]
    first = _per_tap(geometry, [0, *itertools.accumulate(map(math.prod, geometry.levels[:-1]))])
    axes = [_axis_corners(geometry, axis, offset[..., axis], dtype) for axis in range(geometry.rank)]
    for corner in itertools.product(*axes):
        pixel, weight, valid = corner[0]
        for (index, factor, inside), size in zip(corner[1:], sizes[1:], strict=True):
            pixel, weight, valid = pixel * size + index, weight * factor, valid & inside
        yield jnp.where(valid, first + pixel, geometry.input_pixels), weight


def outside_weight(geometry: Geometry, offset: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """For one sample a pixel: the total weight of the corners outside the image, and whether any of those has weight.

    `offset` is (*batch, *out, n), and the results broadcast to (*batch, *out). A non-finite coordinate counts as 0.
    """
    offset = offset.astype(accumulation_dtype(offset, np.empty(0, dtype)))
    total, reaches = jnp.zeros_like(offset[..., 0], dtype), jnp.zeros_like(offset[..., 0], bool)
    for axis in (axis for axis, boundary in enumerate(geometry.boundary) if boundary == "zeros"):
        along = offset[..., axis, None, None]
        with jax.numpy_rank_promotion("allow"):  # The geometry's constants have no batch axes.
            neighbours = _axis_corners(geometry, axis, zero_unless(jnp.isfinite(along), along), dtype)
        outside = [zero_unless(~inside, weight)[..., 0, 0] for _, weight, inside in neighbours]
        total += (1 - total) * sum(outside[1:], outside[0])
        reaches = functools.reduce(jnp.logical_or, (weight != 0 for weight in outside), reaches)
    return total, reaches
