"""The longest axis on which a position that is one float32 is accurate enough."""

import numpy as np
from jax.core import max_dim

from jax_deform._core.arguments import Ints, is_static
from jax_deform.onnx._graph import Tensor

# On white noise, an axis of this length keeps the error within 1e-3 of the result's largest value.
LONGEST_AXIS = 8192


def may_be_short(sizes: Ints) -> bool:
    """Dynamic sizes are left to `guarded`."""
    return all(size <= LONGEST_AXIS for size in sizes if is_static(size))


def guarded(sizes: Ints, scalar: Tensor) -> Tensor:
    """`scalar`, or a failure when the model runs on a dynamic axis that is too long."""
    if is_static(*sizes):
        return scalar
    too_long = scalar.graph.constant(max_dim(*sizes), np.int64) > LONGEST_AXIS
    return failing_if(too_long, LONGEST_AXIS, scalar)


def failing_if(too_long: Tensor, limit: int, tensor: Tensor) -> Tensor:
    """`tensor`, or a failure when the model runs and `too_long` is true.

    ONNX has no assertion, so an index goes out of range in a node whose name, which the error shows, gives the cause.
    """
    name = f"jax_deform_allows_this_dynamic_axis_at_most_{limit}_pixels"
    return tensor.expand_dims(0).take(too_long.astype(np.int64), 0, name)
