"""PyTorch's `affine_grid`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim
from jax.typing import ArrayLike

from jax_deform._core.arguments import flag, integer, is_sequence, is_static, spatial_shape
from jax_deform._core.arrays import accumulation_dtype, constant, promoted, real_array, whole_examples
from jax_deform._core.compilation import one_program


@one_program(arrays=("theta",))
def affine_grid(theta: ArrayLike, size: Sequence[int], align_corners: bool | None = False) -> Array:
    """`torch.nn.functional.affine_grid`: the grid with which `grid_sample` applies an affine map to an image.

    Args:
        theta: `(N, 2, 3)` or `(N, 3, 4)`: for each image, the map from an output position (x, y, 1) or (x, y, z, 1) to
            the input position that it reads. [-1, 1] spans both images.
        size: The shape of the output image, `(N, C, H, W)` or `(N, C, D, H, W)`.
        align_corners: Whether -1 and 1 are the centres of the outer pixels, instead of their outer edges.

    Returns:
        `(N, H, W, 2)` or `(N, D, H, W, 3)`. It is in float32 or wider, since half precision cannot tell pixels apart.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import compat
        >>> theta = jnp.array([[[-1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]])  # A mirror.
        >>> compat.affine_grid(theta, (1, 1, 1, 2)).tolist()
        [[[[0.5, 0.0], [-0.5, 0.0]]]]
    """
    aligned = align_corners is not None and flag("align_corners", align_corners)
    (theta,) = promoted(real_array("theta", theta))
    if not is_sequence(size) or len(size) not in (4, 5):
        raise ValueError(f"size must be (N, C, H, W) or (N, C, D, H, W), got {size!r}")
    rank = len(size) - 2
    count = integer("size", size[0], 0) if is_static(size[0]) else size[0]
    sizes = spatial_shape("size", size[2:], rank, symbolic=True)
    if theta.shape != (count, rank, rank + 1):
        raise ValueError(f"theta must have shape ({count}, {rank}, {rank + 1}) for size {size}, got {theta.shape}")
    dtype = accumulation_dtype(theta)
    theta = jnp.expand_dims(whole_examples(theta, 1).astype(dtype), range(1, rank + 1))
    # These are sums of products, because a GPU would round the factors of a matrix product to TF32.
    grid = theta[..., rank]
    for axis, length in enumerate(sizes):
        shape = [length if other == axis else 1 for other in range(-1, rank + 1)]
        from_middle = 2 * lax.broadcasted_iota(dtype, shape, axis + 1) - constant(length - 1, dtype)
        span = constant(max_dim(length - 1, 1) if aligned else length, dtype)
        grid = grid + theta[..., rank - 1 - axis] * (from_middle / span)
    return grid
