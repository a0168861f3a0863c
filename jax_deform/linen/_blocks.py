"""The Linen layers that wrap an operator in plain sublayers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_deform._layers import argument_texts, attention, dcn, options, pooling
from jax_deform._layers.arrays import as_image
from jax_deform._layers.sublayers import RunSublayer
from jax_deform.linen._layer import Layer, runner


class _Block(Layer, kw_only=True):
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None

    @nn.nowrap
    def _sublayers(self, in_features: int) -> RunSublayer:
        definition = self._definition()
        return runner(definition, in_features, self.dtype, self.param_dtype)


class _DCN(options.DCNOptions, _Block):
    _family = argument_texts.DCN

    @nn.nowrap
    def _definition(self) -> dcn.DCNBlock:
        raise NotImplementedError

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        """Mixes each pixel with the points that it predicts.

        Returns:
            `(*batch, H, W, features)`.
        """
        x = as_image("x", x, 2)
        return self._definition().apply(self._sublayers(x.shape[-1]), x)

    @nn.compact
    def offsets(self, x: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """The offsets and weights that a call on `x` gives `jax_deform.deform_aggregate`, for plots and regularisers.

        Returns:
            The offset, `(*batch, H, W, G, K, 2)`, which includes `offset_scale`, and the weights,
            `(*batch, H, W, G, K)`. A removed centre has 0 in both.
        """
        x = as_image("x", x, 2)
        return self._definition().offsets(self._sublayers(x.shape[-1]), x)


class DCNv3(_DCN):
    """InternImage's block: `(*batch, H, W, C)` to `(*batch, H, W, features)`.

    It projects the input, takes a softmax-weighted sum of each group's displaced points, and projects again.
    """

    @nn.nowrap
    def _definition(self) -> dcn.DCNv3:
        return dcn.DCNv3(self, self.precision)


class DCNv4(options.DCNv4Options, _DCN):
    """`DCNv3` with one predictor and no softmax: `(*batch, H, W, C)` to `(*batch, H, W, features)`.

    The points' weights start at zero, as published.
    """

    @nn.nowrap
    def _definition(self) -> dcn.DCNv4:
        return dcn.DCNv4(self, self.precision)


class MultiScaleDeformAttention(options.AttentionOptions, _Block):
    """Deformable DETR's attention: queries of `(*batch, Q, C)` to `(*batch, Q, features)`.

    Each head of a query reads `num_points` points on each of `num_levels` maps.
    """

    _family = argument_texts.ATTENTION

    @nn.nowrap
    def _definition(self) -> attention.MultiScaleDeformAttention:
        return attention.MultiScaleDeformAttention(self, self.precision)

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
        """Lets each query read the values around its reference.

        Returns:
            `(*batch, Q, features)`.
        """
        query, value = attention.queries_and_values(query, value)
        return self._definition().apply(self._sublayers(query.shape[-1]), query, value, reference, spatial_shapes, mask)

    @nn.compact
    def locations(
        self, query: ArrayLike, reference: ArrayLike, spatial_shapes: Sequence[Sequence[int]]
    ) -> tuple[jax.Array, jax.Array]:
        """The points that a call with these arguments reads, as `jax_deform.multi_scale_deform_attention` takes them.

        Returns:
            The locations, `(*batch, Q, heads, points, 2)`, as (x, y) where [0, 1] spans a level, and their weights,
            `(*batch, Q, heads, points)`. `points` has those of all the levels, level by level.
        """
        query = attention.queries(query)
        return self._definition().locations(self._sublayers(query.shape[-1]), query, reference, spatial_shapes)


class DeformPSRoIPool(options.PSRoIOptions, _Block):
    """Pools with `jax_deform.deform_psroi_pool`, predicts an offset for each bin with an MLP, and pools again.

    From `(*batch, H, W, D * group_size**2)` and boxes of `(*batch, R, 4)` to `(*batch, R, Ph, Pw, D)`.
    """

    _family = argument_texts.PS_ROI_POOL

    @nn.nowrap
    def _definition(self) -> pooling.DeformPSRoIPool:
        return pooling.DeformPSRoIPool(self, self.precision)

    @nn.compact
    def __call__(self, x: ArrayLike, boxes: ArrayLike) -> jax.Array:
        """Pools `x` in each box.

        Returns:
            `(*batch, R, Ph, Pw, C / group_size**2)`.
        """
        x = jnp.asarray(as_image("x", x, 2), self.dtype)
        return self._definition().apply(self._sublayers(x.shape[-1]), x, boxes)


class DeformRoIAlign(options.RoIAlignOptions, _Block):
    """Pools with `jax_deform.deform_roi_align`, predicts an offset for each bin with an MLP, and pools again.

    From `(*batch, H, W, C)`, or a pyramid of such maps, and boxes of `(*batch, R, 4)` to `(*batch, R, Ph, Pw, C)`.
    """

    _family = argument_texts.ROI_ALIGN

    @nn.nowrap
    def _definition(self) -> pooling.DeformRoIAlign:
        return pooling.DeformRoIAlign(self, self.precision)

    @nn.compact
    def __call__(
        self, x: ArrayLike | Sequence[ArrayLike], boxes: ArrayLike, *, level: ArrayLike | None = None
    ) -> jax.Array:
        """Pools `x` in each box.

        Returns:
            `(*batch, R, Ph, Pw, C)`.
        """
        definition = self._definition()
        maps = definition.maps(x, self.dtype)
        return definition.apply(self._sublayers(maps[0].shape[-1]), maps, boxes, level)
