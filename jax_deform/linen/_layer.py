"""Ties a framework-free definition to a Linen module."""

from typing import Any, ClassVar

import jax
from flax import linen as nn

from jax_deform._layers import sublayers
from jax_deform._layers.definition import Definition


class Layer(nn.Module, kw_only=True):
    """Subclasses declare `dtype`, `param_dtype` and `precision`, whose place among the arguments differs."""

    _definition_class: ClassVar[type[Definition]]
    _rank: ClassVar[int] = 2

    implementation: str | None = None
    reproducible: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._definition()  # A bad option fails where it was written.

    @nn.nowrap
    def _definition(self) -> Any:
        options = vars(self)
        return self._definition_class.from_options(
            options | {"rank": self._rank, "out_features": options.get("features")}
        )

    @nn.nowrap
    def _sublayers(self, in_features: int, **keywords: Any) -> sublayers.RunSublayer:
        """Declares each sublayer when it is run, so this belongs in a compact method."""
        definition = self._definition()
        described = definition.sublayers(in_features)
        keywords |= {"dtype": self.dtype, "param_dtype": self.param_dtype}

        def run(name: str, x: jax.Array) -> jax.Array:
            sublayer = described[name]
            options = vars(sublayer) | keywords | {"name": name}
            if isinstance(sublayer, sublayers.LayerNorm):
                del options["num_features"]
                return nn.LayerNorm(**options, use_fast_variance=False)(x)
            del options["in_features"]
            module = nn.Dense if isinstance(sublayer, sublayers.Dense) else nn.Conv
            return module(options.pop("out_features"), **options, precision=definition.precision)(x)

        return run
