"""The offsets and masks of a moving window, shared by the convolutions and aggregation."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, spatial_shape
from jax_deform._core.arrays import (
    Batch,
    accumulation_dtype,
    check_divides,
    constant,
    promoted,
    real_array,
    spatial_axes,
)
from jax_deform._core.call import Accuracy
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Geometry, Padding
from jax_deform._core.interpolation import repeats
from jax_deform._core.nans import nan_unless
from jax_deform._ops.integer_coordinates import safe_to_round


def coordinate_count(name: str, array: Array) -> int:
    """The number of spatial axes, which is the length of the array's last axis."""
    if array.ndim == 0 or array.shape[-1] not in (1, 2, 3):
        raise ValueError(
            f"{name} must end in an axis of 1, 2 or 3 coordinates, one per spatial axis, got shape {array.shape}"
        )
    return array.shape[-1]


def output_axes(geometry: Geometry) -> dict[str, int | None]:
    return dict(zip(spatial_axes(geometry.rank, "o"), geometry.output_shape, strict=True))


def window_operands(
    batch: Batch, geometry: Geometry, channels: int, offset: Any, mask: Any, mask_name: str = "mask"
) -> tuple[Array, Array | None]:
    """The checked offset and mask, for an image of `channels` channels."""
    axes = output_axes(geometry)
    offset = safe_to_round("offset", real_array("offset", offset), geometry)
    offset = batch.operand("offset", offset, axes | {"G": None, "K": geometry.taps, "n": geometry.rank}, len(axes))
    groups = offset.shape[-3]
    check_divides(f"G, the number of groups in offset of shape {offset.shape},", groups, channels, "the channels")
    if mask is not None:
        mask = batch.operand(mask_name, mask, axes | {"G": groups, "K": geometry.taps}, len(axes))
    return offset, mask


def window_accuracy(geometry: Geometry) -> Accuracy:
    """Users ask for a causal window by padding it so that it ends at its own pixel. It must not read the next one."""
    axes = zip(geometry.pad_low, geometry.spans, geometry.boundary, strict=True)
    causal = any(pad + 1 == span and not repeats(boundary) for pad, span, boundary in axes)
    return "exact_positions" if causal else "usual"


def tap_positions(geometry: Geometry, offset: Array) -> Array:
    """Each tap's undisplaced position plus `offset`, as (*batch, *out, G, K, n)."""
    positions = []
    for axis in range(geometry.rank):
        base = geometry.tap_coordinates(axis).astype(offset.dtype)
        positions.append(jnp.expand_dims(base, range(offset.ndim - 1 - base.ndim)) + offset[..., axis])
    return jnp.stack(jnp.broadcast_arrays(*positions), axis=-1)


def expose_lost_taps(geometry: Geometry, offset: Array, mask: Array | None) -> tuple[Array, Array]:
    """A tap with a non-finite offset lands nowhere, so a scatter would silently drop it. Give it a NaN mask instead."""
    finite = jnp.isfinite(offset).all(-1)
    scale = nan_unless(finite, jnp.ones((), jnp.float32))
    if mask is not None:
        wide = accumulation_dtype(mask)
        scale = mask.astype(wide) * scale.astype(wide)
    undisplaced = tap_positions(geometry, jnp.zeros((1,) * (offset.ndim - 1) + (geometry.rank,), jnp.int32))
    last = constant(geometry.levels[0], jnp.int32, offset.ndim) - 1
    to_nearest_pixel = jnp.clip(undisplaced, 0, last) - undisplaced
    return jnp.where(finite[..., None], offset, to_nearest_pixel.astype(offset.dtype)), scale


@one_program(arrays=("offset",))
def sampling_positions(
    offset: ArrayLike,
    kernel_size: IntOrInts,
    input_shape: IntOrInts,
    *,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    kernel_dilation: IntOrInts = 1,
) -> Array:
    """Where each tap of a deformable convolution lands, in input pixels.

    Args:
        offset: `(*batch, *out, G, K, n)`, as `deform_conv` takes it.
        kernel_size: The window's size: an int, or one per spatial axis. Its taps number `K`.
        input_shape: The `n` spatial sizes of the convolution's input.
        strides: The step from one window to the next: an int, or one per spatial axis.
        padding: "SAME", "SAME_LOWER", "VALID", an int, or per axis an int or a (low, high) pair. May be negative.
        kernel_dilation: The step from one tap to the next: an int, or one per spatial axis.

    Returns:
        `(*batch, *out, G, K, n)` in array-axis order, in float32 or wider. Axes of `out` that are 1 in `offset`
        are expanded.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import sampling_positions
        >>> offset = jnp.full((4, 1, 3, 1), 0.25)  # Four windows of three taps, in 1-D.
        >>> sampling_positions(offset, kernel_size=3, input_shape=4)[0].ravel().tolist()  # The first window.
        [-0.75, 0.25, 1.25]
    """
    (offset,) = promoted(real_array("offset", offset))
    rank = coordinate_count("offset", offset)
    input_shape = spatial_shape("input_shape", input_shape, rank, symbolic=True)
    geometry = Geometry.window(input_shape, kernel_size, strides, padding, kernel_dilation)
    axes = output_axes(geometry) | {"G": None, "K": geometry.taps, "n": rank}
    offset = Batch("offset", offset, list(axes), allow_empty=True).operand("offset", offset, axes, rank)
    return tap_positions(geometry, offset.astype(accumulation_dtype(offset)))
