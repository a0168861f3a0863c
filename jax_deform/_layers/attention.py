"""Deformable DETR's attention module."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_deform._core.arguments import Ints, integer
from jax_deform._core.arrays import accumulation_dtype, check_divides, real_array
from jax_deform._layers.definition import Definition, as_features, widen
from jax_deform._layers.sublayers import XAVIER_UNIFORM, ZEROS, Dense, RunSublayer, Sublayer
from jax_deform._ops.sampling import level_shapes, multi_scale_deform_attention


@dataclass(kw_only=True)
class MultiScaleDeformAttention(Definition):
    features: int
    num_heads: int
    num_levels: int
    num_points: int

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("features", "num_heads", "num_levels", "num_points"):
            setattr(self, name, integer(name, getattr(self, name)))
        check_divides("num_heads", self.num_heads, self.features, "the features")

    def sublayers(self, in_features: int) -> dict[str, Sublayer]:
        points = self.num_heads * self.num_levels * self.num_points
        return {
            "value_proj": Dense(in_features, self.features, XAVIER_UNIFORM),
            "sampling_offsets": Dense(in_features, 2 * points, ZEROS, bias_init=self._spokes),
            "attention_weights": Dense(in_features, points, ZEROS),
            "output_proj": Dense(self.features, self.features, XAVIER_UNIFORM),
        }

    def _spokes(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """Each head starts out looking in a direction of its own, with its points 1, 2, ... pixels along it."""
        angle = 2 * np.pi * np.arange(self.num_heads) / self.num_heads
        direction = np.stack([np.cos(angle), np.sin(angle)], axis=-1)
        direction /= np.abs(direction).max(axis=-1, keepdims=True)
        distance = np.tile(np.arange(1, self.num_points + 1), self.num_levels)
        return jnp.asarray((direction[:, None, :] * distance[:, None]).reshape(shape), dtype)

    def apply(
        self, run: RunSublayer, query: jax.Array, value: jax.Array, reference: Any, spatial_shapes: Any, mask: Any
    ) -> jax.Array:
        levels = level_shapes(spatial_shapes)
        if len(levels) != self.num_levels:
            raise ValueError(f"spatial_shapes must have num_levels = {self.num_levels} levels, got {levels}")
        pixels = sum(height * width for height, width in levels)
        if value.ndim != query.ndim or value.shape[-2] != pixels:
            raise ValueError(
                f"value must have shape (*batch, {pixels}, C) for spatial_shapes {levels}, with the batch axes of"
                f" query, {query.shape[:-2]}, got {value.shape}"
            )
        reference = self._checked_reference(reference, query)

        value = run("value_proj", value)
        if mask is not None:
            value = jnp.where(_checked_mask(mask, value)[..., None], value, 0)
        value = value.reshape(*value.shape[:-1], self.num_heads, self.features // self.num_heads)

        heads = (*query.shape[:-1], self.num_heads)
        points = (*heads, self.num_levels, self.num_points)
        logits = widen(run("attention_weights", query)).reshape(*heads, self.num_levels * self.num_points)
        weights = jax.nn.softmax(logits).reshape(points)
        offset = run("sampling_offsets", query).reshape(*points, 2)
        locations = self._locations(reference[..., None, :, None, :], offset, levels)

        attended = multi_scale_deform_attention(value, levels, locations, weights, **self.operator_keywords)
        return run("output_proj", attended)

    def _checked_reference(self, reference: Any, query: jax.Array) -> jax.Array:
        reference = as_features("reference", reference, ("Q", "L", "2 or 4"))
        *_, queries, levels, coordinates = reference.shape
        fits = reference.ndim == query.ndim + 1 and queries == query.shape[-2]
        if not fits or levels not in (1, self.num_levels) or coordinates not in (2, 4):
            raise ValueError(
                f"reference must have shape (*batch, Q, L or 1, 2 or 4) with (*batch, Q) = {query.shape[:-1]} and"
                f" L = {self.num_levels}, got {reference.shape}"
            )
        return reference

    def _locations(self, reference: jax.Array, offset: jax.Array, levels: list[Ints]) -> jax.Array:
        dtype = accumulation_dtype(reference, offset)
        reference, offset = reference.astype(dtype), offset.astype(dtype)
        if reference.shape[-1] == 4:
            return reference[..., :2] + offset * reference[..., 2:] / (2 * self.num_points)
        sizes = jnp.asarray([[(width, height)] for height, width in levels], dtype)
        return reference + offset / jnp.broadcast_to(sizes, offset.shape)


def queries_and_values(query: Any, value: Any, width: int | None = None) -> tuple[jax.Array, jax.Array]:
    return as_features("query", query, ("Q", "C"), width), as_features("value", value, ("pixels", "C"), width)


def _checked_mask(mask: Any, value: jax.Array) -> jax.Array:
    mask = real_array("mask", mask)
    if mask.ndim != value.ndim - 1 or mask.shape[-1] != value.shape[-2]:
        raise ValueError(f"mask must have shape {value.shape[:-1]}, one flag for each value, got {mask.shape}")
    return mask.astype(bool)
