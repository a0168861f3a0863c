"""What every layer's definition shares."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import jax

from jax_deform._core.arguments import choice, flag, matmul_precision
from jax_deform._core.arrays import accumulation_dtype, promoted, real_array, spatial_axes
from jax_deform._layers.sublayers import Sublayer


@dataclass(kw_only=True)
class Definition:
    """A layer without its parameters. Building one checks its options and brings them to a hashable form."""

    implementation: str | None = None
    reproducible: bool = False
    precision: Any = None

    def __post_init__(self) -> None:
        if self.implementation is not None:
            self.implementation = choice("implementation", self.implementation, ("native", "xla"))
        self.reproducible = flag("reproducible", self.reproducible)
        if self.precision is not None:
            self.precision = matmul_precision(self.precision)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Builds the definition from those `options` that it knows, such as a module's attributes."""
        return cls(**{field.name: options[field.name] for field in fields(cls) if field.name in options})

    @property
    def operator_keywords(self) -> dict[str, Any]:
        return {"implementation": self.implementation, "reproducible": self.reproducible}

    def sublayers(self, in_features: int) -> dict[str, Sublayer]:
        """The sublayers by name, for inputs of the given width."""
        return {}


def as_float(name: str, value: Any) -> jax.Array:
    return promoted(real_array(name, value))[0]


def as_features(name: str, array: Any, axes: tuple[str, ...], width: int | None = None) -> jax.Array:
    """`array`, checked to have the shape (*batch, *axes), whose last axis has the size `width` if that is given."""
    array = real_array(name, array)
    if array.ndim < len(axes):
        raise ValueError(f"{name} must have shape (*batch, {', '.join(axes)}), got {array.shape}")
    if width is not None and array.shape[-1] != width:
        raise ValueError(
            f"{name} must end in the {width} channels that the layer was built for, got shape {array.shape}"
        )
    return array


def as_image(name: str, array: Any, rank: int, width: int | None = None) -> jax.Array:
    """`as_features` for a channels-last array with `rank` spatial axes."""
    return as_features(name, array, (*spatial_axes(rank), "C"), width)


def widen(array: jax.Array) -> jax.Array:
    """`array` in at least float32, in which coordinates and softmaxes are computed."""
    return array.astype(accumulation_dtype(array))
