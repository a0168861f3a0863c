"""Mends of channels-last convolutions and pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flax.linen.pooling import pool  # jax2onnx, which depends on Flax, replaces this too while it traces.
from jax import Array, lax
from jax2onnx.plugins._patching import AssignSpec
from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY

from jax_deform._core.arguments import Ints, is_static
from jax_deform._layers.convolution import dilated
from jax_deform.onnx._graph import Graph, Tensor
from jax_deform.onnx._mends.registry import Lowering, lowers, replaces

Pads = Sequence[tuple[int, int]]


@lowers("nnx.conv", "linen.conv")
def flax_conv(theirs: Lowering, ctx: Any, eqn: Any) -> Any:
    """jax2onnx takes "SAME_LOWER" for "VALID", and "SAME" too on a dynamic image with a dilated kernel.

    It also passes on negative padding, which ONNX's Conv does not have, and gives a float16 image a float32 kernel.
    """
    padding, strides, dilation = (eqn.params[name] for name in ("padding", "strides", "dilations"))
    x, kernel = (variable.aval.shape for variable in eqn.invars[:2])
    sizes, named = x[1 - len(kernel) : -1], isinstance(padding, str)
    dropped = padding == "SAME_LOWER" or (padding == "SAME" and max(dilation) > 1 and not is_static(*sizes))
    if not dropped and (named or _fits_attribute(padding)) and eqn.outvars[0].aval.dtype != np.float16:
        return theirs(ctx, eqn)
    if named:
        padding = lax.padtype_to_pads(sizes, dilated(kernel[:-2], dilation), strides, padding)
    return _convolve(ctx, eqn, strides, padding, dilation, biased=eqn.params["use_bias"])


@lowers("conv_general_dilated")
def lax_conv(theirs: Lowering, ctx: Any, eqn: Any) -> Any:
    """Haiku's. jax2onnx has none in three dimensions, or with padding that is negative or dynamic."""
    options, rank = eqn.params, len(eqn.params["window_strides"])
    image = (0, rank + 1, *range(1, rank + 1))
    channels_last = options["dimension_numbers"] == (image, (rank + 1, rank, *range(rank)), image)
    plain = set(options["lhs_dilation"]) == {options["batch_group_count"]} == {1}
    if not (channels_last and plain) or (rank < 3 and _fits_attribute(options["padding"])):
        return theirs(ctx, eqn)
    return _convolve(ctx, eqn, options["window_strides"], options["padding"], options["rhs_dilation"], biased=False)


@replaces(type(PLUGIN_REGISTRY["nnx.max_pool"]), "binding_specs")
@replaces(type(PLUGIN_REGISTRY["linen.max_pool"]), "binding_specs")
def flax_max_pool(theirs: Callable[[], list]) -> list:
    """jax2onnx's stand-in drops explicit padding and does not shrink a dynamic size. Ours has Flax's own body."""

    def max_pool(inputs: Array, window_shape: Ints, strides: Ints | None = None, padding: Any = "VALID") -> Array:
        return pool(inputs, -np.inf, lax.max, window_shape, strides, padding)

    return [AssignSpec(spec.target, spec.attr, max_pool) for spec in theirs()]


@replaces(type(PLUGIN_REGISTRY["linen.pool"]), "_compute_output_dim")
@replaces(type(PLUGIN_REGISTRY["linen.min_pool"]), "_compute_output_dim")
def pooled_size(theirs: Callable[..., int], size: int, window: int, stride: int, padding: str) -> int:
    """jax2onnx takes Flax's other poolings to leave a dynamic size as it is, which would mislead a later layer."""
    if is_static(size):
        return theirs(size, window, stride, padding)
    return (size - (1 if padding.upper() == "SAME" else window)) // stride + 1


@lowers("reduce_window_max")
def lax_max_pool(theirs: Lowering, ctx: Any, eqn: Any) -> Any:
    """jax2onnx pools over the batch and channel axes too, and runtimes have no MaxPool with that many."""
    names = ("window_dimensions", "window_strides", "padding", "window_dilation")
    axes = list(zip(*(eqn.params[name] for name in names), strict=True))
    pooled = [number for number, axis in enumerate(axes) if axis[:3] != (1, 1, (0, 0))]
    rank = len(axes) - 1 - min(pooled, default=len(axes) - 2)  # The spatial axes run up to the channels.
    if len(axes) - 1 in pooled or not 1 <= rank <= min(3, len(axes) - 1) or set(eqn.params["base_dilation"]) != {1}:
        return theirs(ctx, eqn)
    window, strides, padding, dilation = zip(*axes[-rank - 1 : -1], strict=True)
    fits = _fits_attribute(padding) and all(max(pads) < size for pads, size in zip(padding, window, strict=True))
    x, pads = _padded_channels_first(Graph(ctx).read(eqn.invars[0]), padding, fits, -np.inf)
    _slide(eqn, "MaxPool", x, kernel_shape=list(window), strides=list(strides), dilations=list(dilation), pads=pads)


def _fits_attribute(padding: Pads) -> bool:
    return all(is_static(pad) and pad >= 0 for pads in padding for pad in pads)


def _convolve(ctx: Any, eqn: Any, strides: Ints, padding: Pads, dilation: Ints, *, biased: bool) -> None:
    rank, graph = len(strides), Graph(ctx)
    x, kernel, *bias = (graph.read(variable, eqn.outvars[0].aval.dtype) for variable in eqn.invars[: 2 + biased])
    x, pads = _padded_channels_first(x, padding, _fits_attribute(padding), None)
    kernel, groups = kernel.transpose(rank + 1, rank, *range(rank)), eqn.params["feature_group_count"]
    _slide(eqn, "Conv", x, kernel, *bias, strides=list(strides), dilations=list(dilation), pads=pads, group=groups)


def _padded_channels_first(x: Tensor, padding: Pads, by_attribute: bool, fill: Any) -> tuple[Tensor, list[int]]:
    """x with one batch axis, and the attribute `pads` that is left for the node to apply."""
    rank, (low, high) = len(padding), zip(*padding, strict=True)
    x = x.reshape(math.prod(x.shape[: -rank - 1]), *x.shape[-rank - 1 :]).moveaxis(-1, 1)
    return (x, [*low, *high]) if by_attribute else (x.pad(low, high, fill), [0] * 2 * rank)


def _slide(eqn: Any, kind: str, x: Tensor, *weights: Tensor, **attributes: Any) -> None:
    """Binds the equation's channels-last result to a node that slides a window over a channels-first x."""
    (result,) = eqn.outvars
    *sizes, channels = result.aval.shape[1 - x.ndim :]
    y = x.graph.node(kind, x, *weights, shape=(x.shape[0], channels, *sizes), **attributes)
    x.graph.bind(result, y.moveaxis(1, -1))
