"""Reads and writes the pixels of a batch of images, by their numbers.

An image is (*batch, pixels, G, D). The numbers are (L, *batch, ..., G), where the axes L and `...` list the pixels that
are wanted of each image and group. Batch axes broadcast, and are never merged, so XLA can keep them sharded.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_deform._core.arguments import is_static

NOWHERE = -1  # A term that is added to the pixel of this number is dropped.


def read(image: Array, numbers: Array) -> Array:
    """(L, *batch, ..., G, D). Every number must be that of a pixel."""
    table, indices, axes = _as_table(image, numbers)
    sizes = (1,) * (table.ndim - 1) + table.shape[-1:]
    return lax.gather(table, indices, lax.GatherDimensionNumbers(*axes), sizes, mode="promise_in_bounds")


def added(image: Array, numbers: Array, terms: Array, scatter: Callable[..., Array] = lax.scatter_add) -> Array:
    """`image` with `terms`, which broadcast to what `read` gives, added to their pixels by `scatter`."""
    numbers = jnp.broadcast_to(numbers, jnp.broadcast_shapes(numbers.shape, terms.shape[:-1]))
    table, indices, axes = _as_table(image, numbers)
    terms = jnp.broadcast_to(terms, indices.shape[:-1] + image.shape[-1:])
    return scatter(table, indices, terms, lax.ScatterDimensionNumbers(*axes), mode="drop").reshape(image.shape)


def _as_table(image: Array, numbers: Array) -> tuple[Array, Array, tuple]:
    """The operand, the start indices and the five dimension numbers, which a gather and a scatter have in one order."""
    *batch, pixels, groups, width = image.shape
    own = [axis for axis, size in enumerate(batch) if size != 1]
    shared = [axis for axis, size in enumerate(batch) if size == 1]
    shape = jnp.broadcast_shapes(numbers.shape, (1, *batch, *[1] * (numbers.ndim - len(batch) - 2), groups))
    numbers, pixel_axis = jnp.broadcast_to(numbers, shape), len(batch)
    own_in_numbers = [axis + 1 for axis in own]
    if is_static(pixels) and pixels * groups <= jnp.iinfo(jnp.int32).max:
        # One index for a pixel and a group is faster than two. It leaves `NOWHERE` negative.
        image = image.reshape(*batch, pixels * groups, width)
        numbers = numbers * groups + lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    else:
        own, own_in_numbers = [*own, pixel_axis + 1], [*own_in_numbers, len(shape) - 1]
    axes = (len(shape),), (*shared, pixel_axis), (pixel_axis,), tuple(own), tuple(own_in_numbers)
    return image, numbers[..., None], axes
