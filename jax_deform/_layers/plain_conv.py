"""Chooses what runs the plain convolutions inside layers: predictors and depthwise convolutions.

A hook is a function that Flax's `Conv` calls in place of `lax.conv_general_dilated`. The Haiku layers call one too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import FLOAT_DTYPES
from jax_deform._core.compilation import one_program
from jax_deform._core.limits import MAX_COLUMN
from jax_deform._layers.definition import Definition
from jax_deform._layers.sublayers import Padding
from jax_deform._layers.xla_conv import xla_conv
from jax_deform._ops.conv import convolve

ConvHook = Callable[..., jax.Array]


def fastest_conv(definition: Definition) -> ConvHook:
    """The hook for a layer's own call. `offsets()` uses `xla_conv` instead, so as to export without a custom call."""
    if definition.implementation == "xla":
        return xla_conv
    return functools.partial(_native_if_possible, predictor=definition.may_mix_pixels)


def _native_if_possible(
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
    predictor: bool,
    **others: Any,
) -> jax.Array:
    """Falls back on XLA for what `deform_conv` cannot do, such as an input dilation that a user set on a sublayer."""
    hook: ConvHook = functools.partial(_by_platform, predictor=predictor)
    if (
        set(lhs_dilation) != {1}
        or any(value is not None for value in others.values())
        or x.dtype != kernel.dtype
        or x.dtype not in FLOAT_DTYPES
        or math.prod(kernel.shape[:-2]) * max(x.shape[-1], kernel.shape[-1]) > MAX_COLUMN
    ):
        hook = functools.partial(xla_conv, lhs_dilation=lhs_dilation, **others)
    return hook(
        x,
        kernel,
        strides,
        padding,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        precision=precision,
    )


@one_program(arrays=("x", "kernel"))
def _by_platform(
    x: jax.Array,
    kernel: jax.Array,
    strides: Ints,
    padding: Padding,
    *,
    rhs_dilation: Ints,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    precision: lax.PrecisionLike,
    predictor: bool,
) -> jax.Array:
    """The native kernels on the CPU, where they are faster, and XLA's convolution on every other platform."""

    def native(x: jax.Array, kernel: jax.Array) -> jax.Array:
        # Given one all-zero offset that every pixel shares, the kernels skip interpolation and convolve plainly.
        offset = jnp.zeros((1,) * x.ndim + (math.prod(kernel.shape[:-2]), len(strides)), jnp.float32)
        options = {"precision": precision, "implementation": None, "reproducible": False, "predictor": predictor}
        return convolve(x, offset, kernel, None, None, (strides, padding, rhs_dilation), feature_group_count, **options)

    def xla(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return xla_conv(
            x,
            kernel,
            strides,
            padding,
            rhs_dilation=rhs_dilation,
            dimension_numbers=dimension_numbers,
            feature_group_count=feature_group_count,
            precision=precision,
        )

    return lax.platform_dependent(x, kernel, cpu=native, default=xla)
