"""One sample for each pixel: read at given positions, or read or written along a flow."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import Batch, promoted, real_array, spatial_axes
from jax_deform._core.call import GatherOperands
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Boundary, Geometry
from jax_deform._core.nans import nan_unless
from jax_deform._ops.fill import checked_fill
from jax_deform._ops.integer_coordinates import safe_to_round
from jax_deform._ops.methods import checked_method, differentiable, interpolate, with_splat_method
from jax_deform._ops.window import coordinate_count, expose_lost_taps
from jax_deform._primitives import operations
from jax_deform._primitives.channelwise import Pixels


def _result_dtype(image_dtype: np.dtype, method: str) -> np.dtype:
    keeps_dtype = method == "nearest" or jnp.issubdtype(image_dtype, jnp.floating)
    return jax.dtypes.canonicalize_dtype(image_dtype if keeps_dtype else float)


def fill_operand(arguments: dict[str, Any]) -> dict[str, Any]:
    """For `one_program`: an operator's body gets its `fill_value` from here, as `checked_fill` returns it."""
    if "fill_value" not in arguments or arguments["x"] is None:
        return {"fill_value": None}
    dtype = _result_dtype(arguments["x"].dtype, checked_method(arguments.get("method", "linear")))
    return {"fill_value": checked_fill(arguments["fill_value"], dtype)}


def _read(
    batch: Batch, geometry: Geometry, offset: Array, output_shape: Ints, method: Any, fill: Any, **options: Any
) -> Array:
    method, pixels = checked_method(method), Pixels(geometry.levels[0], output_shape)
    x = batch.array.astype(_result_dtype(batch.array.dtype, method))
    return interpolate(method, geometry, x, offset, pixels, None if fill is None else jnp.asarray(fill), **options)


def image_and_positions(x: ArrayLike, name: str, positions: ArrayLike, boundary: Boundary) -> tuple[Batch, Array]:
    """The positions' last axis gives the image's rank. Their other axes are still to be checked."""
    positions = real_array(name, positions)
    batch = Batch("x", x, [*spatial_axes(coordinate_count(name, positions)), "C"])
    return batch, safe_to_round(name, positions, Geometry.points([batch.example_shape[:-1]], 1, (1,), boundary))


def read_at(batch: Batch, positions: Array, boundary: Boundary, method: Any, fill: Any, **options: Any) -> Array:
    """Reads an image of any dtype at checked positions, which may have any axes. The options are those of `gather`."""
    output_shape = positions.shape[batch.rank : -1]
    geometry = Geometry.points([batch.example_shape[:-1]], math.prod(output_shape), (1,), boundary)
    offset = batch.reshape(positions, *geometry.output_shape, geometry.rank)
    return _read(batch, geometry, offset, output_shape, method, fill, **options)


def _checked_positions(batch: Batch, positions: Array) -> Array:
    rank = positions.shape[-1]
    try:
        return batch.operand("positions", positions, dict.fromkeys(spatial_axes(rank, "o")) | {"n": rank})
    except ValueError as error:
        if rank == 1 or positions.ndim != batch.rank + 2:
            raise
        raise ValueError(f"{error}. For a list of points, (*batch, N, {rank}), use sample_points") from None


@one_program(arrays=("x", "positions"), scalars=fill_operand)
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
            "spline2" to "spline5", the spline of that degree through the pixels, as in SciPy; or "bspline2" to
            "bspline5", the B-spline whose coefficients are the pixels, which smooths. Also "bilinear", "trilinear" and
            "bicubic".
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
    batch, positions = image_and_positions(x, "positions", positions, boundary)
    options = {"implementation": implementation, "reproducible": reproducible}
    return read_at(batch, _checked_positions(batch, positions), boundary, method, fill_value, **options)


def _checked_flow(x: ArrayLike, flow: ArrayLike, boundary: Boundary) -> tuple[Batch, Geometry, Array]:
    flow = real_array("flow", flow)
    rank = coordinate_count("flow", flow)
    batch = Batch("x", x, [*spatial_axes(rank), "C"])
    geometry = Geometry.window(batch.example_shape[:-1], 1, boundary=boundary)
    axes: dict[str, int | None] = dict(zip(spatial_axes(rank), geometry.output_shape, strict=True))
    flow = batch.operand("flow", safe_to_round("flow", flow, geometry), axes | {"n": rank}, shared=rank)
    return batch, geometry, flow


@one_program(arrays=("x", "flow"), scalars=fill_operand)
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

    A flow in PyTorch code is usually (N, [dx, dy], H, W), so it goes in as `np.moveaxis(flow, 1, -1)[..., ::-1]`.

    Args:
        x: `(*batch, *in, C)`: the image to read, with `n` spatial axes.
        flow: `(*batch, *in, n)`, in pixels and array-axis order: (dy, dx) in 2-D. Batch and `in` axes may be 1.
        method: "linear", "nearest" (which gives the flow no gradient), "cubic", "catmull_rom", "spline2" to
            "spline5", or "bspline2" to "bspline5", as in `resample`.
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
    batch, geometry, flow = _checked_flow(x, flow, boundary)
    options = {"implementation": implementation, "reproducible": reproducible}
    return _read(batch, geometry, flow, geometry.output_shape, method, fill_value, **options)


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
            "bspline5", as in `resample`.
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
    batch, geometry, flow = _checked_flow(x, flow, boundary)
    geometry = with_splat_method(geometry, method)
    (x,), offset = promoted(batch.array), differentiable(flow, geometry.method)[..., None, None, :]
    spread = functools.partial(operations.splat, geometry, implementation=implementation, reproducible=reproducible)
    if not geometry.filter.smooths:
        return spread(GatherOperands(x, *expose_lost_taps(geometry, offset, None)))
    # A filter that smooths would spread the NaN over the neighbours, so it is added afterwards, in one more pass.
    lost = nan_unless(jnp.isfinite(flow).all(-1, keepdims=True), jnp.zeros((), x.dtype))
    return spread(GatherOperands(x, offset)) + lost
