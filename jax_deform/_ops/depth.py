"""Depth-aware deformable convolution for RGB-D images."""

import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, flag, real_number
from jax_deform._core.arrays import Batch, accumulation_dtype, constant, real_array, zero_unless
from jax_deform._core.call import GatherOperands
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Geometry, Padding
from jax_deform._ops.conv import conv_data, deform_conv, kernel_array
from jax_deform._ops.window import output_axes, window_operands
from jax_deform._primitives.operations import gather


def _read(batch: Batch, geometry: Geometry, options: dict[str, Any], depth: Array, shift: Array) -> Array:
    """Depth at each `shift` from its window's first tap: (*batch, Ho, Wo, G, K, 2) -> (*batch, Ho, Wo, G, K)."""
    first_tap = dataclasses.replace(geometry, kernel_shape=(1, 1), level_taps=(1,))
    # `gather` sums over taps and gives groups their own channels, so here both are batch axes.
    image = batch.reshape(depth, 1, 1, geometry.input_pixels, 1)
    operands = GatherOperands(image, jnp.moveaxis(shift, (-3, -2), (-5, -4))[..., None, None, :])
    # Beside a step in depth of thousands, the least error in a position would change the fading.
    return jnp.moveaxis(gather(first_tap, operands, accuracy="exact_positions", **options)[..., 0], (-4, -3), (-2, -1))


def _similarity(rate: Array, tap_depth: Array, centre_depth: Array, compared: Array | bool) -> Array:
    difference = tap_depth - centre_depth
    # Interpolating between equal depths may round by this much, and must give no difference.
    flat = jnp.abs(difference) < 4 * jnp.finfo(difference.dtype).eps * jnp.abs(centre_depth)
    difference = zero_unless(compared & ~flat, difference)
    # Unlike jnp.abs this has slope 0 at 0, so a flat depth map gets no gradient.
    return jnp.exp(-rate * difference * jnp.sign(difference))


def _moved_and_faded(
    batch: Batch,
    geometry: Geometry,
    gated: bool,
    options: dict[str, Any],
    depth: Array,
    rate: Array,
    offset: Array,
    mask: Array | None,
    depth_offset: Array | None,
) -> tuple[Array, Array]:
    """The offset and mask of the convolution, in the dtype of depth."""
    dtype, read = depth.dtype, partial(_read, batch, geometry, options, depth)
    dilation = np.array(geometry.dilation, np.int32, ndmin=offset.ndim)
    taps = jnp.moveaxis(jnp.indices(geometry.kernel_shape, jnp.int32), 0, -1)
    taps = (taps.reshape(*[1] * (offset.ndim - 2), geometry.taps, 2) * dilation).astype(dtype)
    centre = dilation * (np.array(geometry.kernel_shape) - 1) // 2
    inside: Any = True
    if gated:
        rows, columns = (geometry.tap_coordinates(axis)[..., :1] + int(centre.flat[axis]) for axis in range(2))
        height, width = constant(geometry.levels[0], jnp.int32)
        inside = batch.shared((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))
    similarity = partial(_similarity, rate, centre_depth=read(jnp.asarray(centre, dtype)), compared=inside)

    offset = offset.astype(dtype)
    if gated:
        offset *= 1 - similarity(read(taps))[..., None]
    if depth_offset is not None:
        offset += depth_offset[..., None, :, :]
    fading = similarity(read(taps + offset))
    return offset, fading if mask is None else mask.astype(dtype) * fading


@one_program(arrays=("x", "depth", "offset", "kernel", "bias", "mask", "depth_offset"), numbers=("alpha",))
def depth_deform_conv(
    x: ArrayLike,
    depth: ArrayLike,
    offset: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    depth_offset: ArrayLike | None = None,
    alpha: float = 1.0,
    gated: bool = False,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    kernel_dilation: IntOrInts = 1,
    feature_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """A 2-D `deform_conv` whose taps count less the further their depth is from `Dc`, the depth at the window's centre.

        offset' = depth_offset + gate * offset
        mask' = mask * exp(-alpha * |depth at (tap + offset') - Dc|)

    Args:
        x: `(*batch, H, W, C)`: the input. Zeros lie outside it.
        depth: `(*batch, H, W, 1)`: each pixel's depth, in any unit that suits `alpha`.
        offset: `(*batch, Ho, Wo, G, K, 2)`: how far each tap of each group moves, in pixels, as (dy, dx).
        kernel: `(kh, kw, C / feature_group_count, O)`: the weights, with `K = kh * kw`.
        bias: `(O,)`, added to every output pixel, or None.
        mask: `(*batch, Ho, Wo, G, K)`, multiplying each sample; None means ones.
        depth_offset: `(*batch, Ho, Wo, K, 2)`: a further move in whole pixels, shared by all groups and never gated.
            None means zero.
        alpha: How fast a tap fades with its difference in depth.
        gated: If False, `gate = 1` and depth continues past its edges, so constant depth gives `deform_conv` bit for
            bit. If True, `gate = 1 - exp(-alpha * |depth at tap - Dc|)` and depth is 0 outside, as in the published
            RGB-D DepthDeformConv; a window whose centre is outside has gate 0 and no fading.
        strides: The step from one window to the next: an int, or one per spatial axis.
        padding: "SAME", "SAME_LOWER", "VALID", an int, or per axis an int or a (low, high) pair. May be negative.
        kernel_dilation: The step from one tap to the next: an int, or one per spatial axis.
        feature_group_count: Splits the input and output channels into this many separate convolutions, as in
            `jax.lax.conv_general_dilated`.
        precision: Of the matrix product, as in `jax.lax`. "highest" keeps a GPU from using TF32, and a CPU from
            rounding samples of bfloat16 data.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, Ho, Wo, O)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import depth_deform_conv
        >>> x, kernel = jnp.ones((1, 1, 3, 1)), jnp.ones((1, 3, 1, 1))
        >>> offset = jnp.zeros((1, 1, 1, 1, 3, 2))
        >>> depth = jnp.array([1.0, 1.0, 50.0]).reshape(1, 1, 3, 1)  # The third pixel is far behind, and fades out.
        >>> depth_deform_conv(x, depth, offset, kernel, padding="VALID").item()
        2.0
    """
    gated = flag("gated", gated)
    kernel, groups = kernel_array(kernel, feature_group_count, ranks=(2,))
    batch, x, kernel, bias = conv_data(x, kernel, bias, groups)
    height, width, channels = batch.example_shape
    boundary = "zeros" if gated else "edge"  # Of depth.
    geometry = Geometry.window((height, width), kernel.shape[:2], strides, padding, kernel_dilation, boundary)
    depth = batch.operand("depth", depth, {"H": height, "W": width, "1": 1})
    offset, mask = window_operands(batch, geometry, channels, offset, mask)
    depth_offset = None if depth_offset is None else real_array("depth_offset", depth_offset)
    dtype = accumulation_dtype(*(a for a in (x, depth, offset, mask, depth_offset) if a is not None))
    rate = jnp.asarray(real_number("alpha", alpha)).astype(dtype)
    options: dict[str, Any] = {"implementation": implementation, "reproducible": reproducible}
    if depth_offset is not None:
        axes = output_axes(geometry) | {"K": geometry.taps, "2": 2}
        depth_offset = batch.operand("depth_offset", depth_offset.astype(dtype), axes, shared=2)
    offset, mask = _moved_and_faded(
        batch, geometry, gated, options, depth.astype(dtype), rate, offset, mask, depth_offset
    )
    return deform_conv(
        x,
        offset,
        kernel,
        bias,
        mask=mask,
        strides=strides,
        padding=padding,
        kernel_dilation=kernel_dilation,
        feature_group_count=groups,
        precision=precision,
        **options,
    )
