"""DCNv3's and DCNv4's conventions for a window's points, translated to `deform_aggregate`."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_deform._core.arguments import Ints, flag, integer, per_axis, real_number
from jax_deform._core.arrays import check_divides
from jax_deform._layers.definition import Definition, widen
from jax_deform._ops.sampling import deform_aggregate

_PACKING = 8  # DCNv4 pads its offsets and weights to a multiple of this many channels.
_OUTSIDE = -1e9  # An offset that leaves any image.


@dataclass(kw_only=True)
class DCNWindow(Definition):
    """Points run column by column, as (dx, dy), and `offset_scale` stretches the grid as well as the offsets."""

    kernel_size: Ints
    groups: int
    offset_scale: float
    remove_center: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.kernel_size = per_axis("kernel_size", self.kernel_size, 2)
        self.groups = integer("groups", self.groups)
        self.offset_scale = real_number("offset_scale", self.offset_scale)
        self.remove_center = flag("remove_center", self.remove_center)
        if self.remove_center and (math.prod(self.kernel_size) % 2 == 0 or self.num_points == 0):
            raise ValueError(f"kernel_size must be odd and above 1x1 with remove_center, got {self.kernel_size}")

    @property
    def num_points(self) -> int:
        return math.prod(self.kernel_size) - self.remove_center

    @property
    def packed_features(self) -> int:
        return math.ceil(self.groups * self.num_points * 3 / _PACKING) * _PACKING

    def by_group(self, channels: jax.Array) -> jax.Array:
        return channels.reshape(*channels.shape[:-1], self.groups, channels.shape[-1] // self.groups)

    def unpack(self, packed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Splits DCNv4's one array, which holds 2P offsets and then P weights for each group."""
        per_group = self.by_group(packed[..., : self.groups * self.num_points * 3])
        return per_group[..., : 2 * self.num_points], per_group[..., 2 * self.num_points :]

    def aggregate(
        self, x: jax.Array, offset: jax.Array, weights: jax.Array, kernel_dilation: Ints = (1, 1), **window: Any
    ) -> jax.Array:
        """`offset` is (*batch, Ho, Wo, G, 2P) and `weights` (*batch, Ho, Wo, G, P)."""
        check_divides("groups", self.groups, x.shape[-1], "the channels")
        offset = widen(offset).reshape(*offset.shape[:-1], self.num_points, 2)
        scale = jnp.asarray(self.offset_scale, offset.dtype)  # It may be traced.
        taps = np.indices(self.kernel_size).reshape(2, -1).T * kernel_dilation
        stretch = (scale - 1) * jnp.asarray(taps - taps[-1] // 2, offset.dtype)
        if self.remove_center:
            is_center = np.arange(len(taps))[:, None] == len(taps) // 2
            stretch = jnp.where(is_center, _OUTSIDE, stretch)  # A zero weight alone would let a NaN through.
        offset = scale * self._to_taps(jnp.flip(offset, -1))
        offset = offset + jnp.broadcast_to(stretch, offset.shape)
        weights = self._to_taps(weights[..., None])[..., 0]
        return deform_aggregate(
            x, offset, weights, self.kernel_size, kernel_dilation=kernel_dilation, **window, **self.operator_keywords
        )

    def _to_taps(self, points: jax.Array) -> jax.Array:
        """(..., P, c) column by column to (..., K, c) row by row, with zeros for a removed centre."""
        if self.remove_center:
            before, after = jnp.split(points, 2, axis=-2)
            points = jnp.concatenate([before, jnp.zeros_like(before[..., :1, :]), after], axis=-2)
        columns = points.reshape(*points.shape[:-2], *self.kernel_size[::-1], points.shape[-1])
        return columns.swapaxes(-2, -3).reshape(points.shape)
