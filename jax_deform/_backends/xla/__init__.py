"""The plain-JAX back end: `example` over a batch, a few images at a time. It runs on any platform, TPUs included."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.core import max_dim

from jax_deform._backends import pool_by_points, slabs
from jax_deform._backends.xla import example, plain
from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.call import Call, ConvOperands, GatherOperands, Gradients, Operands, OperandsT

BUDGET_BYTES = 256 * 2**20  # Temporary memory for each shard.
_SHORT_SUM = 256  # As many terms as a scatter may add one by one in float32 and stay right.

makes_custom_calls = False
has_plain_conv_kernels = False
problem: str | None = None


def gather(call: Call, operands: GatherOperands, y: ShapeDtypeStruct) -> Array:
    return _forward(example.gather, call, operands, y)


def gather_gradients(
    call: Call, operands: GatherOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
) -> Gradients[Array]:
    return _gradients(example.gather, call, operands, cotangent, wanted)


plain_conv, plain_conv_gradients = plain.conv, plain.conv_gradients
pool = partial(pool_by_points.pool, gather)
pool_gradients = partial(pool_by_points.pool_gradients, gather_gradients)


def conv(call: Call, operands: ConvOperands, y: ShapeDtypeStruct) -> Array:
    return _forward(partial(example.conv, in_lax_order=True), call, operands, y)


def conv_gradients(
    call: Call, operands: ConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
) -> Gradients[Array]:
    return _gradients(example.conv, call, operands, cotangent, wanted)


def _forward(of_example: Callable[..., Array], call: Call, operands: OperandsT, y: ShapeDtypeStruct) -> Array:
    def of_slab(call: Call, operands: OperandsT, y: ShapeDtypeStruct, slab: slabs.Slab) -> Array:
        return _over_batch(partial(of_example, call), len(call.batch_shape(operands)), operands)

    return slabs.forward(of_slab, call, operands, y, _cost(call, operands), BUDGET_BYTES)


def _gradients(
    of_example: Callable[..., Array],
    call: Call,
    operands: OperandsT,
    cotangent: Array,
    wanted: Gradients[ShapeDtypeStruct],
) -> Gradients[Array]:
    def of_slab(
        call: Call, operands: OperandsT, cotangent: Array, wanted: Gradients[ShapeDtypeStruct], slab: slabs.Slab
    ) -> Gradients[Array]:
        batch = call.batch_shape(operands)
        copies = None if wanted.x is None else _copies(call, operands)

        def result(moving: dict[str, Array]) -> Array:
            return _over_batch(partial(of_example, call), len(batch), operands._replace(**moving), copies)

        y, pullback = jax.vjp(result, {name: getattr(operands, name) for name in wanted.names})
        return Gradients(**pullback(jnp.broadcast_to(cotangent, y.shape).astype(y.dtype))[0])

    return slabs.gradients(of_slab, call, operands, cotangent, wanted, _cost(call, operands), BUDGET_BYTES)


def _corners(call: Call) -> int:
    return (call.geometry.degree + 1) ** call.geometry.rank


def _cost(call: Call, operands: Operands) -> slabs.Cost:
    """`example` holds the pixels of every corner at once."""
    samples = call.geometry.output_pixels * call.geometry.taps * operands.x.shape[-1]
    return slabs.Cost(per_image=_corners(call) * samples * accumulation_dtype(operands.x).itemsize)


def _copies(call: Call, operands: Operands) -> example.Copies | None:
    """Enough copies of x that no pixel of a copy gets a long sum, unless the samples crowd together."""
    batch, geometry = call.batch_shape(operands), call.geometry
    sharing = tuple(size if own == 1 else 1 for size, own in zip(batch, operands.x.shape, strict=False))
    samples = math.prod(sharing) * geometry.output_pixels * geometry.taps
    samples_per_copy = _SHORT_SUM // _corners(call) * geometry.input_pixels
    if max_dim(samples, samples_per_copy) == samples_per_copy:  # With symbolic sizes, only when provably equal.
        return None
    images = lax.iota(jnp.uint32, math.prod(sharing)).reshape(sharing)
    return example.Copies(count=max_dim((samples - 1) // samples_per_copy + 1, 1), image=images)


def _over_batch(function: Callable[..., Array], batch_rank: int, *trees: Any) -> Array:
    """`vmap` over each batch axis, without copying the arrays that are shared along it."""
    if batch_rank == 0:
        return function(*trees)
    arrays, structure = jax.tree.flatten(trees)

    def inner(*examples: Array) -> Array:
        return _over_batch(function, batch_rank - 1, *jax.tree.unflatten(structure, examples))

    axes = [None if array.shape[0] == 1 else 0 for array in arrays]
    examples = [array if axis == 0 else array[0] for array, axis in zip(arrays, axes, strict=True)]
    return jax.vmap(inner, axes)(*examples) if 0 in axes else inner(*examples)[None]
