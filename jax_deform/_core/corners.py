"""The pixels that each sample reads, which are called its corners, and their weights."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class Position(NamedTuple):
    """Where samples lie along one axis."""

    pixel: Array  # The int32 pixel at or before the sample, or the nearest one for a filter of odd support.
    fraction: Array  # What the filter's polynomials take. NaN where the offset is not finite.


class Neighbours:
    """Along one axis, the consecutive pixels that samples read. Each list has an array for each row of the filter."""

    def __init__(self, geometry: Geometry, axis: int, position: Position, level: Array | None) -> None:
        self._filter = geometry.filter.derivative(geometry.derivatives[axis])
        self._fraction, boundary, support = position.fraction, geometry.boundary[axis], geometry.filter.support
        size, period = _of_level(_sizes(geometry, axis), level), _of_level(_periods(geometry, axis), level)
        places = [position.pixel + (step - (support - 1) // 2) for step in range(support)]
        self.pixels = [interpolation.pixel_at(boundary, place, size, period) for place in places]  # In the image.
        self.outside: list[Array] | None = None  # Where the pixel stands in for a zero, under that boundary.
        if boundary == "zeros":
            self.outside = [~jnp.isnan(position.fraction) & ((place < 0) | (place >= size)) for place in places]

    def polynomials(self, more_derivatives: int = 0) -> list[Array]:
        """The filter's weights, whether or not the pixels are outside. A NaN fraction makes them all NaN."""
        values: list[Any] = []
        own = self._filter.derivative(more_derivatives)
        for row in own.polynomials():
            coefficients: list[Any] = np.trim_zeros(row, "f")
            leading, *others = [0.0] * (2 - len(coefficients)) + coefficients  # Even a constant must meet the NaN.
            values.append(functools.reduce(lambda total, term: total * self._fraction + term, others, leading))
        if own.never_negative:  # Only the rounding is taken away, so the weights keep their derivatives.
            return [value - lax.stop_gradient(jnp.minimum(value, 0)) for value in values]
        return values

    def weights(self, more_derivatives: int = 0) -> list[Array]:
        """`polynomials`, but 0 for the pixels that are outside."""
        values = self.polynomials(more_derivatives)
        if self.outside is None:
            return values
        return [zero_unless(~outside, value) for outside, value in zip(self.outside, values, strict=True)]


def locate(
    geometry: Geometry, axis: int, start: Array, offset: Array, level: Array | None, dtype: jnp.dtype
) -> Position:
    """The position `start + offset` along one axis. `start` is int32, and the fraction will be in `dtype`.

    All the arrays have one rank, and broadcast. `level` is each sample's level, or None if there is only one.
    """
    offset = offset.astype(accumulation_dtype(offset, np.empty(0, dtype)))
    whole = jnp.floor(lax.stop_gradient(offset))
    fraction = offset - whole
    if geometry.filter.support % 2:
        tie = fraction == 0.5
        if geometry.filter.support == 1:
            tie &= ((start & 1) == 1) ^ (jnp.floor(whole / 2) * 2 != whole)
        # The fraction of an offset just above -0.5 may have been rounded to 0.5, so it cannot make this comparison.
        rounds_up = ((offset > whole + 0.5) | tie).astype(offset.dtype)
        start, fraction = start + rounds_up.astype(jnp.int32), fraction + (0.5 - rounds_up)
    whole = zero_unless(jnp.isfinite(offset), whole)
    if interpolation.repeats(geometry.boundary[axis]):
        periods = _periods(geometry, axis)
        whole = _remainder(whole, _of_level(periods, level), functools.reduce(max_dim, periods))
    return Position(start + jnp.clip(whole, -_FAR, _FAR).astype(jnp.int32), fraction.astype(dtype))


def tap_levels(geometry: Geometry, tap: Array) -> Array | None:
    """The level that each numbered tap reads, or None if there is only one."""
    later = [(tap >= first).astype(jnp.int32) for first in itertools.accumulate(geometry.level_taps[:-1])]
    return sum(later[1:], later[0]) if later else None


def pixel_numbers(geometry: Geometry, pixels: Sequence[Array], level: Array | None) -> Array:
    """From a pixel's index along each axis of its level to its number in the whole image."""
    number = pixels[0]
    for axis in range(1, geometry.rank):
        number = number * _of_level(_sizes(geometry, axis), level) + pixels[axis]
    return number + _of_level([0, *itertools.accumulate(map(math.prod, geometry.levels[:-1]))], level)


def _sizes(geometry: Geometry, axis: int) -> list[int]:
    return [shape[axis] for shape in geometry.levels]


def _periods(geometry: Geometry, axis: int) -> list[int]:
    return [interpolation.period(geometry.boundary[axis], size) for size in _sizes(geometry, axis)]


def _of_level(values: Sequence[int], level: Array | None) -> Array:
    return constant(values[0], jnp.int32) if level is None else constant(values, jnp.int32).at[level].get(mode="clip")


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


def outside_weight(geometry: Geometry, offset: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """For one sample a pixel: the total weight of the corners outside the image, and whether any of those has weight.

    `offset` is (*batch, *out, n), and the results broadcast to (*batch, *out). A non-finite coordinate counts as 0.
    """
    total, reaches = jnp.zeros_like(offset[..., 0], dtype), jnp.zeros_like(offset[..., 0], bool)
    for axis in (axis for axis, boundary in enumerate(geometry.boundary) if boundary == "zeros"):
        along = zero_unless(jnp.isfinite(offset[..., axis]), offset[..., axis])
        start = geometry.tap_coordinates(axis)[..., 0, 0]
        position = locate(geometry, axis, jnp.expand_dims(start, range(along.ndim - start.ndim)), along, None, dtype)
        found = Neighbours(geometry, axis, position, None)
        assert found.outside is not None
        outside = list(map(zero_unless, found.outside, found.polynomials()))
        total += (1 - total) * sum(outside[1:], outside[0])
        reaches = functools.reduce(jnp.logical_or, (weight != 0 for weight in outside), reaches)
    return total, reaches
