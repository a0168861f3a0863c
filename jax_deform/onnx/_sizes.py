"""Reads a symbolic size, such as `floordiv(h + 1, 2)*w`, as the ONNX nodes that compute it.

JAX has no public view of a size's terms but its text, which reads as Python does.
"""

import ast
import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

Scalar = TypeVar("Scalar")

_NODES = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", "min": "Min", "max": "Max", "mod": "Mod"}


def evaluate(
    size: Any, number: Callable[[int], Scalar], symbol: Callable[[str], Scalar], node: Callable[..., Scalar]
) -> Scalar:
    """`number` and `symbol` give the leaves of the size, and `node(first, kind, *others)` applies an ONNX node."""

    def value(term: ast.expr) -> Scalar:
        match term:
            case ast.Constant(int(constant)):
                return number(constant)
            case ast.Name(name):
                return symbol(name)
            case ast.UnaryOp(ast.USub(), operand):
                return node(value(operand), "Neg")
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
                return functools.reduce(lambda product, factor: node(product, "Mul", factor), [value(base)] * power)
            case ast.BinOp(left, operator, right):
                return node(value(left), _NODES[type(operator)], value(right))
            case ast.Call(ast.Name("floordiv"), [left, right]):
                dividend, divisor = value(left), value(right)
                multiple = node(dividend, "Sub", node(dividend, "Mod", divisor))  # ONNX's Div rounds towards zero.
                return node(multiple, "Div", divisor)
            case ast.Call(ast.Name(function), [left, right]):
                return node(value(left), _NODES[function], value(right))
        raise NotImplementedError(f"the dynamic size {size} cannot be exported to ONNX")

    return value(ast.parse(str(size).replace("^", "**").strip(), mode="eval").body)


def factor_and_addend(size: Any, symbol: str) -> tuple[int, int] | None:
    """Of a size that is `factor*symbol + addend`, such as "h", "h + 8" or "32*h". Any other size gives None."""
    match = re.fullmatch(rf"(?:(\d+)\*)?{symbol}(?: ([+-] \d+))?", str(size))
    return (int(match[1] or 1), int((match[2] or "0").replace(" ", ""))) if match else None
