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
from jax_deform._core.nans import nan_unless

_NEAR = 2.0**-8  # In pixels. A sample this near to a margin is a tie.


def _rounded_product(left: Array, right: Array) -> Array:
    """`left * right`, which XLA would otherwise fuse with a later addition, and never round. NaN if it overflows."""
    product = left * right
    return nan_unless(jnp.isfinite(product), product)


def start_and_size(low: Array, high: Array, scale: Array, aligned: bool) -> tuple[Array, Array]:
    """Of a box on the map, from its corners. torchvision and mmcv scale each corner first, and then subtract."""
    start, end = _rounded_product(low, scale), _rounded_product(high, scale)
    if aligned:
        start, end = start - 0.5, end - 0.5
    return start, end - start if aligned else jnp.maximum(end - start, start.dtype.type(1))


class _Sample(NamedTuple):
    """Of each box, the sample that is nearest to one margin."""

    tied: Array  # For each bin: whether it holds this sample, and rounding could move the sample across the margin.
    in_bin: Array  # How many samples of its bin come before it.
    position: Array
    dropped: Array


def _nearest_to(
    margin: ArrayLike, outwards: int, start: Array, bin_size: Array, counts: Array, numbers: Array
) -> _Sample:
    """`outwards` is the direction that leads away from the map, -1 or 1."""
    number = start.dtype.type
    length = lax.stop_gradient(bin_size)
    bins_before = (margin - lax.stop_gradient(start)) / jnp.where(jnp.abs(length) > 0, length, number(1))
    its_bin = jnp.floor(bins_before)
    in_bin = jnp.floor((bins_before - its_bin) * counts)
    position = start + _rounded_product(its_bin, bin_size) + (in_bin + 0.5) * bin_size / counts
    beyond = (position - margin) * outwards
    # A dropped sample must stay beyond the margin when a back end measures the distance in steps.
    position = jnp.where(beyond > 0, position + jnp.abs(length) * (2 * outwards * _epsilon(start)), position)
    # In a box of many thousands of pixels, rounding alone can move a distant sample onto the margin.
    is_precise = (jnp.abs(start) + jnp.abs(length)) * (4 * _epsilon(start)) < _NEAR
    return _Sample(is_precise & (jnp.abs(beyond) < _NEAR) & (numbers == its_bin), in_bin, position, beyond > 0)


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
    low = _nearest_to(number(-1), -1, start, bin_size, counts, numbers)
    high = _nearest_to(far_margin, 1, start, bin_size, counts, numbers)
    for sample, is_origin in ((low, low.tied), (high, high.tied & ~(low.tied & low.dropped))):
        start, first = jnp.where(is_origin, sample.position, start), jnp.where(is_origin, -sample.in_bin, first)

    # A bin wider than the map may have a tie on each side. It counts from a dropped sample if there is one, and its
    # steps change by a few roundings to put the other sample on the right side too.
    change = jnp.abs(lax.stop_gradient(bin_size)) / (far_margin + 1) * (4 * _epsilon(start))
    settled_size = size * (1 + jnp.where(low.dropped & high.dropped, change, -change))
    return start, jnp.where(low.tied & high.tied, settled_size, size), first
