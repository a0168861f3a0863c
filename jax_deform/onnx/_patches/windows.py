"""Patches of channels-last convolutions and pooling."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY

from jax_deform._core.arguments import Ints
from jax_deform._core.geometry import dilated
from jax_deform.onnx._graph import Graph
from jax_deform.onnx._patches.registry import Lowering, lowers, replaces
from jax_deform.onnx._windows import Pads, convolve, fits_attribute, padded_channels_first, slide


@lowers("nnx.conv", "linen.conv")
def flax_conv(theirs: Lowering, ctx: Any, eqn: Any) -> None:
    """jax2onnx takes "SAME_LOWER" for "VALID", and "SAME" too on a dynamic image with a dilated kernel.

    It leaves any other "SAME" to the runtime, and onnxruntime crops the image where a stride is wider than the window.
    It also passes on negative padding, which ONNX's Conv does not have.
    """
    padding, strides, dilation = (eqn.params[name] for name in ("padding", "strides", "dilations"))
    x, kernel = (variable.aval.shape for variable in eqn.invars[:2])
    sizes, window, named = x[1 - len(kernel) : -1], kernel[:-2], isinstance(padding, str)
    covers_image = max(dilation) == 1 and all(stride <= size for stride, size in zip(strides, window, strict=True))
    if padding == "VALID" or (padding == "SAME" and covers_image) or (not named and fits_attribute(padding)):
        return theirs(ctx, eqn)
    if named:
        padding = lax.padtype_to_pads(sizes, dilated(window, dilation), strides, padding)
    return _convolve(ctx, eqn, strides, padding, dilation, biased=eqn.params["use_bias"])


@lowers("conv_general_dilated")
def lax_conv(theirs: Lowering, ctx: Any, eqn: Any) -> None:
    """Haiku's. jax2onnx has none in three dimensions, or with padding that is negative or dynamic."""
    options, rank = eqn.params, len(eqn.params["window_strides"])
    image = (0, rank + 1, *range(1, rank + 1))
    channels_last = options["dimension_numbers"] == (image, (rank + 1, rank, *range(rank)), image)
    plain = set(options["lhs_dilation"]) == {options["batch_group_count"]} == {1}
    if not (channels_last and plain) or (rank < 3 and fits_attribute(options["padding"])):
        return theirs(ctx, eqn)
    return _convolve(ctx, eqn, options["window_strides"], options["padding"], options["rhs_dilation"], biased=False)


@replaces(type(PLUGIN_REGISTRY["nnx.avg_pool"]), "binding_specs")
@replaces(type(PLUGIN_REGISTRY["nnx.max_pool"]), "binding_specs")
@replaces(type(PLUGIN_REGISTRY["linen.avg_pool"]), "binding_specs")
@replaces(type(PLUGIN_REGISTRY["linen.max_pool"]), "binding_specs")
@replaces(type(PLUGIN_REGISTRY["linen.min_pool"]), "binding_specs")
@replaces(type(PLUGIN_REGISTRY["linen.pool"]), "binding_specs")
def flax_pool(theirs: Callable[[], list]) -> list:
    """Leaves Flax's poolings as they are while jax2onnx traces, so that they reach `lax_pool`.

    jax2onnx's stand-ins drop explicit padding, do not shrink a dynamic size, and crop under "SAME" with wide strides.
    """
    return []


@lowers("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def lax_pool(theirs: Lowering, ctx: Any, eqn: Any) -> None:
    """jax2onnx pools over the batch and channel axes too, and runtimes have no MaxPool with that many.

    Its minima and sums take no dynamic padding, such as "SAME" gives with a stride.
    """
    names = ("window_dimensions", "window_strides", "padding", "window_dilation")
    axes = list(zip(*(eqn.params[name] for name in names), strict=True))
    pooled = [number for number, axis in enumerate(axes) if axis[:3] != (1, 1, (0, 0))]
    rank = len(axes) - 1 - min(pooled, default=len(axes) - 2)  # The spatial axes run up to the channels.
    channels_last = len(axes) - 1 not in pooled and 1 <= rank <= min(3, len(axes) - 1)
    reduction, (result,) = eqn.primitive.name.removeprefix("reduce_window_"), eqn.outvars
    has_node = reduction == "max" or result.aval.dtype in (np.float16, np.float32)
    if not (channels_last and has_node) or set(eqn.params["base_dilation"]) != {1}:
        return theirs(ctx, eqn)
    window, strides, padding, dilation = zip(*axes[-rank - 1 : -1], strict=True)
    fits = fits_attribute(padding) and all(max(pads) < size for pads, size in zip(padding, window, strict=True))
    attributes: dict[str, Any] = {"kernel_shape": list(window), "strides": list(strides)}
    if max(dilation) > 1:  # AveragePool has this attribute only from opset 19 on.
        attributes["dilations"] = list(dilation)
    graph = Graph(ctx)
    x = graph.read(eqn.invars[0])
    if reduction == "sum":
        x, pads = padded_channels_first(x, padding, fits, None)
        y = slide("AveragePool", result.aval.shape, x, pads=pads, count_include_pad=1, **attributes) * math.prod(window)
    else:
        x, pads = padded_channels_first(x * -1 if reduction == "min" else x, padding, fits, -np.inf)
        y = slide("MaxPool", result.aval.shape, x, pads=pads, **attributes)
    graph.bind(result, y * -1 if reduction == "min" else y)


def _convolve(ctx: Any, eqn: Any, strides: Ints, padding: Pads, dilation: Ints, *, biased: bool) -> None:
    graph, (result,) = Graph(ctx), eqn.outvars
    inputs = (graph.read(variable, result.aval.dtype) for variable in eqn.invars[: 2 + biased])
    graph.bind(result, convolve(result.aval.shape, *inputs, strides=strides, padding=padding, dilation=dilation))
