"""Teaches jax2onnx `lax.platform_dependent`, by which a layer chooses its plain convolution. ONNX takes the default."""

from typing import Any

import numpy as np
from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_primitive

from jax_deform.onnx._graph import Graph
from jax_deform.onnx._patches.registry import Lowering, lowers


@register_primitive(jaxpr_primitive="platform_index")
class _PlatformIndex(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        graph = Graph(ctx)
        graph.bind(eqn.outvars[0], graph.constant(_default(eqn.params["platforms"]), np.int32))


@lowers("cond")
def platform_branch(theirs: Lowering, ctx: Any, eqn: Any) -> None:
    """jax2onnx would write every platform's branch into the model."""
    if (platforms := eqn.params.get("branches_platforms")) is None:
        return theirs(ctx, eqn)
    return Graph(ctx).inline(eqn.params["branches"][_default(platforms)], eqn.invars[1:], eqn)


def _default(platforms: tuple) -> int:
    if None not in platforms:
        raise NotImplementedError("lax.platform_dependent cannot be exported to ONNX without a default branch")
    return platforms.index(None)
