"""Checks the size limits on `jax.export`'s symbolic sizes, when the exported program is given real ones.

`shape_assertion` is the custom call with which `jax.export` checks its own constraints. It is evaluated and removed as
soon as the sizes are known, so no platform needs a kernel for it.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_deform._core.arguments import is_static
from jax_deform._core.geometry import Geometry


def checked(geometry: Geometry, array: Array) -> Array:
    """`array` as it is, in a program that refuses to compile for sizes past the limits."""
    for what, size, limit in geometry.limits():
        if not is_static(size):
            value, message = jnp.array(size), f"jax_deform: {what} is {{0}}, past the limit of {limit:,}"
            array = _assertion_p.bind(array, value <= limit, value, message=message)
    return array


def _lower(ctx: Any, array: Any, *condition_and_size: Any, message: str) -> list:
    call = stablehlo.CustomCallOp([], condition_and_size, "shape_assertion", has_side_effect=ir.BoolAttr.get(True))
    call.attributes["error_message"] = ir.StringAttr.get(message)
    return [array]


# It returns an array so that JAX does not remove it as unused. It is bound only while lowering, so it needs no rules.
_assertion_p = Primitive("jax_deform_size_assertion")
_assertion_p.def_abstract_eval(lambda array, *_, message: array)
mlir.register_lowering(_assertion_p, _lower)
