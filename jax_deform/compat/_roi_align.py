"""torchvision's `roi_align`, in which each box names its image."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_deform._core.arguments import IntOrInts, integer, is_sequence
from jax_deform._core.arrays import Batch, accumulation_dtype, constant, parameter, zero_unless
from jax_deform._core.compilation import one_program
from jax_deform._core.limits import LARGEST_FLOAT32_INTEGER, MAX_PIXELS, check_limit
from jax_deform._core.nans import nan_unless
from jax_deform._ops.roi_align import align_regions


def roi_align(
    input: ArrayLike,
    boxes: ArrayLike | Sequence[ArrayLike],
    output_size: IntOrInts,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    implementation: str | None = None,
    reproducible: bool = False,
) -> Array:
    """`torchvision.ops.roi_align`, with its layouts and defaults. Each box is pooled once, from the image it names.

    A box that is not finite, or whose index is out of range, gives NaN. Boxes get no gradient.

    Args:
        input: `(N, C, H, W)`.
        boxes: `(R, 5)` as (index of the image, x1, y1, x2, y2), which may be traced; or a list with each image's boxes,
            of shape `(L, 4)` for any `L`.
        output_size: The bins of each box: an int or `(Ph, Pw)`.
        spatial_scale: Pixels of `input` per unit of the boxes, such as 1 / 16 for a feature map of stride 16.
        sampling_ratio: Samples along each axis of a bin. With 0 or less, a bin has `ceil(height / Ph)` by
            `ceil(width / Pw)` samples.
        aligned: If True, a box starts at `x1 * spatial_scale - 0.5`, since its pixel centres lie at halves. If False it
            starts at `x1 * spatial_scale`, and is at least a pixel wide and high.
        implementation: "native", "xla" (plain JAX), or None for native kernels where they exist, except in exports.
        reproducible: Whether the kernels' CUDA gradients must have the same bits on every run. On the CPU they always
            do.

    Returns:
        `(R, C, Ph, Pw)`, in the dtype of `input`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import compat
        >>> images = jnp.arange(8.0).reshape(2, 1, 2, 2)
        >>> boxes = jnp.array([[1.0, 0.0, 0.0, 1.0, 1.0], [0.0, 0.0, 0.0, 1.0, 1.0]])  # On image 1, then on image 0.
        >>> compat.roi_align(images, boxes, output_size=1).ravel().tolist()
        [5.5, 1.5]
    """
    if _has_an_entry_for_each_image(boxes):
        boxes = _led_by_indices([_boxes_of_image(index, entry) for index, entry in enumerate(boxes)])
    return _roi_align(
        input,
        boxes,
        output_size=output_size,
        spatial_scale=spatial_scale,
        sampling_ratio=max(integer("sampling_ratio", sampling_ratio, None), 0),
        aligned=aligned,
        implementation=implementation,
        reproducible=reproducible,
    )


def _has_an_entry_for_each_image(boxes: Any) -> TypeGuard[Sequence[Any]]:
    """The other kind of list is `(R, 5)` written out, in which each entry is a row of numbers."""
    if not isinstance(boxes, list | tuple):
        return False
    if not boxes or getattr(boxes[0], "ndim", 0) > 1:
        return True
    return is_sequence(boxes[0]) and (len(boxes[0]) == 0 or is_sequence(boxes[0][0]))


def _boxes_of_image(index: int, entry: Any) -> Array:
    boxes = parameter(f"boxes[{index}]", entry)
    if boxes.shape == (0,):
        return boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,):
        raise ValueError(f"boxes[{index}] must have shape (L, 4), as (x1, y1, x2, y2), got {boxes.shape}")
    return boxes


@jax.jit
def _led_by_indices(boxes_by_image: list[Array]) -> Array:
    """(R, 5), in a dtype that holds every index, which a half-precision dtype of the boxes would not."""
    dtype = accumulation_dtype(*boxes_by_image)
    rows = [
        jnp.concatenate([jnp.full((boxes.shape[0], 1), index, dtype), boxes.astype(dtype)], 1)
        for index, boxes in enumerate(boxes_by_image)
    ]
    return jnp.concatenate(rows) if rows else jnp.zeros((0, 5), dtype)


@one_program(arrays=("input", "boxes"), numbers=("spatial_scale",))
def _roi_align(
    input: ArrayLike,
    boxes: Any,
    *,
    output_size: IntOrInts,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    implementation: str | None,
    reproducible: bool,
) -> Array:
    images, boxes = parameter("input", input), parameter("boxes", boxes)  # Any box may read any device's image.
    if images.ndim != 4 or 0 in images.shape[1:]:
        raise ValueError(f"input must have shape (N, C, H, W), with only N empty, got {images.shape}")
    if boxes.shape[1:] != (5,):
        raise ValueError(
            "boxes must have shape (R, 5), as (index of the image, x1, y1, x2, y2), or be a list with an (L, 4) array"
            f" for each image, got {boxes.shape}"
        )
    count, _, height, width = images.shape
    check_limit("the number of images in input", count, LARGEST_FLOAT32_INTEGER)  # An index is a float.
    check_limit("the number of pixels in all the images of input", count * height * width, MAX_PIXELS)
    if count == 0:  # Every box is out of range, but the kernels need an image.
        images = jnp.pad(images, [(0, 1), (0, 0), (0, 0), (0, 0)])

    boxes = lax.stop_gradient(boxes.astype(accumulation_dtype(boxes)))
    in_range = (boxes[:, :1] > -1) & (boxes[:, :1] < constant(count, boxes.dtype))  # torchvision truncates an index.
    # A box out of range is pooled as an empty one and marked afterwards, so that its NaN reaches no gradient.
    boxes = zero_unless(in_range, boxes)
    pooled = align_regions(
        Batch("input", jnp.moveaxis(images, 1, -1), ["N", "H", "W", "C"]),
        boxes[:, 1:],
        image_of_box=jnp.trunc(boxes[:, 0]),
        output_size=output_size,
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio,
        aligned=aligned,
        implementation=implementation,
        reproducible=reproducible,
    )
    return nan_unless(in_range[..., None, None], jnp.moveaxis(pooled, -1, 1))
