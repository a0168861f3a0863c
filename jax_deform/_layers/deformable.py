"""The deformable convolution layer, and the depth-aware one."""

import jax
from jax.typing import ArrayLike

from jax_deform._core.arguments import flag, real_number
from jax_deform._core.geometry import boundaries
from jax_deform._core.interpolation import repeats
from jax_deform._layers.convolution import ConvArguments, widened
from jax_deform._layers.options import DeformOptions, DepthOptions
from jax_deform._layers.predicting import OffsetAndMask, PredictingConvolution
from jax_deform._layers.sublayers import PADDING_BOUNDARIES
from jax_deform._ops.conv import deform_conv
from jax_deform._ops.depth import depth_deform_conv


class DeformConv(PredictingConvolution):
    padding_names = ("SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", "CAUSAL")

    def __init__(self, options: DeformOptions, conv: ConvArguments) -> None:
        super().__init__(options, conv)
        self.boundary = boundaries(options.boundary, self.rank)
        if (implied := PADDING_BOUNDARIES.get(self.padding)) and set(self.boundary) not in ({"zeros"}, {implied}):
            raise ValueError(
                f"boundary must be left out with {self.padding!r} padding, which {implied}s every axis, got"
                f" {options.boundary!r}"
            )
        for axis in self.causal_axes:
            if repeats(name := self.boundary[axis]):
                raise ValueError(
                    f"boundary must be 'zeros' or 'edge' on a causal axis, got {name!r}, which reads the future"
                )

    def apply(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, offsets: OffsetAndMask) -> jax.Array:
        offset, mask = offsets
        y = deform_conv(
            x,
            offset,
            widened(kernel, self.preferred_element_type),
            bias,
            mask=mask,
            strides=self.strides,
            padding=self._lax_padding,
            kernel_dilation=self.kernel_dilation,
            feature_group_count=self.feature_group_count,
            boundary=PADDING_BOUNDARIES.get(self.padding, self.boundary),
            precision=self.precision,
            **self.operator_keywords,
        )
        return self._result(y, bias)


class DepthDeformConv(PredictingConvolution):
    padding_names = ("SAME", "SAME_LOWER", "VALID")

    def __init__(self, options: DepthOptions, conv: ConvArguments) -> None:
        super().__init__(options, conv)
        self.alpha = real_number("alpha", options.alpha)
        self.gated = flag("gated", options.gated)

    def apply(
        self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, offsets: OffsetAndMask, depth: ArrayLike
    ) -> jax.Array:
        offset, mask = offsets
        y = depth_deform_conv(
            x,
            depth,
            offset,
            widened(kernel, self.preferred_element_type),
            bias,
            mask=mask,
            alpha=self.alpha,
            gated=self.gated,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            feature_group_count=self.feature_group_count,
            precision=self.precision,
            **self.operator_keywords,
        )
        return self._result(y, bias)
