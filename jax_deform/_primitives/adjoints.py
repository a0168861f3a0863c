"""The passes of an operation's adjoints, as its own two passes with the arrays in other roles.

So a back end needs nothing more for them. `forward` and `gradients` make the adjoint in x, which exchanges the image
and the cotangent. `correlation` is the adjoint of `gather` in the mask, with the kernel as the cotangent.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_deform._backends.protocol import Backend
from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import accumulation_dtype, sum_to
from jax_deform._core.call import Call, ConvOperands, Gradients, OperandsT

_Forward = Callable[[Call, OperandsT, ShapeDtypeStruct], Array]
_Backward = Callable[[Call, OperandsT, Array, Gradients[ShapeDtypeStruct]], Gradients[Array]]


def forward(backward_pass: _Backward[OperandsT], call: Call, operands: OperandsT, y: ShapeDtypeStruct) -> Array:
    call, unread = dataclasses.replace(call, ignores_batch=True), jnp.zeros(y.shape, operands.x.dtype)
    result = backward_pass(call, operands._replace(x=unread), operands.x, Gradients(x=y)).x
    assert result is not None
    return result


def gradients(
    forward_pass: _Forward[OperandsT],
    backward_pass: _Backward[OperandsT],
    call: Call,
    operands: OperandsT,
    cotangent: Array,
    wanted: Gradients[ShapeDtypeStruct],
) -> Gradients[Array]:
    exchanged, others = operands._replace(x=cotangent), wanted._replace(x=None)
    found = backward_pass(call, exchanged, operands.x, others) if others.names else Gradients()
    return found if wanted.x is None else found._replace(x=_summed(forward_pass, call, exchanged, wanted.x))


def _summed(forward_pass: _Forward[OperandsT], call: Call, operands: OperandsT, goal: ShapeDtypeStruct) -> Array:
    """A forward pass's result, summed over the batch axes that are 1 in `goal`."""
    batch = call.batch_shape(operands)
    unshared = ShapeDtypeStruct(batch + goal.shape[len(batch) :], goal.dtype)
    return sum_to(forward_pass(call, operands, unshared), goal.shape)


def correlation(backend: Backend, call: Call, operands: ConvOperands, shape: Ints) -> Array:
    """In the dtype of sums."""
    call, ones = dataclasses.replace(call, ignores_batch=True), jnp.ones(shape, accumulation_dtype(operands.x))
    wanted = Gradients(mask=ShapeDtypeStruct(shape, ones.dtype))
    dots = backend.gather_gradients(call, operands.sampled._replace(mask=ones), operands.kernel, wanted).mask
    assert dots is not None
    return _times(dots, operands.mask)


def correlation_gradients(
    backend: Backend, call: Call, operands: ConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
) -> Gradients[Array]:
    weighted = operands.sampled._replace(mask=_times(cotangent, operands.mask))
    of_samples = Gradients(wanted.x, wanted.offset)
    found = backend.gather_gradients(call, weighted, operands.kernel, of_samples) if of_samples.names else Gradients()
    if wanted.kernel is not None:
        found = found._replace(kernel=_summed(backend.gather, call, weighted, wanted.kernel))
    if wanted.mask is not None:
        terms = correlation(backend, call, operands._replace(mask=cotangent), cotangent.shape)
        found = found._replace(mask=sum_to(terms, wanted.mask.shape))
    return found


def _times(array: Array, factor: Array | None) -> Array:
    if factor is None:
        return array
    dtype = accumulation_dtype(array, factor)
    return array.astype(dtype) * factor.astype(dtype)
