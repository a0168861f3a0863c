"""The operators in the layouts of torchvision, DCNv3 and DCNv4."""

import math
from typing import TypedDict

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, Ints, per_axis
from jax_deform._core.arrays import Batch, channel_advice, check_divides, real_array
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Geometry
from jax_deform._layers.dcn_window import DCNWindow
from jax_deform._ops.conv import deform_conv
from jax_deform._ops.window import output_axes


class _Window(TypedDict):
    strides: Ints
    padding: Ints
    kernel_dilation: Ints


def _window(
    image_shape: Ints, kernel_size: Ints, stride: IntOrInts, padding: IntOrInts, dilation: IntOrInts
) -> tuple[_Window, dict[str, int | None]]:
    """The operators' keywords for PyTorch's window, and the output's spatial axes."""
    keywords: _Window = {
        "strides": per_axis("stride", stride, 2),
        "padding": per_axis("padding", padding, 2, minimum=0),
        "kernel_dilation": per_axis("dilation", dilation, 2),
    }
    return keywords, output_axes(Geometry.window(image_shape, kernel_size, **keywords))


@one_program(arrays=("input", "offset", "weight", "bias", "mask"))
def deform_conv2d(
    input: ArrayLike,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: IntOrInts = 1,
    padding: IntOrInts = 0,
    dilation: IntOrInts = 1,
    mask: ArrayLike | None = None,
    *,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """`torchvision.ops.deform_conv2d`. Both numbers of groups come from the shapes, and products are in full precision.

    Args:
        input: `(N, C, H, W)`. `N` may be any number of batch axes.
        offset: `(N, G * K * 2, Ho, Wo)`, whose channels unpack as (G, K, [dy, dx]).
        weight: `(O, C / groups, kh, kw)`, with `K = kh * kw`.
        bias: `(O,)`, added to every output pixel, or None.
        stride: The step from one window to the next: an int, or one for each of height and width.
        padding: The zeros on each side: an int, or one for each of height and width.
        dilation: The step from one tap to the next: an int, or one for each of height and width.
        mask: `(N, G * K, Ho, Wo)`, multiplying each sample as it is. None means ones.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether the kernels' CUDA gradients must have the same bits on every run. On the CPU they always
            do.

    Returns:
        `(N, O, Ho, Wo)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import compat
        >>> image, weight = jnp.arange(9.0).reshape(1, 1, 3, 3), jnp.ones((1, 1, 3, 3))
        >>> offset = jnp.tile(jnp.array([0.0, 1.0]), 9).reshape(1, 18, 1, 1)  # Every tap moves one pixel right.
        >>> compat.deform_conv2d(image, offset, weight).item()
        27.0
    """
    batch, weight = Batch("input", input, ["C", "H", "W"]), real_array("weight", weight)
    channels = batch.example_shape[0]
    if (
        weight.ndim != 4
        or 0 in weight.shape
        or channels % weight.shape[1]
        or weight.shape[0] % (channels // weight.shape[1])
    ):
        raise ValueError(
            f"weight must have shape (O, C / groups, kh, kw), where groups divides O and the C = {channels} channels"
            f" of input, got {weight.shape}"
            + (channel_advice("input", axes_after=2) if weight.shape[1:2] == (1,) else "")
        )
    taps = math.prod(weight.shape[2:])
    window, output = _window(batch.example_shape[1:], weight.shape[2:], stride, padding, dilation)
    offset = batch.operand("offset", offset, {"G * K * 2": None} | output)
    check_divides(f"K * 2, for weight of shape {weight.shape},", 2 * taps, offset.shape[-3], "the channels of offset")
    groups = offset.shape[-3] // (2 * taps)
    if mask is not None:
        mask = _unpack_channels(batch.operand("mask", mask, {"G * K": groups * taps} | output), groups, taps)
    y = deform_conv(
        jnp.moveaxis(batch.array, -3, -1),
        _unpack_channels(offset, groups, taps, 2),
        weight.transpose(2, 3, 1, 0),
        bias,
        mask=mask,
        feature_group_count=channels // weight.shape[1],
        precision=lax.Precision.HIGHEST,
        implementation=implementation,
        reproducible=reproducible,
        **window,
    )
    return jnp.moveaxis(y, -1, -3)


def _unpack_channels(array: Array, *shape: int) -> Array:
    """(*batch, channels, H, W) to (*batch, H, W, *shape)."""
    array = jnp.moveaxis(array, -3, -1)
    return array.reshape(*array.shape[:-1], *shape)


@one_program(arrays=("input", "offset", "mask"), numbers=("offset_scale",))
def dcnv3(
    input: ArrayLike,
    offset: ArrayLike,
    mask: ArrayLike,
    kernel_size: IntOrInts,
    stride: IntOrInts = 1,
    padding: IntOrInts = 0,
    dilation: IntOrInts = 1,
    *,
    groups: int,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """The DCNv3 operator. Its `P` points run down the window and then across, and offsets are (dx, dy).

    Args:
        input: `(N, H, W, G * D)`. `N` may be any number of batch axes.
        offset: `(N, Ho, Wo, G * P * 2)`: how far each point moves, in pixels.
        mask: `(N, Ho, Wo, G * P)`: each point's weight, after any softmax.
        kernel_size: The grid of points: an int or `(kh, kw)`.
        stride: The step from one window to the next: an int, or one for each of height and width.
        padding: The zeros on each side: an int, or one for each of height and width.
        dilation: The step from one tap to the next: an int, or one for each of height and width.
        groups: `G`, the number of channel groups with points of their own.
        offset_scale: Scales the offsets, and the grid about its centre.
        remove_center: Whether the grid's middle point is left out, so that `P = kh * kw - 1`.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether the kernels' CUDA gradients must have the same bits on every run. On the CPU they always
            do.

    Returns:
        `(N, Ho, Wo, G * D)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import compat
        >>> image = jnp.arange(9.0).reshape(1, 3, 3, 1)
        >>> offset = jnp.tile(jnp.array([1.0, 0.0]), 9).reshape(1, 1, 1, 18)  # Every point moves one pixel right.
        >>> compat.dcnv3(image, offset, jnp.ones((1, 1, 1, 9)), kernel_size=3, groups=1).item()
        27.0
    """
    points, batch = DCNWindow(kernel_size, groups, offset_scale, remove_center), Batch("input", input, ["H", "W", "C"])
    window, output = _window(batch.example_shape[:2], points.kernel_size, stride, padding, dilation)
    offset = batch.operand("offset", offset, output | {"G * P * 2": points.groups * points.num_points * 2})
    mask = batch.operand("mask", mask, output | {"G * P": points.groups * points.num_points})
    return points.aggregate(
        batch.array,
        points.by_group(offset),
        points.by_group(mask),
        **window,
        implementation=implementation,
        reproducible=reproducible,
    )


@one_program(arrays=("input", "offset_mask"), numbers=("offset_scale",))
def dcnv4(
    input: ArrayLike,
    offset_mask: ArrayLike,
    kernel_size: IntOrInts,
    stride: IntOrInts = 1,
    padding: IntOrInts = 0,
    dilation: IntOrInts = 1,
    *,
    groups: int,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """The DCNv4 operator: `dcnv3` with offsets and weights in one array.

    Args:
        input: `(N, H, W, G * D)`. `N` may be any number of batch axes.
        offset_mask: `(N, Ho, Wo, G * P * 3)`, whose last axis may be padded at its end to a multiple of 8. For each
            group it holds `2 * P` offsets and then `P` weights.
        kernel_size: The grid of points: an int or `(kh, kw)`.
        stride: The step from one window to the next: an int, or one for each of height and width.
        padding: The zeros on each side: an int, or one for each of height and width.
        dilation: The step from one tap to the next: an int, or one for each of height and width.
        groups: `G`, the number of channel groups with points of their own.
        offset_scale: Scales the offsets, and the grid about its centre.
        remove_center: Whether the grid's middle point is left out, so that `P = kh * kw - 1`.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether the kernels' CUDA gradients must have the same bits on every run. On the CPU they always
            do.

    Returns:
        `(N, Ho, Wo, G * D)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import compat
        >>> image = jnp.arange(9.0).reshape(1, 3, 3, 1)
        >>> offset_mask = jnp.array([0.0] * 18 + [1.0] * 9).reshape(1, 1, 1, 27)  # Nine unmoved points of weight 1.
        >>> compat.dcnv4(image, offset_mask, kernel_size=3, groups=1).item()
        36.0
    """
    points, batch = DCNWindow(kernel_size, groups, offset_scale, remove_center), Batch("input", input, ["H", "W", "C"])
    window, output = _window(batch.example_shape[:2], points.kernel_size, stride, padding, dilation)
    offset_mask = real_array("offset_mask", offset_mask)
    unpadded = offset_mask.shape[-1:] == (points.unpadded_features,)
    width = points.unpadded_features if unpadded else points.packed_features
    packed = batch.operand("offset_mask", offset_mask, output | {"G * P * 3, or that padded to 8": width})
    return points.aggregate(
        batch.array, *points.unpack(packed), **window, implementation=implementation, reproducible=reproducible
    )
