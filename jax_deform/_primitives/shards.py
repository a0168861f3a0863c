"""Lays operands out so that XLA can divide a back end's batch among devices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.interpreters import mlir

from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import accumulation_dtype


def automatic_devices(ctx: Any) -> int:
    """How many devices the compiler may still divide this operation among."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices


def run_in_shards(
    function: Callable[[Ints, Sequence[Array], Sequence[ShapeDtypeStruct]], Sequence[Array]],
    inputs: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
    batch: Ints,
    devices: int,
    copies: bool,
) -> list[Array]:
    """Calls `function(shards, inputs, results)` with each batch axis split into a shard axis and the rest.

    With `copies`, each shard gets its own copy of a broadcast operand. A custom call needs the copies, because XLA
    partitions it only along axes that all its buffers have. A backward pass needs them too, because each shard makes
    its own part of a broadcast operand's gradient, and the parts are summed here.
    """
    # One device gets no shard axes: XLA copies an array with an axis of size 1 when a second such axis is put in front.
    shards = () if devices == 1 else tuple(math.gcd(size, devices) if isinstance(size, int) else 1 for size in batch)
    n = len(shards)
    interleaved = [*range(0, 2 * n, 2), *range(1, 2 * n, 2)]

    def per_shard(shape: Ints) -> Ints:
        return tuple(1 if size == 1 else size // count for size, count in zip(shape[:n], shards, strict=True))

    def split(array: Array) -> Array:
        counts = [1 if size == 1 else count for size, count in zip(array.shape[:n], shards, strict=True)]
        pairs = [size for pair in zip(counts, per_shard(array.shape), strict=True) for size in pair]
        array = jnp.moveaxis(array.reshape(*pairs, *array.shape[n:]), interleaved, range(2 * n))
        return jnp.broadcast_to(array, shards + array.shape[n:]) if copies else array

    def partial_type(result: ShapeDtypeStruct) -> ShapeDtypeStruct:
        dtype = result.dtype if result.shape[: len(batch)] == batch else accumulation_dtype(result)
        return ShapeDtypeStruct(shards + per_shard(result.shape) + result.shape[n:], dtype)

    def merge(array: Array, result: ShapeDtypeStruct) -> Array:
        if summed := [axis for axis in range(n) if result.shape[axis] == 1 and shards[axis] > 1]:
            array = array.sum(summed, keepdims=True)
        return jnp.moveaxis(array, range(2 * n), interleaved).reshape(result.shape).astype(result.dtype)

    parts = function(shards, list(map(split, inputs)), list(map(partial_type, results)))
    return [merge(part, result) for part, result in zip(parts, results, strict=True)]
