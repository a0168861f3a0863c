"""The NNX layers that wrap an operator in plain sublayers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_deform._core.arguments import IntOrInts, integer
from jax_deform._layers import attention, dcn, pooling
from jax_deform._layers.definition import as_image
from jax_deform.nnx._layer import Layer


class _DCN(Layer):
    features: int

    def __call__(self, x: ArrayLike) -> jax.Array:
        """From `(*batch, H, W, features)` to the same shape."""
        return self._definition().apply(self._run, as_image("x", x, 2, self.features))


class DCNv3(_DCN):
    """InternImage's block, from `(*batch, H, W, features)` to the same shape.

    It projects the input, takes a softmax-weighted sum of each group's displaced points, and projects again.

    Args:
        kernel_size: The grid of points; an int or (kh, kw).
        groups: The number of channel groups, each with points of its own.
        offset_scale: Scales the offsets, and the grid about its centre.
        dw_kernel_size: Of the depthwise convolution that feeds the predictors; `kernel_size` if None.
        center_feature_scale: Whether a learnt gate blends each group's sum with the projected input.
        remove_center: Whether to leave out the grid's middle point.
        implementation, reproducible: As in `jax_deform.deform_conv`.
    """

    _definition_class = dcn.DCNv3

    def __init__(
        self,
        features: int,
        kernel_size: IntOrInts = 3,
        *,
        groups: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: IntOrInts | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        rngs: nnx.Rngs,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        self._keep_options(locals())
        self._add_sublayers(self.features, rngs)


class DCNv4(_DCN):
    """`DCNv3` with one predictor and no softmax, from `(*batch, H, W, features)` to the same shape.

    `dw_kernel_size=None` means no depthwise convolution, and `output_bias` gives the last projection a bias. The
    points' weights start at zero, as published.
    """

    _definition_class = dcn.DCNv4

    def __init__(
        self,
        features: int,
        kernel_size: IntOrInts = 3,
        *,
        groups: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: IntOrInts | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        rngs: nnx.Rngs,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        self._keep_options(locals())
        self._add_sublayers(self.features, rngs)


class MultiScaleDeformAttention(Layer):
    """Deformable DETR's attention: each head of a query reads `num_points` points on each of `num_levels` maps.

    From queries of `(*batch, Q, features)` to the same shape.
    """

    _definition_class = attention.MultiScaleDeformAttention

    features: int

    def __init__(
        self,
        features: int = 256,
        *,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        rngs: nnx.Rngs,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        self._keep_options(locals())
        self._add_sublayers(self.features, rngs)

    def __call__(
        self,
        query: ArrayLike,
        value: ArrayLike,
        reference: ArrayLike,
        spatial_shapes: Sequence[Sequence[int]],
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Returns `(*batch, Q, features)`.

        Args:
            query: `(*batch, Q, features)`, with any position embedding already added.
            value: `(*batch, sum of H * W, features)`: the levels' pixels end to end.
            reference: `(*batch, Q, L or 1, 2 or 4)`: points (x, y) or boxes (cx, cy, w, h), where [0, 1] spans a level.
            spatial_shapes: The static `(H, W)` of each of the `L` levels.
            mask: `(*batch, sum of H * W)`, True where `value` is valid.
        """
        query, value = attention.queries_and_values(query, value, self.features)
        return self._definition().apply(self._run, query, value, reference, spatial_shapes, mask)


class _RegionPooling(Layer):
    in_features: int

    def __call__(self, x: ArrayLike, boxes: ArrayLike) -> jax.Array:
        """Pools `x`, `(*batch, H, W, in_features)`, in `boxes`, `(*batch, R, 4)` as (x1, y1, x2, y2)."""
        x = jnp.asarray(as_image("x", x, 2, self.in_features), self.dtype)
        return self._definition().apply(self._run, x, boxes)


class DeformPSRoIPool(_RegionPooling):
    """Pools with `jax_deform.deform_psroi_pool`, predicts an offset for each bin with an MLP, and pools again.

    From `(*batch, H, W, D * group_size**2)` and boxes of `(*batch, R, 4)` to `(*batch, R, Ph, Pw, D)`. It takes the
    operator's keywords. `hidden_features` is the MLP's width, and `modulated` scales each bin by a predicted sigmoid.
    """

    _definition_class = pooling.DeformPSRoIPool

    def __init__(
        self,
        in_features: int,
        *,
        output_size: IntOrInts,
        group_size: int,
        spatial_scale: float = 1.0,
        samples_per_bin: int = 4,
        offset_scale: float = 0.1,
        hidden_features: int = 1024,
        modulated: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        rngs: nnx.Rngs,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        self._keep_options(locals())
        self.in_features = integer("in_features", in_features)
        self._add_sublayers(self.in_features, rngs)


class DeformRoIAlign(_RegionPooling):
    """`DeformPSRoIPool` around `jax_deform.deform_roi_align`, whose keywords it takes.

    From `(*batch, H, W, in_features)` and boxes of `(*batch, R, 4)` to `(*batch, R, Ph, Pw, in_features)`.
    """

    _definition_class = pooling.DeformRoIAlign

    def __init__(
        self,
        in_features: int,
        *,
        output_size: IntOrInts,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 2,
        offset_scale: float = 0.1,
        hidden_features: int = 1024,
        modulated: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        rngs: nnx.Rngs,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        self._keep_options(locals())
        self.in_features = integer("in_features", in_features)
        self._add_sublayers(self.in_features, rngs)
