"""A loop over the blocks that tile the leading axes of some arrays."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._backends.total import is_total
from jax_deform._core.arguments import Ints

T = TypeVar("T")


class Block(NamedTuple):
    """A range along each axis after the shard axes. Later axes, and any where an array has size 1, are taken whole."""

    shard_rank: int
    start: tuple[Array | int, ...] = ()
    shape: Ints = ()

    def axes_of(self, array: Array | ShapeDtypeStruct) -> list[int]:
        """The block's axes along which `array` is not shared."""
        return [axis for axis in range(len(self.shape)) if array.shape[self.shard_rank + axis] != 1]

    def _in(self, array: Array | ShapeDtypeStruct, own: tuple, default: Ints) -> list:
        values = list(default)
        for axis in self.axes_of(array):
            values[self.shard_rank + axis] = own[axis]
        return values

    def corner(self, array: Array) -> list:
        return self._in(array, self.start, (0,) * array.ndim)

    def type_of(self, array: Array | ShapeDtypeStruct) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(self._in(array, self.shape, array.shape), array.dtype)

    def parts_of(self, arrays: T) -> T:
        return jax.tree.map(lambda a: lax.dynamic_slice(a, self.corner(a), self.type_of(a).shape), arrays)

    def types_of(self, totals: T) -> T:
        """For a tree of `Total`s, the types of the parts that `added` takes."""
        return jax.tree.map(lambda total: self.type_of(total.value), totals, is_leaf=is_total)

    def added(self, totals: T, parts: Any) -> T:
        return jax.tree.map(lambda t, part: t.with_part(part, self.corner(t.value)), totals, parts, is_leaf=is_total)


def for_each_block(outer: Block, whole: Ints, step: Ints, update: Callable[[Block, T], T], state: T) -> T:
    """Updates `state` for each block of shape `step` in `whole`, whose axes follow those of `outer`.

    `step` must be 1 on every axis before the last one that it cuts.
    """

    def block(start: tuple, shape: Ints) -> Block:
        return Block(outer.shard_rank, outer.start + start + (0,) * (len(shape) - len(start)), outer.shape + shape)

    if step == whole:
        return update(block((), whole), state)
    axis = max(axis for axis in range(len(whole)) if step[axis] != whole[axis])

    def loop(first: int, count: int, size: int, state: T) -> T:
        grid, shape = (*whole[:axis], count), (*step[:axis], size, *step[axis + 1 :])

        def body(index: Array, state: T) -> T:
            *before, number = jnp.unravel_index(index, grid)
            return update(block((*before, first + number * size), shape), state)

        return lax.fori_loop(0, math.prod(grid), body, state)

    count, left_over = divmod(whole[axis], step[axis])
    state = loop(0, count, step[axis], state)
    # Padding or overlapping the last block would multiply by zeros, and so turn an inf into NaN.
    return loop(count * step[axis], 1, left_over, state) if left_over else state
