"""The operands of `gather` and `conv` as every form of them reads them, with all batch axes in one axis N."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_deform._core.arguments import Ints, is_static
from jax_deform._core.geometry import Geometry
from jax_deform.onnx._graph import Graph, Tensor


class Sampled(NamedTuple):
    """Each axis of `out`, the output's spatial shape, may be 1 in offset and mask."""

    x: Tensor  # (N, pixels, C)
    offset: Tensor  # (N, *out, G, K, n)
    mask: Tensor | None  # (N, *out, G, K)


class Axis(NamedTuple):
    """Along one spatial axis, a tap reads `start + offset`. The two stay apart because a float would round the sum."""

    size: int
    boundary: str
    start: Tensor  # int64 that broadcasts to (N, *out, G, K), and has every axis of `out` that taps move along.
    offset: Tensor  # (N, *out, G, K)


class Level(NamedTuple):
    """One level of a feature pyramid with its own taps. Only attention has more than one."""

    image: Tensor  # (N, pixels, C)
    axes: list[Axis]
    shape: Ints  # (N, *out, G, K), in full.


def levels(geometry: Geometry, sampled: Sampled) -> Iterator[Level]:
    x, offset, _ = sampled
    pixels = itertools.pairwise([0, *itertools.accumulate(map(math.prod, geometry.levels))])
    taps = itertools.pairwise([0, *itertools.accumulate(geometry.level_taps)])
    for sizes, own_pixels, own_taps in zip(geometry.levels, pixels, taps, strict=True):
        own_offset = offset.slice(-2, *own_taps)
        axes = [
            Axis(size, geometry.boundary[axis], _start(x.graph, geometry, axis), own_offset.take(axis, -1))
            for axis, size in enumerate(sizes)
        ]
        shape = (x.shape[0], *geometry.output_shape, *own_offset.shape[-3:-1])
        yield Level(x.slice(1, *own_pixels), axes, shape)


def reach(geometry: Geometry) -> int:
    """A bound on how far from 0 an undisplaced tap lies. Dynamic distances are left out, as they follow the image."""
    axes = zip(
        geometry.output_shape, geometry.strides, geometry.pad_low, geometry.kernel_shape, geometry.dilation, strict=True
    )
    distances = [(outputs * stride, pad, taps * dilation) for outputs, stride, pad, taps, dilation in axes]
    return max(sum(abs(distance) for distance in own if is_static(distance)) for own in distances)


def _start(graph: Graph, geometry: Geometry, axis: int) -> Tensor:
    """As `Geometry.tap_coordinates`, without a table of the output's size in the file."""
    if geometry.strides[axis] == 0:  # Free points, whose offsets are their positions.
        return graph.constant(-geometry.pad_low[axis], np.int64)
    outputs = geometry.output_shape[axis]
    windows = graph.arange(outputs).reshape(outputs, *[1] * (geometry.rank - axis + 1))
    taps = np.indices(geometry.kernel_shape)[axis].ravel() * geometry.dilation[axis]
    return windows * geometry.strides[axis] - geometry.pad_low[axis] + taps
