"""Our operations as ONNX nodes, each in the fastest form that is right. Q is the number of output pixels."""

import math

import numpy as np

from jax_deform._core.call import Call
from jax_deform.onnx import _corners, _deform_conv, _grid_sample, _windows
from jax_deform.onnx._graph import Tensor, concatenate
from jax_deform.onnx._taps import Sampled, levels


def gather(call: Call, sampled: Sampled) -> Tensor:
    """(N, Q, G, C / G)."""
    samples, axes = _weighted_samples(call, sampled)
    return _arranged(samples.sum(axes.index("K")), axes.replace("K", ""), "NQGD")


def conv(call: Call, sampled: Sampled, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """(N, Q, O) or (N, *out, O), for a kernel of (N or 1, K, C / F, O) and a bias of (N or 1, O)."""
    geometry, groups = call.geometry, call.feature_groups
    if kernel.shape[0] == 1 and (bias is None or bias.shape[0] == 1) and _deform_conv.suits(geometry):
        return _deform_conv.conv(call, sampled, kernel, bias)
    examples, queries, (kernels, taps, width, features) = sampled.x.shape[0], geometry.output_pixels, kernel.shape
    columns = _arranged(*_weighted_samples(call, sampled), "NGDKQ")
    y = kernel.graph.node(
        "MatMul",
        kernel.transpose(0, 3, 2, 1).reshape(kernels, groups, features // groups, width * taps),
        columns.reshape(examples, groups, width * taps, queries),
        shape=(examples, groups, features // groups, queries),
    )
    y = y.reshape(examples, features, queries).transpose(0, 2, 1)
    return y if bias is None else y + bias.expand_dims(1)


def plain_conv(call: Call, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """As `conv`, for an x of (N, pixels, C) whose taps do not move."""
    geometry, graph, (examples, _, channels) = call.geometry, x.graph, x.shape
    if kernel.shape[0] != 1 or (bias is not None and bias.shape[0] != 1):  # A Conv node has one kernel and one bias.
        shape = (*[1] * geometry.rank, 1, geometry.taps, geometry.rank)
        zeros = graph.constant(np.zeros((1, *shape)), x.dtype).broadcast_to(examples, *shape)
        return conv(call, Sampled(x, zeros, None), kernel, bias)
    x, padding = x.reshape(examples, *geometry.levels[0], channels), []
    for axis, (boundary, low, high) in enumerate(
        zip(geometry.boundary, geometry.pad_low, geometry.pad_high, strict=True), 1
    ):
        if boundary != "zeros":
            positions = graph.arange(low + x.shape[axis] + high) - low
            x = x.take(_corners.pixel_at(boundary, positions, x.shape[axis]), axis)
        padding.append((low, high) if boundary == "zeros" else (0, 0))
    return _windows.convolve(
        (*geometry.output_shape, kernel.shape[-1]),
        x,
        kernel.reshape(*geometry.kernel_shape, *kernel.shape[-2:]),
        *([] if bias is None else [bias.reshape(kernel.shape[-1])]),
        strides=geometry.strides,
        padding=padding,
        dilation=geometry.dilation,
    )


def _weighted_samples(call: Call, sampled: Sampled) -> tuple[Tensor, str]:
    """Every tap's sample times its mask, and the order of its axes, in which D is a group's channels."""
    geometry = call.geometry

    def flattened(array: Tensor) -> Tensor:
        """(N, *out, ...) as (N, Q, ...)."""
        examples, rest = array.shape[0], array.shape[1 + geometry.rank :]
        return array.broadcast_to(examples, *geometry.output_shape, *rest).reshape(
            examples, math.prod(geometry.output_shape), *rest
        )

    if _grid_sample.suits(call):
        axes, parts = "NGDQK", [_grid_sample.samples(call, level) for level in levels(geometry, sampled)]
    else:
        axes, parts = "NQGKD", [flattened(_corners.samples(call, level)) for level in levels(geometry, sampled)]
    samples = concatenate(parts, axes.index("K"))
    if sampled.mask is not None:
        samples *= _arranged(flattened(sampled.mask).expand_dims(-1), "NQGKD", axes)
    return samples, axes


def _arranged(array: Tensor, axes: str, wanted: str) -> Tensor:
    return array.transpose(*map(axes.index, wanted))
