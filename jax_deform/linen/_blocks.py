"""The Linen layers that wrap an operator in plain sublayers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_deform._core.arguments import IntOrInts
from jax_deform._layers import attention, dcn, pooling
from jax_deform._layers.definition import as_image
from jax_deform.linen._layer import Layer


class _Block(Layer, kw_only=True):
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None


class _DCN(_Block):
    features: int
    kernel_size: IntOrInts = 3
    _: KW_ONLY
    groups: int = 4
    offset_scale: float = 1.0
    dw_kernel_size: IntOrInts | None = None
    center_feature_scale: bool = False
    remove_center: bool = False

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        """From `(*batch, H, W, C)` to `(*batch, H, W, features)`."""
        x = as_image("x", x, 2)
        return self._definition().apply(self._sublayers(x.shape[-1]), x)


class DCNv3(_DCN, kw_only=True):
    """`jax_deform.nnx.DCNv3` for Linen: `(*batch, H, W, C)` to `(*batch, H, W, features)`."""

    _definition_class = dcn.DCNv3


class DCNv4(_DCN, kw_only=True):
    """`jax_deform.nnx.DCNv4` for Linen: `(*batch, H, W, C)` to `(*batch, H, W, features)`."""

    _definition_class = dcn.DCNv4

    output_bias: bool = True


class MultiScaleDeformAttention(_Block):
    """`jax_deform.nnx.MultiScaleDeformAttention` for Linen: queries of `(*batch, Q, C)` to `(*batch, Q, features)`."""

    _definition_class = attention.MultiScaleDeformAttention

    features: int = 256
    _: KW_ONLY
    num_heads: int = 8
    num_levels: int = 4
    num_points: int = 4

    @nn.compact
    def __call__(
        self,
        query: ArrayLike,
        value: ArrayLike,
        reference: ArrayLike,
        spatial_shapes: Sequence[Sequence[int]],
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """As in NNX: `value` is `(*batch, sum of H * W, C)` and `reference` is `(*batch, Q, L or 1, 2 or 4)`."""
        query, value = attention.queries_and_values(query, value)
        return self._definition().apply(self._sublayers(query.shape[-1]), query, value, reference, spatial_shapes, mask)


class _RegionPooling(_Block, kw_only=True):
    output_size: IntOrInts
    spatial_scale: float = 1.0
    offset_scale: float = 0.1
    hidden_features: int = 1024
    modulated: bool = False

    @nn.compact
    def __call__(self, x: ArrayLike, boxes: ArrayLike) -> jax.Array:
        """Pools `x`, `(*batch, H, W, C)`, in `boxes`, `(*batch, R, 4)` as (x1, y1, x2, y2)."""
        x = jnp.asarray(as_image("x", x, 2), self.dtype)
        return self._definition().apply(self._sublayers(x.shape[-1]), x, boxes)


class DeformPSRoIPool(_RegionPooling, kw_only=True):
    """`jax_deform.nnx.DeformPSRoIPool` for Linen: `(*batch, H, W, D * group_size**2)` to `(*batch, R, Ph, Pw, D)`."""

    _definition_class = pooling.DeformPSRoIPool

    group_size: int
    samples_per_bin: int = 4


class DeformRoIAlign(_RegionPooling, kw_only=True):
    """`jax_deform.nnx.DeformRoIAlign` for Linen: `(*batch, H, W, C)` to `(*batch, R, Ph, Pw, C)`."""

    _definition_class = pooling.DeformRoIAlign

    sampling_ratio: int = 2
