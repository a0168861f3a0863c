"""The convolution layers for Linen."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen import dtypes
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_deform._core.arguments import IntOrInts
from jax_deform._core.geometry import Boundary, Padding
from jax_deform._layers import convolution, deformable, transposed
from jax_deform._layers.definition import as_image
from jax_deform._layers.deformable import Activation, OffsetAndMask, twice_sigmoid
from jax_deform._layers.sublayers import LECUN_NORMAL, ZEROS, Initializer
from jax_deform.linen._layer import Layer


class _Convolution(Layer):
    features: int
    kernel_size: IntOrInts

    @nn.nowrap
    def _convolve(self, x: ArrayLike, **arrays: Any) -> jax.Array:
        definition, x = self._definition(), as_image("x", x, self._rank)
        kernel = self.param("kernel", self.kernel_init, definition.kernel_shape(x.shape[-1]), self.param_dtype)
        bias = (
            self.param("bias", self.bias_init, (definition.out_features,), self.param_dtype) if self.use_bias else None
        )
        kernel = convolution.masked_kernel(kernel, self.mask)
        return definition.apply(*self.promote_dtype(x, kernel, bias, dtype=self.dtype), **arrays)


class _ConvOptions(_Convolution):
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


class _ConvTransposeOptions(_Convolution):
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


class _Predicting(_Convolution, kw_only=True):
    offset_groups: int = 1
    modulated: bool = True
    max_offset: float | None = None
    mask_activation: Activation = twice_sigmoid
    predict_offsets: bool = True

    @nn.nowrap
    def _offsets(self, x: ArrayLike, guide: Any, offset: Any, mask: Any) -> OffsetAndMask:
        x = as_image("x", x, self._rank)
        run = self._sublayers(x.shape[-1], promote_dtype=self.promote_dtype)
        return self._definition().offsets(run, x, guide, offset, mask)


class _DepthOptions(_Predicting, kw_only=True):
    alpha: float = 1.0
    gated: bool = False


class _Deformable(_Predicting, kw_only=True):
    boundary: Boundary = "zeros"

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """Convolves `x`, `(*batch, *in, C)`, to `(*batch, *out, features)`, as in `jax_deform.nnx`."""
        offset, mask = self._offsets(x, guide, offset, mask)
        return self._convolve(x, offset=offset, mask=mask)

    @nn.compact
    def offsets(
        self,
        x: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> OffsetAndMask:
        """The offset, `(*batch, *grid, G, K, n)`, and the mask, `(*batch, *grid, G, K)` or None, that a call uses."""
        return self._offsets(x, guide, offset, mask)


class DeformConv1D(_Deformable, _ConvOptions):
    """`DeformConv2D` for sequences: `(*batch, W, C)` to `(*batch, Wo, features)`. It also takes "CAUSAL" padding."""

    _definition_class = deformable.DeformConv
    _rank = 1


class DeformConv2D(_Deformable, _ConvOptions):
    """`linen.Conv` with learnt offsets: `(*batch, H, W, C)` to `(*batch, Ho, Wo, features)`.

    It takes the arguments of `linen.Conv`, has the same `kernel` and `bias`, and equals it until it is trained. An int
    `kernel_size` covers both axes. `jax_deform.nnx.DeformConv2D` describes the keywords that it adds.
    """

    _definition_class = deformable.DeformConv


class DeformConv3D(_Deformable, _ConvOptions):
    """`DeformConv2D` for volumes: `(*batch, D, H, W, C)` to `(*batch, Do, Ho, Wo, features)`."""

    _definition_class = deformable.DeformConv
    _rank = 3


class DeformConvTranspose1D(_Deformable, _ConvTransposeOptions):
    """`DeformConvTranspose2D` for sequences: `(*batch, W, C)` to `(*batch, Wo, features)`."""

    _definition_class = transposed.DeformConvTranspose
    _rank = 1


class DeformConvTranspose2D(_Deformable, _ConvTransposeOptions):
    """`linen.ConvTranspose` with learnt offsets: `(*batch, H, W, C)` to `(*batch, Ho, Wo, features)`.

    It takes the arguments of `linen.ConvTranspose`, and adds those that `jax_deform.nnx.DeformConvTranspose2D` adds.
    """

    _definition_class = transposed.DeformConvTranspose


class DeformConvTranspose3D(_Deformable, _ConvTransposeOptions):
    """`DeformConvTranspose2D` for volumes: `(*batch, D, H, W, C)` to `(*batch, Do, Ho, Wo, features)`."""

    _definition_class = transposed.DeformConvTranspose
    _rank = 3


class DepthDeformConv2D(_DepthOptions, _ConvOptions):
    """`jax_deform.nnx.DepthDeformConv2D` with the arguments of `linen.Conv`.

    From `(*batch, H, W, C)` and a depth of `(*batch, H, W, 1)` to `(*batch, Ho, Wo, features)`.
    """

    _definition_class = deformable.DepthDeformConv

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        depth: ArrayLike,
        *,
        guide: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """As a call of `DeformConv2D`, with `depth` of shape `(*batch, H, W, 1)`."""
        offset, mask = self._offsets(x, guide, offset, mask)
        return self._convolve(x, depth=depth, offset=offset, mask=mask)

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
        """As `DeformConv2D.offsets`: the offset and the mask before `depth` gates and fades them."""
        return self._offsets(x, guide, offset, mask)


class EquiConv2D(_ConvOptions):
    """`linen.Conv` on the sphere of a panorama: `(*batch, H, W, C)` to `(*batch, Ho, Wo, features)`.

    Its offsets are fixed, so its parameters are those of `linen.Conv`. Padding is "SAME", and there is no dilation.
    """

    _definition_class = convolution.EquiConv

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        """Convolves `x`, `(*batch, H, W, C)`, to `(*batch, Ho, Wo, features)`."""
        return self._convolve(x)
