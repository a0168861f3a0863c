"""The three products among a convolution's columns, kernel and result, for back ends that leave them to XLA.

Axes are named `s` (shards), `b` (batch), `p` (output pixels), `k` (taps), `f` (feature groups), and `c` and `o` (one
group's input and output channels). `s` and `b` each stand for several axes. `u` numbers the parts of a sum.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax_deform._core.arrays import accumulation_dtype
from jax_deform._core.call import Call

Labelled = tuple[Array, list[int]]  # An array, and the labels of its axes for `einsum`.


@dataclasses.dataclass(frozen=True)
class Products:
    call: Call
    kernel: Array
    sum: Callable[[Array, int], Array] = jnp.sum  # Over one axis, for a depthwise convolution.

    @property
    def planes(self) -> int:
        """The columns are (*shards, planes, *batch, *out, K, C / planes), where a plane is a range of channels."""
        return 1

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
        labels = self._labels("sf") + unshared + self._labels("kco")  # In any other order, XLA transposes the columns.
        summed = self._kernel_gradient(self._columns(columns), self._result(cotangent), labels)
        return jnp.moveaxis(summed, len(self.call.shards), -2).reshape(self.kernel.shape)

    def _kernel_gradient(self, a: Labelled, b: Labelled, labels: list[int]) -> Array:
        return self._contract(a, b, labels)

    @property
    def _in_planes(self) -> bool:
        return self.planes == self.call.feature_groups

    @property
    def depthwise(self) -> bool:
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

    def _columns(self, columns: Array) -> Labelled:
        flat = lax.collapse(columns, columns.ndim - 2 - self.call.geometry.rank, columns.ndim - 2)
        if not self._in_planes:
            flat = self._split_groups(flat.squeeze(len(self.call.shards)))
        return flat, self._columns_labels()

    def _weights(self) -> Labelled:
        return self._split_groups(self.kernel), self._labels("sbkcfo")

    def _result(self, y: Array) -> Labelled:
        flat = lax.collapse(y, y.ndim - 1 - self.call.geometry.rank, y.ndim - 1)
        return self._split_groups(flat), self._labels("sbpfo")

    def _contract(self, a: Labelled, b: Labelled, labels: list[int], dtype: jnp.dtype | None = None) -> Array:
        wide = accumulation_dtype(self.kernel)
        dtype = wide if dtype is None else dtype
        if not self.depthwise:
            # An axis of size 1 would count in einsum's choice of a layout, and could make XLA transpose the columns.
            a, b = _squeezed(*a), _squeezed(*b)
            kept = [label for label in labels if label in a[1] + b[1]]
            product = jnp.einsum(*a, *b, kept, precision=self.call.precision, preferred_element_type=dtype)
            return _with_axes(product, kept, labels)
        # XLA fuses this into one pass over the columns, which is far faster than a batch of tiny matrix products.
        every = self._labels("sbupkfco")
        product = _with_axes(*a, every).astype(wide) * _with_axes(*b, every).astype(wide)
        for axis in reversed(range(len(every))):
            product = product if every[axis] in labels else self.sum(product, axis)
        return _with_axes(product, [label for label in every if label in labels], labels).astype(dtype)


def _squeezed(array: Array, labels: list[int]) -> Labelled:
    ones = [axis for axis, size in enumerate(array.shape) if size == 1]
    return array.squeeze(ones), [label for axis, label in enumerate(labels) if axis not in ones]


def _with_axes(array: Array, labels: Sequence[int], every: Sequence[int]) -> Array:
    """`array` with its axes in the order of `every`, and an axis of size 1 for each label that it lacks."""
    ordered = array.transpose([labels.index(label) for label in every if label in labels])
    return jnp.expand_dims(ordered, [axis for axis, label in enumerate(every) if label not in labels])
