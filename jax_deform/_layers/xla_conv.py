"""XLA's convolution, handed only the padding and sharding that it gets right.

On the CPU, jaxlib 0.10.2 reads outside the image when an axis is cropped at its start (a negative low padding) and
padded by no more than that crop at its end. A convolution's derivatives are convolutions with other paddings, so they
can meet the fault too.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_deform._core.arguments import Ints, is_static
from jax_deform._core.arrays import whole_examples
from jax_deform._core.geometry import Pads
from jax_deform._layers.convolution import dilated
from jax_deform._layers.sublayers import Padding


def xla_conv(
    x: jax.Array,
    kernel: jax.Array,
    strides: Ints,
    padding: Padding,
    *,
    lhs_dilation: Ints | None = None,
    rhs_dilation: Ints,
    **keywords: Any,
) -> jax.Array:
    """`lax.conv_general_dilated` of a channels-last batch, with any padding and a kernel sharded in any way."""
    if lhs_dilation and set(lhs_dilation) != {1}:  # Padding applies to the dilated image.
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, step - 1) for step in (1, *lhs_dilation, 1)])
    sizes, extents = x.shape[1:-1], dilated(kernel.shape[:-2], rhs_dilation)
    pads = lax.padtype_to_pads(sizes, extents, strides, padding) if isinstance(padding, str) else padding
    if any(unsafe := list(map(_may_crop, sizes, extents, strides, pads))):
        x = _padded(x, tuple(pair if moved else (0, 0) for pair, moved in zip(pads, unsafe, strict=True)))
        padding = tuple((0, 0) if moved else pair for pair, moved in zip(pads, unsafe, strict=True))
    return lax.conv_general_dilated(x, _whole_kernel(kernel, x), strides, padding, None, rhs_dilation, **keywords)


def _may_crop(size: int, extent: int, stride: int, pads: tuple[int, int]) -> bool:
    """Whether the convolution, or a derivative of it, could have a negative padding where this axis is padded."""
    if not is_static(*pads) or not any(pads):  # Only "SAME" and "SAME_LOWER" pad by symbolic amounts.
        return False
    # The image's gradient is padded by `extent - 1 - pad`.
    if not all(0 <= pad < extent for pad in pads):
        return True
    # Second derivatives slide the image, or the result, over the kernel, and crop a kernel that is the longer one.
    return is_static(size) and size < extent + stride - 1


def _padded(x: jax.Array, pads: Pads) -> jax.Array:
    """A slice does the cropping, because XLA may fold a negative `lax.pad` back into the convolution."""
    x = jnp.pad(x, [(0, 0), *((max(low, 0), max(high, 0)) for low, high in pads), (0, 0)])
    for axis, (low, high) in enumerate(pads, 1):
        x = lax.slice_in_dim(x, max(-low, 0), x.shape[axis] + min(high, 0), axis=axis)
    return x


def _whole_kernel(kernel: jax.Array, x: jax.Array) -> jax.Array:
    """On an explicit mesh, XLA's convolution and its gradient need the kernel replicated on the mesh of `x`."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(kernel, sharding.update(spec=PartitionSpec()))
    return whole_examples(kernel, 0)
