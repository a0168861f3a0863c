"""What the convolution layers share: a kernel, a bias and a window. EquiConv needs nothing more."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_deform._core import geometry
from jax_deform._core.arguments import IntOrInts, Ints, choice, integer, per_axis
from jax_deform._core.arrays import check_divides, parameter, real_array
from jax_deform._core.geometry import dilated
from jax_deform._core.limits import check_column
from jax_deform._layers.definition import Definition
from jax_deform._layers.options import CommonOptions
from jax_deform._layers.sublayers import Padding
from jax_deform._ops.panorama import equi_conv


@dataclass(frozen=True, kw_only=True)
class ConvArguments:
    """The arguments of a framework's own convolution, unchecked, under NNX's names."""

    rank: int
    out_features: int
    kernel_size: IntOrInts
    strides: IntOrInts | None
    padding: geometry.Padding
    kernel_dilation: IntOrInts | None
    use_bias: bool
    precision: lax.PrecisionLike
    feature_group_count: int = 1
    input_dilation: IntOrInts | None = 1
    preferred_element_type: DTypeLike | None = None
    causal_axes: Ints = ()  # The axes that `hk.pad.causal` pads. Flax has only "CAUSAL", in 1-D.


class Convolution(Definition):
    padding_names: ClassVar[tuple[str, ...]]

    def __init__(self, options: CommonOptions, conv: ConvArguments) -> None:
        super().__init__(options, conv.precision)
        self.rank = conv.rank
        self.out_features = integer("the number of output features", conv.out_features)
        self.kernel_size = per_axis("kernel_size", conv.kernel_size, self.rank)
        self.strides = self._steps("strides", conv.strides)
        self.kernel_dilation = self._steps("kernel_dilation", conv.kernel_dilation)
        self.padding = self._checked_padding(conv.padding)
        self.feature_group_count = integer("feature_group_count", conv.feature_group_count)
        self.use_bias = bool(conv.use_bias)
        self.preferred_element_type = conv.preferred_element_type
        check_divides("feature_group_count", self.feature_group_count, self.out_features, "the output features")
        if set(self._steps("input_dilation", conv.input_dilation)) != {1}:
            raise ValueError(f"input_dilation must be 1, got {conv.input_dilation}: a transposed layer upsamples")

    def _steps(self, name: str, value: IntOrInts | None) -> Ints:
        return per_axis(name, 1 if value is None else value, self.rank)

    def _checked_padding(self, padding: geometry.Padding) -> Padding:
        if isinstance(padding, str):
            return choice("padding", padding, self.padding_names)
        return geometry.explicit_padding(padding, self.rank)

    @property
    def extents(self) -> Ints:
        return dilated(self.kernel_size, self.kernel_dilation)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    def check_width(self, in_features: int) -> None:
        """Refuses a width that the operator would refuse, before any parameter is allocated."""
        check_divides("feature_group_count", self.feature_group_count, in_features, "the input features")
        check_column(self.taps, max(in_features, self.out_features))

    def kernel_shape(self, in_features: int) -> Ints:
        self.check_width(in_features)
        return (*self.kernel_size, in_features // self.feature_group_count, self.out_features)

    def _result(self, y: jax.Array, bias: jax.Array | None) -> jax.Array:
        """`y` in the dtype that Flax gives it."""
        if (preferred := self.preferred_element_type) is None:
            return y
        return y.astype(preferred if bias is None else _wider(preferred, bias.dtype))


class EquiConv(Convolution):
    padding_names = ("SAME",)

    def __init__(self, options: CommonOptions, conv: ConvArguments) -> None:
        super().__init__(options, conv)
        if self.padding != "SAME":
            raise ValueError(f"padding must be 'SAME' on a panorama, got {self.padding}")
        if set(self.kernel_dilation) != {1}:
            raise ValueError(f"kernel_dilation (Haiku's rate) must be 1 on a panorama, got {self.kernel_dilation}")

    def apply(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        y = equi_conv(
            x,
            widened(kernel, self.preferred_element_type),
            bias,
            strides=self.strides,
            feature_group_count=self.feature_group_count,
            precision=self.precision,
            **self.operator_keywords,
        )
        return self._result(y, bias)


def widened(kernel: jax.Array, preferred_element_type: DTypeLike | None) -> jax.Array:
    """The operators have no `preferred_element_type`, but a kernel in a wider dtype widens their result."""
    return kernel if preferred_element_type is None else kernel.astype(_wider(kernel.dtype, preferred_element_type))


def _wider(a: DTypeLike, b: DTypeLike) -> DTypeLike:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(a, b)


def refuse_custom_convolution(name: str, value: object) -> None:
    """Flax lets users replace `lax.conv_general_dilated`, but a deformable layer never calls that function."""
    if value not in (None, lax.conv_general_dilated):
        raise ValueError(f"{name} must keep its default, as this layer never calls it, got {value}")


def kernel_mask(mask: Any, shape: Ints) -> jax.Array:
    """Checks the frameworks' constructor argument `mask`, which is a mask on the weights."""
    mask = real_array("mask", mask)
    if mask.shape != shape:
        raise ValueError(f"the constructor's mask must have the kernel's shape, {shape}, got {mask.shape}")
    return mask


def masked_kernel(kernel: jax.Array, mask: Any) -> jax.Array:
    kernel = parameter("kernel", kernel)
    return kernel if mask is None else kernel * kernel_mask(mask, kernel.shape).astype(kernel.dtype)


def tap_steps(kernel_size: Ints, dilation: Ints) -> jax.Array:
    """(K, n): how many pixels each tap lies past the first."""
    steps = [index * step for index, step in zip(jnp.indices(kernel_size, jnp.int32), dilation, strict=True)]
    return jnp.stack(steps, axis=-1).reshape(-1, len(kernel_size))
