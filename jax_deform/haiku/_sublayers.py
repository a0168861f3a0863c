"""Builds the plain sublayers from Haiku's modules."""

import math
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax

from jax_deform._core.geometry import dilated
from jax_deform._layers import sublayers
from jax_deform._layers.arrays import as_float
from jax_deform._layers.definition import Definition
from jax_deform._layers.plain_conv import ConvHook, hook_for
from jax_deform._layers.predicting import centred_padding


def runner(definition: Definition, in_features: int) -> sublayers.RunSublayer:
    """Declares each sublayer when it is run, as a child of the module whose method is running."""
    described = definition.sublayers(in_features)
    precision: Any = definition.precision  # Haiku annotates precisions more narrowly than JAX does.

    def run(name: str, x: jax.Array) -> jax.Array:
        x = as_float(name, x)  # Haiku gives parameters the dtype of their input.
        match sublayer := described[name]:
            case sublayers.Dense():
                w_init, b_init = _initializer(sublayer.kernel_init), _initializer(sublayer.bias_init)
                linear = hk.Linear(sublayer.out_features, sublayer.use_bias, w_init, b_init, name)
                return linear(x, precision=precision)
            case sublayers.Conv():
                return _Conv(sublayer, hook_for(definition), name)(x, precision=precision)
            case sublayers.LayerNorm():
                return hk.LayerNorm(-1, create_scale=True, create_offset=True, eps=sublayer.epsilon, name=name)(x)

    return run


def _initializer(init: sublayers.Initializer) -> hk.initializers.Initializer:
    if init is sublayers.ZEROS:
        return jnp.zeros  # Draws no key, so later layers get the same weights as with a plain convolution here.
    return lambda shape, dtype: init(hk.next_rng_key(), tuple(shape), dtype)


class _Conv(hk.ConvND):
    """`hk.ConvND` with a hook that convolves, any number of batch axes, and "CIRCULAR" or "REFLECT" padding."""

    def __init__(self, conv: sublayers.Conv, convolve: ConvHook, name: str) -> None:
        super().__init__(
            len(conv.kernel_size),
            conv.out_features,
            conv.kernel_size,
            conv.strides,
            conv.kernel_dilation,
            w_init=_initializer(conv.kernel_init),
            feature_group_count=conv.feature_group_count,
            name=name,
        )
        self._padding, self._convolve = conv.padding, convolve

    def __call__(self, inputs: jax.Array, *, precision: lax.PrecisionLike = None) -> jax.Array:
        batch = inputs.shape[: -self.num_spatial_dims - 1]
        x, padding = inputs.reshape(math.prod(batch), *inputs.shape[len(batch) :]), self._padding
        if padding in sublayers.PADDING_BOUNDARIES:
            pads = centred_padding(dilated(self.kernel_shape, self.kernel_dilation))
            x, padding = jnp.pad(x, [(0, 0), *pads, (0, 0)], sublayers.PADDING_BOUNDARIES[padding]), "VALID"
        shape = (*self.kernel_shape, x.shape[-1] // self.feature_group_count, self.output_channels)
        y = self._convolve(
            x,
            hk.get_parameter("w", shape, x.dtype, init=self.w_init),
            self.stride,
            padding,
            lhs_dilation=self.lhs_dilation,
            rhs_dilation=self.kernel_dilation,
            dimension_numbers=self.dimension_numbers,
            feature_group_count=self.feature_group_count,
            precision=precision,
        )
        y += jnp.broadcast_to(hk.get_parameter("b", shape[-1:], x.dtype, init=self.b_init), y.shape)
        return y.reshape(*batch, *y.shape[1:])
