"""EquiConv (arXiv 1903.08094): convolution on the sphere, for equirectangular panoramas."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, is_static, spatial_shape
from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import check_column
from jax_deform._ops.conv import conv_data, deform_conv, kernel_array


def _offsets(input_shape: Sequence[int], kernel_size: IntOrInts, strides: IntOrInts) -> np.ndarray:
    """The offsets in float64. Each tap is a point on the plane tangent to the sphere at its window's centre."""
    geometry = Geometry.window(spatial_shape("input_shape", input_shape, 2, symbolic=True), kernel_size, strides)
    if not is_static(geometry.input_pixels):
        raise TypeError(f"a panorama's height and width must be static, got {geometry.levels[0]}")
    (height, width), (kernel_height, kernel_width) = geometry.levels[0], geometry.kernel_shape
    if 2 * kernel_width >= width:
        raise ValueError(
            f"the kernel's width, {kernel_width}, must be less than half the panorama's width, {width}, or it would"
            " span a hemisphere"
        )
    i, j = np.indices(geometry.kernel_shape).reshape(2, 1, -1)
    across, down = j - (kernel_width - 1) / 2, i - (kernel_height - 1) / 2
    focal = kernel_width / 2 / np.tan(np.pi * kernel_width / width)
    tops = np.arange(geometry.output_shape[0])[:, None] * geometry.strides[0] - geometry.pad_low[0]
    row = tops + (kernel_height - 1) / 2
    tilt = np.pi * (row - height / 2) / height
    sine = (down * np.cos(tilt) + focal * np.sin(tilt)) / np.sqrt(across**2 + down**2 + focal**2)
    dy = height / 2 + height / np.pi * np.arcsin(np.clip(sine, -1, 1)) - (row + down)
    dx = width / (2 * np.pi) * np.arctan2(across, focal * np.cos(tilt) - down * np.sin(tilt)) - across
    return np.stack([dy, dx], axis=-1)[:, None, None]


def equi_offsets(input_shape: Sequence[int], kernel_size: IntOrInts, *, strides: IntOrInts = 1) -> Array:
    """The fixed offsets of `equi_conv`, which depend only on the row.

    Args:
        input_shape: The panorama's static `(H, W)`.
        kernel_size: An int or `(kh, kw)`, with `kw < W / 2`. `K` is `kh * kw`.
        strides: The step from one window to the next: an int, or one per spatial axis.

    Returns:
        `(Ho, 1, 1, K, 2)` as (dy, dx), for a "SAME" `deform_conv` with `boundary=("edge", "wrap")`.

    Examples:
        >>> from jax_deform import equi_offsets
        >>> offset = equi_offsets((8, 16), 3)
        >>> offset.shape
        (8, 1, 1, 9, 2)
        >>> bool(abs(offset[1]).max() > abs(offset[4]).max())  # Taps spread out towards the poles.
        True
    """
    return jnp.asarray(_offsets(input_shape, kernel_size, strides))


@one_program(arrays=("x", "kernel", "bias"))
def equi_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: IntOrInts = 1,
    feature_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """A "SAME" convolution whose window keeps its shape on the sphere, and wraps across the panorama's seam.

    Args:
        x: `(*batch, H, W, C)`: an equirectangular panorama, of a static height and width.
        kernel: `(kh, kw, C / feature_group_count, O)`: the weights, with `kw < W / 2`.
        bias: `(O,)`, added to every output pixel, or None.
        strides: The step from one window to the next: an int, or one per spatial axis.
        feature_group_count: Splits the input and output channels into this many separate convolutions, as in
            `jax.lax.conv_general_dilated`.
        precision: Of the matrix product, as in `jax.lax`. "highest" keeps a GPU from using TF32, and a CPU from
            rounding samples of bfloat16 data.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, ceil(H / stride), ceil(W / stride), O)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import equi_conv
        >>> panorama = jnp.ones((1, 4, 8, 1))
        >>> y = equi_conv(panorama, jnp.ones((3, 3, 1, 2)))
        >>> y.shape
        (1, 4, 8, 2)
        >>> round(y.min().item(), 3)  # A sphere has no border, so all nine taps always count.
        9.0
    """
    kernel, groups = kernel_array(kernel, feature_group_count, ranks=(2,))
    batch, x, kernel, bias = conv_data(x, kernel, bias, groups)
    # Refuse a huge kernel before its table of offsets is allocated.
    check_column(math.prod(kernel.shape[:2]), max(x.shape[-1], kernel.shape[-1]))
    offset = _offsets(batch.example_shape[:2], kernel.shape[:2], strides)
    return deform_conv(
        x,
        batch.shared(jnp.asarray(offset, accumulation_dtype(x))),
        kernel,
        bias,
        strides=strides,
        feature_group_count=groups,
        boundary=("edge", "wrap"),
        precision=precision,
        implementation=implementation,
        reproducible=reproducible,
    )
