"""The convolution layers' common part, a kernel, a bias and a window, which is all that EquiConv has."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_deform._core.arguments import Ints, choice, integer, per_axis
from jax_deform._core.arrays import check_divides, real_array
from jax_deform._core.geometry import explicit_padding
from jax_deform._layers.definition import Definition
from jax_deform._layers.sublayers import Padding
from jax_deform._ops.panorama import equi_conv


@dataclass(kw_only=True)
class Convolution(Definition):
    padding_names: ClassVar[tuple[str, ...]]

    rank: int
    out_features: int
    kernel_size: Ints
    strides: Ints
    padding: Padding
    kernel_dilation: Ints
    feature_group_count: int = 1
    preferred_element_type: Any = None
    # Flax's options that no deformable layer can honour, here to be refused.
    input_dilation: Any = 1
    conv_general_dilated: Any = None
    conv_general_dilated_cls: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.out_features = integer("the number of output features", self.out_features)
        self.kernel_size = per_axis("kernel_size", self.kernel_size, self.rank)
        self.strides = self._steps("strides", self.strides)
        self.kernel_dilation = self._steps("kernel_dilation", self.kernel_dilation)
        self.input_dilation = self._steps("input_dilation", self.input_dilation)
        self.padding = self._checked_padding()
        self.feature_group_count = integer("feature_group_count", self.feature_group_count)
        check_divides("feature_group_count", self.feature_group_count, self.out_features, "the output features")
        if set(self.input_dilation) != {1}:
            raise ValueError(f"input_dilation must be 1, got {self.input_dilation}: a transposed layer upsamples")
        for name in ("conv_general_dilated", "conv_general_dilated_cls"):
            if getattr(self, name) not in (None, jax.lax.conv_general_dilated):
                raise ValueError(
                    f"{name} must keep its default, as this layer never calls it, got {getattr(self, name)}"
                )

    def _steps(self, name: str, value: Any) -> Ints:
        return per_axis(name, 1 if value is None else value, self.rank)

    def _checked_padding(self) -> Padding:
        if not isinstance(self.padding, str):
            return explicit_padding(self.padding, self.rank)
        return choice("padding", self.padding, self.padding_names)

    @property
    def extents(self) -> Ints:
        return dilated(self.kernel_size, self.kernel_dilation)

    def kernel_shape(self, in_features: int) -> Ints:
        check_divides("feature_group_count", self.feature_group_count, in_features, "the input features")
        return (*self.kernel_size, in_features // self.feature_group_count, self.out_features)

    def apply(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, **arrays: Any) -> jax.Array:
        """Runs the layer's operator. `arrays` are its other operands, by name."""
        keywords = self.operator_keywords | {
            "strides": self.strides,
            "feature_group_count": self.feature_group_count,
            "precision": self.precision,
        }
        preferred = self.preferred_element_type
        if preferred is None:
            return self._convolve(x, kernel, bias, **keywords, **arrays)
        # An operator's result is as wide as its kernel.
        y = self._convolve(x, kernel.astype(jnp.promote_types(kernel.dtype, preferred)), bias, **keywords, **arrays)
        return y.astype(preferred if bias is None else jnp.promote_types(preferred, bias.dtype))  # As Flax does.

    def _convolve(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, **keywords: Any) -> jax.Array:
        raise NotImplementedError


@dataclass(kw_only=True)
class EquiConv(Convolution):
    padding_names = ("SAME",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.padding != "SAME":
            raise ValueError(f"padding must be 'SAME' on a panorama, got {self.padding}")
        if set(self.kernel_dilation) != {1}:
            raise ValueError(f"kernel_dilation (Haiku's rate) must be 1 on a panorama, got {self.kernel_dilation}")

    def _convolve(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, **keywords: Any) -> jax.Array:
        return equi_conv(x, kernel, bias, **keywords)


def dilated(kernel_size: Ints, dilation: Ints) -> Ints:
    """The dilated kernel's extent on each axis."""
    return tuple((size - 1) * step + 1 for size, step in zip(kernel_size, dilation, strict=True))


def kernel_mask(mask: Any, shape: Ints) -> jax.Array | None:
    """Checks the frameworks' constructor argument `mask`, which is a mask on the weights."""
    if mask is None:
        return None
    mask = real_array("mask", mask)
    if mask.shape != shape:
        raise ValueError(f"the constructor's mask must have the kernel's shape, {shape}, got {mask.shape}")
    return mask


def masked_kernel(kernel: jax.Array, mask: Any) -> jax.Array:
    mask = kernel_mask(mask, kernel.shape)
    return kernel if mask is None else kernel * mask.astype(kernel.dtype)
