"""The convolution layers for NNX."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_deform._core.arguments import IntOrInts, integer
from jax_deform._core.geometry import Boundary, Padding
from jax_deform._layers import convolution, deformable, transposed
from jax_deform._layers.definition import as_image
from jax_deform._layers.deformable import Activation, OffsetAndMask, twice_sigmoid
from jax_deform._layers.sublayers import LECUN_NORMAL, ZEROS, Initializer
from jax_deform.nnx._layer import Layer

_NO_METADATA: Mapping[str, Any] = MappingProxyType({})


class _Convolution(Layer):
    out_features: int

    def _create(self, arguments: dict[str, Any]) -> None:
        """Creates the parameters as `nnx.Conv` does, so that one seed gives both layers the same weights."""
        self._keep_options(arguments)
        self.in_features = integer("in_features", arguments["in_features"])
        self.use_bias = bool(arguments["use_bias"])
        self.promote_dtype = arguments["promote_dtype"]
        self.kernel_shape = self._definition().kernel_shape(self.in_features)
        self.mask = convolution.kernel_mask(arguments["mask"], self.kernel_shape)

        def parameter(name: str, shape: tuple[int, ...]) -> nnx.Param:
            value = arguments[f"{name}_init"](arguments["rngs"].params(), shape, self.param_dtype)
            return nnx.Param(value, **arguments[f"{name}_metadata"])

        self.kernel = parameter("kernel", self.kernel_shape)
        self.bias = parameter("bias", (self.out_features,)) if self.use_bias else nnx.data(None)

    def _input(self, x: ArrayLike) -> jax.Array:
        return as_image("x", x, self._rank, self.in_features)

    def _convolve(self, x: ArrayLike, out_sharding: Any, **arrays: Any) -> jax.Array:
        kernel = convolution.masked_kernel(self.kernel[...], self.mask)
        bias = None if self.bias is None else self.bias[...]
        y = self._definition().apply(*self.promote_dtype((self._input(x), kernel, bias), dtype=self.dtype), **arrays)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


class _Predicting(_Convolution):
    def _create(self, arguments: dict[str, Any]) -> None:
        super()._create(arguments)
        width = arguments["guide_features"]
        self.guide_features = self.in_features if width is None else integer("guide_features", width)
        # The predictor starts at zero. Keys of its own leave every later layer's weights as in the plain network.
        self._add_sublayers(self.guide_features, nnx.Rngs(0), promote_dtype=self.promote_dtype)

    def _offsets(self, x: ArrayLike, guide: Any, offset: Any, mask: Any) -> OffsetAndMask:
        return self._definition().offsets(self._predict, self._input(x), guide, offset, mask)

    def _predict(self, name: str, features: jax.Array) -> jax.Array:
        if features.shape[-1] != self.guide_features:
            raise ValueError(
                f"guide, or x without one, must have guide_features = {self.guide_features} channels, got shape"
                f" {features.shape}"
            )
        return self._run(name, features)


class _Deformable(_Predicting):
    def __call__(
        self,
        x: ArrayLike,
        out_sharding: Any = None,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Convolves `x`, `(*batch, *in, in_features)`, to `(*batch, *out, out_features)`.

        Offsets are predicted from `x`, or from `guide`, `(*batch, *in, guide_features)`, unless the caller gives an
        `offset` and perhaps a `mask`, in the shapes that `offsets` returns.
        """
        offset, mask = self._offsets(x, guide, offset, mask)
        return self._convolve(x, out_sharding, offset=offset, mask=mask)

    def offsets(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> OffsetAndMask:
        """The offset, `(*batch, *grid, G, K, n)`, and the mask, `(*batch, *grid, G, K)` or None, that a call uses.

        `grid` is the output's spatial shape, or the input's in a transposed layer.
        """
        return self._offsets(x, guide, offset, mask)


class _DeformConv(_Deformable):
    _definition_class = deformable.DeformConv

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: IntOrInts,
        strides: IntOrInts | None = 1,
        *,
        padding: Padding = "SAME",
        input_dilation: IntOrInts | None = 1,
        kernel_dilation: IntOrInts | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        conv_general_dilated: Callable[..., jax.Array] = lax.conv_general_dilated,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = _NO_METADATA,
        bias_metadata: Mapping[str, Any] = _NO_METADATA,
        offset_groups: int = 1,
        modulated: bool = True,
        boundary: Boundary = "zeros",
        max_offset: float | None = None,
        mask_activation: Activation = twice_sigmoid,
        predict_offsets: bool = True,
        guide_features: int | None = None,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        self._create(locals())


class _DeformConvTranspose(_Deformable):
    _definition_class = transposed.DeformConvTranspose

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: IntOrInts,
        strides: IntOrInts | None = None,
        *,
        padding: Padding = "SAME",
        kernel_dilation: IntOrInts | None = None,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        transpose_kernel: bool = False,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = _NO_METADATA,
        bias_metadata: Mapping[str, Any] = _NO_METADATA,
        offset_groups: int = 1,
        modulated: bool = True,
        boundary: Boundary = "zeros",
        max_offset: float | None = None,
        mask_activation: Activation = twice_sigmoid,
        predict_offsets: bool = True,
        guide_features: int | None = None,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        self._create(locals())


class DeformConv1D(_DeformConv):
    """`DeformConv2D` for sequences: `(*batch, W, in_features)` to `(*batch, Wo, out_features)`.

    It also takes `padding="CAUSAL"`, which clamps offsets so that no tap lands after its window's last position.
    """

    _rank = 1


class DeformConv2D(_DeformConv):
    """`nnx.Conv` with learnt offsets: `(*batch, H, W, in_features)` to `(*batch, Ho, Wo, out_features)`.

    It takes the arguments of `nnx.Conv`, has the same `kernel` and `bias`, and equals it until it is trained. An int
    `kernel_size` covers both axes. The sublayer `predictor` gives (G, K, 2) offsets, then (G, K) mask logits.

    Args:
        offset_groups: G, the number of channel groups with offsets of their own.
        modulated: Whether to predict a mask as well.
        boundary: What lies outside the input: "zeros", "edge" or "wrap"; one string, or one per axis.
        max_offset: Bounds a predicted offset `o` as `max_offset * tanh(o / max_offset)`.
        mask_activation: From logits to the mask; `2 * sigmoid` by default.
        predict_offsets: If False there is no predictor, and every call must give `offset`.
        guide_features: The width of the `guide` that calls will give, if it is not `in_features`.
        implementation, reproducible: As in `jax_deform.deform_conv`.
    """

    _rank = 2


class DeformConv3D(_DeformConv):
    """`DeformConv2D` for volumes: `(*batch, D, H, W, in_features)` to `(*batch, Do, Ho, Wo, out_features)`."""

    _rank = 3


class DeformConvTranspose1D(_DeformConvTranspose):
    """`DeformConvTranspose2D` for sequences: `(*batch, W, in_features)` to `(*batch, Wo, out_features)`."""

    _rank = 1


class DeformConvTranspose2D(_DeformConvTranspose):
    """`nnx.ConvTranspose` with learnt offsets: `(*batch, H, W, in_features)` to `(*batch, Ho, Wo, out_features)`.

    It takes the arguments of `nnx.ConvTranspose` and those that `DeformConv2D` adds. Offsets,
    `(*batch, H, W, G, K, 2)`, move where each input pixel is written, so `offset_groups` divides `out_features`.
    The predictor is pointwise.
    """

    _rank = 2


class DeformConvTranspose3D(_DeformConvTranspose):
    """`DeformConvTranspose2D` for volumes: `(*batch, D, H, W, in_features)` to `(*batch, Do, Ho, Wo, out_features)`."""

    _rank = 3


class DepthDeformConv2D(_Predicting):
    """A `DeformConv2D` whose taps count less the further their depth is from that of the window's centre.

    It has no `boundary` and no "CIRCULAR" padding. `alpha` and `gated` are those of `jax_deform.depth_deform_conv`.
    From `(*batch, H, W, in_features)` and a depth of `(*batch, H, W, 1)` to `(*batch, Ho, Wo, out_features)`.
    """

    _definition_class = deformable.DepthDeformConv

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: IntOrInts,
        strides: IntOrInts | None = 1,
        *,
        padding: Padding = "SAME",
        input_dilation: IntOrInts | None = 1,
        kernel_dilation: IntOrInts | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        conv_general_dilated: Callable[..., jax.Array] = lax.conv_general_dilated,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = _NO_METADATA,
        bias_metadata: Mapping[str, Any] = _NO_METADATA,
        offset_groups: int = 1,
        modulated: bool = True,
        max_offset: float | None = None,
        mask_activation: Activation = twice_sigmoid,
        predict_offsets: bool = True,
        guide_features: int | None = None,
        alpha: float = 1.0,
        gated: bool = False,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        self._create(locals())

    def __call__(
        self,
        x: ArrayLike,
        depth: ArrayLike,
        out_sharding: Any = None,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """As a call of `DeformConv2D`, with `depth` of shape `(*batch, H, W, 1)`."""
        offset, mask = self._offsets(x, guide, offset, mask)
        return self._convolve(x, out_sharding, depth=depth, offset=offset, mask=mask)

    def offsets(
        self,
        x: ArrayLike,
        depth: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> OffsetAndMask:
        """As `DeformConv2D.offsets`: the offset and the mask before `depth` gates and fades them."""
        return self._offsets(x, guide, offset, mask)


class EquiConv2D(_Convolution):
    """`nnx.Conv` on the sphere of a panorama: `(*batch, H, W, in_features)` to `(*batch, Ho, Wo, out_features)`.

    Its offsets are fixed, so its parameters are those of `nnx.Conv`. Padding is "SAME", and there is no dilation.
    """

    _definition_class = convolution.EquiConv

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: IntOrInts,
        strides: IntOrInts | None = 1,
        *,
        padding: Padding = "SAME",
        input_dilation: IntOrInts | None = 1,
        kernel_dilation: IntOrInts | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = ZEROS,
        conv_general_dilated: Callable[..., jax.Array] = lax.conv_general_dilated,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = _NO_METADATA,
        bias_metadata: Mapping[str, Any] = _NO_METADATA,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        self._create(locals())

    def __call__(self, x: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """Convolves `x`, `(*batch, H, W, in_features)`, to `(*batch, Ho, Wo, out_features)`."""
        return self._convolve(x, out_sharding)
