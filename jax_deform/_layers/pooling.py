"""The region pooling layers: pool, predict offsets with an MLP, and pool again.

The MLPs keep the published orders, (channel, row, column) in and (x, y) planes out, so checkpoints load as they are.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jax_deform._core.arguments import Ints, flag, integer, per_axis, real_number
from jax_deform._core.arrays import check_divides
from jax_deform._layers.definition import Definition
from jax_deform._layers.sublayers import LECUN_NORMAL, ZEROS, Dense, RunSublayer, Sublayer
from jax_deform._ops.roi import deform_psroi_pool, deform_roi_align


@dataclass(frozen=True)
class MLP:
    """Dense layers `name`1, `name`2, ... The last starts at zero and gives `planes` numbers a bin."""

    name: str
    depth: int
    planes: int

    @property
    def layer_names(self) -> list[str]:
        return [f"{self.name}{number}" for number in range(1, self.depth + 1)]


@dataclass(kw_only=True)
class RegionPooling(Definition):
    output_size: Ints
    spatial_scale: float
    offset_scale: float
    hidden_features: int
    modulated: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.output_size = per_axis("output_size", self.output_size, 2)
        self.spatial_scale = real_number("spatial_scale", self.spatial_scale)
        self.offset_scale = real_number("offset_scale", self.offset_scale)
        self.hidden_features = integer("hidden_features", self.hidden_features)
        self.modulated = flag("modulated", self.modulated)

    @property
    def mlps(self) -> tuple[MLP, ...]:
        """Together their planes are x, y and, if modulated, a mask logit."""
        raise NotImplementedError

    def _pool(self, x: jax.Array, boxes: Any, offset: jax.Array | None, **keywords: Any) -> jax.Array:
        raise NotImplementedError

    def pooled_features(self, in_features: int) -> int:
        """The width of the MLPs' input."""
        return in_features * math.prod(self.output_size)

    def sublayers(self, in_features: int) -> dict[str, Sublayer]:
        layers: dict[str, Sublayer] = {}
        for mlp in self.mlps:
            *hidden, last = mlp.layer_names
            width = self.pooled_features(in_features)
            for name in hidden:
                layers[name] = Dense(width, self.hidden_features, LECUN_NORMAL)
                width = self.hidden_features
            layers[last] = Dense(width, mlp.planes * math.prod(self.output_size), ZEROS)
        return layers

    def apply(self, run: RunSublayer, x: jax.Array, boxes: Any) -> jax.Array:
        keywords = self.operator_keywords | {
            "output_size": self.output_size,
            "spatial_scale": self.spatial_scale,
            "offset_scale": self.offset_scale,
        }
        rigid = self._pool(x, boxes, None, **keywords)
        flat = jnp.moveaxis(rigid, -1, -3).reshape(*rigid.shape[:-3], math.prod(rigid.shape[-3:]))
        planes = jnp.concatenate([self._run_mlp(run, mlp, flat) for mlp in self.mlps], axis=-1)
        pooled = self._pool(x, boxes, jnp.flip(planes[..., :2], -1), **keywords)
        return pooled * jax.nn.sigmoid(planes[..., 2:]).astype(pooled.dtype) if self.modulated else pooled

    def _run_mlp(self, run: RunSublayer, mlp: MLP, features: jax.Array) -> jax.Array:
        """(*batch, R, features) to (*batch, R, Ph, Pw, planes)."""
        *hidden, last = mlp.layer_names
        for name in hidden:
            features = jax.nn.relu(run(name, features))
        planes = run(last, features).reshape(*features.shape[:-1], mlp.planes, *self.output_size)
        return jnp.moveaxis(planes, -3, -1)


_OFFSET_MLP = MLP("offset_fc", depth=3, planes=2)


@dataclass(kw_only=True)
class DeformPSRoIPool(RegionPooling):
    group_size: int
    samples_per_bin: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.group_size = integer("group_size", self.group_size)
        self.samples_per_bin = integer("samples_per_bin", self.samples_per_bin)

    @property
    def mlps(self) -> tuple[MLP, ...]:
        return (MLP("offset_mask_fc", depth=3, planes=3) if self.modulated else _OFFSET_MLP,)

    def pooled_features(self, in_features: int) -> int:
        check_divides("the square of group_size", self.group_size**2, in_features, "the input features")
        return super().pooled_features(in_features // self.group_size**2)

    def _pool(self, x: jax.Array, boxes: Any, offset: jax.Array | None, **keywords: Any) -> jax.Array:
        one_class = None if offset is None else offset[..., None, :]
        return deform_psroi_pool(
            x, boxes, one_class, group_size=self.group_size, samples_per_bin=self.samples_per_bin, **keywords
        )


@dataclass(kw_only=True)
class DeformRoIAlign(RegionPooling):
    sampling_ratio: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sampling_ratio = integer("sampling_ratio", self.sampling_ratio, None)  # The operator explains 0.

    @property
    def mlps(self) -> tuple[MLP, ...]:
        return (_OFFSET_MLP, MLP("mask_fc", depth=2, planes=1)) if self.modulated else (_OFFSET_MLP,)

    def _pool(self, x: jax.Array, boxes: Any, offset: jax.Array | None, **keywords: Any) -> jax.Array:
        return deform_roi_align(x, boxes, offset, sampling_ratio=self.sampling_ratio, **keywords)
