"""The derivatives of an operation's two passes, as sums of more such passes. So every order runs on the same kernels.

An operation is linear in x, mask and kernel, so a tangent of one of those takes its place. Moving the samples along an
axis is the same operation on the interpolation's slopes along the axis, with the motion as a factor of the mask.
Growing a box of `pool` moves each sample by its own share of the growth, which `Pooling.in_size` supplies.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_deform._core.arrays import accumulation_dtype, sum_to
from jax_deform._core.call import Call, ConvOperands, Gradients, Operands, PlainConvOperands
from jax_deform._core.regions import box_size
from jax_deform._primitives.operation import Operation

Forward = Callable[[Operation, Operands], Array]
Backward = Callable[[Operation, Operands, Array, tuple[str, ...]], Gradients[Array]]


class _Term(NamedTuple):
    operation: Operation
    operands: Operands
    replaced: str | None = None  # The operand that this term no longer depends on.
    motion: Array | None = None  # What the mask was multiplied by.


def _terms(operation: Operation, operands: Operands, tangents: Gradients[Array]) -> Iterator[_Term]:
    """The terms' results add up to the tangent of the operation's result, leaving out the bias's tangent."""
    if isinstance(operands, ConvOperands | PlainConvOperands):
        operands = operands._replace(bias=None)
    for name in ("x", "mask", "kernel"):
        if (tangent := getattr(tangents, name)) is not None:
            yield _Term(operation, operands._replace(**{name: tangent}), replaced=name)
    if isinstance(operands, PlainConvOperands):
        return
    mask = operands.mask
    dtype = accumulation_dtype(operands.x, operands.offset if mask is None else mask)
    for call, distance in _motions(operation.call, operands.offset.shape[-3], tangents):
        motion = distance.astype(dtype)
        moved = operands._replace(mask=motion if mask is None else mask.astype(dtype) * motion)
        yield _Term(dataclasses.replace(operation, call=call), moved, motion=motion)


def _motions(call: Call, groups: int, tangents: Gradients[Array]) -> Iterator[tuple[Call, Array]]:
    """For each way in which the samples move: the call that samples the slopes, and the distance in a mask's shape."""
    geometry = call.geometry
    for axis in (axis for axis, order in enumerate(geometry.derivatives) if order < geometry.degree):
        orders = tuple(order + (other == axis) for other, order in enumerate(geometry.derivatives))
        slopes = call.with_geometry(derivatives=orders)
        if tangents.offset is not None:
            yield slopes, tangents.offset[..., axis]
        if tangents.grid is not None and call.pooling is not None:
            in_size = tuple(flag or other == axis for other, flag in enumerate(call.pooling.in_size))
            growth = box_size(tangents.grid)[..., axis]
            yield slopes.with_pooling(in_size=in_size), jnp.concatenate([growth] * groups, -2)


def _total(parts: Sequence[Array]) -> Array:
    wide = [part.astype(accumulation_dtype(*parts)) for part in parts]
    return sum(wide[1:], wide[0])


def of_result(forward: Forward, operation: Operation, operands: Operands, tangents: Gradients[Array]) -> Array:
    parts = [forward(term.operation, term.operands) for term in _terms(operation, operands, tangents)]
    parts = parts or [jnp.zeros_like(forward(operation, operands))]
    if tangents.bias is not None:
        parts.append(jnp.expand_dims(tangents.bias, range(-1 - operation.call.geometry.rank, -1)))
    return _total(parts).astype(operands.x.dtype)


def of_gradients(
    backward: Backward,
    operation: Operation,
    operands: Operands,
    cotangent: Array,
    tangents: Gradients[Array],
    cotangent_tangent: Array | None,
    wanted: tuple[str, ...],
) -> list[Array]:
    """The tangents of the wanted gradients, in the order of `wanted`."""
    parts = [] if cotangent_tangent is None else [backward(operation, operands, cotangent_tangent, wanted)]
    for term in _terms(operation, operands, tangents):
        if names := tuple(name for name in wanted if name not in (term.replaced, "bias")):
            part = backward(term.operation, term.operands, cotangent, names)
            if term.motion is not None and part.mask is not None and (mask := Gradients.of(operands).mask) is not None:
                part = part._replace(mask=sum_to(part.mask * term.motion, mask.shape))
            parts.append(part)

    def total(name: str) -> Array:
        operand, own = getattr(operands, name), [getattr(part, name) for part in parts if name in part.names]
        return jax.tree.map(
            lambda a, *terms: _total(terms).astype(a.dtype) if terms else jnp.zeros_like(a), operand, *own
        )

    return [total(name) for name in wanted]
