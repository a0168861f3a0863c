"""Integer positions and offsets, which become float32 without x64, and must still reach their own pixel."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import max_dim

from jax_deform._core.arguments import is_static
from jax_deform._core.geometry import Geometry
from jax_deform._core.interpolation import period, repeats
from jax_deform._core.limits import LARGEST_FLOAT32_INTEGER
from jax_deform._primitives.symbolic_limits import limited


def safe_to_round(name: str, coordinates: Array, geometry: Geometry) -> Array:
    """Coordinates, (..., n), that read the same pixels as these do, even once they are floats.

    Far integers lose their whole periods on an axis that repeats. On the other axes they stay outside when rounded.
    """
    rounded = jnp.isdtype(coordinates.dtype, "integral") and coordinates.itemsize > 2 and jnp.result_type(float) == "f4"
    if not rounded or coordinates.shape[-1:] != (geometry.rank,):  # A wrong shape is reported later.
        return coordinates
    for axis in range(geometry.rank):
        if is_static(extent := _extent(geometry, axis)) and extent > LARGEST_FLOAT32_INTEGER:
            raise ValueError(
                f"{name} is {coordinates.dtype}, which becomes float32, but an axis spans {extent:,} pixels and float32"
                f" rounds integers past {LARGEST_FLOAT32_INTEGER:,}: enable x64, or pass floats if all are smaller"
                " than that"
            )
        what = f"without x64, the number of pixels that an axis spans for integer {name}"
        coordinates = limited(what, extent, LARGEST_FLOAT32_INTEGER, coordinates)
    if not any(map(repeats, geometry.boundary)):
        return coordinates
    axes = enumerate(zip(geometry.boundary, geometry.levels[0], strict=True))
    return jnp.stack([_folded(coordinates[..., axis], boundary, size) for axis, (boundary, size) in axes], -1)


def _extent(geometry: Geometry, axis: int) -> int:
    """A bound on the length of a move from an undisplaced tap to a pixel."""
    size, pad, outputs = geometry.levels[0][axis], geometry.pad_low[axis], geometry.output_shape[axis]
    last_tap = (outputs - 1) * geometry.strides[axis] + (geometry.kernel_shape[axis] - 1) * geometry.dilation[axis]
    return max_dim(size + pad, last_tap - pad + 1)


def _folded(coordinates: Array, boundary: str, size: int) -> Array:
    """As float32. On an axis that repeats, within half a period of 0."""
    if not repeats(boundary):
        return coordinates.astype(np.float32)
    length = jnp.asarray(period(boundary, size), np.int32)
    rest = (coordinates % length.astype(coordinates.dtype)).astype(np.int32)
    return jnp.where(rest + rest > length, rest - length, rest).astype(np.float32)
