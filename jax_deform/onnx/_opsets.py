"""Keeps the model's opset within what its nodes need."""

import onnx
import onnx_ir as ir

from jax_deform.onnx._graph import Graph

_FOR_EVERY_NODE = 20  # Errors advise this opset, so that a later part of the model does not ask for another.


def require(graph: Graph, oldest: int, what: str) -> None:
    if (opset := graph.context.opset) < oldest:
        raise ValueError(
            f"pass opset={_FOR_EVERY_NODE}, which has every node that jax_deform writes: {what} needs opset {oldest} or"
            f" later, got {opset}"
        )


def lower_to(graph: Graph, newest: int, reason: str) -> None:
    """jax2onnx converts the rest of the model for the lower opset. The nodes so far must be valid there too."""
    context, builder = graph.context, graph.context.builder
    if context.opset <= newest:
        return
    # A loop's or function's body has no hold on its model, and each function declares an opset of its own.
    whole_model = not context._function_mode and not context.ir_functions
    if not whole_model or not all(_is_valid_at(node, newest) for node in builder.graph.all_nodes()):
        raise ValueError(f"pass opset={newest}, because {reason}; got opset={context.opset}")
    builder.opset = builder.graph.opset_imports[""] = newest


def _is_valid_at(node: ir.Node, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    dtypes = {dtype for constraint in schema.type_constraints for dtype in constraint.allowed_type_strs}
    in_bfloat16 = any(value is not None and value.dtype == ir.DataType.BFLOAT16 for value in node.inputs)
    return set(node.attributes) <= set(schema.attributes) and (not in_bfloat16 or "tensor(bfloat16)" in dtypes)
