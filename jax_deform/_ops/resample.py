"""One sample for each pixel: read at given positions, or read or written along a flow."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import Ints, choice
from jax_deform._core.arrays import Batch, promoted, real_array, spatial_axes
from jax_deform._core.call import GatherOperands
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Boundary, Geometry
from jax_deform._core.interpolation import FILTERS
from jax_deform._core.nans import nan_unless
from jax_deform._ops.fill import checked_fill, filled
from jax_deform._ops.integer_coordinates import safe_to_round
from jax_deform._ops.labels import read_exactly
from jax_deform._ops.window import coordinate_count, expose_lost_taps
from jax_deform._primitives import operations
from jax_deform._primitives.channelwise import Pixels

_OTHER_NAMES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def _method(value: Any) -> str:
    name = choice("method", value, [*FILTERS, *_OTHER_NAMES])
    return _OTHER_NAMES.get(name, name)


def _differentiable(coordinates: Array, geometry: Geometry) -> Array:
    """A filter of one pixel has no slope. Stopping the gradient spares computing its zeros."""
    return coordinates if geometry.degree else lax.stop_gradient(coordinates)


def _result_dtype(image_dtype: np.dtype, method: str) -> np.dtype:
    keeps_dtype = method == "nearest" or jnp.issubdtype(image_dtype, jnp.floating)
    return jax.dtypes.canonicalize_dtype(image_dtype if keeps_dtype else float)


def _fill_operand(arguments: dict[str, Any]) -> dict[str, Any]:
    """The body of `resample` or `warp` gets its `fill_value` from here, as `checked_fill` returns it."""
    if "fill_value" not in arguments or arguments["x"] is None:
        return {"fill_value": None}
    dtype = _result_dtype(arguments["x"].dtype, _method(arguments.get("method", "linear")))
    return {"fill_value": checked_fill(arguments["fill_value"], dtype)}


def _read(batch: Batch, geometry: Geometry, offset: Array, output_shape: Ints, fill: Any, **options: Any) -> Array:
    """Reads an image of any dtype at `offset`, of shape (*batch, *out, n). The options are those of `gather`."""

    def sample(x: Array) -> Array:
        operands = GatherOperands(x, offset[..., None, None, :])
        pixels = Pixels(geometry.levels[0], output_shape)
        return operations.gather(geometry, operands, pixels, **options)

    x = batch.array.astype(_result_dtype(batch.array.dtype, geometry.method))
    y = sample(x) if jnp.issubdtype(x.dtype, jnp.floating) else read_exactly(sample, x)
    return filled(y, None if fill is None else jnp.asarray(fill), geometry, offset, output_shape)


def _checked_positions(batch: Batch, positions: Array) -> Array:
    rank = positions.shape[-1]
    try:
        return batch.operand("positions", positions, dict.fromkeys(spatial_axes(rank, "o")) | {"n": rank})
    except ValueError as error:
        if rank == 1 or positions.ndim != batch.rank + 2:
            raise
        added, taken = "None, " * (rank - 1), "0, " * (rank - 1)
        advice = f"For a list of points, pass positions[..., {added}:] and take result[..., {taken}:]"
        raise ValueError(f"{error}. {advice}") from None


@one_program(arrays=("x", "positions"), scalars=_fill_operand)
def resample(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    method: str = "linear",
    boundary: Boundary = "zeros",
    fill_value: ArrayLike = 0,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """The values of `x` at any positions, in 1, 2 or 3 dimensions.

    Args:
        x: `(*batch, *in, C)`: the image to read, with `n` spatial axes.
        positions: `(*batch, *out, n)` with `n` axes in `out`, in pixels and array-axis order: (y, x) in 2-D. Pixel
            centres lie at integers.
        method: "linear"; "nearest", where halves go to the even pixel and the positions get no gradient; "cubic",
            Keys' kernel with a = -0.75 as in PyTorch and ONNX; "catmull_rom", with a = -0.5 as in `jax.image.resize`;
            or "bspline2" to "bspline5", the smooth B-spline of that degree whose coefficients are `x`. Also
            "bilinear", "trilinear" and "bicubic".
        boundary: What lies outside `x`: "zeros", or as in `numpy.pad` "edge", "wrap", "reflect" or "symmetric". One
            string, or one per axis.
        fill_value: Of shape `()`, and may be traced: what a pixel outside `x` holds on an axis with "zeros". So NaN
            marks the samples that give weight to such a pixel. A non-finite fill adds nothing to any gradient.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, *out, C)`, in the dtype of `x`. An integer or boolean `x` becomes float, except with "nearest", where
        it keeps its exact values and a non-finite position reads `fill_value`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import resample
        >>> x = jnp.array([[0.0, 10.0], [20.0, 30.0]])[..., None]
        >>> positions = jnp.array([[[0.0, 1.0], [0.5, 0.5], [9.0, 0.0]]])  # A 1×3 grid of (y, x).
        >>> resample(x, positions, boundary="edge").tolist()
        [[[10.0], [15.0], [20.0]]]
    """
    positions, kind = real_array("positions", positions), _method(method)
    rank = coordinate_count("positions", positions)
    batch = Batch("x", x, [*spatial_axes(rank), "C"])
    positions = safe_to_round("positions", positions, Geometry.points([batch.example_shape[:-1]], 1, (1,), boundary))
    positions = _checked_positions(batch, positions)
    output_shape = positions.shape[batch.rank : -1]
    geometry = Geometry.points([batch.example_shape[:-1]], math.prod(output_shape), (1,), boundary)
    geometry = dataclasses.replace(geometry, method=kind)
    offset = batch.reshape(_differentiable(positions, geometry), *geometry.output_shape, rank)
    options = {"implementation": implementation, "reproducible": reproducible}
    return _read(batch, geometry, offset, output_shape, fill_value, **options)


def _checked_flow(x: ArrayLike, flow: ArrayLike, method: str, boundary: Boundary) -> tuple[Batch, Geometry, Array]:
    flow = real_array("flow", flow)
    rank = coordinate_count("flow", flow)
    batch = Batch("x", x, [*spatial_axes(rank), "C"])
    geometry = dataclasses.replace(Geometry.window(batch.example_shape[:-1], 1, boundary=boundary), method=method)
    axes: dict[str, int | None] = dict(zip(spatial_axes(rank), geometry.output_shape, strict=True))
    flow = batch.operand("flow", safe_to_round("flow", flow, geometry), axes | {"n": rank}, shared=rank)
    return batch, geometry, _differentiable(flow, geometry)


@one_program(arrays=("x", "flow"), scalars=_fill_operand)
def warp(
    x: ArrayLike,
    flow: ArrayLike,
    *,
    method: str = "linear",
    boundary: Boundary = "zeros",
    fill_value: ArrayLike = 0,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """Backward warping: output pixel `q` reads `x` at `q + flow[q]`, with no precision lost however large `q` is.

    Optical flows in PyTorch code are usually (dx, dy), so they go in as `warp(x, flow[..., ::-1])`.

    Args:
        x: `(*batch, *in, C)`: the image to read, with `n` spatial axes.
        flow: `(*batch, *in, n)`, in pixels and array-axis order: (dy, dx) in 2-D. Batch and `in` axes may be 1.
        method: "linear", "nearest" (which gives the flow no gradient), "cubic", "catmull_rom", or "bspline2" to
            "bspline5", as in `resample`. Also "bilinear", "trilinear" and "bicubic".
        boundary: What lies outside `x`: "zeros", or as in `numpy.pad` "edge", "wrap", "reflect" or "symmetric". One
            string, or one per axis.
        fill_value: Of shape `()`, and may be traced: what a pixel outside `x` holds on an axis with "zeros". So NaN
            marks the samples that give weight to such a pixel. A non-finite fill adds nothing to any gradient.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, *in, C)`, in the dtype of `x`. An integer or boolean `x` becomes float, except with "nearest", where
        it keeps its exact values and a non-finite flow reads `fill_value`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import warp
        >>> x = jnp.array([[10.0, 20.0, 40.0]])[..., None]
        >>> flow = jnp.array([[[0.0, 0.5]]])  # Every pixel reads half a pixel to its right.
        >>> warp(x, flow, boundary="edge").tolist()
        [[[15.0], [30.0], [40.0]]]
    """
    batch, geometry, flow = _checked_flow(x, flow, _method(method), boundary)
    options = {"implementation": implementation, "reproducible": reproducible}
    return _read(batch, geometry, flow, geometry.output_shape, fill_value, **options)


@one_program(arrays=("x", "flow"))
def splat(
    x: ArrayLike,
    flow: ArrayLike,
    *,
    method: str = "linear",
    boundary: Boundary = "zeros",
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """Forward warping: pixel `q` adds `x[q]` to the pixels around `q + flow[q]`. It is the adjoint of `warp` in `x`.

    Nothing is normalised. A pixel whose flow is NaN or infinite writes NaN to its own place.

    Args:
        x: `(*batch, *in, C)`: the image to move, with `n` spatial axes.
        flow: `(*batch, *in, n)`, in pixels and array-axis order: (dy, dx) in 2-D. Batch and `in` axes may be 1.
        method: "linear", "nearest" (which gives the flow no gradient), "cubic", "catmull_rom", or "bspline2" to
            "bspline5", as in `resample`. Also "bilinear", "trilinear" and "bicubic".
        boundary: Where a write outside the image goes. "zeros" drops it; "edge", "wrap", "reflect" and "symmetric"
            send it to the pixel that `warp` would read. One string, or one per axis.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether the result and gradients on CUDA must have the same bits on every run. The CPU kernels'
            always do.

    Returns:
        `(*batch, *in, C)`, in the dtype of `x`. An integer or boolean `x` becomes float.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import splat
        >>> x = jnp.array([[10.0, 20.0, 40.0]])[..., None]
        >>> flow = jnp.array([[[0.0, 0.5]]])  # Every pixel moves half a pixel to its right.
        >>> splat(x, flow).tolist()
        [[[5.0], [15.0], [30.0]]]
    """
    batch, geometry, flow = _checked_flow(x, flow, _method(method), boundary)
    (x,), offset = promoted(batch.array), flow[..., None, None, :]
    spread = functools.partial(operations.splat, geometry, implementation=implementation, reproducible=reproducible)
    if not geometry.filter.smooths:
        return spread(GatherOperands(x, *expose_lost_taps(geometry, offset, None)))
    # A filter that smooths would spread the NaN over the neighbours, so it is added afterwards, in one more pass.
    lost = nan_unless(jnp.isfinite(flow).all(-1, keepdims=True), jnp.zeros((), x.dtype))
    return spread(GatherOperands(x, offset)) + lost
