"""Carries integers and booleans exactly through the kernels, which know only floats."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_deform._core.limits import FLOAT32_BITS


def read_exactly(copy_pixels: Callable[[Array], Array], x: Array) -> Array:
    """`copy_pixels(x)` in the integer or boolean dtype of x, with 0 where it gives NaN.

    `copy_pixels` takes a float image with any number of channels, and must not mix pixels. A wide integer is split into
    digits that float32 holds, each in a channel of its own. The digits of a negative number are negative.
    """
    bits = 1 if x.dtype == jnp.bool_ else jnp.iinfo(x.dtype).bits
    digits = [x]  # The least significant comes first.
    for _ in range((bits - 1) // FLOAT32_BITS):
        higher = lax.div(digits[-1], x.dtype.type(2**FLOAT32_BITS))
        digits[-1:] = [digits[-1] - higher * x.dtype.type(2**FLOAT32_BITS), higher]
    copied = copy_pixels(jnp.concatenate([digit.astype(np.float32) for digit in digits], -1))
    copied = jnp.where(jnp.isfinite(copied), copied, np.float32(0)).astype(x.dtype)
    channels = x.shape[-1]
    *lower, y = (copied[..., place * channels : (place + 1) * channels] for place in range(len(digits)))
    for digit in reversed(lower):
        y = y * x.dtype.type(2**FLOAT32_BITS) + digit
    return y
