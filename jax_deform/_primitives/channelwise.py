"""Operations that treat all the channels of a group alike, so that a `vmap` over the image can become more channels."""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

from jax import Array, ShapeDtypeStruct

from jax_deform._backends.protocol import Backend
from jax_deform._core.arguments import Ints
from jax_deform._core.call import GatherOperands, Gradients
from jax_deform._primitives.operation import Operation


class Pixels(NamedTuple):
    """The shapes in which the caller holds the pixels of one example.

    In x and in the result, any number of channel axes follow these, and count as one. Only the back end's arrays are
    flattened, because under `vmap` a reshape moves the mapped axis to the front, which copies the array.
    """

    of_x: Ints
    of_result: Ints


@dataclasses.dataclass(frozen=True, repr=False)
class Channelwise(Operation[GatherOperands]):
    pixels: Pixels
    # How many of the last channel axes were mapped axes that the compiler may yet divide among devices.
    divisible_axes: int = 0

    @property
    @abc.abstractmethod
    def flat_pixels(self) -> Pixels:
        """As a back end holds them."""

    @abc.abstractmethod
    def flat_forward(self, backend: Backend, operands: GatherOperands, y: ShapeDtypeStruct) -> Array: ...

    @abc.abstractmethod
    def flat_gradients(
        self, backend: Backend, operands: GatherOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]: ...

    def channel_shape(self, operands: GatherOperands) -> Ints:
        return operands.x.shape[self.call.batch_rank(operands) + len(self.pixels.of_x) :]

    def result_shape(self, operands: GatherOperands) -> Ints:
        return self.pixels.of_result + self.channel_shape(operands)

    def forward(self, backend: Backend, operands: GatherOperands, y: ShapeDtypeStruct) -> Array:
        x = operands.x.reshape(self._flat(operands, operands.x, self.flat_pixels.of_x))
        flat_y = ShapeDtypeStruct(self._flat(operands, y, self.flat_pixels.of_result), y.dtype)
        return self.flat_forward(backend, operands._replace(x=x), flat_y).reshape(y.shape)

    def gradients(
        self, backend: Backend, operands: GatherOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
    ) -> Gradients[Array]:
        flat = operands._replace(x=operands.x.reshape(self._flat(operands, operands.x, self.flat_pixels.of_x)))
        cotangent = cotangent.reshape(self._flat(operands, cotangent, self.flat_pixels.of_result))
        if wanted.x is None:
            return self.flat_gradients(backend, flat, cotangent, wanted)
        flat_dx = ShapeDtypeStruct(self._flat(operands, wanted.x, self.flat_pixels.of_x), wanted.x.dtype)
        found = self.flat_gradients(backend, flat, cotangent, wanted._replace(x=flat_dx))
        assert found.x is not None
        return found._replace(x=found.x.reshape(wanted.x.shape))

    def _flat(self, operands: GatherOperands, array: Any, pixels: Ints) -> Ints:
        return (*array.shape[: self.call.batch_rank(operands)], *pixels, math.prod(self.channel_shape(operands)))
