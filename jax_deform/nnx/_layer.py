"""Ties a framework-free definition to an NNX module."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes
from jax import lax
from jax.typing import DTypeLike

from jax_deform._layers import sublayers
from jax_deform._layers.definition import Definition
from jax_deform._layers.plain_conv import hook_for, plain_conv


def _static(name: str, option: Any) -> Any:
    """NNX takes an array for state, and needs every other attribute hashable, so arrays and lists become tuples."""
    if isinstance(option, nnx.Variable):
        raise TypeError(f"{name} must be a plain value, as options are not trained, got an nnx.Variable")
    if isinstance(option, np.ndarray | np.generic | jax.Array) and not isinstance(option, jax.core.Tracer):
        option = option.tolist()
    return tuple(_static(name, item) for item in option) if type(option) in (list, tuple) else option


class Layer(nnx.Module):
    """A dataclass whose fields are the options. Every call reads the fields, so `set_attributes` takes effect."""

    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: lax.PrecisionLike

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]
    else:

        def __setattr__(self, name: str, value: Any) -> None:
            is_option = name in self.__dataclass_fields__ and name != "mask"  # The weights' mask is state.
            super().__setattr__(name, _static(name, value) if is_option else value)

    def _definition(self) -> Definition:
        raise NotImplementedError

    def _input_widths(self) -> tuple[int, int]:
        """The channels of the layer's input, and of its sublayers' input, which differs if there is a guide."""
        raise NotImplementedError

    def _add_sublayers(self, rngs: nnx.Rngs, promote_dtype: Callable[..., Any] = dtypes.promote_dtype) -> None:
        for name, sublayer in self._definition().sublayers(self._input_widths()[1]).items():
            setattr(self, name, self._build(sublayer, rngs, promote_dtype))

    def _build(self, sublayer: sublayers.Sublayer, rngs: nnx.Rngs, promote_dtype: Callable[..., Any]) -> nnx.Module:
        precision: Any = self._definition().precision  # Flax annotates precisions more narrowly than JAX does.
        match sublayer:
            case sublayers.Dense():
                return nnx.Linear(
                    sublayer.in_features,
                    sublayer.out_features,
                    use_bias=sublayer.use_bias,
                    kernel_init=sublayer.kernel_init,
                    bias_init=sublayer.bias_init,
                    dtype=self.dtype,
                    param_dtype=self.param_dtype,
                    precision=precision,
                    rngs=rngs,
                )
            case sublayers.Conv():
                return nnx.Conv(
                    sublayer.in_features,
                    sublayer.out_features,
                    sublayer.kernel_size,
                    sublayer.strides,
                    padding=sublayer.padding,
                    kernel_dilation=sublayer.kernel_dilation,
                    feature_group_count=sublayer.feature_group_count,
                    kernel_init=sublayer.kernel_init,
                    dtype=self.dtype,
                    param_dtype=self.param_dtype,
                    precision=precision,
                    conv_general_dilated=plain_conv,  # For users who call or wrap the sublayer.
                    promote_dtype=promote_dtype,
                    rngs=rngs,
                )
            case sublayers.LayerNorm():
                return nnx.LayerNorm(
                    sublayer.num_features,
                    epsilon=sublayer.epsilon,
                    use_fast_variance=False,
                    dtype=self.dtype,
                    param_dtype=self.param_dtype,
                    rngs=rngs,
                )

    def _run_sublayer(self, name: str, x: jax.Array) -> jax.Array:
        """An `nnx.Conv` that has no class or hook of the user's follows this layer's `implementation`."""
        module = getattr(self, name)
        if type(module) is nnx.Conv and module.conv_general_dilated in (plain_conv, lax.conv_general_dilated):
            module = copy.copy(module)  # Shares the parameters, and leaves the stored sublayer its own hook.
            object.__setattr__(module, "conv_general_dilated", hook_for(self._definition()))
        return module(x)
