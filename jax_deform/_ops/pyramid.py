"""Checks a feature pyramid, and chooses the level that each box is pooled from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_deform._core.arguments import Ints, real_number
from jax_deform._core.arrays import Batch, accumulation_dtype, listed_shapes, promoted
from jax_deform._core.compilation import on_host

# The rule of the FPN paper (arXiv 1612.03144): a box with this side goes to the map whose stride is 2 ** 4.
_USUAL_SIDE, _USUAL_EXPONENT = 224, 4
_LEEWAY = 1e-6  # In levels. It keeps a box that lies exactly between two levels on the coarser one.


def check_one_map_per_scale(x: Any, scales: Sequence[Any]) -> None:
    if isinstance(x, Mapping):
        raise TypeError("x must be a list or tuple of maps, in the order of spatial_scale: pass list(x.values())")
    if not isinstance(x, list | tuple):
        raise TypeError(
            f"with a sequence as spatial_scale, x must be a list or tuple of maps, got {type(x).__name__}: for a single"
            " map, pass one number as spatial_scale"
        )
    if not 0 < len(x) == len(scales):
        raise ValueError(f"x and spatial_scale must list as many maps, at least one, got {len(x)} and {len(scales)}")


def check_single_map(x: Any, level: Any) -> None:
    advice = "to pool from a pyramid, pass a sequence as spatial_scale, with a number for each map"
    if level is not None:
        raise ValueError(f"level was given with one number as spatial_scale: {advice}")
    if len(set(shapes := listed_shapes(x))) > 1:
        raise TypeError(f"x must be one array, got a list of arrays of different shapes, {shapes}: {advice}")


def stride_exponents(scales: Sequence[Any]) -> Ints:
    """For the rule that chooses levels: each map's k, where its scale is 2 ** -k."""
    numbers = [real_number("spatial_scale", on_host(scale)) for scale in scales]
    if not any(isinstance(number, jax.core.Tracer) for number in numbers):
        mantissas, powers = zip(*map(math.frexp, numbers), strict=True)
        if set(mantissas) == {0.5} and sorted(powers) == list(range(min(powers), min(powers) + len(powers))):
            return tuple(1 - power for power in powers)
    raise ValueError(
        "to choose each box's map, spatial_scale must hold static, successive powers of two such as (1/4, 1/8, 1/16),"
        f" got {tuple(numbers)}: for other scales, pass level, the index of each box's map"
    )


def levels_by_area(boxes: Array, exponents: Ints) -> Array:
    """(*batch, R) indices into `exponents`. Areas are compared, because platforms round logarithms differently."""
    boxes = boxes.astype(accumulation_dtype(boxes))
    area = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    finest, *coarser = sorted(exponents)
    level = jnp.full_like(area, exponents.index(finest))
    for exponent in coarser:
        least_side = _USUAL_SIDE * 2 ** (exponent - _USUAL_EXPONENT - _LEEWAY)
        level = jnp.where(area >= least_side**2, area.dtype.type(exponents.index(exponent)), level)
    return level


def checked_maps(x: Sequence[Any]) -> list[Array]:
    """In one float dtype."""
    batches = [Batch(f"x[{index}]", each, ["H", "W", "C"]) for index, each in enumerate(x)]
    if len({(batch.shape, batch.example_shape[-1]) for batch in batches}) > 1:
        shapes = [batch.array.shape for batch in batches]
        raise ValueError(f"the maps in x must have the same batch axes and channels, (*batch, H, W, C), got {shapes}")
    return promoted(*(batch.array for batch in batches))
