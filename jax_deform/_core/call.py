"""The description of one call of an operation: what is static, and the arrays.

Every array is `(*batch, *example)` with the same number of batch axes, any of which may be 1. The shapes below are of
one example, where `out` is `geometry.output_shape`. Each axis of `out` may be 1 in offset and mask.
"""

import dataclasses
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_deform._core.arguments import Ints
from jax_deform._core.geometry import Geometry
from jax_deform._core.regions import Pooling, PoolOperands

T_co = TypeVar("T_co", covariant=True)

# How exact the caller needs a result to be, beside its `precision`:
# - "offsets": The result is a layer's offsets, whose last digits do not matter. A back end may use an algorithm whose
#   rounding errors reach a pixel from outside that pixel's window.
# - "usual": Back ends never round a position, but an exporter may round one a little.
# - "exact_positions": A pixel that a sample does not reach must get no weight at all, even in an export.
Accuracy = Literal["offsets", "usual", "exact_positions"]


class GatherOperands(NamedTuple):
    """`gather` sums each channel's weighted samples over the taps, to (*out, C) in the dtype of x."""

    x: Array  # (pixels, C)
    offset: Array  # (*out, G, K, n), in a dtype of its own
    mask: Array | None = None  # (*out, G, K), in a dtype of its own


class ConvOperands(NamedTuple):
    """`conv` multiplies the same samples by a kernel instead, to (*out, O). Kernel and bias have the dtype of x."""

    x: Array
    offset: Array
    mask: Array | None
    kernel: Array  # (K, C / feature_groups, O)
    bias: Array | None = None  # (O,)

    @property
    def sampled(self) -> GatherOperands:
        return GatherOperands(self.x, self.offset, self.mask)


class PlainConvOperands(NamedTuple):
    """`plain_conv` is `conv` with no offset and no mask, so each tap reads the one pixel under it."""

    x: Array
    kernel: Array
    bias: Array | None = None


Operands = GatherOperands | ConvOperands | PlainConvOperands | PoolOperands
OperandsT = TypeVar("OperandsT", GatherOperands, ConvOperands, PlainConvOperands, PoolOperands)


class Gradients(NamedTuple, Generic[T_co]):
    """An array, or its type, in the shape of each operand that is being differentiated."""

    x: T_co | None = None
    offset: T_co | None = None
    mask: T_co | None = None
    kernel: T_co | None = None
    bias: T_co | None = None
    grid: T_co | None = None

    @staticmethod
    def of(operands: "Operands | Gradients") -> "Gradients":
        """Each operand that can be differentiated, in the field of its name."""
        return Gradients(*(getattr(operands, name, None) for name in Gradients._fields))

    @property
    def names(self) -> tuple[str, ...]:
        """The fields that hold anything. A `Pyramid` of Nones does not."""
        return tuple(name for name, value in zip(self._fields, self, strict=True) if jax.tree.leaves(value))


@dataclasses.dataclass(frozen=True)
class Call:
    geometry: Geometry
    feature_groups: int = 1
    precision: lax.PrecisionLike = None
    reproducible: bool = False
    # The shard axes' sizes. These leading batch axes are divided among devices; `_primitives/shards.py` adds them.
    shards: Ints = ()
    pooling: Pooling | None = None
    accuracy: Accuracy = "usual"
    # Whether this backward pass is an adjoint's forward pass, whose result for one image must not depend on the batch.
    ignores_batch: bool = False

    def with_geometry(self, **changes: Any) -> Self:
        return dataclasses.replace(self, geometry=dataclasses.replace(self.geometry, **changes))

    def with_pooling(self, **changes: Any) -> Self:
        assert self.pooling is not None
        return dataclasses.replace(self, pooling=dataclasses.replace(self.pooling, **changes))

    def batch_rank(self, operands: Operands | Gradients) -> int:
        if isinstance(operands, PlainConvOperands):
            return operands.kernel.ndim - 3
        assert operands.offset is not None
        return operands.offset.ndim - self.geometry.rank - 3

    def batch_shape(self, operands: Operands | Gradients, *others: Any) -> Ints:
        """What the batch axes of `operands`, and of any other trees of arrays or types, broadcast to."""
        rank = self.batch_rank(operands)
        return jnp.broadcast_shapes(*(array.shape[:rank] for array in jax.tree.leaves((operands, others))))
