"""What a back end provides. Any module or object with the names in `Backend` is one, and `registry` lists them."""

from typing import Protocol

from jax import Array, ShapeDtypeStruct

from jax_deform._core.call import Call, ConvOperands, GatherOperands, Gradients, PlainConvOperands
from jax_deform._core.regions import PoolOperands


class Backend(Protocol):
    """The functions may be any JAX code. They are traced only while lowering, so they need no transformation rules.

    Each function is told the types of its results, and may return a wider dtype. A gradient has its operand's shape,
    so it is summed over the axes that broadcast. An unwanted gradient is None. The cotangent's batch axes may be 1 too.
    The `call.shards` axes must not be sliced, merged or reduced.

    The gradient of x does not depend on x. When no other gradient is wanted, x may be a placeholder of zeros, which XLA
    never allocates as long as the back end does not read it.
    """

    @property
    def makes_custom_calls(self) -> bool:
        """If False, an operand of a forward pass may be 1 along the shard axes too."""

    @property
    def has_plain_conv_kernels(self) -> bool:
        """If False, `plain_conv` is XLA's convolution. XLA divides that among devices, so it gets no shard axes."""

    @property
    def problem(self) -> str | None:
        """Why this installation cannot use the back end, and what to do about it."""

    def gather(self, call: Call, operands: GatherOperands, y: ShapeDtypeStruct) -> Array: ...

    def gather_gradients(
        self, call: Call, operands: GatherOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]: ...

    def conv(self, call: Call, operands: ConvOperands, y: ShapeDtypeStruct) -> Array: ...

    def conv_gradients(
        self, call: Call, operands: ConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]: ...

    def plain_conv(self, call: Call, operands: PlainConvOperands, y: ShapeDtypeStruct) -> Array: ...

    def plain_conv_gradients(
        self, call: Call, operands: PlainConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]: ...

    def pool(self, call: Call, operands: PoolOperands, y: ShapeDtypeStruct) -> Array:
        """`pool_by_points` makes `pool` and `pool_gradients` from `gather` and `gather_gradients`."""

    def pool_gradients(
        self, call: Call, operands: PoolOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]: ...


def reads_x(wanted: Gradients[ShapeDtypeStruct]) -> bool:
    """Whether a handler must be given x. The gradients of x and bias need only the type of x, which dx also has."""
    return wanted.x is None or bool(set(wanted.names) - {"x", "bias"})
