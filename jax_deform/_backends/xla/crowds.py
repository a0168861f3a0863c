"""Keeps an image's gradient accurate however many terms meet in a pixel, with static shapes and no float64.

A scatter adds a pixel's terms one by one, and a float32 sum of more than a few thousand then drifts. Such a pixel is
called crowded. Where the crowds are depends on the offsets, so a few of the terms, drawn at random, are *polled* first.
The gradient gets a *spare pixel* after the image for each poll, and the spare belongs to the pixel that its poll landed
on. So a pixel owns spares in proportion to its terms. Its terms take turns among them, and each sum stays short. At the
end the spares are added to their owners.
"""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.core import max_dim, min_dim

from jax_deform._backends.xla import indexing
from jax_deform._core import corners
from jax_deform._core.arguments import Ints, is_static
from jax_deform._core.arrays import accumulation_dtype, constant
from jax_deform._core.call import Call
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import MAX_PIXELS

_SHORT_SUM = 8192  # Adding this many float32 terms one by one loses at most 0.025% of their magnitude.
_TERMS_PER_POLL = 1024  # The chance that a pixel with 30,000 terms gets fewer than two polls is 1e-11.
# When the shapes show that the average pixel is crowded, there are more polls, while their spares take little memory.
_FEWEST_TERMS_PER_POLL, _SMALL_SPARES = 128, 2**21
_SYMBOLIC_RUN = 256  # Stands in for the square root of a symbolic number of spares.
_COUNT_BITS = 5
_MOST_POLLS = 2**24  # A directory entry has room for a poll's number and `_COUNT_BITS`.


@dataclasses.dataclass(frozen=True)
class Spares:
    """The spare pixels of a batch of images."""

    owners: Array  # (*batch, spares, G), in rising order, so that a pixel's spares are consecutive.
    pixels: int  # Of one image.

    @classmethod
    def poll(cls, call: Call, offset: Array, batch: Ints, dx: ShapeDtypeStruct) -> Self | None:
        """For the gradient `dx` of a call on the whole `batch`. None if there are too few terms for any crowd."""
        images = dx.shape[:-2]
        sharing = math.prod(size for size, own in zip(batch, images, strict=True) if own == 1)
        width = math.prod(size for size in (*images[len(call.shards) :], dx.shape[-1]) if is_static(size))
        if (count := _poll_count(call.geometry, sharing, width)) == 0:
            return None
        return cls(jnp.sort(_polled_pixels(call.geometry, offset, images, count), -2), call.geometry.input_pixels)

    @property
    def count(self) -> int:
        return self.owners.shape[-2]

    def any_crowd(self) -> Array:
        """Whether any pixel owns four spares. The chance that one with 30,000 terms owns fewer is 1e-9."""
        return (self.owners[..., 3:, :] == self.owners[..., :-3, :]).any()

    def directory(self) -> Array:
        """(*batch, pixels, G, 1): each pixel's spares, of which the pixel uses a power of two.

        An entry holds the first spare's number, and then the exponent in `_COUNT_BITS` bits. An exponent of 0 means
        that the pixel takes its own terms.
        """
        *images, _, groups = self.owners.shape
        owners, directory = self.owners[None], jnp.zeros((*images, self.pixels, groups, 1), jnp.int32)
        numbers = lax.broadcasted_iota(jnp.int32, (*owners.shape, 1), owners.ndim - 2)
        # The directory is as large as the image, so the same array first serves to find each owner's first spare.
        directory = indexing.added(directory, owners, numbers - 2 * _MOST_POLLS, lax.scatter_min)
        first = indexing.read(directory, owners) + 2 * _MOST_POLLS
        exponent = 31 - lax.clz(numbers + 1 - first)  # The last of an owner's spares has the largest.
        return indexing.added(directory, owners, first << _COUNT_BITS | exponent, lax.scatter_max)

    def added_to_owners(self, dx: Array) -> Array:
        """From a gradient of (*batch, pixels + spares, C) to one of (*batch, pixels, C)."""
        *batch, _, channels = dx.shape
        pixels, groups = self.pixels, self.owners.shape[-1]
        dx = dx.reshape(*batch, pixels + self.count, groups, channels // groups)
        # One pixel may own a great many spares, so a run of spares that all have one owner is summed beforehand.
        runs = (*batch, self.count // _run_length(self.count), _run_length(self.count), groups)
        owners, sums = self.owners.reshape(runs), dx[..., pixels:, :, :].reshape(*runs, channels // groups)
        first = owners[..., :1, :]
        one_owner = first == owners[..., -1:, :]
        numbers = [jnp.where(one_owner, indexing.NOWHERE, owners), jnp.where(one_owner, first, indexing.NOWHERE)]
        terms = jnp.concatenate([sums, sums.sum(-3, keepdims=True)], -3)
        dx = indexing.added(dx, jnp.concatenate(numbers, -2)[None], terms[None])
        return dx[..., :pixels, :, :].reshape(*batch, pixels, channels)


def redirected(directory: Array, pixels: Array, origin: Array | None) -> Array:
    """`pixels`, as `indexing` takes them, with each crowded one replaced by one of its spares."""
    entry = indexing.read(directory, jnp.maximum(pixels, 0))[..., 0]
    # The turn depends on all that tells one term of a pixel from another: the term's place in its slab, and the slab.
    place = jnp.uint32(0)
    if origin is not None:
        place = _scrambled(origin.astype(jnp.uint32) + _iota(origin.shape, 0)).sum(dtype=jnp.uint32)
    for axis in range(pixels.ndim - 1):
        place = place * jnp.uint32(0x9E3779B1) + _iota(pixels.shape, axis)
    exponent = entry & (2**_COUNT_BITS - 1)
    turn = (_scrambled(place) >> 1).astype(jnp.int32) & ((1 << exponent) - 1)
    spare = constant(directory.shape[-3], jnp.int32) + (entry >> _COUNT_BITS) + turn
    return jnp.where((exponent == 0) | (pixels == indexing.NOWHERE), pixels, spare)


def _poll_count(geometry: Geometry, sharing: int, width: int) -> int:
    """For each group of an image that `sharing` examples read. One spare for all the images has `width` elements."""
    samples, pixels = sharing * geometry.output_pixels * geometry.taps, geometry.input_pixels
    if is_static(samples) and samples * geometry.corners <= _SHORT_SUM:
        return 0
    # Dividing first keeps a symbolic count within 32 bits.
    count = (samples // _TERMS_PER_POLL + 1) * geometry.corners
    for_average_pixel = samples // _FEWEST_TERMS_PER_POLL * geometry.corners - 2 * pixels
    count = min_dim(max_dim(count, min_dim(for_average_pixel, _SMALL_SPARES // width)), _MOST_POLLS)
    if not is_static(count):
        return (count // _SYMBOLIC_RUN + 1) * _SYMBOLIC_RUN
    count = math.isqrt(count) + 1
    return min(count, math.isqrt(MAX_PIXELS - pixels)) ** 2 if is_static(pixels) else count**2


def _run_length(count: int) -> int:
    """How many consecutive spares `Spares.added_to_owners` sums at once. `_poll_count` gives a multiple of this."""
    return math.isqrt(count) if is_static(count) else _SYMBOLIC_RUN


def _polled_pixels(geometry: Geometry, offset: Array, images: Ints, count: int) -> Array:
    """(*images, count, G): the pixel of a random corner of a random tap of a random output pixel."""
    batch_rank, groups = len(images), offset.shape[-3]
    polls, draws = _iota((1, *[1] * batch_rank, count, 1), batch_rank + 1), iter(range(1, 2**16))

    def random_below(size: int) -> Array:
        bits = _scrambled(_scrambled(polls) + jnp.uint32(next(draws)))
        return (bits % constant(size, jnp.uint32)).astype(jnp.int32)[0]

    pixel = [random_below(size) for size in geometry.output_shape]
    tap_along = [random_below(size) for size in geometry.kernel_shape]
    tap = jnp.ravel_multi_index(tuple(tap_along), geometry.kernel_shape, mode="clip")
    # An image reads the offsets in its own place in the batch. Along an axis where it is shared, it reads any of them.
    own = tuple(axis for axis in range(batch_rank) if images[axis] != 1 and offset.shape[axis] != 1)
    drawn = {axis: random_below(offset.shape[axis]) for axis in range(batch_rank) if axis not in own}
    drawn |= dict(enumerate(pixel, batch_rank)) | {offset.ndim - 2: tap}
    indices = jnp.stack([jnp.broadcast_to(index, (*images, count, groups)) for index in drawn.values()], -1)
    axes = (batch_rank + 2,), tuple(drawn), tuple(drawn), (*own, offset.ndim - 3), (*own, batch_rank + 1)
    sizes = (1,) * (offset.ndim - 1) + offset.shape[-1:]
    polled = lax.gather(offset, indices, lax.GatherDimensionNumbers(*axes), sizes, mode="clip")

    level, pixels = corners.tap_levels(geometry, tap), []
    for axis in range(geometry.rank):
        start = geometry.undisplaced(axis, pixel[axis], tap_along[axis])
        position = corners.locate(geometry, axis, start, polled[..., axis], level, accumulation_dtype(offset))
        found = corners.Neighbours(geometry, axis, position, level).pixels
        pixels.append(lax.select_n(jnp.broadcast_to(random_below(len(found)), found[0].shape), *found))
    return corners.pixel_numbers(geometry, pixels, level)


def _iota(shape: Ints, axis: int) -> Array:
    """Counts along one axis of `shape`, and has a size of 1 along the others."""
    return lax.broadcasted_iota(jnp.uint32, [size if other == axis else 1 for other, size in enumerate(shape)], axis)


def _scrambled(bits: Array) -> Array:
    """A hash of uint32, so that no pattern in the offsets can fall in step with the polls or the turns."""
    for factor in (0x9E3779B1, 0x85EBCA77):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)
