"""Patches of what jax2onnx does with dynamic sizes."""

from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir
from jax.export import is_symbolic_dim
from jax2onnx.converter import ir_optimizations
from jax2onnx.converter.lower_dimexpr import LowerDimExpr

from jax_deform._core.arguments import is_static
from jax_deform.onnx._graph import Graph
from jax_deform.onnx._patches.registry import Lowering, lowers, replaces


@replaces(ir.Shape, "__init__")
def symbolic_shapes(
    theirs: Callable[..., None], shape: ir.Shape, sizes: Iterable, *others: Any, **keywords: Any
) -> None:
    """For `lax.rem` and others, jax2onnx puts JAX's dynamic sizes in a shape, which can only hold their names."""
    theirs(shape, [str(size) if is_symbolic_dim(size) else size for size in sizes], *others, **keywords)


@replaces(LowerDimExpr, "_lower_expr")
def size_arithmetic(theirs: Callable[..., Any], lowerer: Any, size: Any) -> Any:
    """jax2onnx divides towards zero, takes `h^2` for `2*h`, and cannot find `h` in an axis of `h + 8`."""
    return Graph(lowerer.ctx).ints(size).value


@replaces(ir_optimizations, "_shapes_compatible")
def reshape_pairs(theirs: Callable[..., bool], before: Any, after: Any) -> bool:
    """jax2onnx drops two reshapes that seem to cancel, and takes a dynamic size to equal any other.

    The two shapes hold as many elements, so they are equal if all axes but one are known to be.
    """
    if not theirs(before, after):
        return False
    sizes = zip(before.shape, after.shape, strict=True)
    return sum(first != second or getattr(first, "value", first) is None for first, second in sizes) <= 1


@lowers("broadcast_in_dim")
def broadcast(theirs: Lowering, ctx: Any, eqn: Any) -> None:
    """jax2onnx notes the size of a value's first axis, and would give it to a dynamic batch that `vmap` puts before."""
    shape, kept = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    if is_static(*shape):
        return theirs(ctx, eqn)
    graph = Graph(ctx)
    x = graph.read(eqn.invars[0])
    sizes = dict(zip(kept, x.shape, strict=True))
    graph.bind(eqn.outvars[0], x.reshape(*(sizes.get(axis, 1) for axis in range(len(shape)))).broadcast_to(*shape))


@lowers("reshape")
def reshape(theirs: Lowering, ctx: Any, eqn: Any) -> None:
    """With a dynamic batch, jax2onnx computes each new shape as the model runs, in nodes that slow a ResNet down.

    It also gives a product of dynamic sizes a new name each time, and its optimiser then misjudges a broadcast.
    """
    if is_static(*eqn.outvars[0].aval.shape):
        return theirs(ctx, eqn)
    graph = Graph(ctx)
    graph.bind(eqn.outvars[0], graph.read(eqn.invars[0]).transpose(*eqn.params["dimensions"] or ()))


@lowers("nnx.linear", "linen.dense")
def dense(theirs: Lowering, ctx: Any, eqn: Any) -> None:
    """jax2onnx's fails when a dynamic size after the first is 0, as the number of boxes may be."""
    if is_static(*eqn.invars[0].aval.shape[1:]):
        return theirs(ctx, eqn)
    graph, result = Graph(ctx), eqn.outvars[0].aval
    x, kernel, *bias = (graph.read(variable, result.dtype) for variable in eqn.invars[: 2 + eqn.params["use_bias"]])
    y = graph.node("MatMul", x, kernel, shape=result.shape)
    graph.bind(eqn.outvars[0], sum(bias, y))
