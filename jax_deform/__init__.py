"""Deformable convolution and its relatives for JAX, on native CPU and CUDA kernels.

The layers are in `jax_deform.nnx`, `jax_deform.linen` and `jax_deform.haiku`, which import their frameworks.
"""

# In a clone, this folder hides the installed package. This finds the compiled modules that were installed with it.
__path__ = __import__("pkgutil").extend_path(__path__, __name__)

from jax_deform._ops.attention import multi_scale_deform_attention
from jax_deform._ops.conv import deform_conv, deform_conv_transpose
from jax_deform._ops.correlation import deform_correlate
from jax_deform._ops.depth import depth_deform_conv
from jax_deform._ops.panorama import equi_conv, equi_offsets
from jax_deform._ops.points import sample_points, splat_points
from jax_deform._ops.psroi_pool import deform_psroi_pool
from jax_deform._ops.resample import resample, splat, warp
from jax_deform._ops.roi_align import deform_roi_align
from jax_deform._ops.sampling import deform_aggregate, deform_sample
from jax_deform._ops.splines import spline_coefficients
from jax_deform._ops.window import sampling_positions

__all__ = [
    "deform_aggregate",
    "deform_conv",
    "deform_conv_transpose",
    "deform_correlate",
    "deform_psroi_pool",
    "deform_roi_align",
    "deform_sample",
    "depth_deform_conv",
    "equi_conv",
    "equi_offsets",
    "multi_scale_deform_attention",
    "resample",
    "sample_points",
    "sampling_positions",
    "splat",
    "splat_points",
    "spline_coefficients",
    "warp",
]
