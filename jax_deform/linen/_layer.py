"""Ties a framework-free definition to a Linen module."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from flax.linen import dtypes
from jax.typing import DTypeLike

from jax_deform._layers import sublayers
from jax_deform._layers.definition import Definition
from jax_deform._layers.plain_conv import hook_for


class Layer(nn.Module):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._definition()  # A bad option fails where it was written.

    @nn.nowrap
    def _definition(self) -> Definition:
        raise NotImplementedError


def runner(
    definition: Definition,
    in_features: int,
    dtype: DTypeLike | None,
    param_dtype: DTypeLike,
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
) -> sublayers.RunSublayer:
    """Declares each sublayer when it is run, as a child of the module whose compact method is running."""
    described = definition.sublayers(in_features)
    precision: Any = definition.precision  # Flax annotates precisions more narrowly than JAX does.

    def run(name: str, x: jax.Array) -> jax.Array:
        match sublayer := described[name]:
            case sublayers.Dense():
                return nn.Dense(
                    sublayer.out_features,
                    use_bias=sublayer.use_bias,
                    kernel_init=sublayer.kernel_init,
                    bias_init=sublayer.bias_init,
                    dtype=dtype,
                    param_dtype=param_dtype,
                    precision=precision,
                    name=name,
                )(x)
            case sublayers.Conv():
                return nn.Conv(
                    sublayer.out_features,
                    sublayer.kernel_size,
                    sublayer.strides,
                    sublayer.padding,
                    kernel_dilation=sublayer.kernel_dilation,
                    feature_group_count=sublayer.feature_group_count,
                    kernel_init=sublayer.kernel_init,
                    dtype=dtype,
                    param_dtype=param_dtype,
                    precision=precision,
                    promote_dtype=promote_dtype,
                    conv_general_dilated=hook_for(definition),
                    name=name,
                )(x)
            case sublayers.LayerNorm():
                return nn.LayerNorm(sublayer.epsilon, dtype, param_dtype, use_fast_variance=False, name=name)(x)

    return run
