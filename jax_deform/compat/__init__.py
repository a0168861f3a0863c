"""A way over from PyTorch: operators in other projects' layouts, and loaders for their weights. It imports no torch."""

from jax_deform.compat._grid_sample import grid_sample
from jax_deform.compat._operators import dcnv3, dcnv4, deform_conv2d
from jax_deform.compat._roi_align import roi_align
from jax_deform.compat._state import convert_torch_state, load_torch_state

__all__ = ["convert_torch_state", "dcnv3", "dcnv4", "deform_conv2d", "grid_sample", "load_torch_state", "roi_align"]


def __dir__() -> list[str]:
    return __all__
