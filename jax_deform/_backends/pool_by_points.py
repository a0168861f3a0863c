"""`pool` for a back end that has no kernel for it: `gather` on the samples' positions, a slab of bins at a time.

One `gather` reads a square of samples from each bin. With a fixed number of samples, the square is the whole bin. An
adaptive bin is cut into small squares, which `load_balancer` sums: a bin is a job there, and a square is a term.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.core import max_dim

from jax_deform._backends import slabs
from jax_deform._backends.load_balancer import Slots
from jax_deform._backends.total import Total
from jax_deform._core import atlas
from jax_deform._core.arguments import Ints, is_static
from jax_deform._core.arrays import accumulation_dtype, constant, sum_to
from jax_deform._core.call import Call, GatherOperands, Gradients
from jax_deform._core.regions import Pooling, PoolOperands, Pyramid, as_points, box_steps, map_bounds, point_geometry

BUDGET_BYTES = 128 * 2**20  # For the positions and their gradients, beside what `gather` needs.
_SIDE = 4  # Of the squares of an adaptive bin, in samples.

_Gather = Callable[[Call, GatherOperands, ShapeDtypeStruct], Array]
_GatherGradients = Callable[[Call, GatherOperands, Array, Gradients[ShapeDtypeStruct]], Gradients[Array]]


def pool(gather: _Gather, call: Call, operands: PoolOperands, y: ShapeDtypeStruct) -> Array:
    call, operands = atlas.on_atlas(call, operands)

    def of_square(call: Call, bins: PoolOperands, skipped: Array | None) -> Array:
        inner, points = _point_call(call, bins), _points(call, bins, skipped, {})
        batch, channels = inner.batch_shape(points), bins.x.shape[-1]
        sums = gather(inner, points, ShapeDtypeStruct((*batch, *inner.geometry.output_shape, channels), y.dtype))
        return sums.reshape(*batch, 1, bins.grid.shape[-2], channels)

    def of_slab(call: Call, bins: PoolOperands, y: ShapeDtypeStruct, slab: slabs.Slab) -> Array:
        if not _pooling(call).adaptive:
            return of_square(call, bins, None)
        # `gather` rounds a square's sum to the dtype of x, where its small share of a large bin could underflow.
        gain = jnp.clip(bins.counts.prod(-1) / _SIDE**2, 1, 2**30)
        amplified = bins._replace(mask=gain if bins.mask is None else gain * bins.mask.astype(gain.dtype))
        squares = _Squares(call, amplified, call.batch_shape(bins))
        zeros = Total.zeros(ShapeDtypeStruct((*squares.slots.owner.shape, y.shape[-1]), y.dtype), math.inf)
        means = squares.slots.merged(squares.summed(partial(of_square, call, squares.bins), zeros))
        return means / gain[..., 0].astype(means.dtype)

    return slabs.forward(of_slab, call, operands, y, _cost(call, operands), BUDGET_BYTES)


def pool_gradients(
    gather_gradients: _GatherGradients,
    call: Call,
    operands: PoolOperands,
    cotangent: Array,
    wanted: Gradients[ShapeDtypeStruct],
) -> Gradients[Array]:
    call, operands = atlas.on_atlas(call, operands)
    if isinstance(maps := wanted.x, Pyramid):
        wanted = wanted._replace(x=ShapeDtypeStruct(operands.x.shape, maps.dtype))
    of_bins = [name for name in wanted.names if name != "x"]
    of_points = {"offset" if name == "grid" else name for name in of_bins}  # Offset and grid both move the points.

    def of_square(
        call: Call, bins: PoolOperands, cotangent: Array, dx: ShapeDtypeStruct | None, skipped: Array | None
    ) -> Gradients[Array]:
        inner, moving = _point_call(call, bins), {name: getattr(bins, name) for name in of_bins}
        points, pullback = jax.vjp(partial(_points, call, bins, skipped), moving)
        arrays = {name: getattr(points, name) for name in of_points}
        types = Gradients(dx, **{name: ShapeDtypeStruct(array.shape, array.dtype) for name, array in arrays.items()})
        cotangent = cotangent.reshape(*cotangent.shape[:-3], *inner.geometry.output_shape, cotangent.shape[-1])
        found = gather_gradients(inner, points, cotangent, types)
        cotangents = {name: getattr(found, name).astype(arrays[name].dtype) for name in of_points}
        return Gradients(found.x, **pullback(jax.tree.map(jnp.zeros_like, points)._replace(**cotangents))[0])

    def of_slab(
        call: Call, bins: PoolOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct], slab: slabs.Slab
    ) -> Gradients[Array]:
        if not _pooling(call).adaptive:
            return of_square(call, bins, cotangent, wanted.x, None)
        squares = _Squares(call, bins, call.batch_shape(bins, cotangent))
        zeros = Gradients(
            x=None if wanted.x is None else Total.zeros(bins.x, 2),  # Few of a bin's squares read any one pixel.
            **{name: Total.zeros(getattr(squares.bins, name), math.inf) for name in of_bins},
        )
        # A round's dx is only a part of the sum, so it must not be rounded to half precision.
        dx = None if wanted.x is None else ShapeDtypeStruct(wanted.x.shape, accumulation_dtype(wanted.x))
        sums = squares.summed(partial(of_square, call, squares.bins, squares.slots.of_owners(cotangent), dx), zeros)
        merged = {
            name: sum_to(squares.slots.merged(getattr(sums, name)), getattr(wanted, name).shape) for name in of_bins
        }
        return Gradients(sums.x, **merged)

    dx_bytes = 0 if wanted.x is None else math.prod(operands.x.shape[-2:]) * accumulation_dtype(operands.x).itemsize
    cost = _cost(call, operands)
    if _pooling(call).adaptive:  # The rounds' total of dx, and one round's dx.
        cost = cost._replace(per_image=cost.per_image + 2 * dx_bytes)
    # Every slab makes a dx as large as the image. Over a large image, only a large slab is worth that.
    budget = max(BUDGET_BYTES, cost.per_image + dx_bytes // 2) if is_static(dx_bytes) else BUDGET_BYTES
    found: Gradients = slabs.gradients(of_slab, call, operands, cotangent, wanted, cost, budget)
    return found._replace(x=atlas.maps_of(call, found.x)) if isinstance(maps, Pyramid) else found


def _pooling(call: Call) -> Pooling:
    assert call.pooling is not None
    return call.pooling


def _side(call: Call) -> int:
    return _SIDE if _pooling(call).adaptive else _pooling(call).samples[0]


def _fewest_spare_slots(call: Call) -> int:
    """With as many spare slots as bins, a few bins over a large image would take a round for each of their squares."""
    pixels = call.geometry.input_pixels
    return min(pixels // 256, 1024) if is_static(pixels) else 0


def _cost(call: Call, bins: PoolOperands) -> slabs.Cost:
    """A point has up to three coordinates and a weight, each with a gradient. A slot also has three rows of sums."""
    square = 8 * bins.offset.shape[-3] * _side(call) ** 2 * bins.offset.dtype.itemsize
    if not _pooling(call).adaptive:
        return slabs.Cost(per_pixel=square)
    slot = square + 3 * bins.x.shape[-1] * bins.offset.dtype.itemsize
    return slabs.Cost(per_image=_fewest_spare_slots(call) * slot, per_pixel=2 * slot)


def _point_call(call: Call, bins: PoolOperands) -> Call:
    geometry = point_geometry(_pooling(call), call.geometry, bins.grid.shape[-2], _side(call))
    return dataclasses.replace(call, geometry=geometry, pooling=None)


def _points(call: Call, bins: PoolOperands, skipped: Array | None, changes: dict[str, Array]) -> GatherOperands:
    changed = bins._replace(**changes)
    return GatherOperands(bins.x, *as_points(_pooling(call), call.geometry, changed, _side(call), skipped))


class _Squares:
    """The squares of adaptive bins, shared out among slots. Only the samples near the image are cut into squares."""

    def __init__(self, call: Call, bins: PoolOperands, batch: Ints) -> None:
        pooling, count = _pooling(call), bins.grid.shape[-2]
        _, last = map_bounds(pooling, call.geometry, bins)
        step = bins.size / box_steps(pooling, bins)
        begin = jnp.maximum(jnp.floor((-pooling.margin - bins.offset) / step - bins.first), 0)
        end = jnp.ceil((last + pooling.margin - bins.offset) / step - bins.first) + 1
        begin, end = jnp.where(bins.counts > 1, begin, 0), jnp.where(bins.counts > 1, end, 1)
        near = jnp.nan_to_num(jnp.minimum(end, bins.counts) - begin)
        near = jnp.clip(near, 1, constant(pooling.samples, near.dtype, near.ndim))
        sides = jnp.broadcast_to(jnp.ceil(near / _SIDE).astype(jnp.int32)[..., 0, 0, :], (*batch, 1, count, 2))
        self.slots = Slots.share_out(sides[..., 0] * sides[..., 1], max_dim(count, _fewest_spare_slots(call)))
        # These three have an element for each slot.
        self.bins = PoolOperands(bins.x, *self.slots.of_owners(bins[1:]))
        self._begin, self._squares_in_row = self.slots.of_owners((begin, sides[..., 1]))

    def summed(self, of_square: Callable[[Array], Any], zeros: Any) -> Any:
        """Each slot's sum of `of_square(skipped)` over its squares, where `skipped` is as in `as_points`."""

        def term(number: Array, idle: Array) -> Any:
            square = jnp.stack(jnp.divmod(number, self._squares_in_row), -1)[..., None, None, :]
            skipped = jnp.minimum(self._begin + (_SIDE * square).astype(self._begin.dtype), self.bins.counts)
            return of_square(jnp.where(idle[..., None, None, None], self.bins.counts, skipped))

        return self.slots.summed(term, zeros)
