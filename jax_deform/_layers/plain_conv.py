"""Runs the plain convolutions inside layers, which are predictors and depthwise convolutions, on our own operation.

A hook is a function that Flax's `Conv` calls in place of `lax.conv_general_dilated`. The Haiku layers call one too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_deform._core.arguments import Implementation, Ints
from jax_deform._core.call import Accuracy
from jax_deform._core.compilation import one_program
from jax_deform._core.limits import MAX_COLUMN
from jax_deform._layers.convolution import widened
from jax_deform._layers.definition import Definition
from jax_deform._layers.sublayers import Padding
from jax_deform._ops.conv import convolve

ConvHook = Callable[..., jax.Array]


def hook_for(definition: Definition) -> ConvHook:
    """The hook with which a layer runs its sublayers."""
    return functools.partial(plain_conv, **definition.operator_keywords, accuracy=definition.sublayer_accuracy)


@one_program(arrays=("x", "kernel"))
def plain_conv(
    x: jax.Array,
    kernel: jax.Array,
    strides: Ints,
    padding: Padding,
    *,
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    implementation: Implementation | None = "xla",
    reproducible: bool = False,
    accuracy: Accuracy = "usual",
) -> jax.Array:
    """The hook itself. Both frameworks' `dimension_numbers` always say that channels are last.

    With its defaults it makes no custom call. So it suits a sublayer that a user calls or wraps, where the layer's own
    `implementation` is not known.
    """
    if set(lhs_dilation) != {1}:  # A user may set this on a sublayer. Padding applies to the dilated image.
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, step - 1) for step in (1, *lhs_dilation, 1)])
    if math.prod(kernel.shape[:-2]) * max(x.shape[-1], kernel.shape[-1]) > MAX_COLUMN:
        implementation = "xla"  # A predictor has more outputs than its layer, so it alone may be past the limit.
    kernel, window = widened(kernel, preferred_element_type), (strides, padding, rhs_dilation)
    options = {"precision": precision, "implementation": implementation, "reproducible": reproducible}
    y = convolve(x, None, kernel, None, None, window, feature_group_count, accuracy=accuracy, **options)
    y = y if preferred_element_type is None else y.astype(preferred_element_type)
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
