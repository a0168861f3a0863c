"""The operations that every operator reduces to: `gather`, `conv`, `conv_transpose` and `pool`.

`jax_deform._core.call` and `regions` give the operands' shapes.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._backends.protocol import Backend
from jax_deform._core.arguments import Ints, checked_implementation, flag, matmul_precision
from jax_deform._core.arrays import sum_to
from jax_deform._core.call import Call, ConvOperands, GatherOperands, Gradients, Placement
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import check_column
from jax_deform._core.regions import Pooling, PoolOperands
from jax_deform._primitives import rules
from jax_deform._primitives.operation import Operation


def gather(
    geometry: Geometry,
    operands: GatherOperands,
    *,
    implementation: str | None,
    reproducible: bool,
    placement: Placement = "any",
) -> Array:
    """Each channel's weighted samples, summed over the taps."""
    check_column(geometry.taps, operands.x.shape[-1])
    call = Call(geometry, reproducible=flag("reproducible", reproducible), placement=placement)
    return rules.apply(_Gather(call, checked_implementation(implementation)), operands)


def conv(
    geometry: Geometry,
    operands: ConvOperands,
    *,
    feature_groups: int,
    precision: lax.PrecisionLike,
    implementation: str | None,
    reproducible: bool,
    predictor: bool = False,
) -> Array:
    """The weighted samples times a kernel, plus a bias."""
    call = _conv_call(geometry, operands.kernel, feature_groups, precision, reproducible)
    call = dataclasses.replace(call, predictor=predictor)
    return rules.apply(_Conv(call, checked_implementation(implementation)), operands)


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
    call = _conv_call(geometry, operands.kernel, feature_groups, precision, reproducible)
    return rules.apply(_ConvTranspose(call, checked_implementation(implementation)), operands)


def pool(
    geometry: Geometry, pooling: Pooling, operands: PoolOperands, *, implementation: str | None, reproducible: bool
) -> Array:
    """Each bin's mean of a grid of samples."""
    call = Call(geometry, reproducible=flag("reproducible", reproducible), pooling=pooling)
    return rules.apply(_Pool(call, checked_implementation(implementation)), operands)


def _conv_call(
    geometry: Geometry, kernel: Array, feature_groups: int, precision: lax.PrecisionLike, reproducible: bool
) -> Call:
    check_column(geometry.taps, max(kernel.shape[-2] * feature_groups, kernel.shape[-1]))
    return Call(geometry, feature_groups, matmul_precision(precision), flag("reproducible", reproducible))


class _Gather(Operation[GatherOperands]):
    name = "gather"

    def result_shape(self, operands: GatherOperands) -> Ints:
        return (*self.call.geometry.output_shape, operands.x.shape[-1])

    def forward(self, backend: Backend, operands: GatherOperands, y: ShapeDtypeStruct) -> Array:
        return backend.gather(self.call, operands, y)

    def gradients(
        self, backend: Backend, operands: GatherOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        return backend.gather_gradients(self.call, operands, cotangent, wanted)


class _Pool(Operation[PoolOperands]):
    name = "pool"

    def result_shape(self, operands: PoolOperands) -> Ints:
        return (*self.call.geometry.output_shape, operands.x.shape[-1])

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


class _ConvTranspose(Operation[ConvOperands]):
    """`conv` with the image and the cotangent exchanged, so a back end needs no code of its own for it."""

    name = "conv_transpose"

    def result_shape(self, operands: ConvOperands) -> Ints:
        return (self.call.geometry.input_pixels, operands.kernel.shape[-2] * self.call.feature_groups)

    def forward(self, backend: Backend, operands: ConvOperands, y: ShapeDtypeStruct) -> Array:
        unread = jnp.zeros(y.shape, operands.x.dtype)
        result = backend.conv_gradients(self.call, operands._replace(x=unread), operands.x, Gradients(x=y)).x
        assert result is not None
        return result

    def gradients(
        self, backend: Backend, operands: ConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        exchanged, others = operands._replace(x=cotangent), wanted._replace(x=None)
        gradients = backend.conv_gradients(self.call, exchanged, operands.x, others) if others.names else Gradients()
        if wanted.x is None:
            return gradients
        batch = self.call.batch_shape(exchanged)
        unshared = ShapeDtypeStruct(batch + wanted.x.shape[len(batch) :], wanted.x.dtype)
        return gradients._replace(x=sum_to(backend.conv(self.call, exchanged, unshared), wanted.x.shape))
