"""Calls the CUDA handlers of `gather` on one slab. See csrc/cuda/gather.h.

Columns are `(*shards, planes, *batch, *out, taps, C / planes)`. A plane holds one feature group's channels, or all the
channels if there is one plane. For `gather` itself the taps axis has size 1, and holds the sums over the taps.
"""

import importlib
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_deform._backends.custom_call import custom_call
from jax_deform._backends.protocol import reads_x
from jax_deform._backends.slabs import Cost, DxSoFar, Slab, SlabGradients
from jax_deform._core.arrays import accumulation_dtype, sum_to
from jax_deform._core.call import Call, GatherOperands, Gradients

FORWARD = "jax_deform_cuda_gather_forward"
BACKWARD = "jax_deform_cuda_gather_backward"

_OPERANDS = {
    FORWARD: ("x", "offset", "mask", "origin"),
    BACKWARD: ("x", "offset", "mask", "origin", "cotangent", "dx_so_far"),
}
_RESULTS = {FORWARD: ("columns",), BACKWARD: ("dx", "doffset", "dmask", "columns")}  # The workspace follows them.


class Plan(NamedTuple):
    """What a handler does with a call. csrc/cuda/chooser.cc decides."""

    path: str  # "general" for the forward handler; "atomic" or "sorted" for the backward one.
    launches: int  # Kernels and memsets, CUB's included.
    can_round_dx: bool  # Whether dx may have the cotangent's dtype instead of the dtype of sums.
    # The workspace's size: a fixed part, and a part for each image of dx, for each image of the batch, and for each
    # output pixel of each image. The batch has more images than dx if they share x.
    fixed_bytes: int
    bytes_per_example: int
    bytes_per_image: int
    bytes_per_pixel: int
    # What a slab of the call needs. A slab may be small enough for a path that the call is too large for.
    slab_bytes_per_image: int
    slab_bytes_per_pixel: int


def extension() -> ModuleType:
    return importlib.import_module("jax_deform._cuda")


def plan(
    target: str,
    attributes: Mapping[str, Any],
    operands: Sequence[ShapeDtypeStruct],
    results: Sequence[ShapeDtypeStruct],
) -> Plan:
    """The plan of a custom call in a compiled program, from all its buffers: empty ones and the workspace too."""
    *types, workspace = (*operands, *results)
    named = dict(zip(_OPERANDS[target] + _RESULTS[target], types, strict=True))
    shard_rank = named.pop("origin").ndim - 1
    buffers = {name: (t.dtype.name, t.shape) for name, t in named.items() if t.dtype != np.uint8}
    lists = {name: np.ravel(value).astype(np.int64).tolist() for name, value in attributes.items()}
    reproducible, slabs = bool(attributes.get("reproducible", False)), int(attributes.get("slabs", 1))
    path, figures = extension().plan(lists, buffers, shard_rank, reproducible, slabs, math.prod(workspace.shape))
    return Plan(path, **figures)


def columns(
    call: Call,
    operands: GatherOperands,
    slab: Slab,
    planes: int = 1,
    *,
    summed: bool = False,
    in_backward_pass: bool = False,
) -> Array:
    x, geometry, shards = operands.x, call.geometry, call.shards
    batch, taps = call.batch_shape(operands)[len(shards) :], 1 if summed else geometry.taps
    result = ShapeDtypeStruct((*shards, planes, *batch, *geometry.output_shape, taps, x.shape[-1] // planes), x.dtype)
    # No handler reads `in_backward_pass`. Without it XLA would merge the forward and the backward pass's equal calls,
    # and keep the columns in memory between the passes.
    attributes = geometry.attributes() | {"in_backward_pass": in_backward_pass}
    (written,) = custom_call(FORWARD, [*operands, _origin(call, slab)], [result], shards, 0, attributes)
    assert written is not None
    return written


def can_overwrite(call: Call, operands: GatherOperands, cotangent: Array) -> bool:
    """Whether the columns can take the place of this, their cotangent, in memory.

    XLA's partitioner drops the aliases of a custom call, so with shard axes the two would be held at once.
    """
    own_batch = cotangent.shape[1 : -2 - call.geometry.rank]
    return not call.shards and own_batch == call.batch_shape(operands)


def gradients(
    call: Call,
    operands: GatherOperands,
    cotangent: Array,
    wanted: Gradients[ShapeDtypeStruct],
    slab: Slab,
    *,
    overwrite: bool = False,
) -> tuple[SlabGradients, Array | None]:
    """The wanted gradients of x, offset and mask from the columns' cotangent, and with `overwrite`, the columns."""
    shards, buffers = call.shards, _backward_buffers(call, operands, cotangent, wanted)
    chosen, workspace = _plan_one_shard(call, buffers, slab.covering_count), 0
    if wanted.x is not None:
        images = math.prod(_batch(call, operands, cotangent)[len(shards) :])
        workspace = chosen.fixed_bytes + chosen.bytes_per_example * math.prod(wanted.x.shape[len(shards) : -2])
        workspace += images * (chosen.bytes_per_image + chosen.bytes_per_pixel * call.geometry.output_pixels)
        if chosen.can_round_dx and slab.dx_so_far is None and wanted.x.dtype == cotangent.dtype:
            buffers["dx"] = wanted.x
    buffers["origin"] = _origin(call, slab)
    buffers["dx_so_far"] = None if slab.dx_so_far is None else slab.dx_so_far.value
    buffers["columns"] = ShapeDtypeStruct(cotangent.shape, cotangent.dtype) if overwrite else None
    aliases = {
        _OPERANDS[BACKWARD].index(operand): _RESULTS[BACKWARD].index(result)
        for operand, result in (("dx_so_far", "dx"), ("cotangent", "columns"))
        if buffers[operand] is not None and buffers[result] is not None
    }
    inputs, types = ([buffers[name] for name in names[BACKWARD]] for names in (_OPERANDS, _RESULTS))
    attributes = call.geometry.attributes() | {"reproducible": call.reproducible, "slabs": slab.covering_count}
    *written, written_columns = custom_call(BACKWARD, inputs, types, shards, workspace, attributes, aliases)
    pairs = zip(written, wanted, strict=False)
    dx, *others = (None if array is None or goal is None else sum_to(array, goal.shape) for array, goal in pairs)
    return Gradients(dx if dx is None or slab.dx_so_far is None else DxSoFar(dx), *others), written_columns


def gradients_cost(call: Call, operands: GatherOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]) -> Cost:
    """The temporary memory of `gradients`. `cotangent` belongs to the operation's result, not to the columns."""
    per_image = per_pixel = 0
    if wanted.x is not None:
        shape, shard_rank = cotangent.shape, len(call.shards)
        of_sums = ShapeDtypeStruct((*call.shards, 1, *shape[shard_rank:-1], 1, wanted.x.shape[-1]), cotangent.dtype)
        chosen = _plan_one_shard(call, _backward_buffers(call, operands, of_sums, wanted))
        per_image, per_pixel = chosen.slab_bytes_per_image, chosen.slab_bytes_per_pixel
        wide = accumulation_dtype(wanted.x, cotangent)
        per_image += math.prod(wanted.x.shape[-2:]) * wide.itemsize if wide != wanted.x.dtype else 0
    unshared = call.batch_shape(operands, cotangent) + call.geometry.output_shape
    for gradient in (wanted.offset, wanted.mask):
        if gradient is not None and gradient.shape[: len(unshared)] != unshared:
            per_pixel += math.prod(gradient.shape[len(unshared) :]) * accumulation_dtype(gradient, cotangent).itemsize
    return Cost(per_image, per_pixel)


def _batch(call: Call, operands: GatherOperands, cotangent: Array | ShapeDtypeStruct) -> tuple[int, ...]:
    own = call.shards + cotangent.shape[len(call.shards) + 1 : -2 - call.geometry.rank]
    return jnp.broadcast_shapes(own, call.batch_shape(operands))


def _backward_buffers(
    call: Call, operands: GatherOperands, cotangent: Array | ShapeDtypeStruct, wanted: Gradients[ShapeDtypeStruct]
) -> dict[str, Any]:
    """The operands as arrays and the results as types, with dx in the dtype of sums."""
    every_pixel = _batch(call, operands, cotangent) + call.geometry.output_shape

    def per_sample(gradient: ShapeDtypeStruct | None) -> ShapeDtypeStruct | None:
        """The handler writes one gradient for each sample, and XLA sums them for a shared operand: no atomics."""
        if gradient is None:
            return None
        shape = every_pixel + gradient.shape[len(every_pixel) :]
        return gradient if gradient.shape == shape else ShapeDtypeStruct(shape, accumulation_dtype(cotangent, gradient))

    return operands._asdict() | {
        "x": operands.x if reads_x(wanted) else None,
        "cotangent": cotangent,
        "dx": None if wanted.x is None else ShapeDtypeStruct(wanted.x.shape, accumulation_dtype(cotangent)),
        "doffset": per_sample(wanted.offset),
        "dmask": per_sample(wanted.mask),
    }


def _plan_one_shard(call: Call, buffers: Mapping[str, Any], slab_count: int = 1) -> Plan:
    """A symbolic size counts as 1. If the real size needs more workspace, the handler takes the atomic path."""

    def of_shard(shape: Sequence[Any]) -> list[int]:
        return [n if axis >= len(call.shards) and isinstance(n, int) else 1 for axis, n in enumerate(shape)]

    described = {name: (b.dtype.name, of_shard(b.shape)) for name, b in buffers.items() if b is not None}
    path, figures = extension().plan(
        call.geometry.attributes(), described, len(call.shards), call.reproducible, slab_count, np.iinfo(np.int64).max
    )
    return Plan(path, **figures)


def _origin(call: Call, slab: Slab) -> Array | None:
    if slab.origin is None:
        return None
    moved = slab.origin * np.array(call.geometry.strides, np.int32)
    return jnp.broadcast_to(moved, (*call.shards, len(moved)))
