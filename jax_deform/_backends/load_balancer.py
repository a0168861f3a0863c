"""Sums jobs of very different lengths in one loop of static shapes, without a scatter.

A job is a sum of numbered terms. A loop with one lane for each job would take as many rounds as the longest job has
terms. Instead there are more lanes, called slots, than jobs. Every slot takes at most `share` terms of one job, one in
each round, and a long job gets several slots. `share` is just above all the terms over the number of spare slots, so
the slots never run out.

Four jobs of 1, 7, 2 and 2 terms with four spare slots have a share of 4, and take 4 rounds instead of 7:

    slot          0  1  2  3  4  5  6  7
    owner         0  1  1  2  3  3  3  3
    first_term    0  0  4  0  0  -  -  -
    rounds        1  4  3  2  2  0  0  0
    followers     0  1  0  0  0  -  -  -        starts = 0, 1, 3, 4

At the end, `merged` adds slot 2 to slot 1, and reads each job's total at its start.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_deform._backends.total import is_total, results_of


class Slots(NamedTuple):
    """int32 arrays of (*batch, jobs) or (*batch, slots). Other arrays have that shape, followed by any axes."""

    starts: Array  # Each job's first slot. The other fields have an element for each slot.
    owner: Array  # The slot's job.
    first_term: Array
    rounds: Array  # How many terms the slot takes.
    followers: Array  # How many later slots have the same job.

    @classmethod
    def share_out(cls, terms: Array, spare: int) -> Self:
        """Every job must have at least one term."""
        shape = (*terms.shape[:-1], terms.shape[-1] + spare)
        # The factor keeps float32's rounding from making the share too small.
        share = (1.001 * terms.astype(jnp.float32).sum(-1, keepdims=True) / spare).astype(jnp.int32) + 1
        owned = (terms + share - 1) // share
        ends, slot = jnp.cumsum(owned, axis=-1), lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        mark = jnp.vectorize(lambda slots, starts: slots.at[starts].set(1), signature="(s),(j)->(s)")
        owner = jnp.cumsum(mark(jnp.zeros_like(slot), ends - owned), axis=-1) - 1
        first_term, end = (slot - _take(owner, ends - owned)) * share, _take(owner, ends)
        rounds = jnp.where(slot < end, jnp.minimum(_take(owner, terms) - first_term, share), 0)
        return cls(ends - owned, owner, first_term, rounds, end - 1 - slot)

    def of_owners(self, arrays: Any) -> Any:
        """From an element for each job to one for each slot."""
        return jax.tree.map(lambda array: _take(self.owner, array), arrays)

    def summed(self, term: Callable[[Array, Array], Any], zeros: Any) -> Any:
        """Adds `term(number, idle)` of each round to a tree of `Total`s. The term of an idle slot must be zero."""

        def add_round(number: Array, totals: Any) -> Any:
            parts = term(self.first_term + number, number >= self.rounds)
            return jax.tree.map(lambda t, part: t.with_part(part, [0] * part.ndim), totals, parts, is_leaf=is_total)

        return results_of(lax.fori_loop(0, self.rounds.max(), add_round, zeros))

    def merged(self, sums: Array) -> Array:
        """Each job's total over its slots. Every slot adds its follower at a distance of 1, then 2, 4 and so on."""
        axis = self.owner.ndim - 1
        followers = jnp.expand_dims(self.followers, range(axis + 1, sums.ndim))

        def add_distant(state: tuple[Array, Array]) -> tuple[Array, Array]:
            distance, sums = state
            return 2 * distance, sums + jnp.where(followers >= distance, jnp.roll(sums, -distance, axis), 0)

        most = self.followers.max()
        return _take(self.starts, lax.while_loop(lambda state: state[0] <= most, add_distant, (jnp.int32(1), sums))[1])


def _take(indices: Array, array: Array) -> Array:
    """Indexes the axis of `array` that is the last axis of `indices`."""
    axis = indices.ndim - 1
    return jnp.take_along_axis(array, jnp.expand_dims(indices, range(axis + 1, array.ndim)), axis, mode="clip")
