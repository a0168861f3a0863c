"""PyTorch's `grid_sample`, on `resample`."""

from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_deform._core.arguments import choice, flag
from jax_deform._core.arrays import accumulation_dtype, constant, promoted, real_array, zero_unless
from jax_deform._core.compilation import one_program
from jax_deform._core.nans import nan_unless
from jax_deform._ops.resample import resample

_MODES = ("bilinear", "nearest", "bicubic")
_FARTHEST = 2.0**60  # Outside any image, yet finite in pixels.


def _reflected(positions: Array, sizes: Array, align_corners: bool) -> Array:
    """Folded into the image before they are read, which decides PyTorch's ties and its slopes at whole pixels."""
    low, span = (0, jnp.maximum(sizes - 1, sizes.dtype.type(1))) if align_corners else (-0.5, sizes)
    distance = jnp.abs(positions - low)
    phase = jnp.fmod(distance, jnp.zeros_like(distance) + 2 * span)
    return jnp.where(phase > span, 2 * span - phase, phase) + low


def _clamped(positions: Array, sizes: Array) -> Array:
    """With no slope on the border itself."""
    border = zero_unless(positions > 0, sizes - 1)
    return jnp.where((positions > 0) & (positions < sizes - 1), positions, border)


@one_program(arrays=("input", "grid"))
def grid_sample(
    input: ArrayLike,
    grid: ArrayLike,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool | None = False,
    *,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """`torch.nn.functional.grid_sample`, with its layouts, results and gradients. A non-finite grid gives NaN.

    Args:
        input: `(N, C, H, W)` or `(N, C, D, H, W)`.
        grid: `(N, Ho, Wo, 2)` as (x, y), or `(N, Do, Ho, Wo, 3)` as (x, y, z), where [-1, 1] spans the input.
        mode: "bilinear", "nearest" or "bicubic", in three dimensions too.
        padding_mode: What lies outside the input: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1 are the centres of the outer pixels, instead of their outer edges.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether the kernels' CUDA gradients must have the same bits on every run. On the CPU they always
            do.

    Returns:
        `(N, C, Ho, Wo)` or `(N, C, Do, Ho, Wo)`, in the dtype of `input`. Integers become floats in every mode.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import compat
        >>> image = jnp.array([[[[0.0, 10.0], [20.0, 30.0]]]])
        >>> grid = jnp.array([[[[1.0, -1.0], [0.0, 0.0]]]])  # The top right corner, and the middle.
        >>> compat.grid_sample(image, grid, align_corners=True).tolist()
        [[[[10.0, 15.0]]]]
    """
    method = choice("mode", mode, _MODES)
    padding = choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    aligned = align_corners is not None and flag("align_corners", align_corners)
    image, (grid,) = real_array("input", input), promoted(real_array("grid", grid))
    if image.ndim not in (4, 5) or 0 in image.shape[1:]:
        raise ValueError(f"input must have shape (N, C, H, W) or (N, C, D, H, W), with only N empty, got {image.shape}")
    rank = image.ndim - 2
    if (
        grid.ndim != image.ndim
        or grid.shape[-1] != rank
        or (grid.shape[0] != image.shape[0] and 1 not in (grid.shape[0], image.shape[0]))
    ):
        expected = f"({image.shape[0]}, {'Do, ' * (rank - 2)}Ho, Wo, {rank})"
        raise ValueError(f"grid must have shape {expected} for input of shape {image.shape}, got {grid.shape}")

    grid = grid.astype(accumulation_dtype(image, grid))[..., ::-1]
    sizes = constant(image.shape[2:], grid.dtype, grid.ndim)
    near = jnp.clip(grid, -_FARTHEST, _FARTHEST) + 1
    positions = near * ((sizes - 1) / 2) if aligned else near * (sizes / 2) - 0.5
    boundary = {"zeros": "zeros", "border": "edge", "reflection": "reflect" if aligned else "symmetric"}[padding]
    if padding != "zeros" and method != "bicubic":
        positions = _reflected(positions, sizes, aligned) if padding == "reflection" else positions
        positions, boundary = _clamped(positions, sizes), "zeros"
    y = resample(
        jnp.moveaxis(promoted(image)[0], 1, -1),
        nan_unless(jnp.isfinite(grid), positions),
        method=method,
        boundary=boundary,
        implementation=implementation,
        reproducible=reproducible,
    )
    return jnp.moveaxis(y, -1, 1)
