"""Bounds a kernel's temporary memory by running it on one slab of the work at a time."""

import bisect
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.spec import Arrays, Kernel, Spec, Types

BUDGET_BYTES = 256 * 2**20  # For each shard.

_PER_PIXEL = ("offset", "mask", "y", "cotangent")


class Cost(NamedTuple):
    """A kernel's temporary bytes for each image, and for each output pixel of each image."""

    per_image: int
    per_pixel: int = 0


def batch_shape(spec: Spec, *arrays: Mapping[str, Array | ShapeDtypeStruct]) -> Ints:
    """The shard and batch axes that operands and results broadcast to."""
    return jnp.broadcast_shapes(*(a.shape[: a.ndim - spec.rank(name)] for each in arrays for name, a in each.items()))


def run_in_slabs(kernel: Kernel, spec: Spec, operands: Arrays, results: Types, shards: Ints, cost: Cost) -> Arrays:
    """`kernel(operands, results, shards)` within the budget, or as near to it as one image or pixel allows.

    With no cost per pixel, slabs are whole images and any `Kernel` will do. Otherwise an image that does not fit is
    cut along its output axes. Then the kernel must take the output's shape from "y" or "cotangent", and gets one more
    operand, "origin": the int32 index of its first output pixel, of shape (n,). If it is asked for "x", it also gets
    "x_so_far", which its result must include: a separate gradient for each slab would be as large as the image.
    """
    batch = batch_shape(spec, operands, results)[len(shards) :]
    work = _Work(spec, len(shards), len(batch), batch + (spec.geometry.output_shape if cost.per_pixel else ()))
    if not all(isinstance(size, int) for size in batch) or work.bytes(work.shape, cost) <= BUDGET_BYTES:
        return kernel(operands, results, shards)
    slab = _largest_slab(work, cost, [*operands.items(), *results.items()])
    if slab == work.shape:
        return kernel(operands, results, shards)

    cut = [axis for axis, (size, full) in enumerate(zip(slab, work.shape, strict=True)) if size < full]
    summed = {name for name, result in results.items() if not set(cut) <= set(work.axes_of(name, result))}
    dtypes = {name: accumulation_dtype(r) if name in summed else r.dtype for name, r in results.items()}

    def add_slab(operands: Arrays, totals: Arrays, start: tuple, shape: Ints) -> Arrays:
        parts = {name: lax.dynamic_slice(a, *work.window(name, a, start, shape)) for name, a in operands.items()}
        if cut[-1] >= len(batch):
            parts["origin"] = jnp.stack(start[len(batch) :]).astype(jnp.int32)
        windows = {name: work.window(name, total, start, shape) for name, total in totals.items()}
        types = {name: ShapeDtypeStruct(sizes, dtypes[name]) for name, (_, sizes) in windows.items()}
        if "origin" in parts and "x" in results:
            parts["x_so_far"] = lax.dynamic_slice(totals["x"], *windows["x"])
        values = kernel(parts, types, shards)
        updated = {}
        for name, (corner, sizes) in windows.items():
            value = values[name].astype(dtypes[name])
            if name in summed and f"{name}_so_far" not in parts:
                value += lax.dynamic_slice(totals[name], corner, sizes)
            updated[name] = lax.dynamic_update_slice(totals[name], value, corner)
        return updated

    def loop(operands: Arrays, totals: Arrays, image: tuple, first: int, count: int, size: int) -> Arrays:
        """Over `count` slabs of `size` along the last axis that is cut, for every index of the axes before it."""
        axis = cut[-1]
        grid, shape = (*work.shape[len(image) : axis], count), (*slab[:axis], size, *slab[axis + 1 :])

        def step(index: Array, totals: Arrays) -> Arrays:
            *outer, inner = jnp.unravel_index(index, grid)
            start = (*image, *outer, first + inner * size, *[index * 0] * (len(shape) - axis - 1))
            return add_slab(operands, totals, start, shape)

        return lax.fori_loop(0, math.prod(grid), step, totals)

    def add_slabs(operands: Arrays, totals: Arrays, image: tuple = ()) -> Arrays:
        """Those of one image, or of all."""
        count, left_over = divmod(work.shape[cut[-1]], slab[cut[-1]])
        totals = loop(operands, totals, image, 0, count, slab[cut[-1]])
        # Padding or overlapping the last slab would multiply by zeros, and so turn an inf into NaN.
        return loop(operands, totals, image, count * slab[cut[-1]], 1, left_over) if left_over else totals

    def add_image(index: Array, totals: Arrays) -> Arrays:
        """Slices are copies, so x and its gradient are sliced here rather than once for each slab."""
        image = jnp.unravel_index(index, batch)

        def of_image(arrays: Arrays) -> dict[str, Array]:
            whole = {name: a for name, a in arrays.items() if name not in _PER_PIXEL}
            return {**arrays, **{n: lax.dynamic_slice(a, *work.window(n, a, image, slab)) for n, a in whole.items()}}

        updated = dict(add_slabs(of_image(operands), of_image(totals), image))
        for name, total in totals.items():
            if name not in _PER_PIXEL:
                updated[name] = lax.dynamic_update_slice(total, updated[name], work.window(name, total, image, slab)[0])
        return updated

    totals = {name: jnp.zeros(result.shape, dtypes[name]) for name, result in results.items()}
    if cut[0] < len(batch) <= cut[-1]:
        return lax.fori_loop(0, math.prod(batch), add_image, totals)
    return add_slabs(operands, totals)


class _Work(NamedTuple):
    """The axes that may be cut: the batch axes, and perhaps the output's. They follow the shard axes in every array."""

    spec: Spec
    shard_rank: int
    batch_rank: int
    shape: Ints

    def bytes(self, slab: Ints, cost: Cost) -> int:
        return math.prod(slab[: self.batch_rank]) * cost.per_image + math.prod(slab) * cost.per_pixel

    def axes_of(self, name: str, array: Array | ShapeDtypeStruct) -> list[int]:
        """Those along which an array is not shared."""
        count = len(self.shape) if name in _PER_PIXEL else self.batch_rank
        return [axis for axis in range(count) if array.shape[self.shard_rank + axis] != 1]

    def window(self, name: str, array: Array | ShapeDtypeStruct, start: tuple, slab: Ints) -> tuple[list, list[int]]:
        """The corner and shape of an array's part in a slab."""
        corner, sizes = [0] * array.ndim, list(array.shape)
        for axis in self.axes_of(name, array):
            corner[self.shard_rank + axis], sizes[self.shard_rank + axis] = start[axis], slab[axis]
        return corner, sizes


def _largest_slab(work: _Work, cost: Cost, arrays: list) -> Ints:
    """Leading axes are cut to 1 until the next one need only be shortened, so that a slab is contiguous."""

    def bytes_for(slab: Ints) -> int:
        copies = (
            math.prod(work.window(name, array, slab, slab)[1][work.shard_rank :]) * array.dtype.itemsize
            for name, array in arrays
            if work.axes_of(name, array)
        )
        return work.bytes(slab, cost) + sum(copies)

    def shortened(axis: int, size: int) -> Ints:
        return (1,) * axis + (size,) + work.shape[axis + 1 :]

    # What even one pixel costs cannot be cut, and must not squeeze the slabs to nothing.
    limit = max(BUDGET_BYTES, bytes_for((1,) * len(work.shape)) + BUDGET_BYTES // 2)
    for axis, full in enumerate(work.shape):
        if largest := bisect.bisect_right(range(1, full + 1), limit, key=lambda n: bytes_for(shortened(axis, n))):
            # A divisor leaves nothing over, which halves the code to compile.
            return shortened(axis, next((n for n in range(largest, largest // 2, -1) if full % n == 0), largest))
    return work.shape
