"""Checks the layers' inputs, and keeps their coordinates exact and finite."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jax_deform._core.arrays import accumulation_dtype, channel_advice, promoted, real_array, spatial_axes

P = ParamSpec("P")
R = TypeVar("R")


def as_float(name: str, value: Any) -> jax.Array:
    return promoted(real_array(name, value))[0]


def as_features(name: str, array: Any, axes: tuple[str, ...], width: int | None = None) -> jax.Array:
    """`array`, checked to have the shape (*batch, *axes), with `width` channels unless `width` is None."""
    array = real_array(name, array)
    may_lack_channels = array.ndim >= len(axes) - 1 and width in (None, 1)
    advice = channel_advice(name, axes_after=axes[::-1].index("C")) if may_lack_channels else ""
    if array.ndim < len(axes):
        raise ValueError(f"{name} must have shape (*batch, {', '.join(axes)}), got {array.shape}{advice}")
    if width is not None and array.shape[-1] != width:
        raise ValueError(
            f"{name} must end in the {width} channels that the layer was built for, got shape {array.shape}{advice}"
        )
    return array


def as_image(name: str, array: Any, rank: int, width: int | None = None) -> jax.Array:
    """`as_features` for a channels-last array with `rank` spatial axes."""
    return as_features(name, array, (*spatial_axes(rank), "C"), width)


def check_unprojected(name: str, width: int, features: int) -> None:
    if width != features:
        raise ValueError(f"{name} must have features = {features} channels with project=False, got {width}")


def is_array(value: Any) -> bool:
    return isinstance(value, list) or hasattr(value, "ndim")


def offsets_by_keyword(*inputs: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a `__call__` whose positional arrays are `inputs`, to explain why `layer(x, offset)` is refused.

    torchvision's layer takes the offset and the mask by position, so its users try the same here.
    """

    def decorate(method: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(method)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            if any(map(is_array, args[1 + len(inputs) :])):
                raise TypeError(
                    f"got an array after {inputs[-1]}: pass an offset and a mask by keyword, as"
                    f" layer({', '.join(inputs)}, offset=offset, mask=mask)"
                )
            return method(*args, **kwargs)

        return checked

    return decorate


def widen(array: jax.Array) -> jax.Array:
    """`array` in at least float32, in which coordinates and softmaxes are computed."""
    return array.astype(accumulation_dtype(array))


def saturated(coordinates: jax.Array, finite: jax.Array) -> jax.Array:
    """Replaces a coordinate that overflowed by the largest number of its sign, since an infinite one would give NaN.

    `finite` says where a coordinate was computed from finite numbers. Elsewhere an infinity stays.
    """
    farthest = jnp.finfo(coordinates.dtype).max
    overflowed = finite & jnp.isinf(coordinates)
    return jnp.where(overflowed, jnp.where(coordinates < 0, -farthest, farthest), coordinates)
