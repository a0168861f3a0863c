"""The jax2onnx plugins for our primitives."""

import math
from typing import Any

import jax
from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_primitive

from jax_deform._core import atlas, regions
from jax_deform._core.arguments import is_static
from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.call import Accuracy, Call, GatherOperands, Gradients
from jax_deform._primitives.operations import gather
from jax_deform.onnx import _operations, _opsets, _roi_align
from jax_deform.onnx._graph import Graph, Tensor
from jax_deform.onnx._lengths import LONGEST_AXIS, failing_if, guarded, may_be_short
from jax_deform.onnx._taps import Sampled

_OLDEST_OPSET = 19  # The first with DeformConv.
_NO_DERIVATIVES = "a derivative of a jax_deform operator cannot be exported to ONNX"


@register_primitive(jaxpr_primitive="jax_deform_forward_tangent")
@register_primitive(jaxpr_primitive="jax_deform_backward_tangent")
@register_primitive(jaxpr_primitive="jax_deform_backward")
class _Derivative(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        raise NotImplementedError(_NO_DERIVATIVES)


@register_primitive(jaxpr_primitive="jax_deform_size_assertion")
class _SizeAssertion(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        graph, limit = Graph(ctx), eqn.params["limit"]
        array, _, size = map(graph.read, eqn.invars)
        graph.bind(eqn.outvars[0], failing_if(size > limit, limit, array))


@register_primitive(jaxpr_primitive="jax_deform_forward")
class _Forward(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        of, (result,) = eqn.params["of"], eqn.outvars
        name, call, variables = of.operation.name, of.operation.call, of.inputs(eqn.invars).operands
        graph = Graph(ctx)
        _check(name, call, result.aval.shape)
        _opsets.require(graph, _OLDEST_OPSET, "each operator of jax_deform")
        batch = call.batch_shape(jax.tree.map(lambda variable: variable.aval, variables))
        dtype = accumulation_dtype(*(variable.aval for variable in eqn.invars))

        def examples(variable: Any, may_be_shared: bool = False) -> Any:
            """With one batch axis, which stays 1 only if the operand `may_be_shared` by the whole batch, and is."""
            if variable is None:
                return None
            array: Tensor = graph.read(variable, dtype)
            own, example = array.shape[: len(batch)], array.shape[len(batch) :]
            own = own if may_be_shared and math.prod(own) == 1 else batch
            return array.broadcast_to(*own, *example).reshape(math.prod(own), *example)

        # A pyramid's first map stands for it. Only `_pool_by_points` takes several, and reads them by itself.
        arrays = Gradients.of(variables)._replace(x=jax.tree.leaves(variables.x)[0])
        sampled = Sampled(*map(examples, arrays[:3]))
        kernel, bias = (examples(variable, may_be_shared=True) for variable in (arrays.kernel, arrays.bias))
        if name == "pool":
            if call.pooling.adaptive:
                y = _roi_align.pool(call.geometry, call.pooling, sampled.x, sampled.offset, examples(variables.grid))
            else:
                y = _pool_by_points(graph, eqn)
            if not is_static(*(sizes := _extent(call))):
                y *= guarded(sizes, graph.constant(1, y.dtype))
        elif name == "gather":
            channels = math.prod(sampled.x.shape[1 + len(of.operation.pixels.of_x) :])
            flat = sampled.x.reshape(sampled.x.shape[0], call.geometry.input_pixels, channels)
            y = _operations.gather(call, sampled._replace(x=flat))
        elif name == "plain_conv":
            y = _operations.plain_conv(call, sampled.x, kernel, bias)
        else:
            y = _operations.conv(call, sampled, kernel, bias)
        graph.bind(result, y)


def _extent(call: Call) -> tuple[int, ...]:
    """The sizes of the map that is pooled from, or of a rectangle that holds any atlas of its maps."""
    return tuple(map(sum, zip(*call.geometry.levels, strict=True)))


def _check(name: str, call: Call, result_shape: tuple) -> None:
    if name == "conv_transpose":
        raise NotImplementedError("deform_conv_transpose and the DeformConvTranspose layers cannot be exported to ONNX")
    if name == "splat":
        raise NotImplementedError("jax_deform.splat cannot be exported to ONNX, and nor can splat_points")
    if name not in ("gather", "conv", "plain_conv", "pool"):
        raise NotImplementedError(f"jax_deform.{name} cannot be exported to ONNX")
    if any(call.geometry.derivatives):
        raise NotImplementedError(_NO_DERIVATIVES)
    if name == "pool" and not may_be_short(sizes := _extent(call)):
        raise NotImplementedError(
            f"pooling from a map of {sizes} pixels cannot be exported to ONNX: on an axis of over {LONGEST_AXIS},"
            " runtimes round a box's float32 positions too differently from JAX"
        )
    if call.pooling and call.pooling.adaptive and len(call.geometry.levels) > 1:
        raise NotImplementedError(
            "deform_roi_align on a pyramid cannot be exported to ONNX with a sampling_ratio that adapts: pass"
            " sampling_ratio=2"
        )
    if 0 in result_shape:
        raise ValueError(
            "a jax_deform operator with an empty result cannot be exported to ONNX: its batch, its boxes or queries,"
            " or its output image has a size of 0"
        )


def _pool_by_points(graph: Graph, eqn: Any) -> Tensor:
    """Converts the JAX program that lists each bin's samples and gathers them, as the "xla" back end does."""
    of = eqn.params["of"]

    def pool(*arrays: jax.Array) -> jax.Array:
        call, bins = atlas.on_atlas(of.operation.call, of.inputs(arrays).operands)
        assert call.pooling is not None
        geometry, pooling, side = call.geometry, call.pooling, call.pooling.samples[0]
        # Where x holds several maps, GridSample's rounding would mix the next one into a bin's own.
        accuracy: Accuracy = "usual" if pooling.planes == 1 and not pooling.atlas else "exact_positions"
        points = GatherOperands(bins.x, *regions.as_points(pooling, geometry, bins, side))
        at_points = regions.point_geometry(pooling, geometry, geometry.output_pixels, side)
        means = gather(at_points, points, implementation=None, reproducible=False, accuracy=accuracy)
        return means.reshape(eqn.outvars[0].aval.shape)

    graph.inline(jax.make_jaxpr(pool)(*(variable.aval for variable in eqn.invars)), eqn.invars, eqn)
    return graph.read(eqn.outvars[0])
