"""An array that a loop puts together from parts, which may overlap and are then added."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._core.arrays import accumulation_dtype

_SHORT_SUM = 64  # Adding this many float32 terms one by one loses at most 4e-6 of their magnitude.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Total:
    value: Array
    lost: Array | None = None  # What rounding took from a long sum.
    summed: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def zeros(cls, result: Array | ShapeDtypeStruct, terms: float) -> Self:
        """For a result each of whose elements is in this many parts."""
        value = jnp.zeros(result.shape, result.dtype if terms == 1 else accumulation_dtype(result))
        return cls(value, value if terms > _SHORT_SUM else None, terms > 1)

    def with_part(self, part: Array, corner: Sequence) -> Self:
        part, lost = part.astype(self.value.dtype), self.lost
        if not self.summed:
            return dataclasses.replace(self, value=lax.dynamic_update_slice(self.value, part, corner))
        before = lax.dynamic_slice(self.value, corner, part.shape)
        after = before + part
        if lost is not None:
            added = after - before
            error = (before - (after - added)) + (part - added)  # Exactly that of `after`: Knuth's two-sum.
            lost = lax.dynamic_update_slice(lost, lax.dynamic_slice(lost, corner, part.shape) + error, corner)
        return dataclasses.replace(self, value=lax.dynamic_update_slice(self.value, after, corner), lost=lost)

    def result(self) -> Array:
        """The error of an infinite sum is NaN, and must not reach it."""
        return self.value if self.lost is None else self.value + jnp.where(jnp.isfinite(self.lost), self.lost, 0)
