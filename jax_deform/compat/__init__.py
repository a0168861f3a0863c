"""Operators with other libraries' signatures, and loaders for PyTorch's weights. It imports no torch."""

from jax_deform.compat._affine_grid import affine_grid
from jax_deform.compat._grid_sample import grid_sample
from jax_deform.compat._map_coordinates import map_coordinates
from jax_deform.compat._operators import dcnv3, dcnv4, deform_conv2d
from jax_deform.compat._roi_align import roi_align
from jax_deform.compat._state import convert_torch_state, load_torch_state

__all__ = [
    "affine_grid",
    "convert_torch_state",
    "dcnv3",
    "dcnv4",
    "deform_conv2d",
    "grid_sample",
    "load_torch_state",
    "map_coordinates",
    "roi_align",
]


def __dir__() -> list[str]:
    return __all__
