"""The dot product of each query with the samples at its points."""

from jax import Array
from jax.typing import ArrayLike

from jax_deform._core.arrays import promoted
from jax_deform._core.call import ConvOperands
from jax_deform._core.compilation import one_program
from jax_deform._core.geometry import Boundary
from jax_deform._ops.sampling import as_one_row, checked_points
from jax_deform._primitives.operations import correlate


@one_program(arrays=("x", "positions", "query"))
def deform_correlate(
    x: ArrayLike,
    positions: ArrayLike,
    query: ArrayLike,
    *,
    boundary: Boundary = "zeros",
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """For each query, group of channels and point, the dot product of the query with a multilinear sample of `x`.

    It is the adjoint of `deform_sample` in its weights. Neither pass holds the samples in memory.

    Args:
        x: `(*batch, *in, G * D)`: the image to read, with `n` spatial axes and `G` groups of `D` channels.
        positions: `(*batch, Q, G, P, n)`: the points of each of `Q` queries, in pixels and array-axis order. Pixel
            centres lie at integers.
        query: `(*batch, Q, G * D)`: what each query's samples are multiplied by. Nothing is normalised.
        boundary: What lies outside `x`: "zeros", or as in `numpy.pad` "edge", "wrap", "reflect" or "symmetric". One
            string, or one per axis.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether CUDA gradients must have the same bits on every run. The CPU kernels' always do.

    Returns:
        `(*batch, Q, G, P)`, in the promoted dtype of `x` and `query`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import deform_correlate
        >>> x = jnp.array([[1.0, 0.0], [0.0, 1.0]])  # Two pixels in 1-D, with two channels.
        >>> positions = jnp.array([0.0, 0.5, 1.0]).reshape(1, 1, 3, 1)  # One query and group, with three points.
        >>> deform_correlate(x, positions, jnp.array([[10.0, 20.0]])).tolist()
        [[[10.0, 15.0, 20.0]]]
    """
    batch, geometry, positions = checked_points(x, positions, boundary)
    queries, groups, points, _ = positions.shape[batch.rank :]
    channels = batch.example_shape[-1]
    query = batch.operand("query", query, {"Q": queries, "C": channels})
    x, query = promoted(batch.array, query)
    operands = ConvOperands(
        batch.reshape(x, geometry.input_pixels, channels),
        as_one_row(batch, geometry, positions),
        mask=None,
        kernel=as_one_row(batch, geometry, query),
    )
    y = correlate(geometry, operands, implementation=implementation, reproducible=reproducible)
    return batch.reshape(y, queries, groups, points)
