"""The convolution layers for Haiku."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts
from jax_deform._core.arrays import spatial_axes
from jax_deform._core.geometry import Boundary, Padding
from jax_deform._layers import convolution, deformable, transposed
from jax_deform._layers.definition import as_features, as_float, as_image
from jax_deform._layers.deformable import Activation, OffsetAndMask, twice_sigmoid
from jax_deform.haiku._options import channels_first, convolution_options
from jax_deform.haiku._sublayers import runner


class _Convolution(hk.Module):
    """Its helpers are transparent, or Haiku would put their names into those of the parameters."""

    _definition_class: ClassVar[Any]
    _rank: ClassVar[int] = 2

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(name=arguments["name"])
        self._definition = self._definition_class.from_options(convolution_options(arguments, self._rank))
        self._channels_first = channels_first(arguments["data_format"])
        self.output_channels = self._definition.out_features
        self.kernel_shape, self.stride = self._definition.kernel_size, self._definition.strides
        self.with_bias, self.mask = arguments["with_bias"], arguments["mask"]
        self.w_init, self.b_init = arguments["w_init"], arguments["b_init"] or jnp.zeros
        self.data_format = arguments["data_format"]

    @hk.transparent
    def _channels_last(self, name: str, image: ArrayLike) -> jax.Array:
        if not self._channels_first:
            return as_image(name, image, self._rank)
        return jnp.moveaxis(as_features(name, image, ("C", *spatial_axes(self._rank))), -self._rank - 1, -1)

    @hk.transparent
    def _convolve(self, x: ArrayLike, precision: Any, **arrays: Any) -> jax.Array:
        definition = dataclasses.replace(self._definition, precision=precision)
        x = self._channels_last("x", as_float("x", x))
        shape = definition.kernel_shape(x.shape[-1])
        w_init = self.w_init or hk.initializers.TruncatedNormal(1 / math.sqrt(math.prod(shape) / self.output_channels))
        kernel, bias = hk.get_parameter("w", shape, x.dtype, init=w_init), None
        if self.with_bias:
            bias_shape = (self.output_channels,) + (1,) * self._rank * self._channels_first
            bias = hk.get_parameter("b", bias_shape, x.dtype, init=self.b_init).ravel()
        y = definition.apply(x, convolution.masked_kernel(kernel, self.mask), bias, **arrays)
        return jnp.moveaxis(y, -1, -self._rank - 1) if self._channels_first else y


class _Predicting(_Convolution):
    @hk.transparent
    def _offsets(self, x: ArrayLike, guide: Any, offset: Any, mask: Any, precision: Any) -> OffsetAndMask:
        definition, x = dataclasses.replace(self._definition, precision=precision), self._channels_last("x", x)
        guide = None if guide is None else self._channels_last("guide", guide)
        return definition.offsets(runner(definition, x.shape[-1]), x, guide, offset, mask)


class _Deformable(_Predicting):
    def __call__(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        precision: lax.PrecisionLike = None,
    ) -> jax.Array:
        """Convolves `x`, `(*batch, *in, C)`, to `(*batch, *out, output_channels)`, as in `jax_deform.nnx`.

        `x`, `guide` and the result follow `data_format`. `offset` and `mask` never do.
        """
        offset, mask = self._offsets(x, guide, offset, mask, precision)
        return self._convolve(x, precision, offset=offset, mask=mask)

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
        """The offset, `(*batch, *grid, G, K, n)`, and the mask, `(*batch, *grid, G, K)` or None, that a call uses."""
        return self._offsets(x, guide, offset, mask, precision)


class DeformConv1D(_Deformable):
    """`DeformConv2D` for sequences: `(*batch, W, C)` to `(*batch, Wo, output_channels)`. It also takes "CAUSAL"."""

    _definition_class = deformable.DeformConv
    _rank = 1

    def __init__(
        self,
        output_channels: int,
        kernel_shape: IntOrInts,
        stride: IntOrInts = 1,
        rate: IntOrInts = 1,
        padding: Padding | hk.pad.PadFn | Sequence[hk.pad.PadFn] = "SAME",
        with_bias: bool = True,
        w_init: hk.initializers.Initializer | None = None,
        b_init: hk.initializers.Initializer | None = None,
        data_format: str = "NWC",
        mask: ArrayLike | None = None,
        feature_group_count: int = 1,
        name: str | None = None,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        boundary: Boundary = "zeros",
        max_offset: float | None = None,
        mask_activation: Activation = twice_sigmoid,
        predict_offsets: bool = True,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())


class DeformConv2D(_Deformable):
    """`hk.Conv2D` with learnt offsets: `(*batch, H, W, C)` to `(*batch, Ho, Wo, output_channels)`.

    It takes the arguments of `hk.Conv2D`, has the same `w` and `b`, and equals it until it is trained. On an axis
    padded by `hk.pad.causal` no tap reads the future. `jax_deform.nnx.DeformConv2D` describes the added keywords.
    """

    _definition_class = deformable.DeformConv

    def __init__(
        self,
        output_channels: int,
        kernel_shape: IntOrInts,
        stride: IntOrInts = 1,
        rate: IntOrInts = 1,
        padding: Padding | hk.pad.PadFn | Sequence[hk.pad.PadFn] = "SAME",
        with_bias: bool = True,
        w_init: hk.initializers.Initializer | None = None,
        b_init: hk.initializers.Initializer | None = None,
        data_format: str = "NHWC",
        mask: ArrayLike | None = None,
        feature_group_count: int = 1,
        name: str | None = None,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        boundary: Boundary = "zeros",
        max_offset: float | None = None,
        mask_activation: Activation = twice_sigmoid,
        predict_offsets: bool = True,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())


class DeformConv3D(_Deformable):
    """`DeformConv2D` for volumes: `(*batch, D, H, W, C)` to `(*batch, Do, Ho, Wo, output_channels)`."""

    _definition_class = deformable.DeformConv
    _rank = 3

    def __init__(
        self,
        output_channels: int,
        kernel_shape: IntOrInts,
        stride: IntOrInts = 1,
        rate: IntOrInts = 1,
        padding: Padding | hk.pad.PadFn | Sequence[hk.pad.PadFn] = "SAME",
        with_bias: bool = True,
        w_init: hk.initializers.Initializer | None = None,
        b_init: hk.initializers.Initializer | None = None,
        data_format: str = "NDHWC",
        mask: ArrayLike | None = None,
        feature_group_count: int = 1,
        name: str | None = None,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        boundary: Boundary = "zeros",
        max_offset: float | None = None,
        mask_activation: Activation = twice_sigmoid,
        predict_offsets: bool = True,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())


class DeformConvTranspose1D(_Deformable):
    """`DeformConvTranspose2D` for sequences: `(*batch, W, C)` to `(*batch, Wo, output_channels)`."""

    _definition_class = transposed.DeformConvTranspose
    _rank = 1

    def __init__(
        self,
        output_channels: int,
        kernel_shape: IntOrInts,
        stride: IntOrInts = 1,
        output_shape: IntOrInts | None = None,
        padding: Padding = "SAME",
        with_bias: bool = True,
        w_init: hk.initializers.Initializer | None = None,
        b_init: hk.initializers.Initializer | None = None,
        data_format: str = "NWC",
        mask: ArrayLike | None = None,
        name: str | None = None,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        boundary: Boundary = "zeros",
        max_offset: float | None = None,
        mask_activation: Activation = twice_sigmoid,
        predict_offsets: bool = True,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())


class DeformConvTranspose2D(_Deformable):
    """`hk.Conv2DTranspose` with learnt offsets: `(*batch, H, W, C)` to `(*batch, Ho, Wo, output_channels)`.

    It takes the arguments of `hk.Conv2DTranspose`, and adds those that `jax_deform.nnx.DeformConvTranspose2D` adds.
    """

    _definition_class = transposed.DeformConvTranspose

    def __init__(
        self,
        output_channels: int,
        kernel_shape: IntOrInts,
        stride: IntOrInts = 1,
        output_shape: IntOrInts | None = None,
        padding: Padding = "SAME",
        with_bias: bool = True,
        w_init: hk.initializers.Initializer | None = None,
        b_init: hk.initializers.Initializer | None = None,
        data_format: str = "NHWC",
        mask: ArrayLike | None = None,
        name: str | None = None,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        boundary: Boundary = "zeros",
        max_offset: float | None = None,
        mask_activation: Activation = twice_sigmoid,
        predict_offsets: bool = True,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())


class DeformConvTranspose3D(_Deformable):
    """`DeformConvTranspose2D` for volumes: `(*batch, D, H, W, C)` to `(*batch, Do, Ho, Wo, output_channels)`."""

    _definition_class = transposed.DeformConvTranspose
    _rank = 3

    def __init__(
        self,
        output_channels: int,
        kernel_shape: IntOrInts,
        stride: IntOrInts = 1,
        output_shape: IntOrInts | None = None,
        padding: Padding = "SAME",
        with_bias: bool = True,
        w_init: hk.initializers.Initializer | None = None,
        b_init: hk.initializers.Initializer | None = None,
        data_format: str = "NDHWC",
        mask: ArrayLike | None = None,
        name: str | None = None,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        boundary: Boundary = "zeros",
        max_offset: float | None = None,
        mask_activation: Activation = twice_sigmoid,
        predict_offsets: bool = True,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())


class DepthDeformConv2D(_Predicting):
    """`jax_deform.nnx.DepthDeformConv2D` with the arguments of `hk.Conv2D`.

    From `(*batch, H, W, C)` and a depth of `(*batch, H, W, 1)` to `(*batch, Ho, Wo, output_channels)`.
    """

    _definition_class = deformable.DepthDeformConv

    def __init__(
        self,
        output_channels: int,
        kernel_shape: IntOrInts,
        stride: IntOrInts = 1,
        rate: IntOrInts = 1,
        padding: Padding | hk.pad.PadFn | Sequence[hk.pad.PadFn] = "SAME",
        with_bias: bool = True,
        w_init: hk.initializers.Initializer | None = None,
        b_init: hk.initializers.Initializer | None = None,
        data_format: str = "NHWC",
        mask: ArrayLike | None = None,
        feature_group_count: int = 1,
        name: str | None = None,
        *,
        offset_groups: int = 1,
        modulated: bool = True,
        max_offset: float | None = None,
        mask_activation: Activation = twice_sigmoid,
        predict_offsets: bool = True,
        alpha: float = 1.0,
        gated: bool = False,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())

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
        """As a call of `DeformConv2D`, with `depth` of shape `(*batch, H, W, 1)`, which follows `data_format` too."""
        offset, mask = self._offsets(x, guide, offset, mask, precision)
        return self._convolve(x, precision, depth=self._channels_last("depth", depth), offset=offset, mask=mask)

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
        """As `DeformConv2D.offsets`: the offset and the mask before `depth` gates and fades them."""
        return self._offsets(x, guide, offset, mask, precision)


class EquiConv2D(_Convolution):
    """`hk.Conv2D` on the sphere of a panorama: `(*batch, H, W, C)` to `(*batch, Ho, Wo, output_channels)`.

    Its offsets are fixed, so its parameters are those of `hk.Conv2D`. Padding is "SAME", and `rate` is 1.
    """

    _definition_class = convolution.EquiConv

    def __init__(
        self,
        output_channels: int,
        kernel_shape: IntOrInts,
        stride: IntOrInts = 1,
        rate: IntOrInts = 1,
        padding: Padding | hk.pad.PadFn | Sequence[hk.pad.PadFn] = "SAME",
        with_bias: bool = True,
        w_init: hk.initializers.Initializer | None = None,
        b_init: hk.initializers.Initializer | None = None,
        data_format: str = "NHWC",
        mask: ArrayLike | None = None,
        feature_group_count: int = 1,
        name: str | None = None,
        *,
        implementation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        super().__init__(locals())

    def __call__(self, x: ArrayLike, *, precision: lax.PrecisionLike = None) -> jax.Array:
        """Convolves `x`, `(*batch, H, W, C)`, to `(*batch, Ho, Wo, output_channels)`; both follow `data_format`."""
        return self._convolve(x, precision)
