"""`pool` with bins that adapt, as one `RoiAlign` node in which every bin is a region of its own."""

from typing import NamedTuple

import numpy as np

from jax_deform._core.geometry import Geometry
from jax_deform._core.regions import Pooling
from jax_deform.onnx import _opsets
from jax_deform.onnx._graph import Tensor, stack

_NEWEST_OPSET = 21  # onnxruntime cannot load RoiAlign at a later one, which only adds bfloat16 to it.


class _Span(NamedTuple):
    """A region along one axis, in which the node takes `ceil(end - start)` evenly spaced samples."""

    start: Tensor
    end: Tensor
    share: Tensor  # Of the bin's samples. The others lie past the margin, and count as 0.


def pool(geometry: Geometry, pooling: Pooling, x: Tensor, offset: Tensor, grid: Tensor) -> Tensor:
    """(N * Q, C) for Q bins, from the fields of `PoolOperands` with one batch axis N."""
    graph, (examples, _, channels), (sizes,) = x.graph, x.shape, geometry.levels
    _opsets.lower_to(
        graph, _NEWEST_OPSET, "onnxruntime cannot otherwise load the RoiAlign of a sampling_ratio that adapts"
    )
    bins = examples * geometry.output_pixels
    offset, grid = offset.reshape(bins, 2), grid.reshape(bins, grid.shape[-1])
    rows, columns = (
        _span(pooling, axis, pixels, offset.take(axis, 1), *(grid.take(field + axis, 1) for field in (0, 2, 4)))
        for axis, pixels in enumerate(sizes)
    )
    # The edge is repeated, so that the node's rounding cannot drop a sample that lies exactly on the margin.
    image = x.reshape(examples * pooling.planes, *sizes, channels).moveaxis(-1, 1).pad((1, 1), (1, 1), mode="edge")
    example = graph.arange(examples).expand_dims(1).broadcast_to(examples, geometry.output_pixels).reshape(bins)
    means = graph.node(
        "RoiAlign",
        image,
        stack([columns.start, rows.start, columns.end, rows.end]),
        example * graph.constant(pooling.planes, np.int64) + grid.take(6, 1).astype(np.int64),
        shape=(bins, channels, 1, 1),
        coordinate_transformation_mode="output_half_pixel",  # Corners as they are given.
        sampling_ratio=0,
    )
    return means.reshape(bins, channels) * (rows.share * columns.share).expand_dims(1)


def _span(
    pooling: Pooling, axis: int, pixels: int, offset: Tensor, size: Tensor, count: Tensor, first: Tensor
) -> _Span:
    """Of a bin's samples within the margin, in pixels of the padded image. So no box costs more than the image does.

    Any run of `n` of a bin's samples is over `n - 1` pixels long, so the node takes the same samples in that run.
    """
    steps_in_box = count * pooling.box_bins[axis]

    def sample_at(position: Tensor) -> Tensor:
        """Multiplies before it divides, so that a sample that lies exactly there gets a whole number."""
        return (position - offset) * steps_in_box / size - first

    low = offset.graph.constant(-pooling.margin, offset.dtype)
    high = offset.graph.constant(pixels - 1, offset.dtype) + pooling.margin
    skipped, until = sample_at(low).ceil().clip(0, np.inf), sample_at(high).floor() + 1
    # The clips bound the node's work where a box is so large that rounding has lost its samples' positions.
    kept = (until.where(until < count, count) - skipped).clip(0, pooling.samples[axis]).where(count > 0, 0)
    step = size / steps_in_box
    position = (offset + (first + skipped) * step).clip(low, high).where(kept > 0, 0)
    step = step.where(kept > 1, 1)  # The node widens a region that is shorter than a pixel.
    start = position + 1 - step / 2
    end = start + (kept * step).where(kept > 0, 1)
    # The node finds the length again by subtracting, and that rounding must not change its number of samples.
    length, nudge = end - start, (start.abs() + end) * np.finfo(end.dtype).eps
    end = (end - nudge).where(length > kept, end.where(length > kept - 1, end + nudge))
    return _Span(start, end, kept / count.clip(1, np.inf))
