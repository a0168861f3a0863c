"""The operations that every operator reduces to: `gather`, `conv`, their adjoints, `plain_conv` and `pool`.

`jax_deform._core.call` and `regions` give the operands' shapes.
"""

import math

import jax
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._backends.protocol import Backend
from jax_deform._core.arguments import Ints, checked_implementation, flag, matmul_precision
from jax_deform._core.call import Accuracy, Call, ConvOperands, GatherOperands, Gradients, PlainConvOperands
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import check_column
from jax_deform._core.regions import Pooling, PoolOperands
from jax_deform._primitives import adjoints, rules
from jax_deform._primitives.channelwise import Channelwise, Pixels
from jax_deform._primitives.operation import Operation


def gather(
    geometry: Geometry,
    operands: GatherOperands,
    pixels: Pixels | None = None,
    *,
    implementation: str | None,
    reproducible: bool,
    accuracy: Accuracy = "usual",
) -> Array:
    """Each channel's weighted samples, summed over the taps. Without `pixels`, the shapes are a back end's."""
    pixels = pixels or Pixels((geometry.input_pixels,), geometry.output_shape)
    call = Call(geometry, reproducible=flag("reproducible", reproducible), accuracy=accuracy)
    return _apply_channelwise(_Gather(call, checked_implementation(implementation), pixels), operands)


def splat(geometry: Geometry, operands: GatherOperands, *, implementation: str | None, reproducible: bool) -> Array:
    """The adjoint of `gather` in x. So x is (*out, C), and the result is (*in, C)."""
    pixels = Pixels(geometry.output_shape, geometry.levels[0])
    call = Call(geometry, reproducible=flag("reproducible", reproducible))
    return _apply_channelwise(_Splat(call, checked_implementation(implementation), pixels), operands)


def correlate(geometry: Geometry, operands: ConvOperands, *, implementation: str | None, reproducible: bool) -> Array:
    """Each weighted sample's dot product with its group's part of the kernel, to (*out, G, K).

    Here every output pixel has a kernel of its own, so that is (*out, C). There is no bias.
    """
    check_column(geometry.taps, operands.x.shape[-1])
    call = Call(geometry, reproducible=flag("reproducible", reproducible))
    return rules.apply(_Correlate(call, checked_implementation(implementation)), operands)


def conv(
    geometry: Geometry,
    operands: ConvOperands,
    *,
    feature_groups: int,
    precision: lax.PrecisionLike,
    implementation: str | None,
    reproducible: bool,
    accuracy: Accuracy = "usual",
) -> Array:
    """The weighted samples times a kernel, plus a bias."""
    _check_columns(geometry, operands.kernel, feature_groups)
    call = _conv_call(geometry, feature_groups, precision, reproducible, accuracy)
    return rules.apply(_Conv(call, checked_implementation(implementation)), operands)


def plain_conv(
    geometry: Geometry,
    operands: PlainConvOperands,
    *,
    feature_groups: int,
    precision: lax.PrecisionLike,
    implementation: str | None,
    reproducible: bool,
    accuracy: Accuracy = "usual",
) -> Array:
    """What `conv` gives with zero offsets and no mask."""
    call = _conv_call(geometry, feature_groups, precision, reproducible, accuracy)
    operation = _PlainConv(call, checked_implementation(implementation))
    if operation.implementation != "xla":  # XLA's convolution has no such limit.
        _check_columns(geometry, operands.kernel, feature_groups)
    return rules.apply(operation, operands)


def conv_transpose(
    geometry: Geometry,
    operands: ConvOperands,
    *,
    feature_groups: int,
    precision: lax.PrecisionLike,
    implementation: str | None,
    reproducible: bool,
) -> Array:
    """The adjoint of `conv` in x, with no bias. It maps the shape of `conv`'s result to the shape of `conv`'s x."""
    _check_columns(geometry, operands.kernel, feature_groups)
    call = _conv_call(geometry, feature_groups, precision, reproducible, "usual")
    return rules.apply(_ConvTranspose(call, checked_implementation(implementation)), operands)


def pool(
    geometry: Geometry, pooling: Pooling, operands: PoolOperands, *, implementation: str | None, reproducible: bool
) -> Array:
    """Each bin's mean of a grid of samples."""
    call = Call(geometry, reproducible=flag("reproducible", reproducible), pooling=pooling)
    return rules.apply(_Pool(call, checked_implementation(implementation)), operands)


def _conv_call(
    geometry: Geometry, feature_groups: int, precision: lax.PrecisionLike, reproducible: bool, accuracy: Accuracy
) -> Call:
    precision, reproducible = matmul_precision(precision), flag("reproducible", reproducible)
    return Call(geometry, feature_groups, precision, reproducible, accuracy=accuracy)


def _check_columns(geometry: Geometry, kernel: Array, feature_groups: int) -> None:
    check_column(geometry.taps, max(kernel.shape[-2] * feature_groups, kernel.shape[-1]))


def _apply_channelwise(operation: Channelwise, operands: GatherOperands) -> Array:
    check_column(operation.call.geometry.taps, math.prod(operation.channel_shape(operands)))
    return rules.apply(operation, operands)


class _Gather(Channelwise):
    name = "gather"

    @property
    def flat_pixels(self) -> Pixels:
        return Pixels((self.call.geometry.input_pixels,), self.call.geometry.output_shape)

    def flat_forward(self, backend: Backend, operands: GatherOperands, y: ShapeDtypeStruct) -> Array:
        return backend.gather(self.call, operands, y)

    def flat_gradients(
        self, backend: Backend, operands: GatherOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        return backend.gather_gradients(self.call, operands, cotangent, wanted)


class _Splat(Channelwise):
    name = "splat"

    @property
    def flat_pixels(self) -> Pixels:
        return Pixels(self.call.geometry.output_shape, (self.call.geometry.input_pixels,))

    def flat_forward(self, backend: Backend, operands: GatherOperands, y: ShapeDtypeStruct) -> Array:
        return adjoints.forward(backend.gather_gradients, self.call, operands, y)

    def flat_gradients(
        self, backend: Backend, operands: GatherOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        return adjoints.gradients(backend.gather, backend.gather_gradients, self.call, operands, cotangent, wanted)


class _Correlate(Operation[ConvOperands]):
    name = "deform_correlate"

    def result_shape(self, operands: ConvOperands) -> Ints:
        return (*self.call.geometry.output_shape, *operands.offset.shape[-3:-1])

    def forward(self, backend: Backend, operands: ConvOperands, y: ShapeDtypeStruct) -> Array:
        return adjoints.correlation(backend, self.call, operands, y.shape)

    def gradients(
        self, backend: Backend, operands: ConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        return adjoints.correlation_gradients(backend, self.call, operands, cotangent, wanted)


class _Pool(Operation[PoolOperands]):
    name = "pool"

    def result_shape(self, operands: PoolOperands) -> Ints:
        return (*self.call.geometry.output_shape, jax.tree.leaves(operands.x)[0].shape[-1])

    def forward(self, backend: Backend, operands: PoolOperands, y: ShapeDtypeStruct) -> Array:
        return backend.pool(self.call, operands, y)

    def gradients(
        self, backend: Backend, operands: PoolOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        return backend.pool_gradients(self.call, operands, cotangent, wanted)


class _Conv(Operation[ConvOperands]):
    name = "conv"

    def result_shape(self, operands: ConvOperands) -> Ints:
        return (*self.call.geometry.output_shape, operands.kernel.shape[-1])

    def forward(self, backend: Backend, operands: ConvOperands, y: ShapeDtypeStruct) -> Array:
        return backend.conv(self.call, operands, y)

    def gradients(
        self, backend: Backend, operands: ConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        return backend.conv_gradients(self.call, operands, cotangent, wanted)


class _PlainConv(Operation[PlainConvOperands]):
    name = "plain_conv"

    def needs_shard_axes(self, backend: Backend) -> bool:
        return backend.has_plain_conv_kernels

    def result_shape(self, operands: PlainConvOperands) -> Ints:
        return (*self.call.geometry.output_shape, operands.kernel.shape[-1])

    def forward(self, backend: Backend, operands: PlainConvOperands, y: ShapeDtypeStruct) -> Array:
        return backend.plain_conv(self.call, operands, y)

    def gradients(
        self, backend: Backend, operands: PlainConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        return backend.plain_conv_gradients(self.call, operands, cotangent, wanted)


class _ConvTranspose(Operation[ConvOperands]):
    name = "conv_transpose"

    def result_shape(self, operands: ConvOperands) -> Ints:
        return (self.call.geometry.input_pixels, operands.kernel.shape[-2] * self.call.feature_groups)

    def forward(self, backend: Backend, operands: ConvOperands, y: ShapeDtypeStruct) -> Array:
        return adjoints.forward(backend.conv_gradients, self.call, operands, y)

    def gradients(
        self, backend: Backend, operands: ConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        return adjoints.gradients(backend.conv, backend.conv_gradients, self.call, operands, cotangent, wanted)
