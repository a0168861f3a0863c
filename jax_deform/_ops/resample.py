"""Reads an image once for each output pixel: at given positions, or along a flow."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import choice
from jax_deform._core.arrays import Batch, accumulation_dtype, promoted, real_array, spatial_axes
from jax_deform._core.call import GatherOperands
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Boundary, Geometry
from jax_deform._ops.labels import read_exactly
from jax_deform._ops.sampling import sum_points
from jax_deform._ops.window import coordinate_count, tap_positions
from jax_deform._primitives.operations import gather

Method = Literal["linear", "nearest", "cubic", "bilinear", "trilinear", "bicubic"]
_METHODS = {name: name for name in ("linear", "nearest", "cubic")} | {
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}


def _method(value: Any) -> str:
    return _METHODS[choice("method", value, list(_METHODS))]


def _nearest(coordinates: Array) -> Array:
    return lax.round(lax.stop_gradient(coordinates), lax.RoundingMethod.TO_NEAREST_EVEN)


def _gather_options(method: str, implementation: str | None, reproducible: bool) -> dict[str, Any]:
    placement = "whole" if method == "nearest" else "any"
    return {"implementation": implementation, "reproducible": reproducible, "placement": placement}


def _read(sample: Callable[[Array], Array], x: Array, method: str) -> Array:
    """`sample`, which takes only floats, applied to an image of any dtype."""
    if method == "nearest" and not jnp.issubdtype(x.dtype, jnp.floating):
        return read_exactly(sample, x)
    return sample(promoted(x)[0])


@one_program(arrays=("x", "positions"))
def resample(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    method: Method = "linear",
    boundary: Boundary = "zeros",
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """The values of `x` at any positions, in 1, 2 or 3 dimensions.

    Args:
        x: `(*batch, *in, C)`: the image to read, with `n` spatial axes.
        positions: `(*batch, *out, n)` with `n` axes in `out`, in pixels and array-axis order: (y, x) in 2-D. Pixel
            centres lie at integers.
        method: "linear"; "nearest", where halves go to the even pixel and the positions get no gradient; or "cubic",
            Keys' kernel with a = -0.75 as in PyTorch and ONNX (`jax.image.resize` has -0.5). Also "bilinear",
            "trilinear" and "bicubic".
        boundary: What lies outside `x`: "zeros", or as in `numpy.pad` "edge", "wrap", "reflect" or "symmetric". One
            string, or one per axis.
        implementation: "native", "xla" (plain JAX), or None for native kernels wherever they exist.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, *out, C)`, in the dtype of `x`. An integer or boolean `x` becomes float, except with "nearest", where
        it keeps its exact values and a non-finite position reads 0.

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
    positions = batch.operand("positions", positions, dict.fromkeys(spatial_axes(rank, "o")) | {"n": rank})
    output_shape = positions.shape[batch.rank : -1]
    geometry = Geometry.points([batch.example_shape[:-1]], math.prod(output_shape), (1,), boundary)
    positions = _nearest(positions) if kind == "nearest" else positions
    geometry = dataclasses.replace(geometry, cubic=kind == "cubic")
    points = batch.reshape(positions, geometry.output_pixels, 1, 1, rank)
    options = _gather_options(kind, implementation, reproducible)

    def sample(x: Array) -> Array:
        return sum_points(batch, geometry, x, points, None, **options)

    y = _read(sample, batch.array, kind)
    return batch.reshape(y, *output_shape, batch.example_shape[-1])


def _to_nearest_pixel(batch: Batch, geometry: Geometry, flow: Array) -> Array:
    """Rounds the flow so that halves land on even pixels. Adding the pixel first would lose the flow's last digits."""
    flow = lax.stop_gradient(flow.astype(accumulation_dtype(flow)))
    rounded = _nearest(flow)
    pixels = tap_positions(geometry, jnp.zeros((1,) * (geometry.rank + 2) + (geometry.rank,), jnp.int32))
    odd = batch.shared((pixels[..., 0, 0, :] & 1) == 1)
    return jnp.where(odd & (jnp.abs(flow - rounded) == 0.5), 2 * flow - rounded, rounded)


@one_program(arrays=("x", "flow"))
def warp(
    x: ArrayLike,
    flow: ArrayLike,
    *,
    method: Method = "linear",
    boundary: Boundary = "zeros",
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """Backward warping: output pixel `q` reads `x` at `q + flow[q]`, with no precision lost however large `q` is.

    Optical flows in PyTorch code are usually (dx, dy), so they go in as `warp(x, flow[..., ::-1])`.

    Args:
        x: `(*batch, *in, C)`: the image to read, with `n` spatial axes.
        flow: `(*batch, *in, n)`, in pixels and array-axis order: (dy, dx) in 2-D. Batch and `in` axes may be 1.
        method: "linear", "nearest" (which gives the flow no gradient) or "cubic", as in `resample`. Also "bilinear",
            "trilinear" and "bicubic".
        boundary: What lies outside `x`: "zeros", or as in `numpy.pad` "edge", "wrap", "reflect" or "symmetric". One
            string, or one per axis.
        implementation: "native", "xla" (plain JAX), or None for native kernels wherever they exist.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, *in, C)`, in the dtype of `x`. An integer or boolean `x` becomes float, except with "nearest", where
        it keeps its exact values and a non-finite flow reads 0.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import warp
        >>> x = jnp.array([[10.0, 20.0, 40.0]])[..., None]
        >>> flow = jnp.array([[[0.0, 0.5]]])  # Every pixel reads half a pixel to its right.
        >>> warp(x, flow, boundary="edge").tolist()
        [[[15.0], [30.0], [40.0]]]
    """
    flow, kind = real_array("flow", flow), _method(method)
    rank = coordinate_count("flow", flow)
    batch = Batch("x", x, [*spatial_axes(rank), "C"])
    geometry = Geometry.window(batch.example_shape[:-1], 1, boundary=boundary)
    axes: dict[str, int | None] = dict(zip(spatial_axes(rank), geometry.output_shape, strict=True))
    flow = batch.operand("flow", flow, axes | {"n": rank}, shared=rank)
    flow = _to_nearest_pixel(batch, geometry, flow) if kind == "nearest" else flow
    geometry = dataclasses.replace(geometry, cubic=kind == "cubic")

    def sample(x: Array) -> Array:
        operands = GatherOperands(batch.reshape(x, geometry.input_pixels, x.shape[-1]), flow[..., None, None, :])
        return gather(geometry, operands, **_gather_options(kind, implementation, reproducible))

    return _read(sample, batch.array, kind)
