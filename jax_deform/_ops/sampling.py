"""Weighted sums of samples: at free positions, and in a moving window."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts
from jax_deform._core.arrays import Batch, check_divides, promoted, real_array, spatial_axes
from jax_deform._core.call import GatherOperands
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Boundary, Geometry, Padding
from jax_deform._ops.integer_coordinates import safe_to_round
from jax_deform._ops.window import coordinate_count, window_accuracy, window_operands
from jax_deform._primitives.channelwise import Pixels
from jax_deform._primitives.operations import gather


def as_one_row(batch: Batch, geometry: Geometry, array: Array) -> Array:
    """(*batch, Q, ...) as (*batch, *out, ...), for a `Geometry.points`."""
    return jnp.expand_dims(array, range(batch.rank, batch.rank + geometry.rank - 1))


def sum_points(
    batch: Batch,
    geometry: Geometry,
    x: Array,
    positions: Array,
    weights: Array | None,
    *,
    implementation: str | None,
    reproducible: bool,
) -> Array:
    """`gather` on a `Geometry.points`: x (*batch, *pixels, C) and positions (*batch, Q, G, P, n) -> (*batch, Q, C)."""
    mask = None if weights is None else as_one_row(batch, geometry, weights)
    operands = GatherOperands(x, as_one_row(batch, geometry, positions), mask)
    pixels = Pixels(x.shape[batch.rank : -1], (geometry.output_pixels,))
    return gather(geometry, operands, pixels, implementation=implementation, reproducible=reproducible)


def check_has_points(name: str, array: Array) -> None:
    if array.shape[-2] == 0:
        raise ValueError(f"{name} must hold at least one point for each query, got shape {array.shape}")


def checked_points(x: ArrayLike, positions: ArrayLike, boundary: Boundary) -> tuple[Batch, Geometry, Array]:
    """For an image, and positions of shape (*batch, Q, G, P, n)."""
    positions = real_array("positions", positions)
    rank = coordinate_count("positions", positions)
    batch = Batch("x", x, [*spatial_axes(rank), "C"])
    positions = safe_to_round("positions", positions, Geometry.points([batch.example_shape[:-1]], 1, (1,), boundary))
    positions = batch.operand("positions", positions, {"Q": None, "G": None, "P": None, "n": rank})
    queries, groups, points, _ = positions.shape[batch.rank :]
    check_has_points("positions", positions)
    what = f"G, the number of groups in positions of shape {positions.shape},"
    check_divides(what, groups, batch.example_shape[-1], "the channels")
    return batch, Geometry.points([batch.example_shape[:-1]], queries, (points,), boundary), positions


@one_program(arrays=("x", "positions", "weights"))
def deform_sample(
    x: ArrayLike,
    positions: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    boundary: Boundary = "zeros",
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """For each query and group of channels, the weighted sum of `P` multilinear samples of `x`.

    Args:
        x: `(*batch, *in, G * D)`: the image to read, with `n` spatial axes and `G` groups of `D` channels.
        positions: `(*batch, Q, G, P, n)`: the points of each of `Q` queries, in pixels and array-axis order. Pixel
            centres lie at integers.
        weights: `(*batch, Q, G, P)`: the weight of each point, used as it is. None means ones.
        boundary: What lies outside `x`: "zeros", or as in `numpy.pad` "edge", "wrap", "reflect" or "symmetric". One
            string, or one per axis.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, Q, G * D)`, in the dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import deform_sample
        >>> x = jnp.array([[10.0], [20.0], [40.0]])  # Three pixels in 1-D.
        >>> positions = jnp.array([0.0, 1.5]).reshape(1, 1, 2, 1)  # One query and group, with two points.
        >>> deform_sample(x, positions, jnp.array([[[1.0, 2.0]]])).tolist()  # 1 * 10 + 2 * 30
        [[70.0]]
    """
    batch, geometry, positions = checked_points(x, positions, boundary)
    if weights is not None:
        queries, groups, points, _ = positions.shape[batch.rank :]
        weights = batch.operand("weights", weights, {"Q": queries, "G": groups, "P": points}, shared=1)
    (x,) = promoted(batch.array)
    return sum_points(batch, geometry, x, positions, weights, implementation=implementation, reproducible=reproducible)


@one_program(arrays=("x", "offset", "weights"))
def deform_aggregate(
    x: ArrayLike,
    offset: ArrayLike,
    weights: ArrayLike,
    kernel_size: IntOrInts,
    *,
    strides: IntOrInts = 1,
    padding: Padding = "SAME",
    kernel_dilation: IntOrInts = 1,
    boundary: Boundary = "zeros",
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """The core of DCNv3 and DCNv4: the weighted sum of the displaced taps of a moving window, channel by channel.

    Args:
        x: `(*batch, *in, G * D)`: the input, with `G` groups of `D` channels.
        offset: `(*batch, *out, G, K, n)`: how far each tap moves, in pixels and array-axis order. Its last axis gives
            the number of spatial axes. Batch and `out` axes may be 1.
        weights: `(*batch, *out, G, K)`: the weight of each tap, used as it is, so apply any softmax first. Batch and
            `out` axes may be 1.
        kernel_size: The window's size: an int, or one per spatial axis. Its taps number `K`.
        strides: The step from one window to the next: an int, or one per spatial axis.
        padding: "SAME", "SAME_LOWER", "VALID", an int, or per axis an int or a (low, high) pair. May be negative.
        kernel_dilation: The step from one tap to the next: an int, or one per spatial axis.
        boundary: What lies outside `x`: "zeros", or as in `numpy.pad` "edge", "wrap", "reflect" or "symmetric". One
            string, or one per axis.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, *out, G * D)`, in the dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import deform_aggregate
        >>> x = jnp.array([[10.0], [20.0], [40.0]])  # Three pixels in 1-D.
        >>> offset = jnp.full((2, 1, 2, 1), -0.5)  # Two windows of two taps, all half a pixel back.
        >>> weights = jnp.ones((2, 1, 2))
        >>> deform_aggregate(x, offset, weights, kernel_size=2, padding="VALID").tolist()
        [[20.0], [45.0]]
    """
    offset = real_array("offset", offset)
    batch = Batch("x", x, [*spatial_axes(coordinate_count("offset", offset)), "C"])
    *_, channels = batch.example_shape
    geometry = Geometry.window(batch.example_shape[:-1], kernel_size, strides, padding, kernel_dilation, boundary)
    offset, mask = window_operands(batch, geometry, channels, offset, real_array("weights", weights), "weights")
    (x,) = promoted(batch.array)
    operands, pixels = GatherOperands(x, offset, mask), Pixels(geometry.levels[0], geometry.output_shape)
    return gather(
        geometry,
        operands,
        pixels,
        implementation=implementation,
        reproducible=reproducible,
        accuracy=window_accuracy(geometry),
    )
