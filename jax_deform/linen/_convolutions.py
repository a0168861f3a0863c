"""The convolution layers for Linen."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen import dtypes
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_deform._core.arguments import IntOrInts
from jax_deform._core.geometry import Padding
from jax_deform._layers import argument_texts, convolution, deformable, options, transposed
from jax_deform._layers.arrays import as_image, offsets_by_keyword
from jax_deform._layers.convolution import ConvArguments, refuse_custom_convolution
from jax_deform._layers.predicting import OffsetAndMask, PredictingConvolution
from jax_deform._layers.sublayers import LECUN_NORMAL, ZEROS, Initializer
from jax_deform.linen._layer import Layer, runner


class _Conv(Layer):
    """The arguments of `linen.Conv`."""

    _rank: ClassVar[int] = 2

    features: int
    kernel_size: IntOrInts
    strides: IntOrInts | None = 1
    padding: Padding = "SAME"
    input_dilation: IntOrInts | None = 1
    kernel_dilation: IntOrInts | None = 1
    feature_group_count: int = 1
    use_bias: bool = True
    mask: ArrayLike | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = LECUN_NORMAL
    bias_init: Initializer = ZEROS
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype
    conv_general_dilated: Callable[..., jax.Array] | None = None
    conv_general_dilated_cls: Any = None

    @nn.nowrap
    def _arguments(self) -> ConvArguments:
        refuse_custom_convolution("conv_general_dilated", self.conv_general_dilated)
        refuse_custom_convolution("conv_general_dilated_cls", self.conv_general_dilated_cls)
        return ConvArguments(
            rank=self._rank,
            out_features=self.features,
            kernel_size=self.kernel_size,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            use_bias=self.use_bias,
            precision=self.precision,
            feature_group_count=self.feature_group_count,
            input_dilation=self.input_dilation,
        )


class _ConvTranspose(Layer):
    """The arguments of `linen.ConvTranspose`."""

    _rank: ClassVar[int] = 2

    features: int
    kernel_size: IntOrInts
    strides: IntOrInts | None = None
    padding: Padding = "SAME"
    kernel_dilation: IntOrInts | None = None
    use_bias: bool = True
    mask: ArrayLike | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer = LECUN_NORMAL
    bias_init: Initializer = ZEROS
    transpose_kernel: bool = False
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype
    preferred_element_type: DTypeLike | None = None

    @nn.nowrap
    def _arguments(self) -> ConvArguments:
        return ConvArguments(
            rank=self._rank,
            out_features=self.features,
            kernel_size=self.kernel_size,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            use_bias=self.use_bias,
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
        )


def _operands(
    layer: _Conv | _ConvTranspose, definition: convolution.Convolution, x: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """x, the kernel and the bias. Call this function from a compact method, as it declares parameters."""
    x, bias = as_image("x", x, definition.rank), None
    kernel = layer.param("kernel", layer.kernel_init, definition.kernel_shape(x.shape[-1]), layer.param_dtype)
    if definition.use_bias:
        bias = layer.param("bias", layer.bias_init, (definition.out_features,), layer.param_dtype)
    return layer.promote_dtype(x, convolution.masked_kernel(kernel, layer.mask), bias, dtype=layer.dtype)


def _offsets(
    layer: _Conv | _ConvTranspose,
    definition: PredictingConvolution,
    x: ArrayLike,
    guide: ArrayLike | None,
    offset: ArrayLike | None,
    mask: ArrayLike | None,
    flow: ArrayLike | None = None,
) -> OffsetAndMask:
    x = as_image("x", x, definition.rank)
    run = runner(definition, x.shape[-1], layer.dtype, layer.param_dtype, layer.promote_dtype)
    return definition.offsets(run, x, guide, offset, mask, flow)


class _DeformConv(options.DeformOptions, _Conv):
    _family = argument_texts.CONVOLUTION

    @nn.nowrap
    def _definition(self) -> deformable.DeformConv:
        return deformable.DeformConv(self, self._arguments())

    @nn.compact
    @offsets_by_keyword("x")
    def __call__(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        flow: ArrayLike | None = None,
    ) -> jax.Array:
        """Convolves `x`, with offsets that are predicted unless the caller gives them.

        Returns:
            `(*batch, *out, features)`.
        """
        definition = self._definition()
        offsets = _offsets(self, definition, x, guide, offset, mask, flow)
        return definition.apply(*_operands(self, definition, x), offsets)

    @nn.compact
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
        return _offsets(self, self._definition(), x, guide, offset, mask, flow)


class _DeformConvTranspose(options.DeformOptions, _ConvTranspose):
    _family = argument_texts.TRANSPOSED

    @nn.nowrap
    def _definition(self) -> transposed.DeformConvTranspose:
        return transposed.DeformConvTranspose(self, self._arguments(), transpose_kernel=self.transpose_kernel)

    @nn.compact
    @offsets_by_keyword("x")
    def __call__(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Upsamples `x`, with offsets that are predicted unless the caller gives them.

        Returns:
            `(*batch, *out, features)`.
        """
        definition = self._definition()
        offsets = _offsets(self, definition, x, guide, offset, mask)
        return definition.apply(*_operands(self, definition, x), offsets)

    @nn.compact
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
        return _offsets(self, self._definition(), x, guide, offset, mask)


class DeformConv1D(_DeformConv):
    """`DeformConv2D` for sequences: `(*batch, W, C)` to `(*batch, Wo, features)`."""

    _rank = 1


class DeformConv2D(_DeformConv):
    """`linen.Conv` with learnt offsets: `(*batch, H, W, C)` to `(*batch, Ho, Wo, features)`.

    It takes the arguments of `linen.Conv`, has the same `kernel` and `bias`, and equals it until it is trained. The
    sublayer `predictor` gives (G, K, 2) offsets, then (G, K) mask logits.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_deform.linen import DeformConv2D
        >>> x = jnp.ones((1, 8, 8, 2))
        >>> layer = DeformConv2D(4, kernel_size=3)
        >>> variables = layer.init(jax.random.key(0), x)
        >>> layer.apply(variables, x).shape
        (1, 8, 8, 4)
        >>> offset, mask = layer.apply(variables, x, method="offsets")
        >>> offset.shape, mask.shape
        ((1, 8, 8, 1, 9, 2), (1, 8, 8, 1, 9))
    """


class DeformConv3D(_DeformConv):
    """`DeformConv2D` for volumes: `(*batch, D, H, W, C)` to `(*batch, Do, Ho, Wo, features)`."""

    _rank = 3


class DeformConvTranspose1D(_DeformConvTranspose):
    """`DeformConvTranspose2D` for sequences: `(*batch, W, C)` to `(*batch, Wo, features)`."""

    _rank = 1


class DeformConvTranspose2D(_DeformConvTranspose):
    """`linen.ConvTranspose` with learnt offsets: `(*batch, H, W, C)` to `(*batch, Ho, Wo, features)`.

    It takes the arguments of `linen.ConvTranspose`, and equals it until it is trained. Offsets,
    `(*batch, H, W, G, K, 2)`, move where each input pixel is written. The predictor is pointwise.
    """


class DeformConvTranspose3D(_DeformConvTranspose):
    """`DeformConvTranspose2D` for volumes: `(*batch, D, H, W, C)` to `(*batch, Do, Ho, Wo, features)`."""

    _rank = 3


class DepthDeformConv2D(options.DepthOptions, _Conv):
    """A `DeformConv2D` whose taps count less the further their depth is from that of the window's centre.

    From `(*batch, H, W, C)` and a depth of `(*batch, H, W, 1)` to `(*batch, Ho, Wo, features)`.
    """

    _family = argument_texts.DEPTH

    @nn.nowrap
    def _definition(self) -> deformable.DepthDeformConv:
        return deformable.DepthDeformConv(self, self._arguments())

    @nn.compact
    @offsets_by_keyword("x", "depth")
    def __call__(
        self,
        x: ArrayLike,
        depth: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Convolves `x`, fading each tap by its difference in `depth`.

        Returns:
            `(*batch, Ho, Wo, features)`.
        """
        definition = self._definition()
        offsets = _offsets(self, definition, x, guide, offset, mask)
        return definition.apply(*_operands(self, definition, x), offsets, depth)

    @nn.compact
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
        return _offsets(self, self._definition(), x, guide, offset, mask)


class EquiConv2D(options.CommonOptions, _Conv):
    """`linen.Conv` on the sphere of a panorama: `(*batch, H, W, C)` to `(*batch, Ho, Wo, features)`.

    Its offsets are fixed, so its parameters are those of `linen.Conv`.
    """

    _family = argument_texts.PANORAMA

    @nn.nowrap
    def _definition(self) -> convolution.EquiConv:
        return convolution.EquiConv(self, self._arguments())

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        """Convolves a panorama.

        Returns:
            `(*batch, Ho, Wo, features)`.
        """
        definition = self._definition()
        return definition.apply(*_operands(self, definition, x))
