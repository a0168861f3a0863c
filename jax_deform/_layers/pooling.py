"""The region pooling layers: pool, predict offsets with an MLP, and pool again.

So that checkpoints load as they are, an MLP reads a pooled box in the published order, (channel, row, column). It gives
planes, each with one number for every bin: x offsets, y offsets, or mask logits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_deform._core.arguments import flag, integer, is_sequence, per_axis, real_number
from jax_deform._core.arrays import check_divides
from jax_deform._core.limits import MAX_PIXELS, check_column, check_limit
from jax_deform._layers.arrays import as_image
from jax_deform._layers.definition import Definition
from jax_deform._layers.options import PoolingOptions, PSRoIOptions, RoIAlignOptions
from jax_deform._layers.sublayers import LECUN_NORMAL, ZEROS, Dense, RunSublayer, Sublayer, with_whole_features
from jax_deform._ops.psroi_pool import deform_psroi_pool
from jax_deform._ops.pyramid import check_one_map_per_scale, check_single_map
from jax_deform._ops.roi_align import deform_roi_align


@dataclass(frozen=True)
class MLP:
    """Dense layers `name`1, `name`2, ... The last starts at zero and gives `planes` numbers a bin."""

    name: str
    depth: int
    planes: int

    @property
    def layer_names(self) -> list[str]:
        return [f"{self.name}{number}" for number in range(1, self.depth + 1)]


class RegionPooling(Definition):
    channels_per_feature = 1

    def __init__(self, options: PoolingOptions, precision: lax.PrecisionLike) -> None:
        super().__init__(options, precision)
        self.output_size = per_axis("output_size", options.output_size, 2)
        self.offset_scale = real_number("offset_scale", options.offset_scale)
        self.hidden_features = integer("hidden_features", options.hidden_features)
        self.modulated = flag("modulated", options.modulated)
        # The operator checks this limit too, but only after the MLPs have been allocated.
        check_limit("the number of bins in output_size", math.prod(self.output_size), MAX_PIXELS)

    @property
    def mlps(self) -> tuple[MLP, ...]:
        """The MLPs whose planes, joined in order, are x, y and, if modulated, a mask logit."""
        raise NotImplementedError

    def pooled_features(self, in_features: int) -> int:
        """The width of the MLPs' input."""
        return in_features // self.channels_per_feature * math.prod(self.output_size)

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

    def _pool_twice(self, run: RunSublayer, pool: Callable[[jax.Array | None], jax.Array]) -> jax.Array:
        """`pool` takes the offsets."""
        run = with_whole_features(run)
        rigid = pool(None)
        flat = jnp.moveaxis(rigid, -1, -3).reshape(*rigid.shape[:-3], math.prod(rigid.shape[-3:]))
        planes = jnp.concatenate([self._run_mlp(run, mlp, flat) for mlp in self.mlps], axis=-1)
        pooled = pool(jnp.flip(planes[..., :2], -1))
        return pooled * jax.nn.sigmoid(planes[..., 2:]).astype(pooled.dtype) if self.modulated else pooled

    def _run_mlp(self, run: RunSublayer, mlp: MLP, features: jax.Array) -> jax.Array:
        """(*batch, R, features) to (*batch, R, Ph, Pw, planes)."""
        *hidden, last = mlp.layer_names
        for name in hidden:
            features = jax.nn.relu(run(name, features))
        planes = run(last, features).reshape(*features.shape[:-1], mlp.planes, *self.output_size)
        return jnp.moveaxis(planes, -3, -1)


_OFFSET_MLP = MLP("offset_fc", depth=3, planes=2)


class DeformPSRoIPool(RegionPooling):
    def __init__(self, options: PSRoIOptions, precision: lax.PrecisionLike) -> None:
        super().__init__(options, precision)
        self.spatial_scale = real_number("spatial_scale", options.spatial_scale)
        self.group_size = integer("group_size", options.group_size)
        self.samples_per_bin = integer("samples_per_bin", options.samples_per_bin)
        self.channels_per_feature = self.group_size**2
        check_column(self.samples_per_bin**2, 1)

    @property
    def mlps(self) -> tuple[MLP, ...]:
        return (MLP("offset_mask_fc", depth=3, planes=3) if self.modulated else _OFFSET_MLP,)

    def pooled_features(self, in_features: int) -> int:
        check_divides("the square of group_size", self.channels_per_feature, in_features, "the input features")
        return super().pooled_features(in_features)

    def apply(self, run: RunSublayer, x: jax.Array, boxes: ArrayLike) -> jax.Array:
        return self._pool_twice(run, partial(self._pool, x, boxes))

    def _pool(self, x: jax.Array, boxes: ArrayLike, offset: jax.Array | None) -> jax.Array:
        return deform_psroi_pool(
            x,
            boxes,
            None if offset is None else offset[..., None, :],  # The operator has an axis of classes.
            output_size=self.output_size,
            group_size=self.group_size,
            spatial_scale=self.spatial_scale,
            samples_per_bin=self.samples_per_bin,
            offset_scale=self.offset_scale,
            **self.operator_keywords,
        )


class DeformRoIAlign(RegionPooling):
    def __init__(self, options: RoIAlignOptions, precision: lax.PrecisionLike) -> None:
        super().__init__(options, precision)
        scale: Any = options.spatial_scale
        self.has_pyramid = is_sequence(scale)
        self.scales = [real_number("spatial_scale", each) for each in (scale if self.has_pyramid else [scale])]
        if not self.scales:
            raise ValueError("spatial_scale must have a number for each map, got an empty sequence")
        self.sampling_ratio = integer("sampling_ratio", options.sampling_ratio, -1)  # 0 and -1 adapt to each box.
        self.aligned = flag("aligned", options.aligned)
        check_column(max(self.sampling_ratio, 0) ** 2, 1)

    @property
    def mlps(self) -> tuple[MLP, ...]:
        return (_OFFSET_MLP, MLP("mask_fc", depth=2, planes=1)) if self.modulated else (_OFFSET_MLP,)

    def maps(self, x: Any, dtype: DTypeLike | None = None, width: int | None = None) -> list[jax.Array]:
        """The checked input as a list, which has one map unless the layer pools from a pyramid."""
        if not self.has_pyramid:
            check_single_map(x, None)
            return [jnp.asarray(as_image("x", x, 2, width), dtype)]
        check_one_map_per_scale(x, self.scales)
        return [jnp.asarray(as_image(f"x[{index}]", each, 2, width), dtype) for index, each in enumerate(x)]

    def apply(self, run: RunSublayer, maps: list[jax.Array], boxes: ArrayLike, level: ArrayLike | None) -> jax.Array:
        return self._pool_twice(run, partial(self._pool, maps, boxes, level))

    def _pool(
        self, maps: list[jax.Array], boxes: ArrayLike, level: ArrayLike | None, offset: jax.Array | None
    ) -> jax.Array:
        return deform_roi_align(
            maps if self.has_pyramid else maps[0],
            boxes,
            offset,
            output_size=self.output_size,
            spatial_scale=self.scales if self.has_pyramid else self.scales[0],
            level=level,
            sampling_ratio=self.sampling_ratio,
            aligned=self.aligned,
            offset_scale=self.offset_scale,
            **self.operator_keywords,
        )
