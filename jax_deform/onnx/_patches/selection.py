"""Patches of how elements are selected: by a condition, as a fill is, or by their indices."""

from typing import Any

import numpy as np
from jax import lax
from jax2onnx._compat.jax import fresh_var_like

from jax_deform.onnx._graph import Graph
from jax_deform.onnx._patches.registry import Lowering, lowers

# onnxruntime has no Where in these dtypes. Each has a carrier: a dtype that has one, and that a cast undoes exactly.
_CARRIERS = {"bool": np.int32, "int16": np.int32, "uint16": np.int32, "uint64": np.int64}


@lowers("jax.numpy.where", "select_n")
def where(theirs: Lowering, ctx: Any, eqn: Any) -> None:
    """jax2onnx writes a Where in any dtype, and onnxruntime then cannot load the model."""
    (condition, *choices), dtype = eqn.invars, eqn.outvars[0].aval.dtype
    if dtype.name not in _CARRIERS or len(choices) != 2:
        return theirs(ctx, eqn)
    graph = Graph(ctx)
    if eqn.primitive.name == "select_n":  # Its first choice is for False.
        choices.reverse()
    if_true, if_false = (graph.read(choice, dtype).astype(_CARRIERS[dtype.name]) for choice in choices)
    graph.bind(eqn.outvars[0], if_true.where(graph.read(condition, bool), if_false))


@lowers("gather")
def clamped_indices(theirs: Lowering, ctx: Any, eqn: Any) -> None:
    """JAX moves an index that is out of range to the nearest element, where jax2onnx's model would fail as it runs.

    JAX's `map_coordinates` relies on that for every point outside the image.
    """
    x, indices = eqn.invars
    if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP or ctx.try_evaluate_const(indices) is not None:
        return theirs(ctx, eqn)
    graph, clamped = Graph(ctx), fresh_var_like(indices)
    axes, slice_sizes = eqn.params["dimension_numbers"].start_index_map, eqn.params["slice_sizes"]
    last = graph.ints(*(x.aval.shape[axis] - slice_sizes[axis] for axis in axes))
    graph.bind(clamped, graph.read(indices, np.int64).elementwise("Max", 0).elementwise("Min", last))
    return theirs(ctx, eqn.replace(invars=[x, clamped]))
