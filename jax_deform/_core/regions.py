"""What `pool` computes: a box is divided into bins, and each bin is the mean of an even grid of samples.

Along each axis, a box has `box_bins * count` samples, and sample u of a bin lies at

    offset + (first + u) * size / (box_bins * count)

Back ends get the factors of this quotient instead of a rounded step. So a sample that lies exactly on a pixel's centre,
where the slope jumps, or on the margin, where the value jumps, is found to lie there.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_deform._core.arguments import Ints, is_static
from jax_deform._core.arrays import constant
from jax_deform._core.geometry import Geometry
from jax_deform._core.nans import nan_unless


@dataclasses.dataclass(frozen=True)
class Pooling:
    box_bins: Ints  # Along each axis of a box.
    # Along each axis of a bin. An adaptive bin may have any number, of which at most this many are within the margin.
    samples: tuple[int, int]
    adaptive: bool
    margin: float  # A sample up to this far outside reads the nearest pixel: 0.5 or 1. The others are dropped.
    mean_of_kept: bool  # If False, a dropped sample counts as 0.
    planes: int = 1  # x holds this many images end to end, and each bin reads one of them.
    # The (top, left, height, width) of each map, if x is a pyramid that `atlas.py` has laid out as one image.
    atlas: tuple[Ints, ...] = ()
    # For each axis, whether the derivative along it is in the box's size instead of the offset. Each sample's slope is
    # then weighted by the share of the box that lies before the sample.
    in_size: tuple[bool, ...] = (False, False)
    # A hint that the caller has moved x's channels last and will move the result's back, and that a box's bins lie
    # in rows and columns. A back end that reads such arrays undoes both moves, and XLA then makes neither.
    channels_first: bool = False

    def attributes(self) -> dict[str, np.ndarray]:
        """As the native handlers read them."""
        if not is_static(self.planes):
            raise ValueError(
                f"the native kernels need a static number of images to pool from, got {self.planes}: pass"
                " implementation=None to export with this symbolic size"
            )
        fields = dataclasses.asdict(self) | {"margin_halves": 2 * self.margin}
        names = ("box_bins", "samples", "margin_halves", "mean_of_kept", "planes", "in_size", "channels_first")
        return {name: np.array(fields[name], np.int64).ravel() for name in names}


class Pyramid(NamedTuple):
    """An x of several maps, each (pixels, C), with one batch and dtype. The geometry has a level for each of them.

    The maps stay apart, because joining them would take longer than pooling does.
    """

    maps: tuple[Any, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.maps[0].dtype


class PoolOperands(NamedTuple):
    """`pool` gives (1, Q, C) for Q bins, in the dtype of x. Its geometry is one point for each bin, on one plane.

    The properties are the fields of `grid`, as (1, Q, 1, 1, 2) or for the plane (1, Q, 1, 1, 1).
    """

    x: Any  # (planes * pixels, C), or a Pyramid
    offset: Array  # (1, Q, G, 1, 2): the box's start plus the bin's shift, in float32 or float64. Adaptive G is 1.
    mask: Array | None  # (1, Q, G, 1)
    grid: Array  # (1, Q, 7), in the dtype of offset. Only the size has a derivative.

    @property
    def size(self) -> Array:
        return box_size(self.grid)

    @property
    def counts(self) -> Array:
        return lax.stop_gradient(self.grid[..., None, None, 2:4])

    @property
    def first(self) -> Array:
        """How many steps the bin's first sample lies from the box's start. It need not be whole."""
        return lax.stop_gradient(self.grid[..., None, None, 4:6])

    @property
    def plane(self) -> Array:
        """The number of the bin's plane, or of its map in a pyramid."""
        return lax.stop_gradient(self.grid[..., None, None, 6:])


def box_size(grid: Array) -> Array:
    """The size in a grid, or in a grid's tangent."""
    return grid[..., None, None, :2]


def box_steps(pooling: Pooling, bins: PoolOperands) -> Array:
    """How many steps from one sample to the next make up the box's size."""
    dtype = bins.grid.dtype
    return np.array(pooling.box_bins, dtype, ndmin=bins.offset.ndim) * jnp.maximum(bins.counts, dtype.type(1))


def map_bounds(pooling: Pooling, geometry: Geometry, bins: PoolOperands) -> tuple[Array, Array]:
    """Where each bin's map starts in its plane, and the position of the map's last pixel within the map."""
    maps = pooling.atlas or [(0, 0, *geometry.levels[0])]
    bounds, *others = (constant(each, bins.offset.dtype, bins.offset.ndim) for each in maps)
    for number, other in enumerate(others, 1):
        bounds = jnp.where(bins.plane == number, other, bounds)
    return bounds[..., :2], bounds[..., 2:] - 1


def point_geometry(pooling: Pooling, geometry: Geometry, bins: int, side: int) -> Geometry:
    """The geometry with which `gather` reads `as_points`. Planes are a third axis, which is read at whole positions."""
    extra = int(pooling.planes != 1)  # Unlike >, this has an answer for a symbolic number.
    points = Geometry.points([(pooling.planes,) * extra + geometry.levels[0]], bins, (side**2,))
    return dataclasses.replace(points, derivatives=(0,) * extra + geometry.derivatives)


def _positions(bins: PoolOperands, steps: Array, steps_in_box: Array) -> Array:
    """Rounding may move a sample off a whole or half pixel. Products can tell, because they need no rounded step."""
    positions = bins.offset + steps * (bins.size / steps_in_box)
    fixed = lax.stop_gradient(positions)
    nearest = lax.round(fixed + fixed, lax.RoundingMethod.TO_NEAREST_EVEN) / 2
    exactly_there = (nearest - bins.offset) * steps_in_box == steps * bins.size
    return jnp.where(exactly_there, nearest + (positions - fixed), positions)


def as_points(
    pooling: Pooling, geometry: Geometry, bins: PoolOperands, side: int, skipped: Array | None = None
) -> tuple[Array, Array]:
    """The offset and mask with which `gather` sums a square of each bin's samples, `side` of them along each axis.

    The square starts after `skipped` samples on each axis.
    """
    dtype, shape = bins.offset.dtype, (1,) * (bins.offset.ndim - 2) + (side**2, 2)
    number = dtype.type
    numbers = jnp.moveaxis(jnp.indices((side, side), dtype), 0, -1).reshape(shape)
    numbers = numbers if skipped is None else numbers + skipped
    steps, steps_in_box = bins.first + numbers, box_steps(pooling, bins)
    positions = _positions(bins, steps, steps_in_box)
    corner, last = map_bounds(pooling, geometry, bins)
    kept = (positions >= -pooling.margin) & (positions <= last + pooling.margin) & (numbers < bins.counts)
    count = kept.all(-1).sum(-1, dtype, keepdims=True) if pooling.mean_of_kept else bins.counts.prod(-1)
    weights = 1 / jnp.maximum(count, number(1))
    weights = weights if bins.mask is None else weights * bins.mask.astype(dtype)
    for axis in np.flatnonzero(pooling.in_size):
        weights = weights * (steps / steps_in_box)[..., axis]

    # The sum is compared, because a position that rounds up to the last pixel would take its slope from the next map.
    inside = (positions >= 0) & (corner + positions < corner + last)
    kept &= inside | (np.array(geometry.derivatives, ndmin=positions.ndim) == 0)  # Past the edge there is no slope.
    # Clamping by hand, not with boundary="edge", lets a dropped sample lie outside, where it reads no pixel at all.
    clamped = corner + jnp.where(inside, positions, jnp.where(positions < 0, number(0), last))
    finite = jnp.isfinite(bins.offset) & jnp.isfinite(bins.size)
    positions = nan_unless(finite, jnp.where(kept, clamped, number(-2)))
    weights = jnp.broadcast_to(weights, jnp.broadcast_shapes(weights.shape, positions.shape[:-1]))
    if pooling.planes == 1:
        return positions, weights
    plane = jnp.zeros_like(positions[..., :1]) + bins.plane
    return jnp.expand_dims(jnp.concatenate([plane, positions], -1), -5), jnp.expand_dims(weights, -4)
