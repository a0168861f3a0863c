"""Calls the CUDA handlers of `gather` on one slab. See csrc/cuda/gather.h.

Columns are `(*shards, planes, *batch, *out, taps, C / planes)`. With one tap, they hold the sums over the taps.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.custom_call import custom_call
from jax_deform._core.limits import MAX_PIXELS, check_limit
from jax_deform._core.slabs import Cost, batch_shape
from jax_deform._core.spec import Arrays, Spec, Types

FORWARD = "jax_deform_cuda_gather_forward"
BACKWARD = "jax_deform_cuda_gather_backward"
SAMPLED = ("x", "offset", "mask")

_SORT_SLACK_BYTES = 2048  # The last tile's counters, and the alignment of each array.


def columns(
    spec: Spec, operands: Arrays, shards: Ints, output_shape: Ints, planes: int = 1, summed: bool = False
) -> Array:
    x, taps = operands["x"], 1 if summed else spec.geometry.taps
    batch = batch_shape(spec, _sampled(operands))[len(shards) :]
    result = ShapeDtypeStruct((*shards, planes, *batch, *output_shape, taps, x.shape[-1] // planes), x.dtype)
    # No handler reads this. It stops XLA from merging the two passes' calls and keeping the columns between them.
    attributes = _attributes(spec, output_shape) | {"in_backward_pass": "cotangent" in operands}
    return custom_call(FORWARD, _inputs(spec, operands, shards), [result], shards, 0, attributes)[0]


def gradients(spec: Spec, operands: Arrays, results: Types, shards: Ints, cotangent: Array) -> dict[str, Array]:
    """Those of x, offset and mask that are among `results`, from the cotangent of the columns."""
    output_shape = cotangent.shape[-2 - spec.geometry.rank : -2]
    wanted = _sampled(results)
    own_batch = shards + cotangent.shape[len(shards) + 1 : -2 - spec.geometry.rank]
    batch = jnp.broadcast_shapes(own_batch, batch_shape(spec, _sampled(operands), wanted))

    def written_type(name: str) -> ShapeDtypeStruct:
        result = wanted[name]
        if name == "x":
            return ShapeDtypeStruct(result.shape, accumulation_dtype(cotangent))
        # The handler writes one gradient for each sample, and XLA sums those of a shared operand: no atomics.
        shape = batch + output_shape + result.shape[len(batch) + len(output_shape) :]
        return result if result.shape == shape else ShapeDtypeStruct(shape, accumulation_dtype(cotangent, result))

    workspace = 0
    if spec.reproducible and "x" in wanted:
        cost = _sort_cost(spec, operands["offset"], wanted["x"])
        workspace = _SORT_SLACK_BYTES + cost.per_image * math.prod(wanted["x"].shape[len(shards) : -2])
        workspace += cost.per_pixel * math.prod(batch[len(shards) :] + output_shape)
    types = [written_type(name) if name in wanted else None for name in SAMPLED]
    attributes = _attributes(spec, output_shape) | {"reproducible": spec.reproducible}
    inputs = [*_inputs(spec, operands, shards), cotangent, operands.get("x_so_far")]
    aliases = {len(inputs) - 1: 0} if "x_so_far" in operands else None
    written = custom_call(BACKWARD, inputs, types, shards, workspace, attributes, aliases)
    return {name: sum_to(a, wanted[name].shape) for name, a in zip(SAMPLED, written, strict=True) if name in wanted}


def gradients_cost(spec: Spec, operands: Arrays, results: Types) -> Cost:
    """Of `gradients`, beyond its results."""
    per_image = per_pixel = 0
    unshared = batch_shape(spec, operands, results) + spec.geometry.output_shape
    for name, result in _sampled(results).items():
        wide = accumulation_dtype(result, operands["cotangent"])
        if name == "x":
            per_image, sorting = _sort_cost(spec, operands["offset"], result) if spec.reproducible else (0, 0)
            per_pixel += sorting
            per_image += math.prod(result.shape[-2:]) * wide.itemsize if wide != result.dtype else 0
        elif result.shape[: len(unshared)] != unshared:
            per_pixel += math.prod(result.shape[len(unshared) :]) * wide.itemsize
    return Cost(per_image, per_pixel)


def sum_to(array: Array, shape: Ints) -> Array:
    """Sums over the axes that are 1 in `shape`, in at least float32."""
    shared = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return array.sum(shared, accumulation_dtype(array), keepdims=True) if shared else array


def _sort_cost(spec: Spec, offset: Array, dx: ShapeDtypeStruct) -> Cost:
    """The workspace of csrc/cuda/sorted_scatter.cu, whose handler checks that it is enough."""
    geometry, groups, real = spec.geometry, offset.shape[-3], accumulation_dtype(dx).itemsize
    cells = groups * sum(math.prod(size + 1 for size in level) for level in geometry.levels)
    check_limit("with reproducible=True, the offset groups times the cells of one image", cells, MAX_PIXELS - 1)
    sort_items, counters, leaf = 16, 1, 8 + 4 * real
    tree = math.ceil(2**geometry.rank * (dx.shape[-1] // groups) * real / 31)
    return Cost(4 * cells, groups * geometry.taps * (sort_items + counters + leaf + tree))


def _sampled(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arrays[name] for name in SAMPLED if name in arrays}


def _inputs(spec: Spec, operands: Arrays, shards: Ints) -> list[Array | None]:
    origin = operands.get("origin")
    if origin is not None:
        origin = jnp.broadcast_to(origin * np.array(spec.geometry.strides, np.int32), (*shards, len(origin)))
    return [*map(operands.get, SAMPLED), origin]


def _attributes(spec: Spec, output_shape: Ints) -> dict[str, Any]:
    return dataclasses.replace(spec.geometry, output_shape=output_shape).attributes()
