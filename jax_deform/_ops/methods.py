"""`method`: its names, and one sample for each output pixel by any of them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_deform._core.arguments import choice
from jax_deform._core.arrays import accumulation_dtype, zero_unless
from jax_deform._core.call import GatherOperands
from jax_deform._core.geometry import Geometry
from jax_deform._core.interpolation import FILTERS
from jax_deform._ops import splines
from jax_deform._ops.fill import filled
from jax_deform._ops.labels import read_exactly
from jax_deform._primitives.channelwise import Pixels
from jax_deform._primitives.operations import gather

_OTHER_NAMES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def checked_method(value: Any) -> str:
    name = choice("method", value, [*FILTERS, *splines.DEGREES, *_OTHER_NAMES])
    return _OTHER_NAMES.get(name, name)


def with_splat_method(geometry: Geometry, value: Any) -> Geometry:
    if (method := checked_method(value)) in splines.DEGREES:
        raise ValueError(
            f"method {value!r} only reads images, because it has to prefilter them: to splat, pass method='b{method}'"
        )
    return dataclasses.replace(geometry, method=method)


def differentiable(coordinates: Array, method: str) -> Array:
    """The nearest pixel has no slope. Stopping the gradient spares computing its zeros."""
    return lax.stop_gradient(coordinates) if method == "nearest" else coordinates


def interpolate(
    method: str, geometry: Geometry, x: Array, offset: Array, pixels: Pixels, fill: Array | None, **options: Any
) -> Array:
    """Reads `x`, of shape (*batch, *in, *channels), at `offset`, of shape (*batch, *out, n).

    `x` must be floats, except with "nearest". The options are those of `gather`.
    """
    if method in splines.DEGREES:
        return _interpolate_by_spline(splines.DEGREES[method], geometry, x, offset, pixels, fill, **options)
    geometry, offset = dataclasses.replace(geometry, method=method), differentiable(offset, method)

    def sample(image: Array) -> Array:
        return gather(geometry, GatherOperands(image, jnp.expand_dims(offset, (-2, -3))), pixels, **options)

    y = sample(x) if jnp.issubdtype(x.dtype, jnp.floating) else read_exactly(sample, x)
    return filled(y, fill, geometry, offset, pixels.of_result)


def _interpolate_by_spline(
    degree: int, geometry: Geometry, x: Array, offset: Array, pixels: Pixels, fill: Array | None, **options: Any
) -> Array:
    """A fill that is not finite would spoil every coefficient near the border, so it only marks samples afterwards."""
    dtype, first_axis = accumulation_dtype(x), offset.ndim - geometry.rank - 1
    finite_fill = None if fill is None else zero_unless(jnp.isfinite(fill), fill)
    coefficients = splines.prefiltered(x.astype(dtype), first_axis, degree, geometry.boundary, finite_fill)
    shape = coefficients.shape[first_axis : first_axis + geometry.rank]
    # The window moves in by the margins. Adding them to the offsets would round the offsets.
    margins = splines.margins(degree, dtype, geometry.boundary)
    widened = dataclasses.replace(geometry, levels=(shape,), pad_low=tuple(-margin for margin in margins))
    y = interpolate(
        f"bspline{degree}", widened, coefficients, offset, pixels._replace(of_x=shape), finite_fill, **options
    )
    mark = None if fill is None else zero_unless(~jnp.isfinite(fill), fill)
    return filled(y, mark, dataclasses.replace(geometry, method="linear"), offset, pixels.of_result).astype(x.dtype)
