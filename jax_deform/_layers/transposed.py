"""The transposed layers.

The frameworks follow `lax.conv_transpose`, which convolves a dilated input. `deform_conv_transpose` is instead the
adjoint of a forward convolution, and takes that convolution's kernel and padding, so both are translated here.
"""

import jax
import jax.numpy as jnp

from jax_deform._core.arguments import IntOrInts, Ints, is_static, per_axis
from jax_deform._core.arrays import check_divides
from jax_deform._core.geometry import boundaries
from jax_deform._layers.convolution import ConvArguments, widened
from jax_deform._layers.options import DeformOptions
from jax_deform._layers.predicting import OffsetAndMask, PredictingConvolution
from jax_deform._layers.sublayers import ZEROS, Conv, Padding
from jax_deform._ops.conv import deform_conv_transpose


class DeformConvTranspose(PredictingConvolution):
    padding_names = ("SAME", "VALID")

    def __init__(
        self,
        options: DeformOptions,
        conv: ConvArguments,
        *,
        transpose_kernel: bool = False,  # The kernel is the forward convolution's: not flipped, and (*k, out, in).
        outputs_first: bool = False,  # Haiku's layout: (*k, out, in), yet flipped.
        output_shape: IntOrInts | None = None,
    ) -> None:
        super().__init__(options, conv)
        self.boundary = boundaries(options.boundary, self.rank)
        self.transpose_kernel = transpose_kernel
        self.outputs_first = outputs_first or transpose_kernel
        self.output_shape = None if output_shape is None else per_axis("output_shape", output_shape, self.rank)
        if self.causal_axes:
            raise ValueError("padding must be 'SAME', 'VALID' or pairs on a transposed layer, got hk.pad.causal")
        if self.output_shape is not None and not isinstance(self.padding, str):
            raise ValueError(f"padding must be 'SAME' or 'VALID' when output_shape is given, got {self.padding}")
        check_divides("offset_groups", self.offset_groups, self.out_features, "the output features")

    def _check_offset_groups(self, in_features: int) -> None:
        """Offsets move where outputs are written, so `offset_groups` need not divide the input features."""

    def kernel_shape(self, in_features: int) -> Ints:
        *window, inputs, outputs = super().kernel_shape(in_features)
        return (*window, outputs, inputs) if self.outputs_first else (*window, inputs, outputs)

    def _predictor(self, in_features: int) -> Conv:
        ones = (1,) * self.rank
        return Conv(in_features, self.predictor_features, ones, ZEROS, ones, "VALID", ones)

    def _adjoint_window(self, input_shape: Ints) -> tuple[Ints, Padding]:
        """The input shape and the padding of the convolution whose adjoint this layer is."""
        if self.output_shape is not None:
            return self.output_shape, self.padding
        axes = list(zip(input_shape, self.strides, self.extents, strict=True))
        if self.padding == "SAME":
            return tuple(size * stride for size, stride, _ in axes), "SAME"
        if self.padding == "VALID":
            return tuple(size * stride + max(extent - stride, 0) for size, stride, extent in axes), "VALID"
        assert not isinstance(self.padding, str)
        padding = tuple((e - 1 - low, e - 1 - high) for e, (low, high) in zip(self.extents, self.padding, strict=True))
        shape = tuple(
            (size - 1) * stride + e - sum(pads) for (size, stride, e), pads in zip(axes, padding, strict=True)
        )
        if any(is_static(size) and size < 1 for size in shape):
            raise ValueError(f"padding must leave some output, got {self.padding} on an input of shape {input_shape}")
        return shape, padding

    def apply(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, offsets: OffsetAndMask) -> jax.Array:
        if not self.transpose_kernel:
            kernel = jnp.flip(kernel, range(self.rank))
        if not self.outputs_first:
            kernel = kernel.swapaxes(-1, -2)
        output_shape, padding = self._adjoint_window(x.shape[-self.rank - 1 : -1])
        offset, mask = offsets
        y = deform_conv_transpose(
            x,
            offset,
            widened(kernel, self.preferred_element_type),
            bias,
            output_shape=output_shape,
            mask=mask,
            strides=self.strides,
            padding=padding,
            kernel_dilation=self.kernel_dilation,
            boundary=self.boundary,
            precision=self.precision,
            **self.operator_keywords,
        )
        return self._result(y, bias)
