"""The plain convolution as XLA's own, which is used wherever the CPU kernels are not."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_deform._core.arguments import is_static
from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.call import Call, Gradients, PlainConvOperands
from jax_deform._core.padding import padded


def conv(call: Call, operands: PlainConvOperands, y: ShapeDtypeStruct) -> Array:
    return jnp.zeros_like(y) if 0 in y.shape else _convolve_batch(call, operands)


def conv_gradients(
    call: Call, operands: PlainConvOperands, cotangent: Array, wanted: Gradients[ShapeDtypeStruct]
) -> Gradients[Array]:
    if 0 in call.batch_shape(operands) + call.geometry.output_shape:
        return jax.tree.map(jnp.zeros_like, wanted)
    moving = {name: getattr(operands, name) for name in wanted.names}
    y, pullback = jax.vjp(lambda moving: _convolve_batch(call, operands._replace(**moving)), moving)
    return Gradients(**pullback(jnp.broadcast_to(cotangent, y.shape).astype(y.dtype))[0])


def of_columns(call: Call, columns: Array, kernel: Array) -> Array:
    """The product of (*batch, *out, K, C) columns and one ungrouped kernel, summed in the order of `lax.conv`.

    Each image's columns are convolved as one row of pixels, in which the windows lie end to end.
    """
    *outputs, taps, channels = columns.shape
    images = math.prod(outputs[: -call.geometry.rank])
    rows = columns.reshape(images, 1, call.geometry.output_pixels * taps, channels)
    kernel, layout = kernel.reshape(1, *kernel.shape[-3:]), ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(rows, kernel, (1, taps), "VALID", dimension_numbers=layout, precision="highest")
    return y.reshape(*outputs, kernel.shape[-1])


def _convolve_batch(call: Call, operands: PlainConvOperands) -> Array:
    y = _over_batch(partial(_convolve_image, call), call.batch_rank(operands), operands.x, operands.kernel)
    if operands.bias is None:
        return y
    wide = accumulation_dtype(y)  # So that the bias's gradient is not summed in half precision.
    return y.astype(wide) + jnp.expand_dims(operands.bias.astype(wide), range(-1 - call.geometry.rank, -1))


def _over_batch(function: Callable[..., Array], batch_rank: int, *arrays: Array) -> Array:
    """`vmap` over each batch axis, without copying the arrays that are shared along that axis."""
    if batch_rank == 0:
        return function(*arrays)
    inner = partial(_over_batch, function, batch_rank - 1)
    axes = [None if array.shape[0] == 1 else 0 for array in arrays]
    examples = [array if axis == 0 else array.squeeze(0) for array, axis in zip(arrays, axes, strict=True)]
    return jax.vmap(inner, axes)(*examples) if 0 in axes else inner(*examples)[None]


def _convolve_image(call: Call, x: Array, kernel: Array) -> Array:
    geometry = call.geometry
    image, pads = x.reshape(*geometry.levels[0], x.shape[-1]), []
    for axis, (boundary, span) in enumerate(zip(geometry.boundary, geometry.spans, strict=True)):
        low, high = geometry.pad_low[axis], geometry.pad_high[axis]
        if boundary == "zeros" and _xla_can_pad(span, low, high):
            pads.append((low, high))
        else:
            image = padded(image, axis, boundary, low, high)
            pads.append((0, 0))
    axes = "DHW"[-geometry.rank :]
    return lax.conv_general_dilated(
        image[None],
        kernel.reshape(*geometry.kernel_shape, *kernel.shape[1:]),
        geometry.strides,
        pads,
        rhs_dilation=geometry.dilation,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=call.feature_groups,
        precision=call.precision,
    ).squeeze(0)


def _xla_can_pad(span: int, low: int, high: int) -> bool:
    """Whether neither the convolution nor its gradient, which is padded by `span - 1 - pad`, has a negative padding.

    On the CPU, jaxlib 0.10.2 reads outside the image when a convolution crops an axis at its start, and pads the end by
    no more than that crop.
    """
    return is_static(low, high) and 0 <= low < span and 0 <= high < span
