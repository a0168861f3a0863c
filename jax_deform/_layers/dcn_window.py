"""DCNv3's and DCNv4's conventions for a window's points, translated to `deform_aggregate`."""

import math

import jax
import jax.numpy as jnp

from jax_deform._core.arguments import IntOrInts, Ints, flag, integer, per_axis, real_number
from jax_deform._core.arrays import check_divides
from jax_deform._core.geometry import Padding
from jax_deform._core.limits import check_column
from jax_deform._layers.arrays import saturated, widen
from jax_deform._layers.convolution import tap_steps
from jax_deform._ops.sampling import deform_aggregate

_PACKING = 8  # DCNv4 pads its offsets and weights to a multiple of this many channels.
_OUTSIDE = -1e9  # An offset that leaves any image.


class DCNWindow:
    """Points run column by column, as (dx, dy), and `offset_scale` stretches the grid as well as the offsets."""

    def __init__(self, kernel_size: IntOrInts, groups: int, offset_scale: float, remove_center: bool) -> None:
        self.kernel_size = per_axis("kernel_size", kernel_size, 2)
        self.groups = integer("groups", groups)
        self.offset_scale = real_number("offset_scale", offset_scale)
        self.remove_center = flag("remove_center", remove_center)
        if self.remove_center and (math.prod(self.kernel_size) % 2 == 0 or self.num_points == 0):
            raise ValueError(f"kernel_size must be odd and above 1x1 with remove_center, got {self.kernel_size}")

    @property
    def num_points(self) -> int:
        return math.prod(self.kernel_size) - self.remove_center

    @property
    def unpadded_features(self) -> int:
        return self.groups * self.num_points * 3

    @property
    def packed_features(self) -> int:
        return math.ceil(self.unpadded_features / _PACKING) * _PACKING

    def by_group(self, channels: jax.Array) -> jax.Array:
        return channels.reshape(*channels.shape[:-1], self.groups, channels.shape[-1] // self.groups)

    def unpack(self, packed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Splits DCNv4's one array, which holds 2P offsets and then P weights for each group."""
        # A split's gradient is one concatenation, whereas each slice's gradient would be a padded copy to add up.
        used, _ = jnp.split(packed, [self.unpadded_features], axis=-1)
        offset, weights = jnp.split(self.by_group(used), [2 * self.num_points], axis=-1)
        return offset, weights

    def check_width(self, channels: int, what: str) -> None:
        check_divides("groups", self.groups, channels, what)
        check_column(math.prod(self.kernel_size), channels)

    def aggregate(
        self,
        x: jax.Array,
        offset: jax.Array,
        weights: jax.Array,
        *,
        strides: Ints = (1, 1),
        padding: Padding = "SAME",
        kernel_dilation: Ints = (1, 1),
        implementation: str | None,
        reproducible: bool,
    ) -> jax.Array:
        """`offset` is (*batch, Ho, Wo, G, 2P) and `weights` (*batch, Ho, Wo, G, P)."""
        self.check_width(x.shape[-1], "the channels")
        # A zero weight alone would let a NaN under a removed centre through, so that tap is moved out of the image.
        return deform_aggregate(
            x,
            *self.as_taps(offset, weights, kernel_dilation, removed_offset=_OUTSIDE),
            self.kernel_size,
            strides=strides,
            padding=padding,
            kernel_dilation=kernel_dilation,
            implementation=implementation,
            reproducible=reproducible,
        )

    def as_taps(
        self, offset: jax.Array, weights: jax.Array, dilation: Ints, removed_offset: float = 0
    ) -> tuple[jax.Array, jax.Array]:
        """The points as `deform_aggregate` takes them. A removed centre gets `removed_offset`, and a weight of 0."""
        offset = self._to_taps(jnp.flip(widen(offset).reshape(*offset.shape[:-1], self.num_points, 2), -1))
        return self._stretched(offset, dilation, removed_offset), self._to_taps(weights[..., None])[..., 0]

    def _stretched(self, offset: jax.Array, dilation: Ints, removed_offset: float) -> jax.Array:
        """Scales (..., K, 2) offsets, and adds the distance that each tap moves when the grid is scaled too."""
        if isinstance(self.offset_scale, float) and self.offset_scale == 1 and not self.remove_center:
            return offset
        scale = jnp.asarray(self.offset_scale, offset.dtype)  # The scale may be traced.
        taps = tap_steps(self.kernel_size, dilation)
        stretch = (scale - 1) * (taps - taps[-1:] // 2).astype(offset.dtype)
        if self.remove_center:
            stretch = stretch.at[len(taps) // 2].set(removed_offset)
        return saturated(scale * offset + jnp.expand_dims(stretch, range(offset.ndim - 2)), jnp.isfinite(offset))

    def _to_taps(self, points: jax.Array) -> jax.Array:
        """Reorders (..., P, c) points, column by column, to (..., K, c) taps, row by row. A removed centre is zeros."""
        if self.remove_center:
            before, after = jnp.split(points, 2, axis=-2)
            points = jnp.concatenate([before, jnp.zeros_like(before[..., :1, :]), after], axis=-2)
        columns = points.reshape(*points.shape[:-2], *self.kernel_size[::-1], points.shape[-1])
        return columns.swapaxes(-2, -3).reshape(points.shape)
