"""What every layer's definition shares."""

from typing import TypedDict

from jax import lax

from jax_deform._core.arguments import Implementation, checked_implementation, flag, matmul_precision
from jax_deform._core.call import Accuracy
from jax_deform._layers.options import CommonOptions
from jax_deform._layers.sublayers import Sublayer


class OperatorKeywords(TypedDict):
    implementation: Implementation | None
    reproducible: bool


class Definition:
    """A layer's maths, without its parameters. Building a definition checks the layer's options."""

    projections: tuple[str, ...] = ()  # The sublayers that the values which the layer reads pass through.

    def __init__(self, options: CommonOptions, precision: lax.PrecisionLike) -> None:
        self.implementation = checked_implementation(options.implementation)
        self.reproducible = flag("reproducible", options.reproducible)
        self.precision = None if precision is None else matmul_precision(precision)

    @property
    def operator_keywords(self) -> OperatorKeywords:
        return {"implementation": self.implementation, "reproducible": self.reproducible}

    @property
    def sublayer_accuracy(self) -> Accuracy:
        """How exact the layer's plain convolutions must be."""
        return "usual"

    def sublayers(self, in_features: int) -> dict[str, Sublayer]:
        """The sublayers by name, for inputs of the given width."""
        return {}

    def predictor_names(self, in_features: int) -> list[str]:
        """The sublayers that only decide where and how strongly the layer reads."""
        return [name for name in self.sublayers(in_features) if name not in self.projections]
