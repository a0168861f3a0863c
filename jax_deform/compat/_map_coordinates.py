"""JAX's `map_coordinates`, with SciPy's higher orders."""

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
from jax_deform._core.arguments import checked_implementation, choice, flag, is_static
from jax_deform._core.arrays import FLOAT_DTYPES, accumulation_dtype, whole_examples
from jax_deform._core.compilation import on_host, sending_scalars
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import LARGEST_FLOAT32_INTEGER, MAX_COORDINATE, MAX_PIXELS
from jax_deform._core.wide_integers import check_integers_fit
from jax_deform._ops.integer_coordinates import safe_to_round
from jax_deform._ops.methods import interpolate
from jax_deform._primitives.channelwise import Pixels

_BOUNDARIES = {"constant": "zeros", "nearest": "edge", "wrap": "wrap", "mirror": "reflect", "reflect": "symmetric"}
_SCIPY_MODES = {"grid-constant": "constant", "grid-wrap": "wrap"}
_JAX_METHODS = ("nearest", "linear")  # By their order. JAX's function has no others.
_LONGEST_INDEXED_AXIS = LARGEST_FLOAT32_INTEGER // 2  # A period is up to twice its axis.


def map_coordinates(
    input: ArrayLike,
    coordinates: Sequence[ArrayLike] | Array | np.ndarray,
    order: int,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
    *,
    prefilter: bool = True,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """`jax.scipy.ndimage.map_coordinates`, with its results and gradients, and with SciPy's splines of order 2 to 5.

    At orders 0 and 1, what the kernels do not cover, such as four axes, goes to JAX's function. Splines refuse it.

    Args:
        input: Of any shape, with no batch or channel axis. Add those with `jax.vmap`.
        coordinates: One array for each axis of `input`, in pixels. Their shapes must broadcast.
        order: 0 for the nearest pixel, where halves go away from zero; 1 for linear interpolation; or the degree of a
            spline, 2 to 5.
        mode: What lies outside `input`: "constant", "nearest", "wrap", "mirror" or "reflect". As in JAX, "constant" and
            "wrap" are SciPy's "grid-constant" and "grid-wrap", and those names work too.
        cval: Of shape `()`: what a pixel outside `input` holds with "constant".
        prefilter: If False, `input` holds a spline's coefficients, and not values that the spline passes through.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        An array of the coordinates' shape, in the dtype of `input`. Integers are rounded, and saturate.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform.compat import map_coordinates
        >>> image = jnp.array([[0.0, 10.0], [20.0, 30.0]])
        >>> rows, columns = jnp.array([0.0, 0.5, 9.0]), jnp.array([1.0, 0.5, 0.0])
        >>> map_coordinates(image, [rows, columns], order=1, mode="nearest").tolist()
        [10.0, 15.0, 20.0]
    """
    options = checked_implementation(implementation), flag("reproducible", reproducible)
    mode = choice("mode", mode, [*_BOUNDARIES, *_SCIPY_MODES])
    mode, method = _SCIPY_MODES.get(mode, mode), _method(order, flag("prefilter", prefilter))
    check_integers_fit("input", input)
    image, axes = jnp.asarray(input), [_axis(axis) for axis in coordinates]
    if method not in _JAX_METHODS:
        _check_spline_arguments(order, image, axes)
    elif not _kernels_match_jax(image, axes):
        return ndimage.map_coordinates(image, axes, order, mode, cval)  # It also raises JAX's own errors.
    if np.ndim(cval) != 0:
        raise ValueError(f"cval must be a scalar, got shape {np.shape(cval)}")
    if jnp.iscomplexobj(cval) and not jnp.iscomplexobj(image):
        raise TypeError(f"cval must be real for an input of {image.dtype}, got {cval!r}")
    # JAX converts cval to the image's dtype, and SciPy does not round it.
    keeps_dtype = method in _JAX_METHODS or jnp.issubdtype(image.dtype, jnp.inexact)
    fill = _fill(on_host(cval), image.dtype if keeps_dtype else jnp.result_type(float)) if mode == "constant" else None
    with sending_scalars([image, *axes]):
        return _sample(image, axes, fill, method, _BOUNDARIES[mode], *options)


def _method(order: Any, prefilter: bool) -> str:
    if isinstance(order, jax.core.Tracer) or order not in range(6):
        raise ValueError(f"order must be a static integer from 0 to 5, got {order!r}")
    return _JAX_METHODS[int(order)] if order < 2 else f"{'' if prefilter else 'b'}spline{int(order)}"


def _axis(coordinates: ArrayLike) -> Array:
    check_integers_fit("coordinates", coordinates)
    return jnp.asarray(coordinates)


def _fill(cval: Any, dtype: np.dtype) -> Array | np.ndarray | None:
    """`cval` as an operand. A concrete 0 is None, since the kernels read that anyway."""
    if isinstance(cval, jax.core.Tracer):
        return cval.astype(dtype)
    return None if cval == 0 else np.asarray(cval, dtype)


def _is_integer(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def _has_supported_dtype(image: Array) -> bool:
    return image.dtype in FLOAT_DTYPES or jnp.isdtype(image.dtype, ("integral", "bool", "complex floating"))


def _check_spline_arguments(order: int, image: Array, axes: Sequence[Array]) -> None:
    if len(axes) != image.ndim:
        raise ValueError(f"coordinates must hold one array for each of the {image.ndim} axes of input, got {len(axes)}")
    if not 1 <= image.ndim <= 3 or 0 in image.shape:
        raise ValueError(f"with order={order}, input must have 1, 2 or 3 axes and not be empty, got {image.shape}")
    if not _has_supported_dtype(image):
        raise TypeError(f"with order={order}, input must have at least 16 bits if it is a float, got {image.dtype}")
    for axis in axes:
        if axis.dtype not in FLOAT_DTYPES and not _is_integer(axis):
            raise TypeError(f"with order={order}, coordinates must be integers or real floats, got {axis.dtype}")


def _kernels_match_jax(image: Array, axes: Sequence[Array]) -> bool:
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
    return _has_supported_dtype(image)


def _positions(axis: Array, size: int, method: str, boundary: str) -> Array:
    """Integers are brought near the image, where a float holds them exactly."""
    if not _is_integer(axis):
        return lax.round(lax.stop_gradient(axis)) if method == "nearest" else axis
    if method not in _JAX_METHODS:
        return safe_to_round("coordinates", axis[..., None], Geometry.points([(size,)], 1, (1,), boundary))[..., 0]
    index = axis.astype(jnp.int32)
    return (
        index % interpolation.period(boundary, size) if interpolation.repeats(boundary) else jnp.clip(index, -1, size)
    )


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _sample(
    image: Array,
    axes: Sequence[Array],
    fill: Array | None,
    method: str,
    boundary: str,
    implementation: str | None,
    reproducible: bool,
) -> Array:
    dtype = accumulation_dtype(image.real, *axes)
    if method not in _JAX_METHODS and _is_integer(image) and image.itemsize > 2:
        dtype = jnp.result_type(float)  # With x64, a spline keeps the digits of wide integers, as SciPy's does.
    along_axes = [
        _positions(whole_examples(axis, 0), size, method, boundary).astype(dtype)
        for axis, size in zip(axes, image.shape, strict=True)
    ]
    positions = jnp.stack(jnp.broadcast_arrays(*along_axes), -1)
    image, pixels = whole_examples(image, 0), Pixels(image.shape, positions.shape[:-1])
    geometry = Geometry.points([image.shape], math.prod(pixels.of_result), (1,), boundary)
    offset = positions.reshape(*geometry.output_shape, geometry.rank)

    def read(x: Array, fill: Array | None, **options: Any) -> Array:
        fill = None if fill is None else fill.astype(accumulation_dtype(x))
        options |= {"implementation": implementation, "reproducible": reproducible}
        return interpolate(method, geometry, x, offset, pixels, fill, **options)

    if image.dtype in FLOAT_DTYPES:
        return read(image, fill)
    if jnp.iscomplexobj(image):  # A vmap over the image becomes more channels.
        parts = jax.vmap(read, -1, -1)(*jax.tree.map(lambda z: jnp.stack([z.real, z.imag], -1), (image, fill)))
        return lax.complex(parts[..., 0], parts[..., 1])
    # A blend of integers or booleans is rounded afterwards, which would turn a small error into a whole one.
    y = read(image.astype(dtype), fill, accuracy="exact_positions")
    if image.dtype == jnp.bool_:
        return y != 0 if method in _JAX_METHODS else y >= 0.5
    return _saturated(lax.round(y), image.dtype)


def _saturated(whole: Array, dtype: np.dtype) -> Array:
    """Whole floats as integers. A spline overshoots, and not every runtime's conversion saturates."""
    limits, number = jnp.iinfo(dtype), whole.dtype.type
    too_high = number(limits.max + 1)  # A power of two, which a float holds although it may not hold the limit.
    within = lax.clamp(number(limits.min), whole, np.nextafter(too_high, number(0))).astype(dtype)
    return jnp.where(whole >= too_high, dtype.type(limits.max), within)
