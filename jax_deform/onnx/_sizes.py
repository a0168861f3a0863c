"""Computes a symbolic size, such as `floordiv(h + 1, 2)*w`, from the shapes of a graph's inputs when it runs."""

from __future__ import annotations

import ast
import functools
import re
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jax_deform.onnx._graph import Graph, Tensor

_NODES = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", "min": "Min", "max": "Max", "mod": "Mod"}


def evaluate(graph: Graph, size: Any) -> Tensor:
    """An int64 scalar. JAX has no public view of a size's terms but its text, which reads as Python does."""

    def value(term: ast.expr) -> Tensor:
        match term:
            case ast.Constant(number):
                return graph.constant(number, np.int64)
            case ast.Name(symbol):
                return _symbol(graph, symbol)
            case ast.UnaryOp(ast.USub(), operand):
                return value(operand).elementwise("Neg")
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
                return functools.reduce(lambda product, factor: product * factor, [value(base)] * power)
            case ast.BinOp(left, operator, right):
                return value(left).elementwise(_NODES[type(operator)], value(right))
            case ast.Call(ast.Name("floordiv"), [left, right]):
                dividend, divisor = value(left), value(right)
                return (dividend - dividend.mod(divisor)) / divisor  # ONNX's Div rounds towards zero.
            case ast.Call(ast.Name(function), [left, right]):
                return value(left).elementwise(_NODES[function], value(right))
        raise NotImplementedError(f"the dynamic size {size} cannot be exported to ONNX")

    return value(ast.parse(str(size).replace("^", "**").strip(), mode="eval").body)


def _symbol(graph: Graph, symbol: str) -> Tensor:
    """From an input's axis that is named like "h", "h + 8" or "32*h"."""
    pattern = re.compile(rf"(?:(\d+)\*)?{symbol}(?: ([+-] \d+))?")
    for value in graph.context.builder.inputs:
        for axis, label in enumerate(value.shape or ()):
            if match := pattern.fullmatch(str(label)):
                size, (factor, addend) = graph.size_of(value, axis), match.groups()
                size = size - int(addend.replace(" ", "")) if addend else size
                return size / int(factor) if factor else size
    origin = graph.context.get_symbolic_dim_origin(symbol)  # The body of a loop may have no input that names it.
    if origin is None:
        raise NotImplementedError(
            f'the dynamic size {symbol} cannot be exported to ONNX unless an input has an axis like "{symbol}",'
            f' "{symbol} + 8" or "32*{symbol}"'
        )
    return graph.size_of(origin.value, origin.axis)
