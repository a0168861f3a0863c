"""Mends of elementwise primitives."""

from typing import Any

from jax import lax

from jax_deform._core.arguments import is_static
from jax_deform.onnx._graph import Graph
from jax_deform.onnx._mends.registry import Lowering, lowers


@lowers("round")
def round_halves(theirs: Lowering, ctx: Any, eqn: Any) -> Any:
    """jax2onnx rounds halves to even whatever the method, which would move a box's corner by a pixel."""
    if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return theirs(ctx, eqn)
    graph = Graph(ctx)
    x = graph.read(eqn.invars[0])
    even = x.elementwise("Round")
    graph.bind(eqn.outvars[0], (x + x.elementwise("Sign") * 0.5).where((x - even).abs().equals(0.5), even))


@lowers("clamp")
def clamp(theirs: Lowering, ctx: Any, eqn: Any) -> Any:
    """jax2onnx's fails on a dynamic size."""
    if is_static(*eqn.outvars[0].aval.shape):
        return theirs(ctx, eqn)
    graph = Graph(ctx)
    low, x, high = map(graph.read, eqn.invars)
    graph.bind(eqn.outvars[0], x.elementwise("Max", low).elementwise("Min", high))
