"""What the transformation rules know of an operation."""

import abc
import dataclasses
from typing import ClassVar, Generic

from jax import Array, ShapeDtypeStruct

from jax_deform._backends.protocol import Backend
from jax_deform._core.arguments import Implementation, Ints
from jax_deform._core.call import Call, Gradients, OperandsT


@dataclasses.dataclass(frozen=True, repr=False)
class Operation(abc.ABC, Generic[OperandsT]):
    """An operation has one result, in the dtype of x. Without its bias, it is linear in each of x, mask and kernel."""

    name: ClassVar[str]

    call: Call
    implementation: Implementation | None

    def __repr__(self) -> str:
        return self.name

    def needs_shard_axes(self, backend: Backend) -> bool:
        """Whether XLA needs the layout of `shards.py` to divide this operation's batch among devices."""
        return True

    @abc.abstractmethod
    def result_shape(self, operands: OperandsT) -> Ints:
        """The shape of one example's result."""

    @abc.abstractmethod
    def forward(self, backend: Backend, operands: OperandsT, y: ShapeDtypeStruct) -> Array: ...

    @abc.abstractmethod
    def gradients(
        self, backend: Backend, operands: OperandsT, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]: ...
