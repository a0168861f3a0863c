"""Ties a framework-free definition to an NNX module."""

from dataclasses import fields
from typing import Any, ClassVar

import jax
from flax import nnx

from jax_deform._layers import sublayers
from jax_deform._layers.definition import Definition


class Layer(nnx.Module):
    """Keeps its options as attributes and reads them on every call, so `set_attributes` can change them."""

    _definition_class: ClassVar[type[Definition]]
    _rank: ClassVar[int] = 2

    dtype: Any
    param_dtype: Any
    precision: Any

    def _keep_options(self, arguments: dict[str, Any]) -> None:
        """Checks the constructor's `arguments`, and keeps them in the hashable form that NNX needs."""
        for field in fields(self._definition_class):
            if isinstance(arguments.get(field.name), nnx.Variable):  # It would become a constant and never be trained.
                raise TypeError(f"{field.name} must be a plain value, as options are not trained, got an nnx.Variable")
        definition = self._definition_class.from_options(arguments | {"rank": self._rank})
        for name, value in vars(definition).items():
            if name in arguments:
                setattr(self, name, value)
        self.dtype, self.param_dtype = arguments["dtype"], arguments["param_dtype"]

    def _definition(self) -> Any:
        return self._definition_class.from_options(vars(self) | {"rank": self._rank})

    def _add_sublayers(self, in_features: int, rngs: nnx.Rngs, **keywords: Any) -> None:
        keywords |= {"dtype": self.dtype, "param_dtype": self.param_dtype, "rngs": rngs}
        for name, sublayer in self._definition().sublayers(in_features).items():
            options = vars(sublayer) | keywords
            match sublayer:
                case sublayers.Dense():
                    setattr(self, name, nnx.Linear(**options, precision=self.precision))
                case sublayers.Conv():
                    setattr(self, name, nnx.Conv(**options, precision=self.precision))
                case sublayers.LayerNorm():
                    setattr(self, name, nnx.LayerNorm(**options, use_fast_variance=False))

    def _run(self, name: str, x: jax.Array) -> jax.Array:
        return getattr(self, name)(x)
