"""Deformable DETR's attention module."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_deform._core.arguments import Ints, choice, flag, integer, real_number
from jax_deform._core.arrays import Batch, accumulation_dtype, check_divides, real_array
from jax_deform._core.limits import MAX_LEVELS, check_column, check_limit
from jax_deform._layers.arrays import as_features, check_unprojected, saturated, widen
from jax_deform._layers.definition import Definition
from jax_deform._layers.options import AttentionOptions
from jax_deform._layers.sublayers import XAVIER_UNIFORM, ZEROS, Dense, RunSublayer, Sublayer, with_whole_features
from jax_deform._ops.attention import (
    METHODS,
    check_joined,
    joining_advice,
    level_shapes,
    multi_scale_deform_attention,
    point_counts,
)


class MultiScaleDeformAttention(Definition):
    projections = ("value_proj", "output_proj")

    def __init__(self, options: AttentionOptions, precision: lax.PrecisionLike) -> None:
        super().__init__(options, precision)
        self.features = integer("features", options.features)
        self.num_heads = integer("num_heads", options.num_heads)
        self.num_levels = integer("num_levels", options.num_levels)
        check_limit("the number of levels", self.num_levels, MAX_LEVELS)
        self.level_points = point_counts("num_points", options.num_points, self.num_levels)
        self.offset_scale = real_number("offset_scale", options.offset_scale)
        self.method = choice("method", options.method, METHODS)
        self.project = flag("project", options.project)
        width = options.value_features
        self.value_width = self.features if width is None else integer("value_features", width)
        if width and not self.project:
            raise ValueError(f"value_features must be None with project=False, which has no value_proj, got {width}")
        check_divides("num_heads", self.num_heads, self.value_width, "value_features" if width else "the features")
        check_column(sum(self.level_points), self.value_width)

    def sublayers(self, in_features: int) -> dict[str, Sublayer]:
        points = self.num_heads * sum(self.level_points)
        layers: dict[str, Sublayer] = {
            "value_proj": Dense(in_features, self.value_width, XAVIER_UNIFORM),
            "sampling_offsets": Dense(in_features, 2 * points, ZEROS, bias_init=self._spokes),
            "attention_weights": Dense(in_features, points, ZEROS),
            "output_proj": Dense(self.value_width, self.features, XAVIER_UNIFORM),
        }
        if not self.project:
            del layers["value_proj"], layers["output_proj"]
        return layers

    def _spokes(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """Initialises the offsets' bias: each head has its own direction, and points 1, 2, ... pixels that way."""
        angle = 2 * np.pi * np.arange(self.num_heads) / self.num_heads
        direction = np.stack([np.cos(angle), np.sin(angle)], axis=-1)
        direction /= np.abs(direction).max(axis=-1, keepdims=True)
        distance = np.concatenate([np.arange(1, count + 1) for count in self.level_points])
        return jnp.asarray((direction[:, None, :] * distance[:, None]).reshape(shape), dtype)

    def apply(
        self, run: RunSublayer, query: jax.Array, value: jax.Array, reference: Any, spatial_shapes: Any, mask: Any
    ) -> jax.Array:
        levels = self._checked_levels(spatial_shapes)
        pixels = sum(height * width for height, width in levels)
        batch = Batch("query", query, ["Q", "C"], allow_empty=True)
        if value.shape[-2] != pixels:
            raise ValueError(
                f"value must have shape (*batch, {pixels}, C) for spatial_shapes {levels}, got {value.shape}."
                f" {joining_advice('C')}"
            )
        value = batch.operand("value", value, {"pixels of all levels": pixels, "C": None})
        if self.project:
            value = with_whole_features(run)("value_proj", value)
        else:
            check_unprojected("value", value.shape[-1], self.features)
        if mask is not None:
            is_valid = batch.operand("mask", _validity(mask), {"pixels of all levels": pixels}) != 0
            value = jnp.where(is_valid[..., None], value, jnp.zeros((), value.dtype))
        value = value.reshape(*value.shape[:-1], self.num_heads, self.value_width // self.num_heads)

        locations, weights, dtype = self._predict(run, batch, reference, levels)
        attended = multi_scale_deform_attention(
            value if self.project else value.astype(dtype),  # `value_proj` would have cast it to the layer's dtype.
            levels,
            locations,
            weights,
            points_per_level=self.level_points,
            method=self.method,
            **self.operator_keywords,
        )
        return run("output_proj", attended) if self.project else attended

    def locations(
        self, run: RunSublayer, query: jax.Array, reference: Any, spatial_shapes: Any
    ) -> tuple[jax.Array, jax.Array]:
        batch = Batch("query", query, ["Q", "C"], allow_empty=True)
        return self._predict(run, batch, reference, self._checked_levels(spatial_shapes))[:2]

    def _checked_levels(self, spatial_shapes: Any) -> Sequence[Ints]:
        levels = level_shapes(spatial_shapes)
        if len(levels) != self.num_levels:
            raise ValueError(f"spatial_shapes must have num_levels = {self.num_levels} levels, got {levels}")
        return levels

    def _predict(
        self, run: RunSublayer, batch: Batch, reference: Any, levels: Sequence[Ints]
    ) -> tuple[jax.Array, jax.Array, np.dtype]:
        """The queries' locations and weights, and the dtype in which the sublayers compute."""
        run, query, reference = with_whole_features(run), batch.array, self._checked_reference(batch, reference)
        points = (*query.shape[:-1], self.num_heads, sum(self.level_points))
        weights = jax.nn.softmax(widen(run("attention_weights", query)).reshape(points))
        predicted = run("sampling_offsets", query)
        offsets = jnp.split(predicted.reshape(*points, 2), np.cumsum(self.level_points[:-1], dtype=int), axis=-2)
        locations = [
            self._on_level(reference[..., None, None, index % reference.shape[-2], :], offset, level)
            for index, (offset, level) in enumerate(zip(offsets, levels, strict=True))
        ]
        return jnp.concatenate(locations, axis=-2), weights, predicted.dtype

    def _checked_reference(self, batch: Batch, reference: Any) -> jax.Array:
        reference, queries = real_array("reference", reference), batch.example_shape[0]
        shape, leading = reference.shape, (*batch.shape, queries)
        if len(shape) != len(leading) + 2 or shape[-2] not in (1, self.num_levels) or shape[-1] not in (2, 4):
            points, boxes = ((*leading, self.num_levels, size) for size in (2, 4))
            lacks_levels = shape in ((*leading, 2), (*leading, 4))
            raise ValueError(
                f"reference must have shape (*batch, Q, L, 2) = {points} for points, or (*batch, Q, L, 4) = {boxes} for"
                f" boxes, got {shape}. L may be 1, to use the same reference on every level"
                + (": pass reference[..., None, :]" if lacks_levels else "")
            )
        return batch.operand("reference", reference, {"Q": queries, "L": shape[-2], str(shape[-1]): shape[-1]})

    def _on_level(self, reference: jax.Array, offset: jax.Array, level: Ints) -> jax.Array:
        """Where one level's points lie, (*batch, Q, heads, P, 2), as (x, y) with [0, 1] spanning the level.

        An offset is in pixels from a reference point, or in proportion to the size of a reference box.
        """
        dtype = accumulation_dtype(reference, offset)
        reference, offset = reference.astype(dtype), offset.astype(dtype)
        if reference.shape[-1] == 4:
            shift = offset * (reference[..., 2:] * jnp.asarray(self.offset_scale, dtype) / offset.shape[-2])
        else:
            shift = offset / jnp.broadcast_to(jnp.asarray(level[::-1], dtype), offset.shape)
        finite = jnp.isfinite(offset) & jnp.isfinite(reference).all(-1, keepdims=True)
        return saturated(reference[..., :2] + shift, finite)


def _validity(mask: Any) -> jax.Array:
    """Floats are refused: an additive mask is 0 where a pixel is valid, and a multiplicative one where it is padded."""
    mask = real_array("mask", mask)
    if jnp.issubdtype(mask.dtype, jnp.floating):
        raise TypeError(
            f"mask must be boolean or integer, True where value is valid, got {mask.dtype}: pass mask == 0 for an"
            " additive mask, and mask != 0 for one that is 1 where valid"
        )
    return mask


def queries(query: Any, width: int | None = None) -> jax.Array:
    return as_features("query", query, ("Q", "C"), width)


def queries_and_values(query: Any, value: Any, width: int | None = None) -> tuple[jax.Array, jax.Array]:
    check_joined(value, "C")
    return queries(query, width), as_features("value", value, ("pixels", "C"), width)
