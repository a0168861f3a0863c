"""Rounds RoIAlign's boxes and samples in torchvision's order, where a last digit makes the result jump.

Integer boxes meet two such ties:

- A bin is a whole number of pixels long. Rounding then decides how many samples an adaptive bin has.
- A sample lies on the margin, one pixel outside the map. Rounding then decides whether the sample is dropped.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import constant

_NEAR = 2.0**-8  # In pixels. A sample this near to a margin is a tie.
_NO_BIN = -1


def _unfused(array: Array) -> Array:
    """`array`, which XLA then computes once, and rounds, before any later step.

    XLA would otherwise add to a product without rounding it, and repeat a box's arithmetic for each of its bins. It
    does neither across a division by a computed 1, whereas its CPU compiler fuses across `lax.optimization_barrier`.
    """
    return array / jnp.isfinite(array).astype(array.dtype)


def start_and_size(low: Array, high: Array, scale: Array, aligned: bool) -> tuple[Array, Array]:
    """Of a box on the map, from its corners. torchvision and mmcv scale each corner first, and then subtract."""
    start, end = _unfused(low * scale), _unfused(high * scale)
    if aligned:
        start, end = start - 0.5, end - 0.5
    return start, end - start if aligned else jnp.maximum(end - start, start.dtype.type(1))


class _Tie(NamedTuple):
    """Of each box, the sample that lies on one margin."""

    bin: Array  # The number of the sample's bin. It is no bin's number if the box has no such sample.
    first: Array  # How many steps the bin's first sample lies from this one.
    position: Array
    dropped: Array


def _tie_at(margin: ArrayLike, outwards: int, start: Array, bin_size: Array, counts: Array) -> _Tie:
    """`outwards` is the direction that leads away from the map, -1 or 1."""
    number = start.dtype.type
    length = lax.stop_gradient(bin_size)
    bins_before = (margin - lax.stop_gradient(start)) / jnp.where(jnp.abs(length) > 0, length, number(1))
    its_bin = jnp.floor(bins_before)
    in_bin = jnp.floor((bins_before - its_bin) * counts)
    position = start + _unfused(its_bin * bin_size) + (in_bin + 0.5) * bin_size / counts
    beyond = (position - margin) * outwards
    # A dropped sample must stay beyond the margin when a back end measures the distance in steps.
    position = jnp.where(beyond > 0, position + jnp.abs(length) * (2 * outwards * _epsilon(start)), position)
    # In a box of many thousands of pixels, rounding alone can move a distant sample onto the margin.
    is_precise = (jnp.abs(start) + jnp.abs(length)) * (4 * _epsilon(start)) < _NEAR
    its_bin = jnp.where(is_precise & (jnp.abs(beyond) < _NEAR), its_bin, number(_NO_BIN))
    return _Tie(_unfused(its_bin), _unfused(-in_bin), _unfused(position), beyond > 0)


def _epsilon(array: Array) -> float:
    return float(np.finfo(array.dtype).eps)


def settle_ties(
    start: Array, size: Array, counts: Array, first: Array, numbers: Array, bins: Ints, map_shape: Ints
) -> tuple[Array, Array, Array]:
    """`start`, `size` and `first` for each bin, changed only where a bin has a sample on the margin.

    The back ends do not round a position as torchvision does. So such a bin counts its steps from that very sample,
    whose position is computed here, and then reaches the back ends unchanged.

    The arrays end in an axis of (y, x). `start`, `size` and `counts` describe boxes. `numbers` numbers their bins, and
    `first` says how many steps each bin's first sample lies from `start`.
    """
    number = start.dtype.type
    # XLA would multiply by the rounded reciprocal of a constant divisor, so these divisors depend on the box.
    has_samples = (jnp.abs(size) > 0) & (counts > 0)
    bin_size = size / jnp.where(has_samples, np.array(bins, start.dtype, ndmin=start.ndim), number(1))
    counts = jnp.where(has_samples, counts, number(1))
    far_margin = constant(map_shape, start.dtype, start.ndim)
    low, high = _tie_at(number(-1), -1, start, bin_size, counts), _tie_at(far_margin, 1, start, bin_size, counts)

    # A bin wider than the map may have a tie on each side. It counts from a dropped sample if there is one, and its
    # steps change by a few roundings to put the other sample on the right side too.
    share_a_bin = low.bin == high.bin
    change = jnp.abs(lax.stop_gradient(bin_size)) / (far_margin + 1) * (4 * _epsilon(start))
    changed_size = size * (1 + jnp.where(low.dropped & high.dropped, change, -change))
    size = jnp.where(numbers == low.bin, _unfused(jnp.where(share_a_bin, changed_size, size)), size)
    high = high._replace(bin=_unfused(jnp.where(share_a_bin & low.dropped, number(_NO_BIN), high.bin)))
    for tie in (low, high):
        is_tied = numbers == tie.bin
        start, first = jnp.where(is_tied, tie.position, start), jnp.where(is_tied, tie.first, first)
    return start, size, first
