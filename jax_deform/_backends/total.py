"""An array that a loop puts together from parts, which may overlap and are then added."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._core.arrays import accumulation_dtype

_SHORT_SUM = 64  # Adding this many float32 terms one by one loses at most 4e-6 of their magnitude.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Total:
    value: Array
    lost: Array | None = None  # What rounding has taken from `value`. Only a long sum keeps it.
    summed: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def zeros(cls, result: Array | ShapeDtypeStruct, terms: float) -> Self:
        """For a result each of whose elements is the sum of `terms` parts, which may be `math.inf` if unknown."""
        value = jnp.zeros(result.shape, result.dtype if terms == 1 else accumulation_dtype(result))
        return cls(value, value if terms > _SHORT_SUM else None, terms > 1)

    def with_value(self, value: Array) -> Self:
        return dataclasses.replace(self, value=value)

    def with_part(self, part: Array, corner: Sequence) -> Self:
        part, lost = part.astype(self.value.dtype), self.lost
        if not self.summed:
            return self.with_value(lax.dynamic_update_slice(self.value, part, corner))
        before = lax.dynamic_slice(self.value, corner, part.shape)
        after = before + part
        if lost is not None:
            added = after - before
            error = (before - (after - added)) + (part - added)  # Knuth's two-sum: the exact error of `after`.
            lost = lax.dynamic_update_slice(lost, lax.dynamic_slice(lost, corner, part.shape) + error, corner)
        return dataclasses.replace(self, value=lax.dynamic_update_slice(self.value, after, corner), lost=lost)

    def result(self) -> Array:
        """The rounding error of an infinite sum is NaN, which must not reach the result."""
        return self.value if self.lost is None else self.value + jnp.where(jnp.isfinite(self.lost), self.lost, 0)


def is_total(node: Any) -> bool:
    return isinstance(node, Total)


def results_of(totals: Any) -> Any:
    return jax.tree.map(Total.result, totals, is_leaf=is_total)
