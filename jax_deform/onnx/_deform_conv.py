"""A convolution as one `DeformConv` node."""

import math

from jax.core import max_dim

from jax_deform._core.arguments import is_static
from jax_deform._core.call import Call
from jax_deform._core.geometry import Geometry
from jax_deform.onnx._graph import Tensor, stack
from jax_deform.onnx._lengths import guarded, may_be_short
from jax_deform.onnx._taps import Sampled, reach

_FARTHEST_START = 2**24  # Up to here a float32 holds a tap's start exactly.
_OUTSIDE = 2 * _FARTHEST_START  # An offset that leaves the image, wherever it starts.


def suits(geometry: Geometry) -> bool:
    """The node adds an offset to its tap's position in float32."""
    return (
        geometry.boundary == ("zeros", "zeros")
        and may_be_short(geometry.levels[0])
        and reach(geometry) <= _FARTHEST_START
    )


def conv(call: Call, sampled: Sampled, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """(N, Ho, Wo, O), for a kernel of (1, K, C / F, O) and a bias of (1, O)."""
    geometry, graph, (examples, _, channels) = call.geometry, sampled.x.graph, sampled.x.shape
    (sizes,), out, features = geometry.levels, geometry.output_shape, kernel.shape[-1]
    # The node's padding is static and never negative. What else belongs before the image becomes an offset.
    low = [max(pad, 0) if is_static(pad) else 0 for pad in geometry.pad_low]
    offset = sampled.offset
    if tuple(low) != geometry.pad_low:
        offset += stack(
            [graph.constant(own - pad, offset.dtype) for own, pad in zip(low, geometry.pad_low, strict=True)]
        )
    # After the image, dynamic padding is added to x. Negative padding leaves spare output pixels, which are cropped.
    missing = [
        (n - 1) * s + span - size - pad
        for n, s, span, size, pad in zip(out, geometry.strides, geometry.spans, sizes, low, strict=True)
    ]
    high = [max(pad, 0) if is_static(pad) else 0 for pad in missing]
    added = tuple(0 if is_static(pad) else max_dim(pad, 0) for pad in missing)
    spare = tuple(max_dim(-pad, 0) // stride for pad, stride in zip(missing, geometry.strides, strict=True))

    def per_pixel(array: Tensor) -> Tensor:
        array = array.reshape(*array.shape[:3], math.prod(array.shape[3:])).moveaxis(-1, 1)
        return array.broadcast_to(*array.shape[:2], *out).pad((0, 0), spare)

    y = graph.node(
        "DeformConv",
        sampled.x.reshape(examples, *sizes, channels).moveaxis(-1, 1).pad((0, 0), added),
        kernel.reshape(*geometry.kernel_shape, *kernel.shape[-2:]).transpose(3, 2, 0, 1),
        per_pixel(offset).clip(-_OUTSIDE, guarded(sizes, graph.constant(_OUTSIDE, offset.dtype))),
        None if bias is None else bias.reshape(features),
        None if sampled.mask is None else per_pixel(sampled.mask),
        shape=(examples, features, *(size + more for size, more in zip(out, spare, strict=True))),
        kernel_shape=list(geometry.kernel_shape),
        strides=list(geometry.strides),
        dilations=list(geometry.dilation),
        pads=[*low, *high],
        group=call.feature_groups,
        offset_group=offset.shape[-3],
    )
    return y.slice(2, 0, out[0]).slice(3, 0, out[1]).moveaxis(1, -1)
