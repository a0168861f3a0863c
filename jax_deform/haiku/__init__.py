"""Deformable layers for Haiku."""

# ruff: noqa: E402 (the framework is looked for first)
from jax_deform._layers.extras import require_framework as _require_framework

_require_framework("haiku", extra="haiku")

from jax_deform._layers.argument_texts import HAIKU_CONSTRUCTORS as _HAIKU_CONSTRUCTORS
from jax_deform._layers.docstrings import complete_docstrings as _complete_docstrings
from jax_deform.haiku._blocks import DCNv3, DCNv4, DeformPSRoIPool, DeformRoIAlign, MultiScaleDeformAttention
from jax_deform.haiku._convolutions import (
    DeformConv1D,
    DeformConv2D,
    DeformConv3D,
    DeformConvTranspose1D,
    DeformConvTranspose2D,
    DeformConvTranspose3D,
    DepthDeformConv2D,
    EquiConv2D,
)

__all__ = [
    "DCNv3",
    "DCNv4",
    "DeformConv1D",
    "DeformConv2D",
    "DeformConv3D",
    "DeformConvTranspose1D",
    "DeformConvTranspose2D",
    "DeformConvTranspose3D",
    "DeformPSRoIPool",
    "DeformRoIAlign",
    "DepthDeformConv2D",
    "EquiConv2D",
    "MultiScaleDeformAttention",
]
_complete_docstrings([globals()[name] for name in __all__], _HAIKU_CONSTRUCTORS)


def __dir__() -> list[str]:
    return __all__
