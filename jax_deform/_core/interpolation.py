"""The weights of the pixels that a sample reads along one axis, and how an image repeats past its edges."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import max_dim


class Filter(NamedTuple):
    """A row for each of the consecutive pixels that a sample reads along one axis, of which there may be up to six.

    The row is that pixel's weight as a polynomial in the position's fraction, highest power first, times `denominator`.
    An even number of pixels lies around the position. An odd number lies around the nearest pixel, and the fraction
    then starts half a pixel before that one. Halves go to the later pixel, or with a single row to the even pixel.
    """

    denominator: int
    rows: tuple[tuple[int, ...], ...]
    # Where a weight nears 0, rounding may make it negative. This asks for such a weight to be raised to 0.
    never_negative: bool = False

    @property
    def support(self) -> int:
        return len(self.rows)

    @property
    def smooths(self) -> bool:
        """Whether a sample at an integer position reads more than its own pixel."""
        return sum(np.polyval(row, self.support % 2 / 2) != 0 for row in self.rows) > 1

    def derivative(self, order: int) -> "Filter":
        """The filter whose weights are these weights' derivatives. Its rows keep their length."""
        rows = (np.polyder(row, order).astype(int).tolist() for row in self.rows)
        padded = tuple((0,) * (self.support - len(row)) + tuple(row) for row in rows)
        return Filter(self.denominator, padded, self.never_negative and order == 0)

    def polynomials(self) -> list[list[float]]:
        return [[term / self.denominator for term in row] for row in self.rows]


# Every back end, and the ONNX export, reads its filters from here. So a new method needs only a new row.
FILTERS = {
    "linear": Filter(1, ((-1, 1), (1, 0))),
    "nearest": Filter(1, ((1,),)),
    "cubic": Filter(4, ((-3, 6, -3, 0), (5, -9, 0, 4), (-5, 6, 3, 0), (3, -3, 0, 0))),  # Keys' kernel, a = -0.75.
    "catmull_rom": Filter(2, ((-1, 2, -1, 0), (3, -5, 0, 2), (-3, 4, 1, 0), (1, -1, 0, 0))),  # The same, a = -0.5.
    "bspline2": Filter(2, ((1, -2, 1), (-2, 2, 1), (1, 0, 0)), never_negative=True),
    "bspline3": Filter(6, ((-1, 3, -3, 1), (3, -6, 0, 4), (-3, 3, 3, 1), (1, 0, 0, 0)), never_negative=True),
    "bspline4": Filter(
        24,
        ((1, -4, 6, -4, 1), (-4, 12, -6, -12, 11), (6, -12, -6, 12, 11), (-4, 4, 6, 4, 1), (1, 0, 0, 0, 0)),
        never_negative=True,
    ),
    "bspline5": Filter(
        120,
        (
            (-1, 5, -10, 10, -5, 1),
            (5, -20, 20, 20, -50, 26),
            (-10, 30, 0, -60, 0, 66),
            (10, -20, -20, 20, 50, 26),
            (-5, 5, 10, 10, 5, 1),
            (1, 0, 0, 0, 0, 0),
        ),
        never_negative=True,
    ),
}


def repeats(boundary: str) -> bool:
    """Whether the boundary wraps or mirrors an axis, which then has a `period`."""
    return boundary not in ("zeros", "edge")


def period(boundary: str, size: int) -> int:
    """After how many pixels an axis of `size` pixels repeats. Under a boundary that does not repeat, this is `size`."""
    return {"reflect": max_dim(2 * size - 2, 1), "symmetric": 2 * size}.get(boundary, size)


def pixel_at(boundary: str, positions: Array, size: Array, period: Array) -> Array:
    """The pixel that each whole position reads. Outside a "zeros" axis, the caller must ignore the answer."""
    if not repeats(boundary):
        return jnp.clip(positions, 0, size - 1)
    positions = positions % period
    return jnp.where(positions < size, positions, period - positions - int(boundary == "symmetric"))
