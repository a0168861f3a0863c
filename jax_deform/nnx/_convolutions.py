"""The convolution layers for NNX."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass
from types import MappingProxyType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_deform._core.arguments import IntOrInts, integer
from jax_deform._core.geometry import Padding
from jax_deform._layers import argument_texts, convolution, deformable, options, transposed
from jax_deform._layers.arrays import as_image, is_array, offsets_by_keyword
from jax_deform._layers.convolution import ConvArguments, refuse_custom_convolution
from jax_deform._layers.predicting import OffsetAndMask, PredictingConvolution
from jax_deform._layers.sublayers import LECUN_NORMAL, ZEROS, Initializer
from jax_deform.nnx._layer import Layer

Metadata = Mapping[str, Any]
_NO_METADATA: Metadata = MappingProxyType({})


class _Convolution(Layer):
    """Subclasses declare the dataclass fields, which plain and transposed layers take in different orders."""

    _rank: ClassVar[int] = 2

    in_features: int
    mask: ArrayLike | None
    promote_dtype: Callable[..., Any]

    def __post_init__(
        self,
        kernel_init: Initializer,
        bias_init: Initializer,
        rngs: nnx.Rngs,
        kernel_metadata: Metadata,
        bias_metadata: Metadata,
    ) -> None:
        """Creates the parameters as `nnx.Conv` does, so that one seed gives both layers the same weights."""
        definition = self._definition()
        kernel_shape = definition.kernel_shape(integer("in_features", self.in_features))
        if self.mask is not None:
            self.mask = nnx.data(convolution.kernel_mask(self.mask, kernel_shape))

        def parameter(init: Initializer, shape: tuple[int, ...], metadata: Metadata) -> nnx.Param:
            return nnx.Param(init(rngs.params(), shape, self.param_dtype), **metadata)

        self.kernel = parameter(kernel_init, kernel_shape, kernel_metadata)
        bias_shape = (definition.out_features,)
        self.bias = parameter(bias_init, bias_shape, bias_metadata) if definition.use_bias else nnx.data(None)
        self._add_predictor()

    def _definition(self) -> convolution.Convolution:
        raise NotImplementedError

    def _add_predictor(self) -> None:
        pass

    def _input_widths(self) -> tuple[int, int]:
        return self.in_features, self.in_features

    def _input(self, x: ArrayLike) -> jax.Array:
        return as_image("x", x, self._rank, self.in_features)

    def _operands(self, x: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """x, the kernel and the bias."""
        kernel = convolution.masked_kernel(self.kernel[...], self.mask)
        bias = None if self.bias is None else self.bias[...]
        return self.promote_dtype((self._input(x), kernel, bias), dtype=self.dtype)


def _sharded(y: jax.Array, out_sharding: Any) -> jax.Array:
    if is_array(out_sharding):
        raise TypeError("out_sharding must be a sharding or a PartitionSpec, got an array")
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


@dataclass(eq=False, repr=False)
class _Conv(_Convolution):
    """The arguments of `nnx.Conv`."""

    in_features: int
    out_features: int
    kernel_size: IntOrInts
    strides: IntOrInts | None = 1
    _: KW_ONLY
    padding: Padding = "SAME"
    input_dilation: IntOrInts | None = 1
    kernel_dilation: IntOrInts | None = 1
    feature_group_count: int = 1
    use_bias: bool = True
    mask: ArrayLike | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: InitVar[Initializer] = LECUN_NORMAL
    bias_init: InitVar[Initializer] = ZEROS
    conv_general_dilated: Callable[..., jax.Array] = lax.conv_general_dilated
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype
    preferred_element_type: DTypeLike | None = None
    rngs: InitVar[nnx.Rngs]
    kernel_metadata: InitVar[Metadata] = _NO_METADATA
    bias_metadata: InitVar[Metadata] = _NO_METADATA

    def _arguments(self) -> ConvArguments:
        refuse_custom_convolution("conv_general_dilated", self.conv_general_dilated)
        return ConvArguments(
            rank=self._rank,
            out_features=self.out_features,
            kernel_size=self.kernel_size,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            use_bias=self.use_bias,
            precision=self.precision,
            feature_group_count=self.feature_group_count,
            input_dilation=self.input_dilation,
            preferred_element_type=self.preferred_element_type,
        )


@dataclass(eq=False, repr=False)
class _ConvTranspose(_Convolution):
    """The arguments of `nnx.ConvTranspose`."""

    in_features: int
    out_features: int
    kernel_size: IntOrInts
    strides: IntOrInts | None = None
    _: KW_ONLY
    padding: Padding = "SAME"
    kernel_dilation: IntOrInts | None = None
    use_bias: bool = True
    mask: ArrayLike | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: InitVar[Initializer] = LECUN_NORMAL
    bias_init: InitVar[Initializer] = ZEROS
    transpose_kernel: bool = False
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype
    preferred_element_type: DTypeLike | None = None
    rngs: InitVar[nnx.Rngs]
    kernel_metadata: InitVar[Metadata] = _NO_METADATA
    bias_metadata: InitVar[Metadata] = _NO_METADATA

    def _arguments(self) -> ConvArguments:
        return ConvArguments(
            rank=self._rank,
            out_features=self.out_features,
            kernel_size=self.kernel_size,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            use_bias=self.use_bias,
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
        )


@dataclass(kw_only=True, eq=False, repr=False)
class _Predicting(_Convolution):
    """A convolution with a predictor."""

    guide_features: int | None = None

    def _definition(self) -> PredictingConvolution:
        raise NotImplementedError

    def _add_predictor(self) -> None:
        # The predictor starts at zero, so any key will do. Drawing one from the user's `rngs` would give later layers
        # other weights than they have after a plain convolution.
        self._add_sublayers(nnx.Rngs(0), self.promote_dtype)

    def _input_widths(self) -> tuple[int, int]:
        guide = self.in_features if self.guide_features is None else integer("guide_features", self.guide_features)
        return self.in_features, guide

    def _offsets(
        self,
        x: ArrayLike,
        guide: ArrayLike | None,
        offset: ArrayLike | None,
        mask: ArrayLike | None,
        flow: ArrayLike | None = None,
    ) -> OffsetAndMask:
        def predict(name: str, features: jax.Array) -> jax.Array:
            if features.shape[-1] != (width := self._input_widths()[1]):
                raise ValueError(
                    f"guide, or x without one, must have guide_features = {width} channels, got shape {features.shape}"
                )
            return self._run_sublayer(name, features)

        return self._definition().offsets(predict, self._input(x), guide, offset, mask, flow)


@dataclass(eq=False, repr=False)
class _DeformConv(options.DeformOptions, _Predicting, _Conv):
    _family = argument_texts.CONVOLUTION

    def _definition(self) -> deformable.DeformConv:
        return deformable.DeformConv(self, self._arguments())

    @offsets_by_keyword("x")
    def __call__(
        self,
        x: ArrayLike,
        out_sharding: Any = None,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        flow: ArrayLike | None = None,
    ) -> jax.Array:
        """Convolves `x`, with offsets that are predicted unless the caller gives them.

        Returns:
            `(*batch, *out, out_features)`.
        """
        definition = self._definition()
        offsets = self._offsets(x, guide, offset, mask, flow)
        return _sharded(definition.apply(*self._operands(x), offsets), out_sharding)

    def offsets(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        flow: ArrayLike | None = None,
    ) -> OffsetAndMask:
        """The offset and the mask that a call with these arguments uses, for plots and regularisers.

        Returns:
            The offset, `(*batch, *out, G, K, n)`, and the mask, `(*batch, *out, G, K)` or None.
        """
        return self._offsets(x, guide, offset, mask, flow)


@dataclass(eq=False, repr=False)
class _DeformConvTranspose(options.DeformOptions, _Predicting, _ConvTranspose):
    _family = argument_texts.TRANSPOSED

    def _definition(self) -> transposed.DeformConvTranspose:
        return transposed.DeformConvTranspose(self, self._arguments(), transpose_kernel=self.transpose_kernel)

    @offsets_by_keyword("x")
    def __call__(
        self,
        x: ArrayLike,
        out_sharding: Any = None,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Upsamples `x`, with offsets that are predicted unless the caller gives them.

        Returns:
            `(*batch, *out, out_features)`.
        """
        definition = self._definition()
        offsets = self._offsets(x, guide, offset, mask)
        return _sharded(definition.apply(*self._operands(x), offsets), out_sharding)

    def offsets(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> OffsetAndMask:
        """The offset and the mask that a call with these arguments uses, for plots and regularisers.

        Returns:
            The offset, `(*batch, *in, G, K, n)`, and the mask, `(*batch, *in, G, K)` or None.
        """
        return self._offsets(x, guide, offset, mask)


class DeformConv1D(_DeformConv):
    """`DeformConv2D` for sequences: `(*batch, W, in_features)` to `(*batch, Wo, out_features)`."""

    _rank = 1


class DeformConv2D(_DeformConv):
    """`nnx.Conv` with learnt offsets: `(*batch, H, W, in_features)` to `(*batch, Ho, Wo, out_features)`.

    It takes the arguments of `nnx.Conv`, has the same `kernel` and `bias`, and equals it until it is trained. The
    sublayer `predictor` gives (G, K, 2) offsets, then (G, K) mask logits.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_deform.nnx import DeformConv2D
        >>> x = jnp.ones((1, 8, 8, 2))
        >>> layer = DeformConv2D(2, 4, kernel_size=3, rngs=nnx.Rngs(0))
        >>> layer(x).shape
        (1, 8, 8, 4)
        >>> offset, mask = layer.offsets(x)
        >>> offset.shape, mask.shape
        ((1, 8, 8, 1, 9, 2), (1, 8, 8, 1, 9))
    """


class DeformConv3D(_DeformConv):
    """`DeformConv2D` for volumes: `(*batch, D, H, W, in_features)` to `(*batch, Do, Ho, Wo, out_features)`."""

    _rank = 3


class DeformConvTranspose1D(_DeformConvTranspose):
    """`DeformConvTranspose2D` for sequences: `(*batch, W, in_features)` to `(*batch, Wo, out_features)`."""

    _rank = 1


class DeformConvTranspose2D(_DeformConvTranspose):
    """`nnx.ConvTranspose` with learnt offsets: `(*batch, H, W, in_features)` to `(*batch, Ho, Wo, out_features)`.

    It takes the arguments of `nnx.ConvTranspose`, and equals it until it is trained. Offsets,
    `(*batch, H, W, G, K, 2)`, move where each input pixel is written. The predictor is pointwise.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_deform.nnx import DeformConvTranspose2D
        >>> x = jnp.ones((1, 8, 8, 2))
        >>> layer = DeformConvTranspose2D(2, 4, kernel_size=3, strides=2, rngs=nnx.Rngs(0))
        >>> layer(x).shape
        (1, 16, 16, 4)
    """


class DeformConvTranspose3D(_DeformConvTranspose):
    """`DeformConvTranspose2D` for volumes: `(*batch, D, H, W, in_features)` to `(*batch, Do, Ho, Wo, out_features)`."""

    _rank = 3


@dataclass(eq=False, repr=False)
class DepthDeformConv2D(options.DepthOptions, _Predicting, _Conv):
    """A `DeformConv2D` whose taps count less the further their depth is from that of the window's centre.

    From `(*batch, H, W, in_features)` and a depth of `(*batch, H, W, 1)` to `(*batch, Ho, Wo, out_features)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_deform.nnx import DepthDeformConv2D
        >>> x = jnp.ones((1, 8, 8, 2))
        >>> depth = jnp.ones((1, 8, 8, 1))
        >>> layer = DepthDeformConv2D(2, 4, kernel_size=3, alpha=2.0, rngs=nnx.Rngs(0))
        >>> layer(x, depth).shape
        (1, 8, 8, 4)
    """

    _family = argument_texts.DEPTH

    def _definition(self) -> deformable.DepthDeformConv:
        return deformable.DepthDeformConv(self, self._arguments())

    @offsets_by_keyword("x", "depth")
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
        """Convolves `x`, fading each tap by its difference in `depth`.

        Returns:
            `(*batch, Ho, Wo, out_features)`.
        """
        definition = self._definition()
        offsets = self._offsets(x, guide, offset, mask)
        return _sharded(definition.apply(*self._operands(x), offsets, depth), out_sharding)

    def offsets(
        self,
        x: ArrayLike,
        depth: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> OffsetAndMask:
        """The offset and the mask that a call uses, before `depth` gates and fades them.

        Returns:
            The offset, `(*batch, *grid, G, K, n)`, and the mask, `(*batch, *grid, G, K)` or None.
        """
        return self._offsets(x, guide, offset, mask)


@dataclass(eq=False, repr=False)
class EquiConv2D(options.CommonOptions, _Conv):
    """`nnx.Conv` on the sphere of a panorama: `(*batch, H, W, in_features)` to `(*batch, Ho, Wo, out_features)`.

    Its offsets are fixed, so its parameters are those of `nnx.Conv`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_deform.nnx import EquiConv2D
        >>> x = jnp.ones((1, 4, 8, 2))
        >>> layer = EquiConv2D(2, 4, kernel_size=3, rngs=nnx.Rngs(0))
        >>> layer(x).shape
        (1, 4, 8, 4)
    """

    _family = argument_texts.PANORAMA

    def _definition(self) -> convolution.EquiConv:
        return convolution.EquiConv(self, self._arguments())

    def __call__(self, x: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """Convolves a panorama.

        Returns:
            `(*batch, Ho, Wo, out_features)`.
        """
        return _sharded(self._definition().apply(*self._operands(x)), out_sharding)
