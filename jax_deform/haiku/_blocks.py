"""The Haiku layers that wrap an operator in plain sublayers."""

from collections.abc import Sequence
from dataclasses import dataclass

import haiku as hk
import jax
from jax import lax
from jax.typing import ArrayLike

from jax_deform._layers import argument_texts, attention, dcn, options, pooling
from jax_deform._layers.arrays import as_image
from jax_deform._layers.definition import Definition
from jax_deform.haiku._sublayers import runner


@dataclass(kw_only=True, eq=False, repr=False)
class _Block(hk.Module):
    name: str | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:  # type: ignore[override]
        hk.Module.__init__(self, name=self.name)
        self._definition()  # A bad option fails where it was written.

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> Definition:
        raise NotImplementedError


class _DCN(_Block):
    _family = argument_texts.DCN

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> dcn.DCNBlock:
        raise NotImplementedError

    def __call__(self, x: ArrayLike, *, precision: lax.PrecisionLike = None) -> jax.Array:
        """Mixes each pixel with the points that it predicts.

        Returns:
            `(*batch, H, W, features)`.
        """
        definition, x = self._definition(precision), as_image("x", x, 2)
        return definition.apply(runner(definition, x.shape[-1]), x)

    @hk.name_like("__call__")
    def offsets(self, x: ArrayLike, *, precision: lax.PrecisionLike = None) -> tuple[jax.Array, jax.Array]:
        """The offsets and weights that a call on `x` gives `jax_deform.deform_aggregate`, for plots and regularisers.

        Returns:
            The offset, `(*batch, H, W, G, K, 2)`, which includes `offset_scale`, and the weights,
            `(*batch, H, W, G, K)`. A removed centre has 0 in both.
        """
        definition, x = self._definition(precision), as_image("x", x, 2)
        return definition.offsets(runner(definition, x.shape[-1]), x)


@dataclass(eq=False, repr=False)
class DCNv3(options.DCNOptions, _DCN):
    """InternImage's block: `(*batch, H, W, C)` to `(*batch, H, W, features)`.

    It projects the input, takes a softmax-weighted sum of each group's displaced points, and projects again.
    """

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> dcn.DCNv3:
        return dcn.DCNv3(self, precision)


@dataclass(eq=False, repr=False)
class DCNv4(options.DCNv4Options, _DCN):
    """`DCNv3` with one predictor and no softmax: `(*batch, H, W, C)` to `(*batch, H, W, features)`.

    The points' weights start at zero, as published.
    """

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> dcn.DCNv4:
        return dcn.DCNv4(self, precision)


@dataclass(eq=False, repr=False)
class MultiScaleDeformAttention(options.AttentionOptions, _Block):
    """Deformable DETR's attention: queries of `(*batch, Q, C)` to `(*batch, Q, features)`.

    Each head of a query reads `num_points` points on each of `num_levels` maps.
    """

    _family = argument_texts.ATTENTION

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> attention.MultiScaleDeformAttention:
        return attention.MultiScaleDeformAttention(self, precision)

    def __call__(
        self,
        query: ArrayLike,
        value: ArrayLike,
        reference: ArrayLike,
        spatial_shapes: Sequence[Sequence[int]],
        *,
        mask: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
    ) -> jax.Array:
        """Lets each query read the values around its reference.

        Returns:
            `(*batch, Q, features)`.
        """
        query, value = attention.queries_and_values(query, value)
        definition = self._definition(precision)
        run = runner(definition, query.shape[-1])
        return definition.apply(run, query, value, reference, spatial_shapes, mask)

    @hk.name_like("__call__")
    def locations(
        self,
        query: ArrayLike,
        reference: ArrayLike,
        spatial_shapes: Sequence[Sequence[int]],
        *,
        precision: lax.PrecisionLike = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The points that a call with these arguments reads, as `jax_deform.multi_scale_deform_attention` takes them.

        Returns:
            The locations, `(*batch, Q, heads, points, 2)`, as (x, y) where [0, 1] spans a level, and their weights,
            `(*batch, Q, heads, points)`. `points` has those of all the levels, level by level.
        """
        definition, query = self._definition(precision), attention.queries(query)
        return definition.locations(runner(definition, query.shape[-1]), query, reference, spatial_shapes)


@dataclass(eq=False, repr=False)
class DeformPSRoIPool(options.PSRoIOptions, _Block):
    """Pools with `jax_deform.deform_psroi_pool`, predicts an offset for each bin with an MLP, and pools again.

    From `(*batch, H, W, D * group_size**2)` and boxes of `(*batch, R, 4)` to `(*batch, R, Ph, Pw, D)`.
    """

    _family = argument_texts.PS_ROI_POOL

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> pooling.DeformPSRoIPool:
        return pooling.DeformPSRoIPool(self, precision)

    def __call__(self, x: ArrayLike, boxes: ArrayLike, *, precision: lax.PrecisionLike = None) -> jax.Array:
        """Pools `x` in each box.

        Returns:
            `(*batch, R, Ph, Pw, C / group_size**2)`.
        """
        definition, x = self._definition(precision), as_image("x", x, 2)
        return definition.apply(runner(definition, x.shape[-1]), x, boxes)


@dataclass(eq=False, repr=False)
class DeformRoIAlign(options.RoIAlignOptions, _Block):
    """Pools with `jax_deform.deform_roi_align`, predicts an offset for each bin with an MLP, and pools again.

    From `(*batch, H, W, C)`, or a pyramid of such maps, and boxes of `(*batch, R, 4)` to `(*batch, R, Ph, Pw, C)`.
    """

    _family = argument_texts.ROI_ALIGN

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> pooling.DeformRoIAlign:
        return pooling.DeformRoIAlign(self, precision)

    def __call__(
        self,
        x: ArrayLike | Sequence[ArrayLike],
        boxes: ArrayLike,
        *,
        level: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
    ) -> jax.Array:
        """Pools `x` in each box.

        Returns:
            `(*batch, R, Ph, Pw, C)`.
        """
        definition = self._definition(precision)
        maps = definition.maps(x)
        return definition.apply(runner(definition, maps[0].shape[-1]), maps, boxes, level)
