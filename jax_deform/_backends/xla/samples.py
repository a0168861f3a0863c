"""One slab's samples, and their gradients, written out so that a backward pass keeps nothing from a forward one.

An array with a value for each sample is (*batch, *out, K, G), and one with a value for each of a group's channels ends
in one more axis, D. The pixels that a sample reads are called its corners.

XLA repeats cheap work wherever its result is used, once for each channel if need be. Each `optimization_barrier` here
makes XLA store a result instead, at a place where that was measured to be faster.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax_deform._backends.xla import indexing
from jax_deform._core import corners
from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.call import Call, GatherOperands
from jax_deform._core.geometry import Geometry

Sum = Callable[[Array, int], Array]  # Over one axis.
_LONGEST_LIST = 16  # Of corners. A longer list takes XLA many seconds to compile.


class Samples:
    def __init__(self, call: Call, operands: GatherOperands, origin: Array | None, sum_axis: Sum) -> None:
        """`origin` is the slab's first output pixel, or None if the slab has whole images."""
        geometry, (x, offset, mask) = call.geometry, operands
        self.dtype, self._sum = accumulation_dtype(x), sum_axis
        offset, groups = offset.swapaxes(-2, -3), offset.shape[-3]
        self._mask = None if mask is None else mask.astype(self.dtype).swapaxes(-1, -2)[..., None]

        def for_samples(array: Array) -> Array:
            return jnp.expand_dims(array, range(offset.ndim - 1 - array.ndim))

        level = corners.tap_levels(geometry, for_samples(lax.iota(jnp.int32, geometry.taps)[:, None]))
        self._axes = []
        for axis, stride in enumerate(geometry.strides):
            start = for_samples(geometry.tap_coordinates(axis).swapaxes(-1, -2))
            start = start if origin is None else start + origin[axis] * stride
            position = corners.locate(geometry, axis, start, offset[..., axis], level, self.dtype)
            self._axes.append(corners.Neighbours(geometry, axis, lax.optimization_barrier(position), level))

        image = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
        level = None if level is None else level[None]
        # These three have an array for each entry in the list of corners.
        self._pixels = [corners.pixel_numbers(geometry, at, level) for at in _corners([a.pixels for a in self._axes])]
        self._values = [indexing.read(image, pixels).astype(self.dtype) for pixels in self._pixels]
        self._weights = self._corner_weights()

    def masked(self, array: Array) -> Array:
        return array if self._mask is None else array * self._mask

    def interpolated(self) -> Array:
        """Before the mask. No inf or NaN crosses a weight of zero."""
        pairs = zip((weight[..., None] for weight in self._weights), self._values, strict=True)
        return self._over_corners(jnp.where(weight == 0, 0, weight * value) for weight, value in pairs)

    def coordinate_gradients(self, cotangent: Array) -> tuple[Array, Array]:
        """From the masked samples' cotangent, the gradients of the offset and the mask, in their own layouts."""
        dots = []
        for weight, value in zip(self._weights, self._values, strict=True):
            dot = self._sum(value * cotangent[None], -1)
            dots.append(jnp.where((weight == 0) & ~jnp.isfinite(dot), 0, dot))
        slopes = [self._over_corners(map(jnp.multiply, self._corner_weights(axis), dots)) for axis in self._axes]
        unmasked = self._over_corners(map(jnp.multiply, self._weights, dots))
        # A barrier keeps even an unused array alive, so each array has its own.
        slopes, unmasked = list(map(lax.optimization_barrier, slopes)), lax.optimization_barrier(unmasked)
        return self.masked(jnp.stack(slopes, -1)).swapaxes(-2, -3), unmasked.swapaxes(-1, -2)

    def image_terms(self, cotangent: Array) -> tuple[Array, Array]:
        """From the masked samples' cotangent, the pixels and the terms that add up to the image's gradient.

        A corner whose weight is zero adds nothing, not even an inf. Nor does one whose offset is not finite.
        """
        weights = jnp.concatenate(self._weights)
        pixels = jnp.where(jnp.abs(weights) > 0, jnp.concatenate(self._pixels), indexing.NOWHERE)
        return pixels, weights[..., None] * self.masked(cotangent)[None]

    def _corner_weights(self, differentiated: corners.Neighbours | None = None) -> list[Array]:
        """Each corner's weight, or the weight's derivative along one of the axes."""
        by_axis = [axis.weights(more_derivatives=int(axis is differentiated)) for axis in self._axes]
        return [functools.reduce(jnp.multiply, factors) for factors in _corners(by_axis)]

    def _over_corners(self, terms: Iterable[Array]) -> Array:
        return self._sum(functools.reduce(jnp.add, terms), 0)


def stacked_corners(geometry: Geometry) -> int:
    """How many corners each entry in the list of corners holds, along its leading axis."""
    return geometry.filter.support ** _stacked_axes(geometry.filter.support, geometry.rank)


def _stacked_axes(support: int, rank: int) -> int:
    return next(count for count in range(rank) if support ** (rank - count) <= _LONGEST_LIST)


def _corners(by_axis: Sequence[Sequence[Array]]) -> list[tuple[Array, ...]]:
    """From an array for each neighbour along each spatial axis, the list of every combination of neighbours.

    Each array gains a leading axis. If the list would be too long, the combinations along the first spatial axes are
    stacked along that leading axis instead. Otherwise its size is 1.
    """
    stacked = _stacked_axes(len(by_axis[0]), len(by_axis))
    first = [jnp.stack(arrays) for arrays in zip(*itertools.product(*by_axis[:stacked]), strict=True)]
    return [(*first, *(array[None] for array in others)) for others in itertools.product(*by_axis[stacked:])]
