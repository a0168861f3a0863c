"""Marks the results of bad coordinates with NaN."""

import jax.numpy as jnp
from jax import Array


def nan_unless(condition: Array, values: Array) -> Array:
    """`values` where `condition` holds, and NaN with no derivative elsewhere.

    Without `jit`, `jax.debug_nans` looks at every intermediate array, so a NaN constant would stop a call in which
    nothing is wrong. A quotient is NaN only where it is selected.
    """
    one_or_zero = condition.astype(values.dtype)
    return jnp.where(condition, values, one_or_zero / one_or_zero)
