"""The sampling step of deformable attention, over a feature pyramid."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, Ints, choice, integer, is_sequence, spatial_shape
from jax_deform._core.arrays import Batch, accumulation_dtype, listed_shapes, promoted
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Geometry
from jax_deform._core.nans import nan_unless
from jax_deform._ops.sampling import check_has_points, sum_points

P = ParamSpec("P")

AttentionMethod = Literal["linear", "discrete"]
METHODS: tuple[AttentionMethod, ...] = ("linear", "discrete")


def level_shapes(spatial_shapes: Any, rank: int | None = 2) -> list[Ints]:
    """The checked shape of each level of a feature pyramid. A `rank` of None is that of the first level."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(spatial_shapes)):
        raise TypeError("spatial_shapes must be static, got a traced value: pass a tuple that jit does not trace")
    if hasattr(spatial_shapes, "tolist"):
        spatial_shapes = spatial_shapes.tolist()
    if not is_sequence(spatial_shapes) or not spatial_shapes or not all(map(is_sequence, spatial_shapes)):
        raise ValueError(f"spatial_shapes must be ((H, W), ...), one shape for each level, got {spatial_shapes!r}")
    rank = rank or len(spatial_shapes[0])
    if rank not in (1, 2, 3):
        raise ValueError(f"each level of spatial_shapes must hold 1, 2 or 3 spatial sizes, got {spatial_shapes!r}")
    return [spatial_shape("each level of spatial_shapes", shape, rank) for shape in spatial_shapes]


def point_counts(name: str, value: Any, levels: int) -> Ints:
    """An int, or one for each level, as one for each level."""
    counts = value if is_sequence(value) else [value] * levels
    if len(counts) != levels:
        raise ValueError(f"{name} must be an int or {levels} ints, one for each level, got {value!r}")
    return tuple(integer(name, count) for count in counts)


def joining_advice(*channel_axes: str) -> str:
    """How to make `value` from a list of levels. `channel_axes` name the axes of `value` that follow its pixels."""
    return (
        "If value is a list of levels, each with its channels last, join their pixels:"
        f" jnp.concatenate([level.reshape(*batch, -1, {', '.join(channel_axes)}) for level in value],"
        f" axis={-1 - len(channel_axes)})"
    )


def check_joined(value: Any, *channel_axes: str) -> None:
    """Levels of one shape pass here, as they might be a batch. They are refused by their number of pixels."""
    if len(set(shapes := listed_shapes(value))) > 1:
        raise TypeError(f"value must be one array, got arrays of the shapes {shapes}. {joining_advice(*channel_axes)}")


def _needs_joined_levels(operator: Callable[P, Array]) -> Callable[P, Array]:
    """Checks `value` before `one_program` tries to make an array of it."""

    @functools.wraps(operator)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Array:
        check_joined(args[0] if args else kwargs.get("value"), "M", "D")
        return operator(*args, **kwargs)

    return checked


def _positions(geometry: Geometry, locations: Array, method: AttentionMethod) -> Array:
    """(..., all the points, n) from published order and units to pixels in the order of the array's axes."""
    shares = zip(geometry.levels, geometry.level_taps, strict=True)
    sizes = jnp.concatenate([jnp.full((n, len(level)), jnp.array(level, locations.dtype)) for level, n in shares])
    sizes, locations = jnp.expand_dims(sizes, range(locations.ndim - 2)), locations[..., ::-1]
    finite, number = jnp.isfinite(locations), locations.dtype.type
    if method == "discrete":
        pixels = jnp.clip(jnp.trunc(lax.stop_gradient(locations) * sizes + 0.5), number(0), sizes - 1)
        return nan_unless(finite, pixels)
    # Far outside, every location reads zeros; moving it nearer keeps a huge one from overflowing when it is scaled.
    return jnp.where(finite & (jnp.abs(locations) > 4), number(4), locations) * sizes - 0.5


@_needs_joined_levels
@one_program(arrays=("value", "locations", "weights"))
def multi_scale_deform_attention(
    value: ArrayLike,
    spatial_shapes: Sequence[Sequence[int]],
    locations: ArrayLike,
    weights: ArrayLike,
    *,
    points_per_level: IntOrInts | None = None,
    method: AttentionMethod = "linear",
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """The sampling step of Deformable DETR. Level `l` is read at `location * size - 0.5`, with zeros outside.

    Args:
        value: `(*batch, sum of H * W, M, D)`: the levels' pixels end to end, for `M` heads of `D` channels.
        spatial_shapes: The static `(H, W)` of each of the `L` levels. They may instead all be `(W,)` or `(D, H, W)`.
        locations: `(*batch, Q, M, L, P, 2)`: the `P` points that each of `Q` queries reads, as (x, y), where [0, 1]
            spans a level; as (x,) or (x, y, z) on levels with one or three axes.
        weights: `(*batch, Q, M, L, P)`: the weight of each point, used as it is, so apply any softmax first.
        points_per_level: How many points each level has. With it, the `L` and `P` axes of `locations` and `weights` are
            one axis, of all the points level by level.
        method: "linear", or RT-DETRv2's "discrete", which reads pixel `clip(trunc(location * size + 0.5), 0, size - 1)`
            and gives the locations no gradient.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, Q, M * D)`, in the dtype of `value`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import multi_scale_deform_attention
        >>> value = jnp.array([1.0, 2.0, 3.0, 4.0, 10.0]).reshape(1, 5, 1, 1)  # A 2×2 level, then a 1×1 level.
        >>> locations = jnp.full((1, 1, 1, 2, 1, 2), 0.5)  # One query and head read the middle of each.
        >>> weights = jnp.full((1, 1, 1, 2, 1), 0.5)
        >>> multi_scale_deform_attention(value, ((2, 2), (1, 1)), locations, weights).tolist()
        [[[6.25]]]
    """
    levels, method = level_shapes(spatial_shapes, rank=None), choice("method", method, METHODS)
    batch, rank = Batch("value", value, ["pixels", "M", "D"]), len(levels[0])
    pixels, heads, _ = batch.example_shape
    if pixels != (total := sum(map(math.prod, levels))):
        split = "If value lacks its axis of heads, pass value.reshape(*value.shape[:-1], M, -1)"
        raise ValueError(
            f"value must have shape (*batch, {total}, M, D) for spatial_shapes {levels}, got {batch.array.shape}."
            f" {split if heads == total else joining_advice('M', 'D')}"
        )
    points = None if points_per_level is None else point_counts("points_per_level", points_per_level, len(levels))
    axes: dict[str, int | None] = {"Q": None, "M": heads}
    axes |= {"L": len(levels), "P": None} if points is None else {"sum of points_per_level": sum(points)}
    locations = batch.operand("locations", locations, axes | {str(rank): rank})
    check_has_points("locations", locations)
    sizes = locations.shape[batch.rank : -1]
    weights = batch.operand("weights", weights, dict(zip(axes, sizes, strict=True)), shared=1)
    (value,) = promoted(batch.array)

    geometry = Geometry.points(levels, sizes[0], points or (sizes[-1],) * len(levels))
    geometry = dataclasses.replace(geometry, method="nearest" if method == "discrete" else "linear")
    locations = batch.reshape(
        locations.astype(accumulation_dtype(value, locations)), sizes[0], heads, geometry.taps, rank
    )
    return sum_points(
        batch,
        geometry,
        batch.reshape(value, geometry.input_pixels, heads * value.shape[-1]),
        _positions(geometry, locations, method),
        batch.reshape(weights, weights.shape[batch.rank], heads, geometry.taps),
        implementation=implementation,
        reproducible=reproducible,
    )
