"""The exact form of sampling: a `Gather` of the pixels at each sample's corners, whose indices are integers."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from jax_deform._core.arguments import is_static
from jax_deform._core.call import Call
from jax_deform._core.interpolation import period, repeats
from jax_deform._core.limits import LARGEST_FLOAT32_INTEGER, MAX_COORDINATE
from jax_deform.onnx._graph import Tensor, concatenate
from jax_deform.onnx._taps import Axis, Level

_OUTSIDE = 4 * MAX_COORDINATE  # A move that leaves any image, wherever it starts.


def samples(call: Call, level: Level) -> Tensor:
    """(N, *out, G, K, C / G)."""
    graph, (examples, pixels, channels), groups = level.image.graph, level.image.shape, level.shape[-2]
    # A table with a row for each group of each pixel, and then a row of zeros for the corners that lie outside.
    width, rows = channels // groups, examples * pixels * groups
    table = level.image.reshape(rows, width)
    if any(axis.boundary == "zeros" for axis in level.axes):
        table = concatenate([table, graph.constant(np.zeros((1, width)), table.dtype)], 0)
    first_row = (graph.arange(examples) * (pixels * groups)).reshape(examples, *[1] * (len(level.shape) - 1))
    first_row += np.arange(groups)[:, None]

    neighbours, stride = [], groups
    for axis in reversed(level.axes):
        # A neighbour outside the image adds enough to pass the table's last row.
        own = _neighbours(call, axis)
        neighbours.append([(_rows_to(axis, index, stride, outside=rows), weight) for index, weight in own])
        stride *= axis.size

    terms = []
    for corner in itertools.product(*neighbours):
        row = sum((rows_to for rows_to, _ in corner), first_row).clip(0, rows)
        term = table.take(row.broadcast_to(*level.shape), 0)
        if weights := [weight for _, weight in corner if weight is not None]:
            term *= functools.reduce(lambda product, weight: product * weight, weights).expand_dims(-1)
        terms.append(term)
    return sum(terms[1:], terms[0])


def _neighbours(call: Call, axis: Axis) -> Sequence[tuple[Tensor, Tensor | None]]:
    """The index, before the boundary is applied, and the weight of each pixel that a sample reads along one axis."""
    own = call.geometry.filter
    whole = axis.offset.floor()
    pixel, fraction = axis.start + _as_index(axis, whole), axis.offset - whole
    if own.support % 2:  # The pixels lie around the nearest one, as in `corners.locate`.
        tie = fraction.equals(0.5).astype(np.int64)
        if own.support == 1:
            tie *= (axis.start + whole.fmod(2).astype(np.int64)).mod(2)
        rounds_up = ((axis.offset > whole + 0.5).astype(np.int64) + tie).clip(0, 1)
        pixel, fraction = pixel + rounds_up, fraction + 0.5 - rounds_up.astype(fraction.dtype)
    if own.support == 1:
        return [(pixel, None)]
    # A neighbour whose weight is zero at a fraction of zero reads the sample's own pixel there, in case it holds a NaN.
    spread = (fraction > 0).astype(np.int64)
    return [
        (pixel + (step if polynomial[-1] else spread * step) if step else pixel, _horner(polynomial, fraction))
        for step, polynomial in enumerate(own.polynomials(), -((own.support - 1) // 2))
    ]


def _horner(coefficients: Sequence[float], x: Tensor) -> Tensor:
    leading, second, *others = coefficients
    return functools.reduce(lambda total, term: total * x + term, others, x * leading + second)


def _as_index(axis: Axis, whole: Tensor) -> Tensor:
    """An int64 that reaches the same pixel as a move by `whole` pixels, however far that is."""
    if not repeats(axis.boundary):
        return whole.clip(-_OUTSIDE, _OUTSIDE).astype(np.int64)
    length = period(axis.boundary, axis.size)
    if not is_static(length) or length > LARGEST_FLOAT32_INTEGER:
        whole = whole.astype(np.float64)
    return whole.fmod(length).astype(np.int64)


def _rows_to(axis: Axis, index: Tensor, stride: int, outside: int) -> Tensor:
    """How many rows of the table the pixel that `index` reads lies past the axis's first."""
    pixel = pixel_at(axis.boundary, index, axis.size)
    return (pixel * stride).where(pixel.equals(index), outside) if axis.boundary == "zeros" else pixel * stride


def pixel_at(boundary: str, index: Tensor, size: int) -> Tensor:
    """The pixel that each int64 `index` reads. Outside a "zeros" axis, the caller must ignore the answer."""
    if not repeats(boundary):
        return index.clip(0, size - 1)
    length = period(boundary, size)
    index = index.mod(length)
    return index if boundary == "wrap" else index.where(index < size, index * -1 + (length - (boundary == "symmetric")))
