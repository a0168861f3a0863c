"""Deformable DETR's attention module."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_deform._core.arguments import Ints, integer
from jax_deform._core.arrays import Batch, accumulation_dtype, check_divides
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
        batch = Batch("query", query, ["Q", "C"], allow_empty=True)
        value = run("value_proj", batch.operand("value", value, {"pixels of all levels": pixels, "C": None}))
        reference = batch.operand("reference", reference, {"Q": query.shape[-2], "L or 1": None, "2 or 4": None})
        if reference.shape[-2] not in (1, self.num_levels) or reference.shape[-1] not in (2, 4):
            raise ValueError(
                f"reference must have shape (*batch, Q, {self.num_levels} or 1, 2 or 4), got {reference.shape}"
            )
        if mask is not None:
            value = jnp.where(batch.operand("mask", mask, {"pixels of all levels": pixels})[..., None] != 0, value, 0)
        value = value.reshape(*value.shape[:-1], self.num_heads, self.features // self.num_heads)

        heads = (*query.shape[:-1], self.num_heads)
        points = (*heads, self.num_levels, self.num_points)
        logits = widen(run("attention_weights", query)).reshape(*heads, self.num_levels * self.num_points)
        weights = jax.nn.softmax(logits).reshape(points)
        offset = run("sampling_offsets", query).reshape(*points, 2)
        locations = self._locations(reference[..., None, :, None, :], offset, levels)

        attended = multi_scale_deform_attention(value, levels, locations, weights, **self.operator_keywords)
        return run("output_proj", attended)

    def _locations(self, reference: jax.Array, offset: jax.Array, levels: list[Ints]) -> jax.Array:
        dtype = accumulation_dtype(reference, offset)
        reference, offset = reference.astype(dtype), offset.astype(dtype)
        if reference.shape[-1] == 4:
            return reference[..., :2] + offset * reference[..., 2:] / (2 * self.num_points)
        sizes = jnp.asarray([[(width, height)] for height, width in levels], dtype)
        return reference + offset / jnp.broadcast_to(sizes, offset.shape)


def queries_and_values(query: Any, value: Any, width: int | None = None) -> tuple[jax.Array, jax.Array]:
    return as_features("query", query, ("Q", "C"), width), as_features("value", value, ("pixels", "C"), width)
