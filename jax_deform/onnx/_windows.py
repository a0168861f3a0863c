"""ONNX's nodes that slide a window over an image, `Conv` and the poolings, for images whose channels are last."""

import math
from collections.abc import Sequence
from typing import Any

from jax_deform._core.arguments import Ints, is_static
from jax_deform.onnx._graph import Tensor

Pads = Sequence[tuple[int, int]]


def fits_attribute(padding: Pads) -> bool:
    """Whether a node's attribute `pads` can hold this padding."""
    return all(is_static(pad) and pad >= 0 for pads in padding for pad in pads)


def padded_channels_first(x: Tensor, padding: Pads, by_attribute: bool, fill: Any) -> tuple[Tensor, list[int]]:
    """x with one batch axis, and the attribute `pads` that is left for the node to apply."""
    rank, (low, high) = len(padding), zip(*padding, strict=True)
    x = x.reshape(math.prod(x.shape[: -rank - 1]), *x.shape[-rank - 1 :]).moveaxis(-1, 1)
    return (x, [*low, *high]) if by_attribute else (x.pad(low, high, fill), [0] * 2 * rank)


def slide(kind: str, result_shape: Ints, x: Tensor, *weights: Tensor, **attributes: Any) -> Tensor:
    """A channels-last result with one batch axis, from a node that slides a window over a channels-first x."""
    *sizes, channels = result_shape[1 - x.ndim :]
    return x.graph.node(kind, x, *weights, shape=(x.shape[0], channels, *sizes), **attributes).moveaxis(1, -1)


def convolve(
    result_shape: Ints, x: Tensor, kernel: Tensor, *bias: Tensor, strides: Ints, padding: Pads, dilation: Ints
) -> Tensor:
    """One `Conv` node, for an x of (*batch, *in, C) and a kernel of (*k, C / feature groups, O)."""
    rank, groups = len(strides), x.shape[-1] // kernel.shape[-2]
    x, pads = padded_channels_first(x, padding, fits_attribute(padding), None)
    attributes = {"strides": list(strides), "dilations": list(dilation), "pads": pads, "group": groups}
    return slide("Conv", result_shape, x, kernel.transpose(rank + 1, rank, *range(rank)), *bias, **attributes)
