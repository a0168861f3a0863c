"""Lays the maps of a pyramid out as one image, their atlas, for the back ends that pool by `gather`."""

import functools
import itertools
import math

import jax.numpy as jnp
from jax import Array
from jax.core import max_dim

from jax_deform._core.arguments import is_static
from jax_deform._core.call import Call
from jax_deform._core.regions import PoolOperands, Pyramid


def on_atlas(call: Call, operands: PoolOperands) -> tuple[Call, PoolOperands]:
    """The same pooling from a single image. A call that has no pyramid is unchanged.

    The largest map lies on top, and the others side by side below it. That adds an eighth to the usual pyramid.
    """
    if not isinstance(operands.x, Pyramid):
        return call, operands
    sizes = call.geometry.levels
    maps = [x.reshape(*x.shape[:-2], *size, x.shape[-1]) for x, size in zip(operands.x.maps, sizes, strict=True)]
    areas = list(map(math.prod, sizes))
    largest = areas.index(max(areas)) if is_static(*areas) else 0
    others = [index for index in range(len(maps)) if index != largest]
    *lefts, width_below = itertools.accumulate((sizes[index][1] for index in others), initial=0)
    corners = {largest: (0, 0)} | {index: (sizes[largest][0], left) for index, left in zip(others, lefts, strict=True)}

    rows, width = [maps[largest]], max_dim(sizes[largest][1], width_below)
    if others:
        height = functools.reduce(max_dim, (sizes[index][0] for index in others))
        rows.append(jnp.concatenate([_grown(maps[index], height, sizes[index][1]) for index in others], -2))
    image = jnp.concatenate([_grown(row, row.shape[-3], width) for row in rows], -3)
    call = call.with_pooling(atlas=tuple((*corners[index], *size) for index, size in enumerate(sizes)))
    return call.with_geometry(levels=(image.shape[-3:-1],), level_taps=(1,)), operands._replace(x=_flat(image))


def maps_of(call: Call, x: Array) -> Pyramid:
    """Takes apart the x, or the gradient of the x, of a call that `on_atlas` has made."""
    assert call.pooling is not None
    image = x.reshape(*x.shape[:-2], *call.geometry.levels[0], x.shape[-1])
    parts = (image[..., top : top + rows, left : left + columns, :] for top, left, rows, columns in call.pooling.atlas)
    return Pyramid(tuple(map(_flat, parts)))


def _grown(image: Array, height: int, width: int) -> Array:
    """Zeros are concatenated, because jax2onnx cannot pad by a dynamic amount."""
    for axis, size in ((image.ndim - 3, height), (image.ndim - 2, width)):
        if size != image.shape[axis]:
            shape = (*image.shape[:axis], size - image.shape[axis], *image.shape[axis + 1 :])
            image = jnp.concatenate([image, jnp.zeros(shape, image.dtype)], axis)
    return image


def _flat(image: Array) -> Array:
    return image.reshape(*image.shape[:-3], math.prod(image.shape[-3:-1]), image.shape[-1])
