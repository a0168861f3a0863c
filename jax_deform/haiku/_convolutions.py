"""The convolution layers for Haiku."""

import math
from dataclasses import dataclass
from typing import ClassVar

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts
from jax_deform._core.arrays import spatial_axes
from jax_deform._core.geometry import Padding
from jax_deform._layers import argument_texts, convolution, deformable, options, transposed
from jax_deform._layers.arrays import as_features, as_float, as_image, offsets_by_keyword
from jax_deform._layers.convolution import ConvArguments
from jax_deform._layers.predicting import OffsetAndMask, PredictingConvolution
from jax_deform.haiku._options import HaikuPadding, channels_first, conv_arguments, sizes
from jax_deform.haiku._sublayers import runner


class _Convolution(hk.Module):
    """Subclasses declare the dataclass fields, which plain and transposed layers take in different orders."""

    _rank: ClassVar[int] = 2

    w_init: hk.initializers.Initializer | None
    b_init: hk.initializers.Initializer | None
    data_format: str
    mask: ArrayLike | None

    def __post_init__(self) -> None:  # type: ignore[override]
        hk.Module.__init__(self, name=self.name)
        self._definition()  # A bad option fails where it was written.
        self._channels_first = channels_first(self.data_format)

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> convolution.Convolution:
        raise NotImplementedError


# The helpers below are functions, because a mixed-precision policy casts the arguments and result of every method.


def _channels_last(layer: _Convolution, name: str, image: ArrayLike) -> jax.Array:
    if not layer._channels_first:
        return as_image(name, image, layer._rank)
    return jnp.moveaxis(as_features(name, image, ("C", *spatial_axes(layer._rank))), -layer._rank - 1, -1)


def _in_data_format(layer: _Convolution, y: jax.Array) -> jax.Array:
    return jnp.moveaxis(y, -1, -layer._rank - 1) if layer._channels_first else y


def _operands(
    layer: _Convolution, definition: convolution.Convolution, x: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """x with its channels last, the kernel and the bias."""
    x = _channels_last(layer, "x", as_float("x", x))
    shape = definition.kernel_shape(x.shape[-1])
    fan_in = math.prod(shape) / definition.out_features
    w_init = layer.w_init or hk.initializers.TruncatedNormal(1 / math.sqrt(fan_in))
    kernel, bias = hk.get_parameter("w", shape, x.dtype, init=w_init), None
    if definition.use_bias:
        bias_shape = (definition.out_features,) + (1,) * layer._rank * layer._channels_first
        bias = hk.get_parameter("b", bias_shape, x.dtype, init=layer.b_init or jnp.zeros).ravel()
    return x, convolution.masked_kernel(kernel, layer.mask), bias


def _offsets(
    layer: _Convolution,
    definition: PredictingConvolution,
    x: ArrayLike,
    guide: ArrayLike | None,
    offset: ArrayLike | None,
    mask: ArrayLike | None,
    flow: ArrayLike | None = None,
) -> OffsetAndMask:
    x = _channels_last(layer, "x", x)
    guide = None if guide is None else _channels_last(layer, "guide", guide)
    return definition.offsets(runner(definition, x.shape[-1]), x, guide, offset, mask, flow)


@dataclass(eq=False, repr=False)
class _Conv(_Convolution):
    """The arguments of `hk.Conv2D`."""

    output_channels: int
    kernel_shape: IntOrInts
    stride: IntOrInts = 1
    rate: IntOrInts = 1
    padding: HaikuPadding = "SAME"
    with_bias: bool = True
    w_init: hk.initializers.Initializer | None = None
    b_init: hk.initializers.Initializer | None = None
    data_format: str = "NHWC"
    mask: ArrayLike | None = None
    feature_group_count: int = 1
    name: str | None = None  # type: ignore[assignment]

    @hk.transparent
    def _arguments(self, precision: lax.PrecisionLike) -> ConvArguments:
        return conv_arguments(
            self._rank,
            self.output_channels,
            self.kernel_shape,
            self.stride,
            self.padding,
            self.with_bias,
            precision,
            self.rate,
            self.feature_group_count,
        )


@dataclass(eq=False, repr=False)
class _ConvTranspose(_Convolution):
    """The arguments of `hk.Conv2DTranspose`."""

    output_channels: int
    kernel_shape: IntOrInts
    stride: IntOrInts = 1
    output_shape: IntOrInts | None = None
    padding: Padding = "SAME"
    with_bias: bool = True
    w_init: hk.initializers.Initializer | None = None
    b_init: hk.initializers.Initializer | None = None
    data_format: str = "NHWC"
    mask: ArrayLike | None = None
    name: str | None = None  # type: ignore[assignment]

    @hk.transparent
    def _arguments(self, precision: lax.PrecisionLike) -> ConvArguments:
        return conv_arguments(
            self._rank, self.output_channels, self.kernel_shape, self.stride, self.padding, self.with_bias, precision
        )


class _DeformConv(options.DeformOptions, _Conv):
    _family = argument_texts.CONVOLUTION

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> deformable.DeformConv:
        return deformable.DeformConv(self, self._arguments(precision))

    @offsets_by_keyword("x")
    def __call__(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        flow: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
    ) -> jax.Array:
        """Convolves `x`, with offsets that are predicted unless the caller gives them.

        `x`, `guide` and the result follow `data_format`. `offset`, `mask` and `flow` never do.

        Returns:
            `(*batch, *out, output_channels)`.
        """
        definition = self._definition(precision)
        offsets = _offsets(self, definition, x, guide, offset, mask, flow)
        return _in_data_format(self, definition.apply(*_operands(self, definition, x), offsets))

    @hk.name_like("__call__")
    def offsets(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        flow: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
    ) -> OffsetAndMask:
        """The offset and the mask that a call with these arguments uses, for plots and regularisers.

        Returns:
            The offset, `(*batch, *out, G, K, n)`, and the mask, `(*batch, *out, G, K)` or None.
        """
        return _offsets(self, self._definition(precision), x, guide, offset, mask, flow)


class _DeformConvTranspose(options.DeformOptions, _ConvTranspose):
    _family = argument_texts.TRANSPOSED

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> transposed.DeformConvTranspose:
        shape = None if self.output_shape is None else sizes("output_shape", self.output_shape, self._rank)
        return transposed.DeformConvTranspose(self, self._arguments(precision), outputs_first=True, output_shape=shape)

    @offsets_by_keyword("x")
    def __call__(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
    ) -> jax.Array:
        """Upsamples `x`, with offsets that are predicted unless the caller gives them.

        `x`, `guide` and the result follow `data_format`. `offset` and `mask` never do.

        Returns:
            `(*batch, *out, output_channels)`.
        """
        definition = self._definition(precision)
        offsets = _offsets(self, definition, x, guide, offset, mask)
        return _in_data_format(self, definition.apply(*_operands(self, definition, x), offsets))

    @hk.name_like("__call__")
    def offsets(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
    ) -> OffsetAndMask:
        """The offset and the mask that a call with these arguments uses, for plots and regularisers.

        Returns:
            The offset, `(*batch, *in, G, K, n)`, and the mask, `(*batch, *in, G, K)` or None.
        """
        return _offsets(self, self._definition(precision), x, guide, offset, mask)


@dataclass(eq=False, repr=False)
class DeformConv1D(_DeformConv):
    """`DeformConv2D` for sequences: `(*batch, W, C)` to `(*batch, Wo, output_channels)`."""

    _rank = 1

    data_format: str = "NWC"


@dataclass(eq=False, repr=False)
class DeformConv2D(_DeformConv):
    """`hk.Conv2D` with learnt offsets: `(*batch, H, W, C)` to `(*batch, Ho, Wo, output_channels)`.

    It takes the arguments of `hk.Conv2D`, has the same `w` and `b`, and equals it until it is trained. The sublayer
    `predictor` gives (G, K, 2) offsets, then (G, K) mask logits.

    Examples:
        >>> import haiku as hk
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_deform.haiku import DeformConv2D
        >>> x = jnp.ones((1, 8, 8, 2))
        >>> def forward(x):
        ...     return DeformConv2D(4, kernel_shape=3)(x)
        >>> model = hk.transform(forward)
        >>> params = model.init(jax.random.key(0), x)
        >>> model.apply(params, None, x).shape
        (1, 8, 8, 4)
    """


@dataclass(eq=False, repr=False)
class DeformConv3D(_DeformConv):
    """`DeformConv2D` for volumes: `(*batch, D, H, W, C)` to `(*batch, Do, Ho, Wo, output_channels)`."""

    _rank = 3

    data_format: str = "NDHWC"


@dataclass(eq=False, repr=False)
class DeformConvTranspose1D(_DeformConvTranspose):
    """`DeformConvTranspose2D` for sequences: `(*batch, W, C)` to `(*batch, Wo, output_channels)`."""

    _rank = 1

    data_format: str = "NWC"


@dataclass(eq=False, repr=False)
class DeformConvTranspose2D(_DeformConvTranspose):
    """`hk.Conv2DTranspose` with learnt offsets: `(*batch, H, W, C)` to `(*batch, Ho, Wo, output_channels)`.

    It takes the arguments of `hk.Conv2DTranspose`, and equals it until it is trained. Offsets,
    `(*batch, H, W, G, K, 2)`, move where each input pixel is written. The predictor is pointwise.
    """


@dataclass(eq=False, repr=False)
class DeformConvTranspose3D(_DeformConvTranspose):
    """`DeformConvTranspose2D` for volumes: `(*batch, D, H, W, C)` to `(*batch, Do, Ho, Wo, output_channels)`."""

    _rank = 3

    data_format: str = "NDHWC"


@dataclass(eq=False, repr=False)
class DepthDeformConv2D(options.DepthOptions, _Conv):
    """A `DeformConv2D` whose taps count less the further their depth is from that of the window's centre.

    From `(*batch, H, W, C)` and a depth of `(*batch, H, W, 1)` to `(*batch, Ho, Wo, output_channels)`.
    """

    _family = argument_texts.DEPTH

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> deformable.DepthDeformConv:
        return deformable.DepthDeformConv(self, self._arguments(precision))

    @offsets_by_keyword("x", "depth")
    def __call__(
        self,
        x: ArrayLike,
        depth: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
    ) -> jax.Array:
        """Convolves `x`, fading each tap by its difference in `depth`.

        Returns:
            `(*batch, Ho, Wo, output_channels)`.
        """
        definition = self._definition(precision)
        offsets = _offsets(self, definition, x, guide, offset, mask)
        depth = _channels_last(self, "depth", depth)
        return _in_data_format(self, definition.apply(*_operands(self, definition, x), offsets, depth))

    @hk.name_like("__call__")
    def offsets(
        self,
        x: ArrayLike,
        depth: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
    ) -> OffsetAndMask:
        """The offset and the mask that a call uses, before `depth` gates and fades them.

        Returns:
            The offset, `(*batch, *grid, G, K, n)`, and the mask, `(*batch, *grid, G, K)` or None.
        """
        return _offsets(self, self._definition(precision), x, guide, offset, mask)


@dataclass(eq=False, repr=False)
class EquiConv2D(options.CommonOptions, _Conv):
    """`hk.Conv2D` on the sphere of a panorama: `(*batch, H, W, C)` to `(*batch, Ho, Wo, output_channels)`.

    Its offsets are fixed, so its parameters are those of `hk.Conv2D`.
    """

    _family = argument_texts.PANORAMA

    @hk.transparent
    def _definition(self, precision: lax.PrecisionLike = None) -> convolution.EquiConv:
        return convolution.EquiConv(self, self._arguments(precision))

    def __call__(self, x: ArrayLike, *, precision: lax.PrecisionLike = None) -> jax.Array:
        """Convolves a panorama.

        Returns:
            `(*batch, Ho, Wo, output_channels)`.
        """
        definition = self._definition(precision)
        return _in_data_format(self, definition.apply(*_operands(self, definition, x)))
