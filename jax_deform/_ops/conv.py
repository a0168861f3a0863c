"""Deformable convolution and its transpose."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, integer, spatial_shape
from jax_deform._core.arrays import (
    Batch,
    accumulation_dtype,
    bias_array,
    channel_advice,
    check_divides,
    parameter,
    promoted,
    spatial_axes,
)
from jax_deform._core.call import ConvOperands, PlainConvOperands
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Boundary, Geometry, Padding
from jax_deform._ops.window import expose_lost_taps, window_accuracy, window_operands
from jax_deform._primitives.operations import conv, conv_transpose, plain_conv


def kernel_array(value: Any, feature_group_count: Any, ranks: tuple[int, ...] = (1, 2, 3)) -> tuple[Array, int]:
    """The checked kernel and number of feature groups."""
    kernel = parameter("kernel", value)
    if kernel.ndim - 2 not in ranks or 0 in kernel.shape:
        raise ValueError(
            f"kernel must have {' or '.join(map(str, ranks))} spatial axes and then two channel axes, none of them"
            f" empty, got shape {kernel.shape}"
        )
    groups = integer("feature_group_count", feature_group_count)
    check_divides("feature_group_count", groups, kernel.shape[-1], f"the last axis of kernel of shape {kernel.shape}")
    return kernel, groups


def image_batch(x: Any, kernel: Array, channels: int) -> Batch:
    """The checked input of a convolution whose kernel reads `channels` channels."""
    axes = [*spatial_axes(kernel.ndim - 2), "C"]
    batch = Batch("x", x, axes)
    if batch.example_shape[-1] != channels:
        raise ValueError(
            f"x must have shape (*batch, {', '.join(axes)}), channels last, with C = {channels} to match kernel of"
            f" shape {kernel.shape} and feature_group_count, got {batch.array.shape}"
            + (channel_advice("x") if channels == 1 else "")
        )
    return batch


def conv_data(x: Any, kernel: Array, bias: Any, feature_groups: int) -> tuple[Batch, Array, Array, Array | None]:
    """The batch, and the checked x, kernel and bias of a convolution in the dtype of its result."""
    batch = image_batch(x, kernel, kernel.shape[-2] * feature_groups)
    x, kernel, bias = promoted(batch.array, kernel, bias_array(bias, kernel.shape[-1]))
    return batch, x, kernel, bias


def _flat_kernel(batch: Batch, kernel: Array) -> Array:
    return batch.shared(kernel.reshape(math.prod(kernel.shape[:-2]), *kernel.shape[-2:]))


@one_program(arrays=("x", "offset", "kernel", "bias", "mask"))
def deform_conv(
    x: ArrayLike,
    offset: ArrayLike | None,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    kernel_dilation: IntOrInts = 1,
    feature_group_count: int = 1,
    boundary: Boundary = "zeros",
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """Deformable convolution in 1, 2 or 3 dimensions. With zero offsets, or none, it is the plain convolution.

    Tap `k` of output pixel `q` reads `x` at `q * strides - pad_low + k * kernel_dilation + offset[q, g, k]`, by
    multilinear interpolation. `K` taps are in row-major order, and channel `c` is in offset group `c // (C / G)`.

    Args:
        x: `(*batch, *in, C)`: the input, with `n` spatial axes and `C` channels.
        offset: `(*batch, *out, G, K, n)`: how far each tap of each group moves, in pixels and array-axis order, so (dy,
            dx) in 2-D. `G` divides `C`. Batch and `out` axes may be 1. None gives the plain convolution, which is
            faster than zero offsets, and takes no `mask`.
        kernel: `(*k, C / feature_group_count, O)`: the weights. Its rank gives `n`, and `K` is the product of `k`.
        bias: `(O,)`, added to every output pixel, or None.
        mask: `(*batch, *out, G, K)`, multiplying each sample as it is; None means ones. Batch and `out` axes may be 1.
        strides: An int, or one per axis.
        padding: "SAME", "SAME_LOWER", "VALID", an int, or per axis an int or a (low, high) pair. May be negative.
        kernel_dilation: An int, or one per axis.
        feature_group_count: Splits the input and output channels into this many separate convolutions, as in
            `jax.lax.conv_general_dilated`. It is independent of `G`.
        boundary: What lies outside `x`: "zeros", or as in `numpy.pad` "edge", "wrap", "reflect" or "symmetric". One
            string, or one per axis.
        precision: Of the matrix product, as in `jax.lax`. "highest" keeps a GPU from using TF32, and a CPU from
            rounding samples of bfloat16 data.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, *out, O)`, in the promoted dtype of `x`, `kernel` and `bias`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import deform_conv
        >>> x = jnp.arange(9.0).reshape(1, 3, 3, 1)
        >>> kernel = jnp.ones((3, 3, 1, 1))  # It sums its window.
        >>> offset = jnp.zeros((1, 1, 1, 1, 9, 2))  # (batch, Ho, Wo, G, K, [dy, dx])
        >>> deform_conv(x, offset, kernel, padding="VALID").item()
        36.0
        >>> one_right = offset + jnp.array([0.0, 1.0])  # Three taps now read zeros outside the image.
        >>> deform_conv(x, one_right, kernel, padding="VALID").item()
        27.0
        >>> deform_conv(x, None, kernel, padding="VALID").item()  # The plain convolution.
        36.0
    """
    window = strides, padding, kernel_dilation, boundary
    options = {"precision": precision, "implementation": implementation, "reproducible": reproducible}
    return convolve(x, offset, kernel, bias, mask, window, feature_group_count, **options)


def convolve(
    x: Any, offset: Any, kernel: Any, bias: Any, mask: Any, window: tuple, feature_group_count: Any, **options: Any
) -> Array:
    """`deform_conv` with any `options` of the operation. `window` has the last arguments of `Geometry.window`."""
    kernel, groups = kernel_array(kernel, feature_group_count)
    batch, x, kernel, bias = conv_data(x, kernel, bias, groups)
    channels = x.shape[-1]
    geometry = Geometry.window(batch.example_shape[:-1], kernel.shape[:-2], *window)
    x, bias = batch.reshape(x, geometry.input_pixels, channels), None if bias is None else batch.shared(bias)
    kernel, options = _flat_kernel(batch, kernel), {"accuracy": window_accuracy(geometry)} | options
    if offset is not None:
        offset, mask = window_operands(batch, geometry, channels, offset, mask)
        return conv(geometry, ConvOperands(x, offset, mask, kernel, bias), feature_groups=groups, **options)
    if mask is not None:
        raise ValueError(
            f"mask must be None when offset is None, got shape {mask.shape}. To scale taps that do not move, pass"
            f" offset=jnp.zeros((*mask.shape, {geometry.rank}))"
        )
    return plain_conv(geometry, PlainConvOperands(x, kernel, bias), feature_groups=groups, **options)


@one_program(arrays=("x", "offset", "kernel", "bias", "mask"))
def deform_conv_transpose(
    x: ArrayLike,
    offset: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    output_shape: IntOrInts,
    mask: ArrayLike | None = None,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    kernel_dilation: IntOrInts = 1,
    feature_group_count: int = 1,
    boundary: Boundary = "zeros",
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """The adjoint, in its input, of `deform_conv` on an input of spatial shape `output_shape`, plus `bias`.

    Each pixel of `x` is spread over the places that the same pixel of `deform_conv`'s result would have read.
    A tap whose offset is NaN or infinite writes NaN to the pixel nearest its undisplaced position.

    Args:
        x: `(*batch, *in, C)`, where `in` is the output shape of that `deform_conv`.
        offset: `(*batch, *in, G, K, n)`: how far each tap's write moves, in pixels of the result and array-axis order.
            `G` divides `O`. Batch and `in` axes may be 1.
        kernel: `(*k, O / feature_group_count, C)`: the kernel of that `deform_conv`, so the result's channels come
            first.
        bias: `(O,)`, added to every output pixel, or None.
        output_shape: The `n` spatial sizes of the result.
        mask: `(*batch, *in, G, K)`, multiplying what each tap writes; None means ones. Batch and `in` axes may be 1.
        strides: The step in the result between neighbouring pixels of `x`: an int, or one per spatial axis.
        padding: That of the `deform_conv`, so it crops the result: "SAME", "SAME_LOWER", "VALID", an int, or per axis
            an int or a (low, high) pair. May be negative.
        kernel_dilation: The step from one tap to the next: an int, or one per spatial axis.
        feature_group_count: Splits the input and output channels into this many separate convolutions, as in
            `jax.lax.conv_general_dilated`.
        boundary: Where a write outside the result goes. "zeros" drops it; "edge", "wrap", "reflect" and "symmetric"
            send it to the pixel that `deform_conv` would read. One string, or one per axis.
        precision: Of the matrix product, as in `jax.lax`. "highest" keeps a GPU from using TF32, and a CPU from
            rounding samples of bfloat16 data.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether the result and gradients on CUDA must have the same bits on every run. The CPU kernels'
            always do.

    Returns:
        `(*batch, *output_shape, O)`, in the promoted dtype of `x`, `kernel` and `bias`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import deform_conv_transpose
        >>> x = jnp.array([[2.0], [4.0]])  # Two pixels in 1-D, which a stride of 2 writes at 0 and 2.
        >>> offset = jnp.array([0.0, 0.5]).reshape(2, 1, 1, 1)  # The second moves on to 2.5.
        >>> deform_conv_transpose(x, offset, jnp.ones((1, 1, 1)), output_shape=4, strides=2).tolist()
        [[2.0], [0.0], [2.0], [2.0]]
    """
    kernel, groups = kernel_array(kernel, feature_group_count)
    features = kernel.shape[-2] * groups
    batch = image_batch(x, kernel, kernel.shape[-1])
    x, kernel, bias = promoted(batch.array, kernel, bias_array(bias, features))
    output_shape = spatial_shape("output_shape", output_shape, kernel.ndim - 2, symbolic=True)
    geometry = Geometry.window(output_shape, kernel.shape[:-2], strides, padding, kernel_dilation, boundary)
    if geometry.output_shape != batch.example_shape[:-1]:
        raise ValueError(
            f"output_shape {output_shape} does not fit x of shape {x.shape}: with this kernel, strides, padding and"
            f" kernel_dilation, x must have the spatial shape {geometry.output_shape}"
        )
    offset, mask = expose_lost_taps(geometry, *window_operands(batch, geometry, features, offset, mask))
    y = conv_transpose(
        geometry,
        ConvOperands(x, offset, mask, _flat_kernel(batch, kernel)),
        feature_groups=groups,
        precision=precision,
        implementation=implementation,
        reproducible=reproducible,
    )
    y = batch.reshape(y, *output_shape, features)
    if bias is None:
        return y
    wide = accumulation_dtype(y)  # So that the bias gradient is not summed in half precision.
    return (y.astype(wide) + jnp.expand_dims(bias.astype(wide), range(y.ndim - 1))).astype(y.dtype)
