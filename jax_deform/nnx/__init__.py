"""Deformable layers for Flax NNX."""

# ruff: noqa: E402 (the framework is looked for first)
from jax_deform._layers.extras import require_framework as _require_framework

_require_framework("flax.nnx", extra="flax")

from jax_deform._layers.docstrings import complete_docstrings as _complete_docstrings
from jax_deform.nnx._blocks import DCNv3, DCNv4, DeformPSRoIPool, DeformRoIAlign, MultiScaleDeformAttention
from jax_deform.nnx._convolutions import (
    DeformConv1D,
    DeformConv2D,
    DeformConv3D,
    DeformConvTranspose1D,
    DeformConvTranspose2D,
    DeformConvTranspose3D,
    DepthDeformConv2D,
    EquiConv2D,
)
from jax_deform.nnx._fine_tuning import make_deformable, predictor_filter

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
    "make_deformable",
    "predictor_filter",
]
_complete_docstrings(globals()[name] for name in __all__ if isinstance(globals()[name], type))


def __dir__() -> list[str]:
    return __all__
