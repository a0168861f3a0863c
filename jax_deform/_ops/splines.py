"""Interpolating splines: B-splines whose coefficients are chosen so that they pass through the image's pixels.

Finding those coefficients is called prefiltering. SciPy does it by a recursion along each axis. Here it is a
convolution with that recursion's response to one pixel, cut off where the response falls below the dtype's rounding.
That is parallel, stable in float32, and right for every boundary and size once the image has been padded.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import integer
from jax_deform._core.arrays import Batch, accumulation_dtype, promoted, spatial_axes
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Boundary, boundaries
from jax_deform._core.interpolation import FILTERS, repeats
from jax_deform._core.padding import padded

DEGREES = {f"spline{degree}": degree for degree in range(2, 6)}  # By the method's name.


@functools.cache
def _response(degree: int, dtype: np.dtype) -> tuple[float, ...]:
    """How much a pixel adds to the coefficients that lie 0, 1, 2, ... pixels away from it."""
    bspline = FILTERS[f"bspline{degree}"]
    at_pixels = np.trim_zeros([np.polyval(row, bspline.support % 2 / 2) for row in bspline.polynomials()])
    # The prefilter inverts the convolution with `at_pixels`. Each root of that polynomial inside the unit circle is a
    # pole of the inverse, and adds a geometric series to the response.
    poles = np.array([root for root in np.roots(at_pixels).real if abs(root) < 1])
    residues = poles ** (len(poles) - 1) / np.polyval(np.polyder(at_pixels), poles)
    reach = math.ceil(math.log(np.finfo(dtype).eps / 4) / math.log(abs(poles).max()))
    return tuple(float(residues @ poles**distance) for distance in range(reach + 1))


def margins(degree: int, dtype: np.dtype, boundary: Sequence[str]) -> list[int]:
    """For each axis, how far past the image the coefficients go on before they follow the boundary themselves."""
    return [0 if repeats(name) else len(_response(degree, dtype)) - 1 for name in boundary]


def _weighted_sum(response: tuple[float, ...], shifted: Callable[[int], Array]) -> Array:
    """Of `shifted(step)` for each step within the response's reach. The smallest terms are added first."""
    steps = sorted(range(1 - len(response), len(response)), key=abs, reverse=True)
    terms = [response[abs(step)] * shifted(step) for step in steps]
    return sum(terms[1:], terms[0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _convolved(response: tuple[float, ...], axis: int, x: Array) -> Array:
    """`x` convolved along one axis, which loses the response's reach at each end."""
    reach, size = len(response) - 1, x.shape[axis]
    # Without a barrier, XLA would compute `x` again for each term of the sum.
    x = lax.optimization_barrier(x)
    return _weighted_sum(response, lambda step: lax.slice_in_dim(x, reach + step, size - reach + step, axis=axis))


@_convolved.defjvp
def _convolved_jvp(response: tuple[float, ...], axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The same sum, of padded copies in place of slices.

    XLA adds slices several times faster than padded arrays, and each is the other's transpose. So this way round, the
    gradient is a sum of slices too.
    """
    (x,), (tangent,), reach = primals, tangents, len(response) - 1

    def shifted(step: int) -> Array:
        amounts = [(reach + step, reach - step, 0) if other == axis else (0, 0, 0) for other in range(x.ndim)]
        return lax.pad(tangent, tangent.dtype.type(0), amounts)

    whole = lax.optimization_barrier(_weighted_sum(response, shifted))
    return _convolved(response, axis, x), lax.slice_in_dim(whole, 2 * reach, x.shape[axis], axis=axis)


def prefiltered(x: Array, first_axis: int, degree: int, boundary: Sequence[str], fill: Array | None = None) -> Array:
    """The coefficients of `x` and its `margins`, in the dtype of `x`. The spatial axes start at `first_axis`."""
    response = _response(degree, x.dtype)
    for axis, (name, margin) in enumerate(zip(boundary, margins(degree, x.dtype, boundary), strict=True), first_axis):
        width = margin + len(response) - 1
        x = _convolved(response, axis, padded(x, axis, name, width, width, fill))
    # If XLA fused the last axis's sum with the reshape that follows, it would compute that sum without vectors.
    return lax.optimization_barrier(x)


@one_program(arrays=("x",))
def spline_coefficients(x: ArrayLike, degree: int, *, rank: int, boundary: Boundary) -> Array:
    """The coefficients of the B-spline that passes through the pixels of `x`, as SciPy's `spline_filter` gives them.

    With these a program filters once and samples many times: "bspline3" of the result is "spline3" of `x`, under the
    same `boundary`.

    Args:
        x: `(*batch, *in, C)`: the image.
        degree: The spline's degree, from 2 to 5.
        rank: The number of spatial axes in `in`: 1, 2 or 3.
        boundary: How `x` goes on past its edges: "wrap", "reflect" or "symmetric". One string, or one per axis.

    Returns:
        An array of the shape of `x`, in float32 or wider.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import resample, spline_coefficients
        >>> x = jnp.array([[10.0], [20.0], [40.0]])  # Three pixels in 1-D.
        >>> coefficients = spline_coefficients(x, 3, rank=1, boundary="reflect")
        >>> resample(coefficients, [[1.0], [2.0]], method="bspline3", boundary="reflect").round().tolist()
        [[20.0], [40.0]]
    """
    degree, rank = integer("degree", degree, None), integer("rank", rank, None)
    if degree not in DEGREES.values():
        raise ValueError(f"degree must be 2, 3, 4 or 5, got {degree}")
    if rank not in (1, 2, 3):
        raise ValueError(f"rank must be 1, 2 or 3, the number of spatial axes, got {rank}")
    names = boundaries(boundary, rank)
    if not all(map(repeats, names)):
        raise ValueError(
            f"boundary must be 'wrap', 'reflect' or 'symmetric', got {boundary!r}, under which the coefficients go on"
            f" past the image: sample x itself with method='spline{degree}'"
        )
    batch = Batch("x", x, [*spatial_axes(rank), "C"])
    (image,) = promoted(batch.array)
    return prefiltered(image.astype(accumulation_dtype(image)), batch.rank, degree, names)
