"""The NNX layers that wrap an operator in plain sublayers."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_deform._core.arguments import integer
from jax_deform._layers import argument_texts, attention, dcn, options, pooling
from jax_deform._layers.arrays import as_image
from jax_deform.nnx._layer import Layer


@dataclass(kw_only=True, eq=False, repr=False)
class _Block(Layer):
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    rngs: InitVar[nnx.Rngs]

    def __post_init__(self, rngs: nnx.Rngs) -> None:
        self._add_sublayers(rngs)


class _DCN(options.DCNOptions, _Block):
    _family = argument_texts.DCN

    def _definition(self) -> dcn.DCNBlock:
        raise NotImplementedError

    def _input_widths(self) -> tuple[int, int]:
        return self.features, self.features

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Mixes each pixel with the points that it predicts.

        Returns:
            `(*batch, H, W, features)`.
        """
        return self._definition().apply(self._run_sublayer, as_image("x", x, 2, self.features))

    def offsets(self, x: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """The offsets and weights that a call on `x` gives `jax_deform.deform_aggregate`, for plots and regularisers.

        Returns:
            The offset, `(*batch, H, W, G, K, 2)`, which includes `offset_scale`, and the weights,
            `(*batch, H, W, G, K)`. A removed centre has 0 in both.
        """
        return self._definition().offsets(self._run_sublayer, as_image("x", x, 2, self.features))


@dataclass(eq=False, repr=False)
class DCNv3(_DCN):
    """InternImage's block: `(*batch, H, W, C)` to `(*batch, H, W, features)`.

    It projects the input, takes a softmax-weighted sum of each group's displaced points, and projects again.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_deform.nnx import DCNv3
        >>> x = jnp.ones((1, 8, 8, 2))
        >>> layer = DCNv3(2, groups=2, rngs=nnx.Rngs(0))
        >>> layer(x).shape
        (1, 8, 8, 2)
    """

    def _definition(self) -> dcn.DCNv3:
        return dcn.DCNv3(self, self.precision)


@dataclass(eq=False, repr=False)
class DCNv4(options.DCNv4Options, _DCN):
    """`DCNv3` with one predictor and no softmax: `(*batch, H, W, C)` to `(*batch, H, W, features)`.

    The points' weights start at zero, as published.
    """

    def _definition(self) -> dcn.DCNv4:
        return dcn.DCNv4(self, self.precision)


@dataclass(eq=False, repr=False)
class MultiScaleDeformAttention(options.AttentionOptions, _Block):
    """Deformable DETR's attention: queries of `(*batch, Q, C)` to `(*batch, Q, features)`.

    Each head of a query reads `num_points` points on each of `num_levels` maps.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_deform.nnx import MultiScaleDeformAttention
        >>> query, value = jnp.ones((1, 5, 2)), jnp.ones((1, 4 * 4 + 2 * 2, 2))
        >>> reference = jnp.full((1, 5, 1, 2), 0.5)  # Every query looks about the middle.
        >>> layer = MultiScaleDeformAttention(2, num_heads=2, num_levels=2, rngs=nnx.Rngs(0))
        >>> layer(query, value, reference, ((4, 4), (2, 2))).shape
        (1, 5, 2)
    """

    _family = argument_texts.ATTENTION

    def _definition(self) -> attention.MultiScaleDeformAttention:
        return attention.MultiScaleDeformAttention(self, self.precision)

    def _input_widths(self) -> tuple[int, int]:
        return self.features, self.features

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
        query, value = attention.queries_and_values(query, value, self.features)
        return self._definition().apply(self._run_sublayer, query, value, reference, spatial_shapes, mask)

    def locations(
        self, query: ArrayLike, reference: ArrayLike, spatial_shapes: Sequence[Sequence[int]]
    ) -> tuple[jax.Array, jax.Array]:
        """The points that a call with these arguments reads, as `jax_deform.multi_scale_deform_attention` takes them.

        Returns:
            The locations, `(*batch, Q, heads, points, 2)`, as (x, y) where [0, 1] spans a level, and their weights,
            `(*batch, Q, heads, points)`. `points` has those of all the levels, level by level.
        """
        query = attention.queries(query, self.features)
        return self._definition().locations(self._run_sublayer, query, reference, spatial_shapes)


@dataclass(eq=False, repr=False)
class _RegionPooling(_Block):
    in_features: int

    def _input_widths(self) -> tuple[int, int]:
        width = integer("in_features", self.in_features)
        return width, width


@dataclass(eq=False, repr=False)
class DeformPSRoIPool(options.PSRoIOptions, _RegionPooling):
    """Pools with `jax_deform.deform_psroi_pool`, predicts an offset for each bin with an MLP, and pools again.

    From `(*batch, H, W, D * group_size**2)` and boxes of `(*batch, R, 4)` to `(*batch, R, Ph, Pw, D)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_deform.nnx import DeformPSRoIPool
        >>> x = jnp.ones((1, 8, 8, 12))
        >>> boxes = jnp.array([[[0.0, 1.0, 6.0, 5.0]]])
        >>> layer = DeformPSRoIPool(12, output_size=2, group_size=2, hidden_features=8, rngs=nnx.Rngs(0))
        >>> layer(x, boxes).shape
        (1, 1, 2, 2, 3)
    """

    _family = argument_texts.PS_ROI_POOL

    def _definition(self) -> pooling.DeformPSRoIPool:
        return pooling.DeformPSRoIPool(self, self.precision)

    def __call__(self, x: ArrayLike, boxes: ArrayLike) -> jax.Array:
        """Pools `x` in each box.

        Returns:
            `(*batch, R, Ph, Pw, C / group_size**2)`.
        """
        x = jnp.asarray(as_image("x", x, 2, self.in_features), self.dtype)
        return self._definition().apply(self._run_sublayer, x, boxes)


@dataclass(eq=False, repr=False)
class DeformRoIAlign(options.RoIAlignOptions, _RegionPooling):
    """Pools with `jax_deform.deform_roi_align`, predicts an offset for each bin with an MLP, and pools again.

    From `(*batch, H, W, C)`, or a pyramid of such maps, and boxes of `(*batch, R, 4)` to `(*batch, R, Ph, Pw, C)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_deform.nnx import DeformRoIAlign
        >>> x = jnp.ones((1, 8, 8, 2))
        >>> boxes = jnp.array([[[0.0, 1.0, 6.0, 5.0]]])
        >>> layer = DeformRoIAlign(2, output_size=2, hidden_features=8, rngs=nnx.Rngs(0))
        >>> layer(x, boxes).shape
        (1, 1, 2, 2, 2)
    """

    _family = argument_texts.ROI_ALIGN

    def _definition(self) -> pooling.DeformRoIAlign:
        return pooling.DeformRoIAlign(self, self.precision)

    def __call__(
        self, x: ArrayLike | Sequence[ArrayLike], boxes: ArrayLike, *, level: ArrayLike | None = None
    ) -> jax.Array:
        """Pools `x` in each box.

        Returns:
            `(*batch, R, Ph, Pw, C)`.
        """
        definition = self._definition()
        return definition.apply(self._run_sublayer, definition.maps(x, self.dtype, self.in_features), boxes, level)
