"""`gather` and `conv` in plain JAX, on one example.

JAX differentiates these functions once, for a backward pass. Their higher derivatives would be wrong at integer
positions, and come instead from `_primitives/derivatives.py` as on every back end.
"""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_deform._backends.xla.corners import corners
from jax_deform._core.arrays import accumulation_dtype, constant
from jax_deform._core.call import Call, ConvOperands, GatherOperands
from jax_deform._core.geometry import Geometry


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Copies:
    """Samples read `count` copies of x in turn, so a pixel's gradient is many short sums instead of one long sum."""

    count: int = dataclasses.field(metadata={"static": True})
    image: Array  # This example's number among the examples that share x.


def gather(call: Call, operands: GatherOperands, copies: Copies | None = None) -> Array:
    return _columns(call.geometry, operands, copies).sum(-2).astype(operands.x.dtype)


def conv(call: Call, operands: ConvOperands, copies: Copies | None = None, *, in_lax_order: bool = False) -> Array:
    geometry, dtype = call.geometry, operands.x.dtype
    columns = _columns(geometry, operands.sampled, copies)
    multiply = partial(_multiply, call)
    if in_lax_order and geometry.rank == 2 and call.feature_groups == 1 and dtype == jnp.float32 and columns.size != 0:
        y = lax.platform_dependent(columns, operands.kernel, cpu=partial(_convolve, geometry), default=multiply)
    else:
        y = multiply(columns, operands.kernel)
    if operands.bias is not None:
        y += jnp.expand_dims(operands.bias.astype(y.dtype), range(geometry.rank))
    return y.astype(dtype)


def _weighted(weight: Array, value: Array) -> Array:
    """The product, except that no inf or NaN crosses a zero weight, forward or backward."""
    harmless = lax.stop_gradient(jnp.where(jnp.isfinite(value), value, 0))
    return weight * jnp.where(weight == 0, harmless, value)


def _columns(geometry: Geometry, operands: GatherOperands, copies: Copies | None) -> Array:
    """Every tap's sample, as (*out, K, C), in the accumulation dtype."""
    x, offset, mask = operands
    shape = (*geometry.output_shape, geometry.taps, offset.shape[-3])
    image = x.astype(accumulation_dtype(x)).reshape(x.shape[0], shape[-1], x.shape[1] // shape[-1])
    others = [lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)]
    if copies is not None:
        first = copies.image * constant(geometry.output_pixels, jnp.uint32) * geometry.taps  # Wrapping does no harm.
        numbers = first + lax.iota(jnp.uint32, math.prod(shape[:-1]))
        others.append((numbers % constant(copies.count, jnp.uint32)).astype(jnp.int32).reshape(*shape[:-1], 1))
        image = jnp.broadcast_to(image[:, :, None], (*image.shape[:2], copies.count, image.shape[2]))
    terms = [
        _weighted(weight[..., None], image.at[pixel, *others].get(mode="fill", fill_value=0))
        for pixel, weight in corners(geometry, offset, image.dtype)
    ]
    samples = sum(terms[1:], terms[0])
    if mask is not None:
        samples *= mask.astype(samples.dtype).swapaxes(-1, -2)[..., None]
    return samples.reshape(*shape[:-1], x.shape[-1])


def _multiply(call: Call, columns: Array, kernel: Array) -> Array:
    """(*out, K, C) by (K, C / F, O), in the accumulation dtype."""
    dtype = accumulation_dtype(kernel)
    taps, width, features = kernel.shape
    columns = columns.reshape(call.geometry.output_pixels, taps, call.feature_groups, width)
    kernel = kernel.reshape(taps, width, call.feature_groups, -1)
    if width == 1 and call.feature_groups > 1:  # Depthwise: far faster than a batch of tiny matrix products.
        y = (columns * kernel.astype(dtype).swapaxes(0, 1)).sum(1)
    else:
        columns = columns.astype(kernel.dtype)
        y = jnp.einsum("pkfc,kcfo->pfo", columns, kernel, precision=call.precision, preferred_element_type=dtype)
    return y.reshape(*call.geometry.output_shape, features)


def _convolve(geometry: Geometry, columns: Array, kernel: Array) -> Array:
    """`_multiply` in `lax.conv`'s order of summation, by running `lax.conv` on the samples as an image of windows.

    The transpose would multiply mostly zeros, so gradients use `_multiply`.
    """
    (rows, cols), window = geometry.output_shape, geometry.kernel_shape
    image = columns.reshape(rows, cols, *window, -1).swapaxes(1, 2).reshape(1, rows * window[0], cols * window[1], -1)
    kernel = kernel.reshape(*window, *kernel.shape[1:])
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(image, kernel, window, "VALID", dimension_numbers=layout, precision="highest")[0]
