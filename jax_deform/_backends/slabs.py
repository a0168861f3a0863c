"""Bounds a back end's temporary memory by running it on one slab of the work at a time.

A slab is a run of whole images. If one image does not fit and the back end has a cost for each pixel, a slab is a run
of one image's output pixels, which is called its rows here whatever the rank. So there are two loops: `_over_images`,
and inside it `_over_rows`. A loop with a single step is not written as a loop.
"""

import bisect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_deform._backends.blocks import Block, for_each_block
from jax_deform._backends.total import Total, results_of
from jax_deform._core.arguments import Ints, is_static
from jax_deform._core.call import Call, Gradients, Operands, OperandsT


class Cost(NamedTuple):
    """Temporary bytes for each image, and for each output pixel of each image."""

    per_image: int = 0
    per_pixel: int = 0


class DxSoFar(NamedTuple):
    """The gradient of x from an image's rows so far, in the dtype of sums.

    A slab's own gradient of x is as large as the image, so a back end may avoid making one. It then adds to the
    `DxSoFar` that it was given, and returns a `DxSoFar`. If it returns a plain array, the loop does the adding.
    """

    value: Array


class Slab(NamedTuple):
    """Where a slab of rows lies in its image. A slab of whole images has the defaults."""

    origin: Array | None = None  # The int32 index of the slab's first output pixel, of shape (n,).
    dx_so_far: DxSoFar | None = None  # None too if the gradient of x is not wanted.
    covering_count: int = 1  # How many slabs of this one's size would cover the image.
    beside_x: Array | None = None  # The slab's images' part of the array of that name that `gradients` was given.


SlabGradients = Gradients[Array | DxSoFar]


class _PerImage(NamedTuple):
    x: Any
    kernel: Any
    bias: Any
    beside_x: Any


class _PerPixel(NamedTuple):
    offset: Any
    mask: Any
    grid: Any
    y: Any  # The result, or its cotangent.


_Fields = TypeVar("_Fields", bound=NamedTuple)


class _Arrays(NamedTuple):
    """A pass's inputs, results, types or totals, sorted by whether they have output axes. Absent ones are None."""

    per_image: _PerImage
    per_pixel: _PerPixel

    @staticmethod
    def of(arrays: Operands | Gradients, y: Any = None, beside_x: Any = None) -> "_Arrays":
        x, offset, mask, kernel, bias, grid = Gradients.of(arrays)
        return _Arrays(_PerImage(x, kernel, bias, beside_x), _PerPixel(offset, mask, grid, y))

    def as_a(self, kind: type[_Fields]) -> _Fields:
        fields = self.per_image._asdict() | self.per_pixel._asdict()
        return kind._make(fields[name] for name in kind._fields)


_Pass = Callable[[Call, _Arrays, _Arrays, Slab], _Arrays]  # From inputs and the results' types to the results.


def forward(
    function: Callable[[Call, OperandsT, ShapeDtypeStruct, Slab], Array],
    call: Call,
    operands: OperandsT,
    y: ShapeDtypeStruct,
    cost: Cost,
    budget: int,
) -> Array:
    """Runs `function` on slabs of at most `budget` bytes for each shard, or of one image or pixel if none is so small.

    The call that `function` gets has the slab's output shape.
    """

    def of_slab(call: Call, inputs: _Arrays, types: _Arrays, slab: Slab) -> _Arrays:
        return _Arrays.of(Gradients(), function(call, inputs.as_a(type(operands)), types.per_pixel.y, slab))

    return _run(of_slab, call, _Arrays.of(operands), _Arrays.of(Gradients(), y), cost, budget).per_pixel.y


def gradients(
    function: Callable[[Call, OperandsT, Array, Gradients[ShapeDtypeStruct], Slab], SlabGradients],
    call: Call,
    operands: OperandsT,
    cotangent: Array,
    wanted: Gradients[ShapeDtypeStruct],
    cost: Cost,
    budget: int,
    beside_x: Array | None = None,
) -> Gradients[Array]:
    """As `forward`, for a backward pass. `beside_x` is any array with the batch axes of x, and is cut as x is."""

    def of_slab(call: Call, inputs: _Arrays, types: _Arrays, slab: Slab) -> _Arrays:
        slab = slab._replace(beside_x=inputs.per_image.beside_x)
        return _Arrays.of(function(call, inputs.as_a(type(operands)), inputs.per_pixel.y, types.as_a(Gradients), slab))

    inputs = _Arrays.of(operands, cotangent, beside_x)
    return _run(of_slab, call, inputs, _Arrays.of(wanted), cost, budget).as_a(Gradients)


def _run(function: _Pass, call: Call, inputs: _Arrays, types: _Arrays, cost: Cost, budget: int) -> _Arrays:
    batch, geometry = call.batch_shape(inputs.as_a(Gradients), inputs), call.geometry
    if 0 in batch + geometry.output_shape:
        return jax.tree.map(jnp.zeros_like, types)
    work = _Work(len(call.shards), batch[len(call.shards) :], geometry.output_shape if cost.per_pixel else ())
    sizes = *work.images, geometry.input_pixels, geometry.output_pixels, *cost, budget
    if is_static(*sizes) and work.bytes(cost) > budget:
        slab = _largest_slab(work, cost, budget, (inputs, types))
        if slab != work:
            return _over_images(function, call, work, slab, inputs, types)
    return function(call, inputs, types, Slab())


class _Work(NamedTuple):
    """The sizes of the axes that may be cut, for a whole call or one slab. Shard axes come first, and stay whole."""

    shard_rank: int
    images: Ints
    rows: Ints  # Empty if an image may not be cut.

    def bytes(self, cost: Cost) -> int:
        return math.prod(self.images) * (cost.per_image + math.prod(self.rows) * cost.per_pixel)

    def resized(self, shape: Ints) -> "_Work":
        return _Work(self.shard_rank, shape[: len(self.images)], shape[len(self.images) :])


def _largest_slab(work: _Work, cost: Cost, budget: int, sliced: tuple[_Arrays, ...]) -> _Work:
    """Leading axes are cut to 1 until the next axis need only be shortened, so that a slab is contiguous."""
    whole = work.images + work.rows

    def copied_bytes(arrays: Any, shape: Ints) -> int:
        block = Block(work.shard_rank, (0,) * len(shape), shape)
        parts = (block.type_of(array) for array in jax.tree.leaves(arrays) if block.axes_of(array))
        return sum(math.prod(part.shape[work.shard_rank :]) * part.dtype.itemsize for part in parts)

    def bytes_for(slab: _Work) -> int:
        per_image, per_pixel = zip(*sliced, strict=True)
        return (
            slab.bytes(cost) + copied_bytes(per_image, slab.images) + copied_bytes(per_pixel, slab.images + slab.rows)
        )

    def shortened(axis: int, size: int) -> _Work:
        return work.resized((1,) * axis + (size,) + whole[axis + 1 :])

    # Even the smallest slab may be over budget. It must not then be the only one allowed.
    limit = max(budget, bytes_for(work.resized((1,) * len(whole))) + budget // 8)
    for axis, full in enumerate(whole):
        if largest := bisect.bisect_right(range(1, full + 1), limit, key=lambda n: bytes_for(shortened(axis, n))):
            # A divisor leaves no shorter slab at the end, which halves the code to compile.
            return shortened(axis, next((n for n in range(largest, largest // 2, -1) if full % n == 0), largest))
    return work


def _over_images(function: _Pass, call: Call, work: _Work, slab: _Work, inputs: _Arrays, types: _Arrays) -> _Arrays:
    """Slices are copies. So x is sliced here, once for all its rows, and per-pixel arrays only in `_over_rows`."""

    def add_images(images: Block, totals: _Arrays) -> _Arrays:
        own_inputs = inputs._replace(per_image=images.parts_of(inputs.per_image))
        per_image, per_pixel = _over_rows(function, call, work, slab, images, own_inputs, totals)
        return _Arrays(images.added(totals.per_image, per_image), per_pixel)

    def zeros(types: Any, whole: Ints, step: Ints) -> Any:
        """A result that is shared along an axis gets a term from each slab along that axis."""

        def total(result: ShapeDtypeStruct) -> Total:
            axes = zip(result.shape[work.shard_rank :], whole, step, strict=False)
            return Total.zeros(result, math.prod(-(-full // size) for own, full, size in axes if own == 1))

        return jax.tree.map(total, types)

    totals = _Arrays(
        zeros(types.per_image, work.images, slab.images),
        zeros(types.per_pixel, work.images + work.rows, slab.images + slab.rows),
    )
    return results_of(for_each_block(Block(work.shard_rank), work.images, slab.images, add_images, totals))


def _over_rows(
    function: _Pass, call: Call, work: _Work, slab: _Work, images: Block, inputs: _Arrays, totals: _Arrays
) -> tuple[_PerImage, _PerPixel]:
    """Returns the per-image results of `images`, and the per-pixel totals with the rows of `images` added."""
    slabs = math.prod(-(-full // size) for full, size in zip(work.rows, slab.rows, strict=True))
    own_types = images.types_of(totals.per_image)
    own_totals = jax.tree.map(partial(Total.zeros, terms=slabs), own_types)
    if own_types.x is not None:  # A second array for what rounding loses would be as large as the image.
        own_totals = own_totals._replace(x=Total.zeros(own_types.x, min(slabs, 2)))
    everything = Block(work.shard_rank)

    def add_rows(rows: Block, totals: _Arrays) -> _Arrays:
        own_call, place, dx = call, Slab(), totals.per_image.x
        if slabs > 1:
            own_call = call.with_geometry(output_shape=rows.shape[len(work.images) :])
            origin = jnp.array(rows.start[len(work.images) :], jnp.int32)
            count = -(-call.geometry.output_pixels // own_call.geometry.output_pixels)
            place = Slab(origin, None if dx is None else DxSoFar(dx.value), count)
        types = _Arrays(everything.types_of(totals.per_image), rows.types_of(totals.per_pixel))
        per_image, per_pixel = function(
            own_call, inputs._replace(per_pixel=rows.parts_of(inputs.per_pixel)), types, place
        )
        if isinstance(per_image.x, DxSoFar):
            others = everything.added(totals.per_image._replace(x=None), per_image._replace(x=None))
            sums = others._replace(x=dx.with_value(per_image.x.value))
        else:
            sums = everything.added(totals.per_image, per_image)
        return _Arrays(sums, rows.added(totals.per_pixel, per_pixel))

    done = for_each_block(images, work.rows, slab.rows, add_rows, totals._replace(per_image=own_totals))
    return results_of(done.per_image), done.per_pixel
