"""`pool` for a back end that has no kernel for it: `gather` on the samples' positions, a slab of bins at a time."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._backends import slabs
from jax_deform._backends.total import Total
from jax_deform._core.arrays import accumulation_dtype, constant, sum_to
from jax_deform._core.call import Call, GatherOperands, Gradients
from jax_deform._core.regions import Pooling, PoolOperands, as_points, box_steps, point_geometry

BUDGET_BYTES = 128 * 2**20  # For the positions and their gradients, beside what `gather` needs.
_PART = 4  # Bins that adapt are cut into squares of this many samples a side.

_Gather = Callable[[Call, GatherOperands, ShapeDtypeStruct], Array]
_GatherGradients = Callable[[Call, GatherOperands, Array, Gradients[ShapeDtypeStruct]], Gradients[Array]]


def pool(gather: _Gather, call: Call, operands: PoolOperands, y: ShapeDtypeStruct) -> Array:
    def of_square(call: Call, bins: PoolOperands, first: Array | None) -> Array:
        inner, points = _point_call(call, bins), _points(call, first, bins, {})
        batch, channels = inner.batch_shape(points), bins.x.shape[-1]
        sums = gather(inner, points, ShapeDtypeStruct((*batch, *inner.geometry.output_shape, channels), y.dtype))
        return sums.reshape(*batch, 1, bins.grid.shape[-2], channels)

    def of_slab(call: Call, bins: PoolOperands, y: ShapeDtypeStruct, slab: slabs.Slab) -> Array:
        if not _pooling(call).adaptive:
            return of_square(call, bins, None)
        slots = _Slots.of(call, bins, call.batch_shape(bins))
        # `gather` rounds each square's sum to the dtype of x, where its small share of a large bin could underflow.
        gain = jnp.clip(bins.counts.prod(-1) / _PART**2, 1, 2**30)
        louder = slots.operands(bins._replace(mask=gain if bins.mask is None else gain * bins.mask.astype(gain.dtype)))
        sums = Total.zeros(ShapeDtypeStruct((*y.shape[:-2], slots.owner.shape[-1], y.shape[-1]), y.dtype), math.inf)
        means = slots.merged(slots.summed(partial(of_square, call, louder), sums, louder.counts))
        return means / gain[..., 0].astype(means.dtype)

    return slabs.forward(of_slab, call, operands, y, _cost(call, operands), BUDGET_BYTES)


def pool_gradients(
    gather_gradients: _GatherGradients,
    call: Call,
    operands: PoolOperands,
    cotangent: Array,
    wanted: Gradients[ShapeDtypeStruct],
) -> Gradients[Array]:
    moving = [name for name in wanted.names if name != "x"]

    def of_square(call: Call, bins: PoolOperands, cotangent: Array, first: Array | None) -> Gradients[Array]:
        inner, arrays = _point_call(call, bins), {name: getattr(bins, name) for name in moving}
        points, pullback = jax.vjp(partial(_points, call, first, bins), arrays)
        names = {"offset" if name == "grid" else name for name in wanted.names}  # Both move the points.
        types = {name: ShapeDtypeStruct(a.shape, a.dtype) for name, a in points._asdict().items() if name in names}
        cotangent = cotangent.reshape(*cotangent.shape[:-3], *inner.geometry.output_shape, cotangent.shape[-1])
        found = gather_gradients(inner, points, cotangent, Gradients(**types))
        of_points = {name: getattr(found, name).astype(types[name].dtype) for name in names - {"x"}}
        return Gradients(found.x, **pullback(jax.tree.map(jnp.zeros_like, points)._replace(**of_points))[0])

    def of_adaptive(call: Call, bins: PoolOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]) -> Any:
        slots = _Slots.of(call, bins, call.batch_shape(bins, cotangent))
        spread = slots.operands(bins)
        zeros = {
            name: Total.zeros(getattr(spread, name), 2 if name == "x" else math.inf)  # Few squares read one pixel.
            for name in wanted.names
        }
        sums = slots.summed(
            partial(of_square, call, spread, slots.of_owners(cotangent)), Gradients(**zeros), spread.counts
        )
        return sums._replace(**{n: sum_to(slots.merged(getattr(sums, n)), getattr(wanted, n).shape) for n in moving})

    def of_slab(
        call: Call, bins: PoolOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct], slab: slabs.Slab
    ) -> Gradients[Array]:
        adaptive = _pooling(call).adaptive
        found = of_adaptive(call, bins, cotangent, wanted) if adaptive else of_square(call, bins, cotangent, None)
        if slab.dx_so_far is None or found.x is None:
            return found
        return found._replace(x=slab.dx_so_far + found.x.astype(slab.dx_so_far.dtype))

    cost = _cost(call, operands)
    if _pooling(call).adaptive and wanted.x is not None:  # The rounds' total, and one round's part of it.
        cost = cost._replace(per_image=2 * math.prod(operands.x.shape[-2:]) * accumulation_dtype(operands.x).itemsize)
    return slabs.gradients(of_slab, call, operands, cotangent, wanted, cost, BUDGET_BYTES)


def _pooling(call: Call) -> Pooling:
    assert call.pooling is not None
    return call.pooling


def _side(call: Call) -> int:
    return _PART if _pooling(call).adaptive else _pooling(call).samples[0]


def _cost(call: Call, bins: PoolOperands) -> slabs.Cost:
    """A point has up to three coordinates and a weight, each with a gradient. A bin that adapts has two slots."""
    points = 8 * bins.offset.shape[-3] * _side(call) ** 2
    numbers = 2 * (points + 3 * bins.x.shape[-1]) if _pooling(call).adaptive else points
    return slabs.Cost(per_pixel=numbers * bins.offset.dtype.itemsize)


def _point_call(call: Call, bins: PoolOperands) -> Call:
    geometry = point_geometry(_pooling(call), call.geometry, bins.grid.shape[-2], _side(call))
    return dataclasses.replace(call, geometry=geometry, pooling=None)


def _points(call: Call, first: Array | None, bins: PoolOperands, changes: dict[str, Array]) -> GatherOperands:
    return GatherOperands(
        bins.x, *as_points(_pooling(call), call.geometry, bins._replace(**changes), _side(call), first)
    )


class _Slots(NamedTuple):
    """Shares out the squares of Q bins among 2Q slots, each of which sums one square of one bin in each round.

    A bin gets slots in proportion to its size, so the rounds follow the bins' mean size, and no sum is scattered.
    Arrays are (*batch, 1, Q or 2Q), and those with an axis of (y, x) are shaped like the offset.
    """

    starts: Array  # Each bin's first slot. The fields below are the slots'.
    owner: Array
    followers: Array  # How many later slots have the same bin.
    first_square: Array
    rounds: Array  # How many squares it has.
    across: Array  # How many squares a row of its bin has.
    first_sample: Array  # The number of its bin's first sample that may be near the image.

    @classmethod
    def of(cls, call: Call, bins: PoolOperands, batch: tuple) -> Self:
        pooling, count = _pooling(call), bins.grid.shape[-2]
        last = constant(call.geometry.levels[0], bins.offset.dtype, bins.offset.ndim) - 1
        step = bins.size / box_steps(pooling, bins)
        first = jnp.maximum(jnp.floor((-pooling.margin - bins.offset) / step - bins.first), 0)
        first = jnp.where(bins.counts > 1, first, 0)
        end = jnp.where(bins.counts > 1, jnp.ceil((last + pooling.margin - bins.offset) / step - bins.first) + 1, 1)
        near = jnp.nan_to_num(jnp.minimum(end, bins.counts) - first)
        near = jnp.clip(near, 1, constant(pooling.samples, near.dtype, near.ndim))
        sides = jnp.broadcast_to(jnp.ceil(near / _PART).astype(jnp.int32)[..., 0, 0, :], (*batch, 1, count, 2))
        squares = sides[..., 0] * sides[..., 1]
        # Safely above the mean, or rounding could ask for more slots than there are.
        share = (1.001 * squares.astype(jnp.float32).mean(-1, keepdims=True)).astype(jnp.int32) + 1
        owned = (squares + share - 1) // share
        ends, slot = jnp.cumsum(owned, -1), lax.broadcasted_iota(jnp.int32, (*batch, 1, 2 * count), len(batch) + 1)
        mark = jnp.vectorize(lambda slots, starts: slots.at[starts].set(1), signature="(s),(q)->(s)")
        owner = jnp.cumsum(mark(jnp.zeros_like(slot), ends - owned), -1) - 1
        take = partial(_take, owner)
        first_square = (slot - take(ends - owned)) * share
        rounds = jnp.where(slot < take(ends), jnp.minimum(take(squares) - first_square, share), 0)
        return cls(ends - owned, owner, take(ends) - 1 - slot, first_square, rounds, take(sides[..., 1]), take(first))

    def of_owners(self, array: Array) -> Array:
        return _take(self.owner, array)

    def operands(self, bins: PoolOperands) -> PoolOperands:
        return PoolOperands(bins.x, *jax.tree.map(self.of_owners, bins[1:]))

    def summed(self, of_square: Callable[[Array], Any], zeros: Any, counts: Array) -> Any:
        """Adds up `of_square(its first sample's number)` over the rounds."""

        def add_round(number: Array, totals: Any) -> Any:
            square = jnp.stack(jnp.divmod(self.first_square + number, self.across), -1)[..., None, None, :]
            first = self.first_sample + (_PART * square).astype(self.first_sample.dtype)
            idle = (number >= self.rounds)[..., None, None, None]
            parts = of_square(jnp.where(idle, counts, jnp.minimum(first, counts)))
            return jax.tree.map(lambda part, total: total.with_part(part, [0] * part.ndim), parts, totals)

        totals = lax.fori_loop(0, self.rounds.max(), add_round, zeros)
        return jax.tree.map(Total.result, totals, is_leaf=lambda node: isinstance(node, Total))

    def merged(self, sums: Array) -> Array:
        """Each bin's total over its slots, by doubling the distance."""
        axis = self.owner.ndim - 1
        followers = jnp.expand_dims(self.followers, range(axis + 1, sums.ndim))

        def add_distant(state: tuple[Array, Array]) -> tuple[Array, Array]:
            distance, sums = state
            return 2 * distance, sums + jnp.where(followers >= distance, jnp.roll(sums, -distance, axis), 0)

        most = self.followers.max()
        return _take(self.starts, lax.while_loop(lambda state: state[0] <= most, add_distant, (jnp.int32(1), sums))[1])


def _take(indices: Array, array: Array) -> Array:
    """Along the last axis of `indices`, which is the bins' or the slots' in `array`."""
    axis = indices.ndim - 1
    return jnp.take_along_axis(array, jnp.expand_dims(indices, range(axis + 1, array.ndim)), axis, mode="clip")
