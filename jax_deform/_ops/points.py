"""Lists of points: read an image at them, or deposit their values on one."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, spatial_shape
from jax_deform._core.arrays import Batch, promoted, real_array
from jax_deform._core.call import GatherOperands
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Boundary, Geometry
from jax_deform._core.nans import nan_unless
from jax_deform._ops.integer_coordinates import safe_to_round
from jax_deform._ops.methods import differentiable, with_splat_method
from jax_deform._ops.resample import fill_operand, image_and_positions, read_at
from jax_deform._ops.sampling import as_one_row
from jax_deform._ops.window import coordinate_count
from jax_deform._primitives.operations import splat


@one_program(arrays=("x", "points"), scalars=fill_operand)
def sample_points(
    x: ArrayLike,
    points: ArrayLike,
    *,
    method: str = "linear",
    boundary: Boundary = "zeros",
    fill_value: ArrayLike = 0,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """The values of `x` at a list of points. It is `resample` for positions that form no grid.

    Args:
        x: `(*batch, *in, C)`: the image to read, with `n` spatial axes.
        points: `(*batch, N, n)`, in pixels and array-axis order: (y, x) in 2-D. Pixel centres lie at integers.
        method: "linear", "nearest" (which gives the points no gradient), "cubic", "catmull_rom", "spline2" to
            "spline5", or "bspline2" to "bspline5", as in `resample`.
        boundary: What lies outside `x`: "zeros", or as in `numpy.pad` "edge", "wrap", "reflect" or "symmetric". One
            string, or one per axis.
        fill_value: Of shape `()`, and may be traced: what a pixel outside `x` holds on an axis with "zeros".
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, N, C)`, in the dtype that `resample` gives.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import sample_points
        >>> x = jnp.array([[0.0, 10.0], [20.0, 30.0]])[..., None]
        >>> sample_points(x, [[0.0, 1.0], [0.5, 0.5]]).tolist()
        [[10.0], [15.0]]
    """
    batch, points = image_and_positions(x, "points", points, boundary)
    points = batch.operand("points", points, {"N": None, "n": points.shape[-1]})
    options = {"implementation": implementation, "reproducible": reproducible}
    return read_at(batch, points, boundary, method, fill_value, **options)


@one_program(arrays=("values", "points"))
def splat_points(
    values: ArrayLike,
    points: ArrayLike,
    shape: IntOrInts,
    *,
    method: str = "linear",
    boundary: Boundary = "zeros",
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """Adds each point's values to the pixels around it, as particles are deposited on a mesh.

    It is the adjoint of `sample_points` in `x`. A point that is NaN or infinite adds NaN to its image's first pixel.

    Args:
        values: `(*batch, N, C)`: what each point carries, such as its mass.
        points: `(*batch, N, n)`, in pixels and array-axis order: (y, x) in 2-D. Pixel centres lie at integers.
        shape: The `n` spatial sizes of the result.
        method: "linear" (cloud in cell), "nearest" (which gives the points no gradient), "bspline2" (triangular-shaped
            cloud) to "bspline5", "cubic" or "catmull_rom".
        boundary: Where a write outside the image goes. "zeros" drops it; "edge", "wrap", "reflect" and "symmetric"
            send it to the pixel that `sample_points` would read. One string, or one per axis.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether the result and gradients on CUDA must have the same bits on every run. The CPU kernels'
            always do.

    Returns:
        `(*batch, *shape, C)`, in the dtype of `values`. Integers and booleans become floats.

    Examples:
        >>> from jax_deform import splat_points
        >>> splat_points([[4.0], [1.0]], [[0.25], [2.0]], shape=(3,)).tolist()  # Two points in 1-D.
        [[3.0], [1.0], [1.0]]
    """
    points = real_array("points", points)
    rank = coordinate_count("points", points)
    sizes = spatial_shape("shape", shape, rank, symbolic=True)
    batch = Batch("values", values, ["N", "C"], allow_empty=True)
    count, channels = batch.example_shape
    if channels == 0:
        raise ValueError(f"values must have at least one channel, got shape {batch.array.shape}")
    geometry = with_splat_method(Geometry.points([sizes], count, (1,), boundary), method)
    points = batch.operand("points", safe_to_round("points", points, geometry), {"N": count, "n": rank})
    (values,), offset = promoted(batch.array), differentiable(points, geometry.method)[..., None, None, :]
    operands = GatherOperands(as_one_row(batch, geometry, values), as_one_row(batch, geometry, offset))
    y = splat(geometry, operands, implementation=implementation, reproducible=reproducible)
    # A point that is not finite lands nowhere, so the kernels drop it.
    lost = nan_unless(jnp.isfinite(points).all((-2, -1)), jnp.zeros((), y.dtype))
    after_first_pixel = [(0, 0)] * batch.rank + [(0, size - 1) for size in sizes] + [(0, 0)]
    return y + jnp.pad(jnp.expand_dims(lost, range(batch.rank, y.ndim)), after_first_pixel)
