"""Sampling by `GridSample`, for which runtimes have fast kernels, wherever that node is accurate enough."""

import itertools
import math

from jax_deform._core.arguments import is_static
from jax_deform._core.call import Call
from jax_deform._core.geometry import Geometry
from jax_deform._core.interpolation import period
from jax_deform.onnx import _opsets
from jax_deform.onnx._graph import Tensor, stack
from jax_deform.onnx._taps import Axis, Level, reach

# The node takes positions scaled to [-1, 1], so it misses by about 2**-23 of the axis. On white noise, an axis of
# this length keeps the error within 1e-3 of the result's largest value.
LONGEST_AXIS = 2048
_FARTHEST_START = 2**22  # Up to here a float32 holds a tap's start exactly, and the halves beside it.
_OLDEST_OPSET = 20  # The first whose GridSample has three dimensions.
_MODES = ("linear", "cubic")  # The node's "nearest" would turn a rounded position into another pixel.
_MIRRORS = ("reflect", "symmetric")


def suits(call: Call) -> bool:
    geometry, sizes = call.geometry, list(itertools.chain(*call.geometry.levels))
    if call.accuracy == "exact_positions" or geometry.method not in _MODES or "wrap" in geometry.boundary:
        return False
    if not is_static(*sizes) or max(sizes) > LONGEST_AXIS or reach(geometry) > _FARTHEST_START:
        return False
    if geometry.method == "linear":
        return True
    # A cubic sample reads past the edge by the node's own rule: one for all axes, with no mirror for a single pixel.
    mirrors_badly = geometry.boundary[0] in _MIRRORS and (geometry.rank == 1 or 1 in sizes)
    return geometry.rank < 3 and len(set(geometry.boundary)) == 1 and not mirrors_badly


def samples(call: Call, level: Level) -> Tensor:
    """(N, G, C / G, Q, K), for Q output pixels."""
    graph, geometry, (examples, *out, groups, taps) = level.image.graph, call.geometry, level.shape
    _opsets.require(graph, _OLDEST_OPSET, "the model's GridSample node")
    queries, width = math.prod(out), level.image.shape[-1] // groups
    aligned = geometry.method == "cubic" and geometry.boundary[0] == "reflect"
    coordinates = [_scaled(_near(geometry, axis), axis.size, aligned) for axis in reversed(level.axes)]
    grid = stack([coordinate.broadcast_to(*level.shape) for coordinate in coordinates]).moveaxis(-3, 1)
    sizes = [axis.size for axis in level.axes]
    if geometry.rank == 1:  # Runtimes have no 1-D GridSample, so read the middle of an image of one row.
        grid, sizes = grid.pad((0,), (1,)), [1, *sizes]
    points = (*[1] * (len(sizes) - 2), queries, taps)
    y = graph.node(
        "GridSample",
        level.image.transpose(0, 2, 1).reshape(examples * groups, width, *sizes),
        grid.reshape(examples * groups, *points, len(sizes)),
        shape=(examples * groups, width, *points),
        mode=geometry.method,
        padding_mode=_padding_mode(geometry),
        align_corners=int(aligned),
    )
    return y.reshape(examples, groups, width, queries, taps)


def _padding_mode(geometry: Geometry) -> str:
    if "zeros" in geometry.boundary:
        return "zeros"
    return "reflection" if geometry.method == "cubic" and geometry.boundary[0] in _MIRRORS else "border"


def _near(geometry: Geometry, axis: Axis) -> Tensor:
    """A position in or beside the image that reads the same as the tap's own. Linear ones need only zeros outside."""
    start = axis.start.astype(axis.offset.dtype)
    position = _folded(axis, start) if axis.boundary in _MIRRORS else start + axis.offset
    margin = 3 if geometry.method == "cubic" or axis.boundary == "zeros" else 0  # Past the reach of any interpolation.
    return position.clip(-margin, axis.size - 1 + margin)


def _folded(axis: Axis, start: Tensor) -> Tensor:
    """Whole periods come off the start, where that is exact, so that the one sum which rounds is a small one."""
    length, mirror = period(axis.boundary, axis.size), -0.5 if axis.boundary == "symmetric" else 0
    start, offset = start - mirror, axis.offset.fmod(length)
    periods = ((start + offset) / length).elementwise("Round")
    return (start - periods * length + offset).abs() + mirror


def _scaled(position: Tensor, size: int, aligned: bool) -> Tensor:
    return (position - (size - 1) / 2) / ((size - aligned) / 2)
