"""Checks the size limits on `jax.export`'s symbolic sizes, when the exported program is given real ones.

`shape_assertion` is the custom call with which `jax.export` checks its own constraints. It is evaluated and removed as
soon as the sizes are known, so no platform needs a kernel for it.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from jax_deform._core.arguments import is_static
from jax_deform._core.geometry import Geometry


def checked(geometry: Geometry, array: Array) -> Array:
    """`array` as it is, in a program that refuses to compile for sizes past the limits."""
    for what, size, limit in geometry.limits():
        array = limited(what, size, limit, array)
    return array


def limited(what: str, size: int, limit: int, array: Array) -> Array:
    """`checked` for one size. A static size is left to the caller. `array` must have no derivative."""
    if is_static(size):
        return array
    value = jnp.array(size)
    return _assertion_p.bind(array, value <= limit, value, what=what, limit=limit)


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence, **params: Any) -> tuple:
    return _assertion_p.bind(*operands, **params), dims[0]


def _lower(ctx: Any, array: Any, *condition_and_size: Any, what: str, limit: int) -> list:
    call = stablehlo.CustomCallOp([], condition_and_size, "shape_assertion", has_side_effect=ir.BoolAttr.get(True))
    call.attributes["error_message"] = ir.StringAttr.get(f"jax_deform: {what} is {{0}}, past the limit of {limit:,}")
    return [array]


# It returns an array so that JAX does not remove it as unused.
_assertion_p = Primitive("jax_deform_size_assertion")
_assertion_p.def_abstract_eval(lambda array, *_, what, limit: array)
batching.fancy_primitive_batchers[_assertion_p] = _batch
mlir.register_lowering(_assertion_p, _lower)
