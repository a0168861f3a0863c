"""Patches of the integers in which JAX's `map_coordinates` counts pixels. It serves what our kernels do not cover."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_deform.onnx._graph import Graph
from jax_deform.onnx._patches.registry import Lowering, lowers


@lowers("convert_element_type")
def saturating_cast(theirs: Lowering, ctx: Any, eqn: Any) -> None:
    """JAX turns a float that no int32 can hold into the nearest int32, and NaN into 0. ONNX leaves both open."""
    (x,), (result,) = eqn.invars, eqn.outvars
    if result.aval.dtype != np.int32 or not jnp.issubdtype(x.aval.dtype, jnp.floating):
        return theirs(ctx, eqn)
    graph, limits = Graph(ctx), np.iinfo(np.int32)
    floats = graph.read(x, np.result_type(x.aval.dtype, np.float32))
    floats = floats.where(floats.equals(floats), 0)
    integers = floats.elementwise("Max", limits.min).astype(np.int32)
    graph.bind(result, integers.where(floats < limits.max + 1, limits.max))
