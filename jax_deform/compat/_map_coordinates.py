"""JAX's `map_coordinates`, on `gather`."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import ndimage
from jax.typing import ArrayLike

from jax_deform._core import interpolation
from jax_deform._core.arguments import checked_implementation, flag, is_static
from jax_deform._core.arrays import FLOAT_DTYPES, accumulation_dtype, whole_examples
from jax_deform._core.call import Accuracy, GatherOperands
from jax_deform._core.compilation import on_host, sending_scalars
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import LARGEST_FLOAT32_INTEGER, MAX_COORDINATE, MAX_PIXELS
from jax_deform._core.wide_integers import check_integers_fit
from jax_deform._ops.fill import filled
from jax_deform._primitives.channelwise import Pixels
from jax_deform._primitives.operations import gather

_BOUNDARIES = {"constant": "zeros", "nearest": "edge", "wrap": "wrap", "mirror": "reflect", "reflect": "symmetric"}
_LONGEST_INDEXED_AXIS = LARGEST_FLOAT32_INTEGER // 2  # A period is up to twice its axis.


def map_coordinates(
    input: ArrayLike,
    coordinates: Sequence[ArrayLike] | Array | np.ndarray,
    order: int,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
    *,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """`jax.scipy.ndimage.map_coordinates`, with its results and gradients.

    What the kernels do not cover, such as four axes or complex numbers, goes to that function.

    Args:
        input: Of any shape, with no batch or channel axis. Add those with `jax.vmap`.
        coordinates: One array for each axis of `input`, in pixels. Their shapes must broadcast.
        order: 0 for the nearest pixel, where halves go away from zero, or 1 for linear interpolation.
        mode: What lies outside `input`: "constant", "nearest", "wrap", "mirror" or "reflect".
        cval: Of shape `()`: what a pixel outside `input` holds with "constant".
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        An array of the coordinates' shape, in the dtype of `input`. Integers are rounded.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform.compat import map_coordinates
        >>> image = jnp.array([[0.0, 10.0], [20.0, 30.0]])
        >>> rows, columns = jnp.array([0.0, 0.5, 9.0]), jnp.array([1.0, 0.5, 0.0])
        >>> map_coordinates(image, [rows, columns], order=1, mode="nearest").tolist()
        [10.0, 15.0, 20.0]
    """
    options = checked_implementation(implementation), flag("reproducible", reproducible)
    check_integers_fit("input", input)
    image, axes = jnp.asarray(input), [_axis(axis) for axis in coordinates]
    if order not in (0, 1) or mode not in _BOUNDARIES or not _kernels_cover(image, axes):
        return ndimage.map_coordinates(image, axes, order, mode, cval)  # It also raises JAX's own errors.
    if np.ndim(cval) != 0:
        raise ValueError(f"cval must be a scalar, got shape {np.shape(cval)}")
    fill = _fill(on_host(cval), image.dtype) if mode == "constant" else None
    with sending_scalars([image, *axes]):
        return _sample(image, axes, fill, int(order), _BOUNDARIES[mode], *options)


def _axis(coordinates: ArrayLike) -> Array:
    check_integers_fit("coordinates", coordinates)
    return jnp.asarray(coordinates)


def _fill(cval: Any, dtype: np.dtype) -> Array | np.ndarray | None:
    """`cval` as an operand, converted as JAX converts it. A concrete 0 is None, since the kernels read that anyway."""
    if isinstance(cval, jax.core.Tracer):
        return cval.astype(dtype)
    return None if cval == 0 else np.asarray(cval, dtype)


def _is_integer(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def _kernels_cover(image: Array, axes: Sequence[Array]) -> bool:
    if not 1 <= len(axes) == image.ndim <= 3 or not is_static(*image.shape, *(axis.size for axis in axes)):
        return False
    samples = math.prod(jnp.broadcast_shapes(*(axis.shape for axis in axes)))
    if not 0 < image.size <= MAX_PIXELS or samples > MAX_PIXELS:
        return False
    for axis, size in zip(axes, image.shape, strict=True):
        longest = _LONGEST_INDEXED_AXIS if _is_integer(axis) else MAX_COORDINATE if axis.dtype in FLOAT_DTYPES else 0
        if size > longest:
            return False
    if _is_integer(image) or image.dtype == jnp.bool_:
        # JAX blends these in the coordinates' dtype, and the kernels blend in neither integers nor half precision.
        return any(axis.dtype in (jnp.float32, jnp.float64) for axis in axes)
    return image.dtype in FLOAT_DTYPES


def _positions(axis: Array, size: int, order: int, boundary: str) -> Array:
    """Integers are brought near the image, where a float holds them exactly."""
    if not _is_integer(axis):
        return axis if order else lax.round(lax.stop_gradient(axis))
    index = axis.astype(jnp.int32)
    return (
        index % interpolation.period(boundary, size) if interpolation.repeats(boundary) else jnp.clip(index, -1, size)
    )


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _sample(
    image: Array,
    axes: Sequence[Array],
    fill: Array | np.ndarray | None,
    order: int,
    boundary: str,
    implementation: str | None,
    reproducible: bool,
) -> Array:
    dtype = accumulation_dtype(image, *axes)
    along_axes = [
        _positions(whole_examples(axis, 0), size, order, boundary).astype(dtype)
        for axis, size in zip(axes, image.shape, strict=True)
    ]
    positions = jnp.stack(jnp.broadcast_arrays(*along_axes), -1)
    pixels = Pixels(image.shape, positions.shape[:-1])
    geometry = Geometry.points([image.shape], math.prod(pixels.of_result), (1,), boundary)
    geometry = dataclasses.replace(geometry, method="linear" if order else "nearest")
    offset = positions.reshape(*geometry.output_shape, geometry.rank)
    x = whole_examples(image if image.dtype in FLOAT_DTYPES else image.astype(dtype), 0)
    operands = GatherOperands(x, jnp.expand_dims(offset, (-2, -3)))
    # A blend of integers or booleans is rounded afterwards, which would turn a small error into a whole one.
    accuracy: Accuracy = "usual" if image.dtype in FLOAT_DTYPES else "exact_positions"
    y = gather(geometry, operands, pixels, implementation=implementation, reproducible=reproducible, accuracy=accuracy)
    y = filled(
        y, None if fill is None else jnp.asarray(fill, accumulation_dtype(y)), geometry, offset, pixels.of_result
    )
    return (lax.round(y) if _is_integer(image) else y).astype(image.dtype)
