"""The layout and the split sums with which a GPU runs a convolution's products fastest."""

import math

from jax import Array

from jax_deform._backends.products import Labelled, Products
from jax_deform._core.arrays import accumulation_dtype

_LANE_BYTES = 16  # A lane is the channels that one thread loads at once, as in csrc/cuda/lanes.h.
_FULL_CARD = 140 * 128 * 128  # A product with this many results has a tile for each multiprocessor of a large GPU.
_SHORTEST_PART = 256  # Of the kernel gradient's sum, in pixels.


class CudaProducts(Products):
    @property
    def planes(self) -> int:
        """One plane of columns for each feature group spares XLA a transpose. A plane must hold whole lanes."""
        return 1 if self.kernel.shape[-2] * self.kernel.dtype.itemsize % _LANE_BYTES else self.call.feature_groups

    def bytes_per_pixel(self, *, forward: bool) -> int:
        """The columns or their cotangent, plus a wide copy of the result where XLA rounds or transposes one."""
        taps, width, features = self.kernel.shape[-3:]
        copies = 1 if self._in_planes or self.depthwise else 2
        columns = taps * width * self.call.feature_groups * self.kernel.dtype.itemsize
        result = features * accumulation_dtype(self.kernel).itemsize if forward or self.call.feature_groups > 1 else 0
        return copies * columns + result

    def _kernel_gradient(self, a: Labelled, b: Labelled, labels: list[int]) -> Array:
        """Divides the sum over images and pixels into equal parts, enough to keep a GPU busy.

        Otherwise XLA divides the sum into a power of two of parts, and first copies the columns to pad them to fit.
        """
        sizes_a, sizes_b = (dict(zip(labels, array.shape, strict=True)) for array, labels in (a, b))
        merged = self._labels("p")
        for axis in reversed(self._labels("b")):
            if self.kernel.shape[axis] != 1 or sizes_a[axis] != sizes_b[axis] or not isinstance(sizes_a[axis], int):
                break
            merged.insert(0, axis)
        pixels, results = math.prod(sizes_a[axis] for axis in merged), math.prod(self.kernel.shape[-3:])
        enough = 1 if self.depthwise else max(min(-(-_FULL_CARD // results), pixels // _SHORTEST_PART), 1)
        parts = next((count for count in range(enough, 8 * enough) if pixels % count == 0), 1)

        def divided(array: Array, labels: list[int]) -> Labelled:
            start, end = labels.index(merged[0]), labels.index(merged[-1]) + 1
            shape = (*array.shape[:start], parts, pixels // parts, *array.shape[end:])
            return array.reshape(shape), labels[:start] + self._labels("up") + labels[end:]

        return self._contract(divided(*a), divided(*b), labels[:-3] + self._labels("u") + labels[-3:]).sum(-4)
