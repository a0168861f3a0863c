"""The CPU back end: one fused handler for each pass.

To the handlers, `gather` is a `conv` without a kernel, and `plain_conv` is a `conv` without an offset.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._backends import extensions
from jax_deform._backends.cores import usable_cores
from jax_deform._backends.custom_call import custom_call
from jax_deform._backends.protocol import reads_x
from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import accumulation_dtype, sum_to
from jax_deform._core.call import Call, ConvOperands, Gradients, Operands
from jax_deform._core.limits import MAX_IMAGES, MAX_PIXELS
from jax_deform._core.regions import PoolOperands, Pyramid

try:
    extension = extensions.load("_cpu", "cpu")
except ModuleNotFoundError as error:
    raise ImportError(
        "jax_deform's compiled CPU module is missing, so this is a clone that has not been built for this Python."
        " Run `pip install .` in it, or `pip install -e .` to develop."
    ) from error

makes_custom_calls = True
has_plain_conv_kernels = True
problem: str | None = None
# A workspace has room for a thread on each usable core, or for this many threads if a benchmark simulates a machine.
# Any pool of threads runs in any workspace, with the same bits.
cores: int | None = None

_OTHER_CALL = -2  # As `kOtherCall` in csrc/cpu/pooling.h.


def _inputs(operands: Operands) -> dict[str, Array | None]:
    return dict.fromkeys(ConvOperands._fields) | operands._asdict()


def _forward(call: Call, operands: Operands, y: ShapeDtypeStruct) -> Array:
    inputs = _inputs(operands)
    (result,) = _run("jax_deform_cpu_forward", call, call.batch_shape(operands), inputs, {"y": y})
    assert result is not None
    return result


def _backward(
    call: Call, operands: Operands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
) -> Gradients[Array]:
    batch = call.batch_shape(operands, cotangent)

    def written(gradient: ShapeDtypeStruct | None, unshared: Sequence[int] | None) -> ShapeDtypeStruct | None:
        """A gradient that is summed in its own buffer must be in the dtype of sums."""
        if gradient is None or (unshared is not None and gradient.shape[: len(unshared)] == unshared):
            return gradient
        return ShapeDtypeStruct(gradient.shape, accumulation_dtype(cotangent))

    every_pixel = batch + call.geometry.output_shape
    inputs = _inputs(operands) | {"x": operands.x if reads_x(wanted) else None}
    results = {
        "dx": written(wanted.x, batch),
        "doffset": written(wanted.offset, every_pixel),
        "dmask": written(wanted.mask, every_pixel),
        "dkernel": written(wanted.kernel, None),
        "dbias": written(wanted.bias, None),
    }
    return Gradients(*_run("jax_deform_cpu_backward", call, batch, inputs | {"cotangent": cotangent}, results))


gather = conv = plain_conv = _forward
gather_gradients = conv_gradients = plain_conv_gradients = _backward


def pool(call: Call, operands: PoolOperands, y: ShapeDtypeStruct) -> Array:
    result = None
    for on_map, bins in _map_by_map(call, operands):
        result, *_ = _pool(on_map, bins, None, y, Gradients(), earlier=result)
    assert result is not None
    return result


def pool_gradients(
    call: Call, operands: PoolOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
) -> Gradients[Array]:
    types, structure = jax.tree.flatten(wanted.x)
    parts = [
        _gradients_on_map(on_map, bins, cotangent, wanted._replace(x=dx))
        for (on_map, bins), dx in itertools.zip_longest(_map_by_map(call, operands), types)
    ]
    sums = jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *(part._replace(x=None) for part in parts))
    return sums._replace(x=jax.tree.unflatten(structure, jax.tree.leaves([part.x for part in parts])))


def _map_by_map(call: Call, operands: PoolOperands) -> Iterator[tuple[Call, PoolOperands]]:
    """A call for each map of a pyramid, which passes over the bins of the other maps. A single x needs one call."""
    if not isinstance(operands.x, Pyramid):
        yield call, operands
        return
    others, level = jnp.split(operands.grid, [operands.grid.shape[-1] - 1], -1)
    for number, (shape, x) in enumerate(zip(call.geometry.levels, operands.x.maps, strict=True)):
        plane = jnp.where(level == number, 0, jnp.full_like(level, _OTHER_CALL))
        bins = operands._replace(x=x, grid=jnp.concatenate([others, plane], -1))
        yield call.with_geometry(levels=(shape,), level_taps=(1,)), bins


def _gradients_on_map(
    call: Call, operands: PoolOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
) -> Gradients[Array]:
    found, others = Gradients[Array](), wanted._replace(grid=None)
    if others.names:
        found = Gradients(*_pool(call, operands, cotangent, None, others)[1:])
    if wanted.grid is not None:
        found = found._replace(grid=_grid_gradient(call, operands, cotangent))
    return Gradients(**{name: sum_to(getattr(found, name), getattr(wanted, name).shape) for name in wanted.names})


def _grid_gradient(call: Call, operands: PoolOperands, cotangent: Array) -> Array:
    """With `in_size` on an axis, the handler writes the gradient of the box's size in the place of the offset's."""
    assert call.pooling is not None
    pairs = zip(call.pooling.in_size, call.geometry.derivatives, strict=True)
    call = call.with_pooling(in_size=tuple(in_size or order == 0 for in_size, order in pairs))
    wanted = Gradients(offset=ShapeDtypeStruct(operands.offset.shape, operands.offset.dtype))
    _, _, of_groups, _ = _pool(call, operands, cotangent, None, wanted)
    assert of_groups is not None
    size = of_groups.sum((-3, -2))
    return jnp.pad(size, [(0, 0)] * (size.ndim - 1) + [(0, operands.grid.shape[-1] - 2)])


def _pool(
    call: Call,
    operands: PoolOperands,
    cotangent: Array | None,
    y: ShapeDtypeStruct | None,
    wanted: Gradients[ShapeDtypeStruct],
    earlier: Array | None = None,
) -> list[Array | None]:
    """Gradients are in the dtype of sums, and those of offset and mask have the whole batch. y overwrites `earlier`."""
    batch, dtype = call.batch_shape(operands, cotangent), accumulation_dtype(operands.x)

    def written(gradient: ShapeDtypeStruct | None, batch: Ints = ()) -> ShapeDtypeStruct | None:
        return None if gradient is None else ShapeDtypeStruct(batch + gradient.shape[len(batch) :], dtype)

    inputs = operands._asdict() | {
        "x": operands.x if reads_x(wanted) else None,
        "mask": None if operands.mask is None else operands.mask.astype(dtype),
        "cotangent": cotangent,
        "earlier": earlier,
    }
    results = {
        "y": y,
        "dx": written(wanted.x),
        "doffset": written(wanted.offset, batch),
        "dmask": written(wanted.mask, batch),
    }
    target = f"jax_deform_cpu_pool_{'backward' if y is None else 'forward'}"
    assert call.pooling is not None
    if call.pooling.channels_first:
        moved = _channels_first(call, len(batch))
        types = jax.eval_shape(moved, inputs | results)
        if all(algorithms for _, algorithms in _plans(call, batch, types)):
            found = _run(target, call, batch, moved(inputs), {name: types[name] for name in results})
            return jax.tree.map(lambda a, to: jnp.moveaxis(a, -3, -1).reshape(to.shape), found, [*results.values()])
    aliases = None if earlier is None else {len(inputs) - 1: 0}
    return _run(target, call.with_pooling(channels_first=False), batch, inputs, results, aliases)


def _channels_first(call: Call, batch_rank: int) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A function that lays x out as (planes, C, H, W) and y as (boxes, C, Ph, Pw), and their gradients likewise."""
    assert call.pooling is not None
    planes = (call.pooling.planes, *call.geometry.levels[0])
    boxes = (call.geometry.output_pixels // math.prod(call.pooling.box_bins), *call.pooling.box_bins)
    shapes = {"x": planes, "dx": planes, "y": boxes, "cotangent": boxes}
    return lambda buffers: (
        buffers
        | {
            name: jnp.moveaxis(array.reshape(*array.shape[:batch_rank], *shapes[name], array.shape[-1]), -1, -3)
            for name, array in buffers.items()
            if name in shapes and array is not None
        }
    )


def _options(call: Call) -> dict[str, bool]:
    """How exact the call must be. csrc/cpu/problem.h says what each option allows."""
    precisions = set(map(lax.Precision, call.precision if isinstance(call.precision, tuple) else (call.precision,)))
    return {
        "may_round_samples": precisions == {lax.Precision.DEFAULT},
        "may_approximate": call.accuracy == "offsets" and lax.Precision.HIGHEST not in precisions,
        "ignores_batch": call.ignores_batch,
    }


def _sizes(call: Call) -> dict[str, np.ndarray]:
    return call.geometry.attributes() | (call.pooling.attributes() if call.pooling else {})


def _plans(call: Call, batch: Sequence[int], buffers: dict[str, Any]) -> Iterator[tuple[int, list]]:
    """Asks the handlers' chooser for the workspace's bytes and the algorithms, at each extreme of a symbolic batch."""
    # The handlers fold a batch into one image only while that has few enough pixels, and folding may take more room.
    for most_images in {MAX_IMAGES, MAX_PIXELS // max(call.geometry.output_pixels, 1)}:
        for described in extensions.described(buffers, batch, call.shards, most_images):
            yield extension.plan(_sizes(call), _options(call), described, cores or usable_cores())


def _run(
    target: str,
    call: Call,
    batch: Sequence[int],
    inputs: dict[str, Array | None],
    results: dict[str, ShapeDtypeStruct | None],
    aliases: dict[int, int] | None = None,
) -> list[Array | None]:
    """The buffers are in the handler's order, under its names for them."""
    workspace = max(size for size, _ in _plans(call, batch, inputs | results))
    attributes = _sizes(call) | _options(call)
    return custom_call(
        target, list(inputs.values()), list(results.values()), call.shards, workspace, attributes, aliases
    )
