"""`fill_value`: what a corner outside the image reads. The kernels read 0 there, and the rest is added here."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import accumulation_dtype, reshape_examples, zero_unless
from jax_deform._core.compilation import on_host
from jax_deform._core.corners import outside_weight
from jax_deform._core.geometry import Geometry


def checked_fill(value: Any, dtype: DTypeLike) -> Array | np.generic | None:
    """`fill_value` as an operand, for a result of this dtype. A concrete 0 is None, since the kernels read that anyway.

    Call this outside `jit`, where a concrete value can be checked. Every other value then shares one program.
    """
    result = jax.ShapeDtypeStruct((), dtype)
    is_float = jnp.issubdtype(dtype, jnp.floating)
    held_as = accumulation_dtype(result) if is_float else result.dtype
    if isinstance(value, jax.core.Tracer) and value.shape == () and not jnp.iscomplexobj(value):
        return jnp.asarray(value).astype(held_as)
    if hasattr(value, "tolist") and not isinstance(value, jax.core.Tracer):
        value = on_host(value).tolist()
    if not isinstance(value, int | float):
        raise TypeError(f"fill_value must be a real scalar, got {value!r}")
    if not _holds(result.dtype, value):
        raise ValueError(f"fill_value is {value!r}, which the result's dtype, {result.dtype}, cannot hold")
    return None if value == 0 else held_as.type(value)


def _holds(dtype: np.dtype, value: float) -> bool:
    if jnp.issubdtype(dtype, jnp.floating):
        return not float(jnp.finfo(dtype).max) < abs(value) < math.inf
    low, high = (0, 1) if dtype == jnp.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return low <= value <= high and value == int(value)


def filled(y: Array, fill: Array | None, geometry: Geometry, offset: Array, pixels: Ints) -> Array:
    """`y`, of shape (*batch, *pixels, *channels), as if its corners outside the image had read `fill`.

    `offset` is (*batch, *out, n), with one sample for each pixel. An integer or boolean `y` holds copies of pixels, and
    takes the fill at a non-finite coordinate too.
    """
    is_float = jnp.issubdtype(y.dtype, jnp.floating)
    if fill is None or (is_float and "zeros" not in geometry.boundary):
        return y
    batch_rank = offset.ndim - geometry.rank - 1

    def like_y(array: Array) -> Array:
        if pixels != geometry.output_shape:
            array = reshape_examples(array, batch_rank, pixels)
        return jnp.expand_dims(array, range(array.ndim, y.ndim))

    weight, reaches = map(like_y, outside_weight(geometry, offset, accumulation_dtype(y)))
    if not is_float:
        return jnp.where(reaches | like_y(~jnp.isfinite(offset).all(-1)), fill, y)
    # Only a finite fill is multiplied where derivatives can see it, since theirs would be NaN at every sample.
    finite = jnp.isfinite(fill)
    marks = lax.stop_gradient(zero_unless(reaches & ~finite, fill) * weight)
    return (y.astype(weight.dtype) + (zero_unless(finite, fill) * weight + marks)).astype(y.dtype)
