"""When a `vmap` over the image alone *folds*: its axis becomes the last channel axis, and not a batch axis.

Each sample is then located once for all the mapped images, and reads them as one vector.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_deform._core.arguments import is_static
from jax_deform._core.call import GatherOperands
from jax_deform._primitives.channelwise import Channelwise
from jax_deform._primitives.operation import Operation

# Back ends bound their memory by taking a few images at a time, and folding makes one image of many.
MAX_IMAGE_ELEMENTS = 2**26  # Of one folded image, and of its samples.
MAX_COPIED_ELEMENTS = 2**24  # Of x and the result together, where the mapped axis must be moved to the end.

Name = str | None  # Of an operand, which its tangent and gradient share. The result and its cotangent have none.
WITH_CHANNELS: tuple[Name, ...] = ("x", None)


def folded(
    operation: Operation, examples: Any, varying: Collection[Name], axis: Any, is_last: bool
) -> Channelwise | None:
    """The operation with one more channel axis, or None if the mapped axis must be a batch axis.

    `examples` are the operands without the mapped axis. `varying` names what differs along that axis: the mapped
    inputs, and the wanted gradients. `is_last` says whether the mapped axis is already the last one of x.
    """
    if not isinstance(operation, Channelwise) or set(varying) - {None} != {"x"}:
        return None
    if axis.explicit_mesh_axis is not None or axis.spmd_name is not None:
        return None
    if not _repays(operation, examples, axis.size, is_last):
        return None
    mesh = examples.x.sharding.mesh
    may_be_divided = mesh.empty or bool(mesh.auto_axes)
    return dataclasses.replace(operation, divisible_axes=operation.divisible_axes + may_be_divided)


def _repays(operation: Channelwise, examples: GatherOperands, count: int, is_last: bool) -> bool:
    geometry, channels = operation.call.geometry, math.prod(operation.channel_shape(examples))
    samples = geometry.output_pixels * geometry.taps
    if not is_static(count, channels, samples, geometry.input_pixels) or 0 in (count, samples):
        return False
    if max(geometry.input_pixels, samples) * channels * count > MAX_IMAGE_ELEMENTS:
        return False
    if is_last:
        return True
    images = math.prod(operation.call.batch_shape(examples))
    copied = math.prod(examples.x.shape) + images * math.prod(operation.result_shape(examples))
    if not is_static(images, copied) or copied * count > MAX_COPIED_ELEMENTS:
        return False
    # Each mapped image is spared finding its corners, and two of those cost about as much as moving one element.
    corners = images * samples * examples.offset.shape[-3] * geometry.corners
    return corners >= 2 * copied


def type_without(array: Array, dim: int | None) -> Any:
    """The type of one element of a mapped array."""
    whole = jax.typeof(array)
    if dim is None:
        return whole
    return whole.update(shape=whole.shape[:dim] + whole.shape[dim + 1 :], sharding=whole.sharding.update(spec=jax.P()))


def at_back(array: Array, dim: int | None, size: int) -> Array:
    """With the mapped axis last. An array that lacks that axis is copied along it."""
    return jnp.broadcast_to(array[..., None], (*array.shape, size)) if dim is None else jnp.moveaxis(array, dim, -1)


def run_unfolded_if_divisible(
    function: Callable[[Sequence[Array], Sequence[ShapeDtypeStruct]], Sequence[Array]],
    operation: Operation,
    inputs: Sequence[tuple[Name, Array]],
    results: Sequence[tuple[Name, ShapeDtypeStruct]],
    devices: int,
) -> list[Array]:
    """Calls `function(inputs, results)`, with the folded axes as batch axes again if the devices could share them.

    Tracing cannot see which axes an automatic mesh shards, and a channel axis that is sharded would be gathered.
    """
    count = operation.divisible_axes if isinstance(operation, Channelwise) else 0
    sizes = next(array.shape for name, array in inputs if name == "x")[-count:] if count else ()
    if all(math.gcd(size, devices) == 1 for size in sizes):
        return list(function([array for _, array in inputs], [result for _, result in results]))
    front, back = range(count), range(-count, 0)

    def as_batch(name: Name, array: Array) -> Array:
        return jnp.moveaxis(array, back, front) if name in WITH_CHANNELS else jnp.expand_dims(array, front)

    def batch_type(name: Name, result: ShapeDtypeStruct) -> ShapeDtypeStruct:
        shape = sizes + result.shape[:-count] if name in WITH_CHANNELS else (1,) * count + result.shape
        return ShapeDtypeStruct(shape, result.dtype)

    found = function([as_batch(*named) for named in inputs], [batch_type(*named) for named in results])
    return [
        jnp.moveaxis(array, front, back) if name in WITH_CHANNELS else array.reshape(result.shape)
        for array, (name, result) in zip(found, results, strict=True)
    ]
