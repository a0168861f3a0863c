"""Sizes past which a call is refused while it is traced. The handlers check the same limits, in csrc/common."""

import itertools
import math
from collections.abc import Mapping

from jax_deform._core.arguments import Ints, is_static

# These keep coordinates and pixel numbers in 32 bits, and the batch's pixels in 64.
MAX_COORDINATE = 2**29
MAX_PIXELS = 2**31 - 1
MAX_COLUMN = 2**27
MAX_IMAGES = 2**31
# These keep a call's description within a CUDA kernel's 4 KB of parameters.
MAX_LEVELS = 64
MAX_RUNS = 8

FLOAT32_BITS = 24  # float32 holds every integer of this many bits.
LARGEST_FLOAT32_INTEGER = 2**FLOAT32_BITS


def check_limit(what: str, size: int, limit: int) -> None:
    if is_static(size) and size > limit:
        raise ValueError(f"{what} is {size:,}, past the limit of {limit:,}")


def check_column(taps: int, channels: int) -> None:
    check_limit("the number of taps or points times the channels", taps * channels, MAX_COLUMN)


def check_batch(batch: Ints, shapes: Mapping[str, Ints]) -> None:
    """`shapes` are the operands', whose leading axes broadcast to `batch`."""
    check_limit("the number of images", math.prod(size for size in batch if is_static(size)), MAX_IMAGES)
    axes = [axis for axis, size in enumerate(batch) if size != 1]
    kernel = shapes.get("kernel", batch)
    for name, shape in shapes.items():
        # A run is a stretch of batch axes along which an array is not shared. The handlers group the images by their
        # kernel, so a run also ends where the kernel starts or stops being shared.
        runs = itertools.groupby((shape[axis] != 1, kernel[axis] != 1) for axis in axes)
        count = sum(unshared for (unshared, _), _ in runs)
        check_limit(f"the number of separate runs of unbroadcast batch axes in {name}", count, MAX_RUNS)
