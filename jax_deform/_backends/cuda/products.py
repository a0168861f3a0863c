"""The three products among a convolution's columns, kernel and result, which the CUDA back end leaves to XLA.

Axes are named `s` (shards), `b` (batch), `p` (output pixels), `k` (taps), `f` (feature groups), and `c` and `o` (one
group's input and output channels). `s` and `b` each stand for several axes. `u` numbers the parts of a sum.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.call import Call

_LANE_BYTES = 16  # A lane is the channels that one thread loads at once, as in csrc/cuda/lanes.h.
_FULL_CARD = 140 * 128 * 128  # A product with this many results has a tile for each multiprocessor of a large GPU.
_SHORTEST_PART = 256  # Of the kernel gradient's sum, in pixels.

_Labelled = tuple[Array, list[int]]


@dataclasses.dataclass(frozen=True)
class Products:
    call: Call
    kernel: Array

    @property
    def planes(self) -> int:
        """One plane of columns for each feature group spares XLA a transpose. A plane must hold whole lanes."""
        return 1 if self.kernel.shape[-2] * self.kernel.dtype.itemsize % _LANE_BYTES else self.call.feature_groups

    def bytes_per_pixel(self, *, forward: bool) -> int:
        """The columns or their cotangent, plus a wide copy of the result where XLA rounds or transposes one."""
        taps, width, features = self.kernel.shape[-3:]
        copies = 1 if self._in_planes or self._depthwise else 2
        columns = taps * width * self.call.feature_groups * self.kernel.dtype.itemsize
        result = features * accumulation_dtype(self.kernel).itemsize if forward or self.call.feature_groups > 1 else 0
        return copies * columns + result

    def result(self, columns: Array) -> Array:
        y = self._contract(self._columns(columns), self._weights(), self._labels("sbpfo"))
        return y.reshape(*y.shape[:-3], *self.call.geometry.output_shape, self.kernel.shape[-1])

    def columns_cotangent(self, cotangent: Array) -> Array:
        # Rounded by the product itself, or the columns would also exist in float32.
        columns = self._contract(self._result(cotangent), self._weights(), self._columns_labels(), cotangent.dtype)
        if not self._in_planes:
            columns = jnp.expand_dims(lax.collapse(columns, columns.ndim - 2), len(self.call.shards))
        return columns.reshape(*columns.shape[:-3], *self.call.geometry.output_shape, *columns.shape[-2:])

    def kernel_gradient(self, columns: Array, cotangent: Array) -> Array:
        unshared = [axis for axis in self._labels("b") if self.kernel.shape[axis] != 1]
        factors = self._in_parts(self._columns(columns), self._result(cotangent))
        labels = self._labels("sf") + unshared + self._labels("ukco")  # In any other order, XLA transposes the columns.
        summed = self._contract(*factors, labels).sum(-4)
        return jnp.moveaxis(summed, len(self.call.shards), -2).reshape(self.kernel.shape)

    def _in_parts(self, a: _Labelled, b: _Labelled) -> tuple[_Labelled, _Labelled]:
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
        enough = 1 if self._depthwise else max(min(-(-_FULL_CARD // results), pixels // _SHORTEST_PART), 1)
        parts = next((count for count in range(enough, 8 * enough) if pixels % count == 0), 1)

        def divided(array: Array, labels: list[int]) -> _Labelled:
            start, end = labels.index(merged[0]), labels.index(merged[-1]) + 1
            shape = (*array.shape[:start], parts, pixels // parts, *array.shape[end:])
            return array.reshape(shape), labels[:start] + self._labels("up") + labels[end:]

        return divided(*a), divided(*b)

    @property
    def _in_planes(self) -> bool:
        return self.planes == self.call.feature_groups

    @property
    def _depthwise(self) -> bool:
        return self.kernel.shape[-2] == 1 and self.call.feature_groups > 1

    def _labels(self, axes: str) -> list[int]:
        """The named axes' labels for `einsum`. A shard or batch axis is labelled by its position in the kernel."""
        rank = self.kernel.ndim - 3
        several = {"s": range(len(self.call.shards)), "b": range(len(self.call.shards), rank)}
        return [label for axis in axes for label in several.get(axis, [rank + ord(axis)])]

    def _columns_labels(self) -> list[int]:
        return self._labels("sfbpkc" if self._in_planes else "sbpkfc")

    def _split_groups(self, array: Array) -> Array:
        return array.reshape(*array.shape[:-1], self.call.feature_groups, array.shape[-1] // self.call.feature_groups)

    def _columns(self, columns: Array) -> _Labelled:
        flat = lax.collapse(columns, columns.ndim - 2 - self.call.geometry.rank, columns.ndim - 2)
        if not self._in_planes:
            flat = self._split_groups(flat.squeeze(len(self.call.shards)))
        return flat, self._columns_labels()

    def _weights(self) -> _Labelled:
        return self._split_groups(self.kernel), self._labels("sbkcfo")

    def _result(self, y: Array) -> _Labelled:
        flat = lax.collapse(y, y.ndim - 1 - self.call.geometry.rank, y.ndim - 1)
        return self._split_groups(flat), self._labels("sbpfo")

    def _contract(self, a: _Labelled, b: _Labelled, labels: list[int], dtype: jnp.dtype | None = None) -> Array:
        wide = accumulation_dtype(self.kernel)
        dtype = wide if dtype is None else dtype
        if not self._depthwise:
            return jnp.einsum(*a, *b, labels, precision=self.call.precision, preferred_element_type=dtype)
        # XLA fuses this into one pass over the columns, which is far faster than a batch of tiny matrix products.
        every = self._labels("sbupkfco")
        product = _with_axes(*a, every).astype(wide) * _with_axes(*b, every).astype(wide)
        return jnp.einsum(product, every, labels).astype(dtype)


def _with_axes(array: Array, labels: Sequence[int], every: Sequence[int]) -> Array:
    """`array` with its axes in the order of `every`, and an axis of size 1 for each label that it lacks."""
    ordered = array.transpose([labels.index(label) for label in every if label in labels])
    return jnp.expand_dims(ordered, [axis for axis, label in enumerate(every) if label not in labels])
