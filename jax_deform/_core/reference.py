"""The operations in plain JAX, on one example: `implementation="xla"`, forward mode and higher derivatives."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.geometry import Geometry
from jax_deform._core.limits import MAX_COORDINATE
from jax_deform._core.spec import Spec


def weighted(weight: Array, value: Array) -> Array:
    """The product, except that a zero weight also silences inf and NaN. Finite values keep their derivatives."""
    return weight * jnp.where((weight == 0) & ~jnp.isfinite(value), 0, value)


def _axis_corners(
    base: Array, offset: Array, size: np.ndarray, boundary: str, dtype: jnp.dtype
) -> list[tuple[Array, Array, Array]]:
    """The index, weight and validity of the two neighbours along one axis."""
    finite = jnp.isfinite(offset)
    whole = jnp.floor(lax.stop_gradient(offset))
    fraction = (offset - whole).astype(dtype)  # NaN for a non-finite offset, which is how it reaches the result.
    whole = jnp.where(finite, whole, 0)
    if boundary == "wrap":
        whole = _remainder(whole, size)
    low = base + jnp.clip(whole, -2 * MAX_COORDINATE - 128, 2 * MAX_COORDINATE + 128).astype(jnp.int32)
    corners = []
    for index, weight in ((low, 1 - fraction), (low + 1, fraction)):
        valid = finite & (index >= 0) & (index < size) if boundary == "zeros" else finite
        corners.append((index % size if boundary == "wrap" else jnp.clip(index, 0, size - 1), weight, valid))
    return corners


def _remainder(whole: Array, size: np.ndarray) -> Array:
    """An int32 congruent to `whole` modulo `size`, exactly, however large `whole` is."""
    if size.max() <= 2**24:
        return lax.rem(whole, jnp.broadcast_to(size.astype(whole.dtype), whole.shape)).astype(jnp.int32)
    # Such a size may not be a float32. Reduce the digits in base 2**24, doubling to stay within int32.
    digits, rest = [], jnp.abs(whole)
    for _ in range(math.ceil(jnp.finfo(whole.dtype).maxexp / 24)):
        higher = jnp.floor(rest * 2.0**-24)
        digits.append((rest - higher * 2.0**24).astype(jnp.int32))
        rest = higher
    total = jnp.zeros(whole.shape, jnp.int32)
    for digit in reversed(digits):
        total = (lax.fori_loop(0, 24, lambda _, value: 2 * value % size, total) + digit) % size
    return jnp.where(whole < 0, -total, total)


def _corners(geometry: Geometry, offset: Array, dtype: jnp.dtype) -> Iterator[tuple[Array, Array]]:
    """For each corner, its pixel (past the image if there is none) and weight, as (*out, K, G)."""
    offset = offset.astype(accumulation_dtype(offset, np.empty(0, dtype))).swapaxes(-2, -3)
    levels = np.repeat(np.array(geometry.levels, np.int32), geometry.taps // len(geometry.levels), axis=0)
    starts = np.cumsum([0, *map(math.prod, geometry.levels[:-1])], dtype=np.int32)
    per_tap = (1,) * geometry.rank + (geometry.taps, 1)
    sizes = [levels[:, axis].reshape(per_tap) for axis in range(geometry.rank)]
    first = np.repeat(starts, geometry.taps // len(starts)).reshape(per_tap)
    axes = []
    for axis, count in enumerate(geometry.output_shape):
        base = geometry.tap_coordinates(axis, lax.iota(jnp.int32, count)).swapaxes(-1, -2)
        axes.append(_axis_corners(base, offset[..., axis], sizes[axis], geometry.boundary[axis], dtype))
    for corner in itertools.product(*axes):
        pixel, weight, valid = corner[0]
        for (index, factor, inside), size in zip(corner[1:], sizes[1:], strict=True):
            pixel, weight, valid = pixel * size + index, weight * factor, valid & inside
        yield jnp.where(valid, first + pixel, geometry.input_pixels), weight


def _group_numbers(pixel: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, pixel.shape, pixel.ndim - 1)


def _masked(samples: Array, mask: Array | None) -> Array:
    return samples if mask is None else samples * mask.astype(samples.dtype).swapaxes(-1, -2)[..., None]


def _columns(geometry: Geometry, x: Array, offset: Array, mask: Array | None) -> Array:
    """Every tap's sample, as (*out, K, C), in the accumulation dtype."""
    groups = offset.shape[-3]
    image = x.astype(accumulation_dtype(x)).reshape(len(x), groups, -1)
    terms = [
        weighted(weight[..., None], image.at[pixel, _group_numbers(pixel)].get(mode="fill", fill_value=0))
        for pixel, weight in _corners(geometry, offset, image.dtype)
    ]
    samples = _masked(sum(terms[1:], terms[0]), mask)
    return samples.reshape(*geometry.output_shape, geometry.taps, x.shape[-1])


def _multiply(spec: Spec, columns: Array, kernel: Array) -> Array:
    """(*out, K, C) by (K, C / F, O), in the accumulation dtype."""
    dtype = accumulation_dtype(kernel)
    taps, width, features = kernel.shape
    columns = columns.reshape(spec.geometry.output_pixels, taps, spec.feature_groups, width)
    kernel = kernel.reshape(taps, width, spec.feature_groups, -1)
    if width == 1 and spec.feature_groups > 1:  # Depthwise: far faster than a batch of tiny matrix products.
        y = (columns * kernel.astype(dtype).swapaxes(0, 1)).sum(1)
    else:
        columns = columns.astype(kernel.dtype)
        y = jnp.einsum("pkfc,kcfo->pfo", columns, kernel, precision=spec.precision, preferred_element_type=dtype)
    return y.reshape(*spec.geometry.output_shape, features)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _multiply_like_lax(spec: Spec, columns: Array, kernel: Array) -> Array:
    """On the CPU, sums in `lax.conv`'s order by running it over the samples, laid out as an image of windows."""

    def convolve(columns: Array, kernel: Array) -> Array:
        (rows, cols), window = spec.geometry.output_shape, spec.geometry.kernel_shape
        image = columns.reshape(rows, cols, *window, -1).swapaxes(1, 2)
        image = image.reshape(1, rows * window[0], cols * window[1], -1)
        kernel = kernel.reshape(*window, *kernel.shape[1:])
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(image, kernel, window, "VALID", dimension_numbers=layout, precision="highest")[
            0
        ]

    return lax.platform_dependent(columns, kernel, cpu=convolve, default=partial(_multiply, spec))


@_multiply_like_lax.defjvp
def _multiply_like_lax_jvp(spec: Spec, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The transpose of a strided convolution multiplies mostly zeros, so derivatives use the matrix product.
    return _multiply_like_lax(spec, *primals), jax.jvp(partial(_multiply, spec), primals, tangents)[1]


def sample(
    spec: Spec,
    x: Array,
    offset: Array,
    mask: Array | None = None,
    kernel: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """`conv`, or `gather` if there is no kernel."""
    geometry = spec.geometry
    columns = _columns(geometry, x, offset, mask)
    if kernel is None:
        return columns.sum(-2).astype(x.dtype)
    like_lax = geometry.rank == 2 and spec.feature_groups == 1 and x.dtype == jnp.float32 and geometry.output_pixels
    y = (_multiply_like_lax if like_lax else _multiply)(spec, columns, kernel)
    if bias is not None:
        y += jnp.expand_dims(bias.astype(y.dtype), range(geometry.rank))
    return y.astype(x.dtype)


def scatter(spec: Spec, x: Array, offset: Array, kernel: Array, mask: Array | None = None) -> Array:
    """The adjoint of `conv` in its image: (*out, O) -> (pixels, C)."""
    geometry, groups, dtype = spec.geometry, offset.shape[-3], accumulation_dtype(x)
    channels = kernel.shape[1] * spec.feature_groups
    zeros = jnp.zeros((*geometry.output_shape, geometry.taps, channels), dtype)
    # Inside shard_map, the cotangent of a value that every device shares would be summed over the devices.
    zeros = lax.pcast(zeros, tuple(jax.typeof(kernel).manual_axis_type.varying), to="varying")
    _, pullback = jax.vjp(lambda columns: _multiply(spec, columns, kernel), zeros)
    (columns,) = pullback(x.astype(dtype))
    samples = _masked(columns.reshape(*columns.shape[:-1], groups, channels // groups), mask)
    image = jnp.zeros((geometry.input_pixels, groups, channels // groups), dtype)
    for pixel, weight in _corners(geometry, offset, dtype):
        image = image.at[pixel, _group_numbers(pixel)].add(weighted(weight[..., None], samples), mode="drop")
    return image.reshape(-1, channels).astype(x.dtype)
