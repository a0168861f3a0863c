"""Adds ONNX nodes to the graph that jax2onnx is building, through tensors that read like NumPy's arrays.

Every tensor knows its shape, in which a size may be symbolic. jax2onnx's optimiser guesses the shapes that it is not
told, and writes an invalid model when it guesses wrong.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY

from jax_deform._core.arguments import Ints, is_static
from jax_deform.onnx import _sizes

_COMPARISONS = ("Equal", "Greater", "Less")


class Graph:
    def __init__(self, context: Any) -> None:
        self.context = context  # jax2onnx's, of the model or of the function or loop body that it is converting.

    def node(
        self, kind: str, *inputs: Tensor | None, shape: Ints, dtype: Any = None, name: str = "", **attributes: Any
    ) -> Tensor:
        """The node's one result has the dtype of its first input, unless `dtype` is given."""
        dtype = np.dtype(next(filter(None, inputs)).dtype if dtype is None else dtype)
        name = self.context.fresh_name(name or f"deform_{kind}")
        result = ir.Value(
            name=f"{name}_result",
            type=ir.TensorType(ir.DataType.from_numpy(dtype)),
            shape=ir.Shape([int(size) if is_static(size) else str(size) for size in shape]),
        )
        values = [None if tensor is None else tensor.value for tensor in inputs]
        converted = ir.convenience.convert_attributes(attributes)
        self.context.add_node(ir.Node("", kind, values, converted, outputs=[result], name=name))
        return Tensor(self, result, tuple(shape), dtype)

    def read(self, variable: Any, dtype: Any = None) -> Tensor:
        """A variable of the JAX program, in `dtype` or else in its own."""
        value, aval = self.context.require_value_for_var(variable), variable.aval
        # Always a cast, because jax2onnx may hold the variable in another dtype. It removes the needless ones.
        return Tensor(self, value, aval.shape, aval.dtype).converted(dtype or aval.dtype)

    def bind(self, variable: Any, tensor: Tensor) -> None:
        """Makes `tensor` the value of a variable of the JAX program, in the variable's shape and dtype."""
        tensor = tensor.reshape(*variable.aval.shape).astype(variable.aval.dtype)
        self.context.bind_value_for_var(variable, tensor.value)

    def inline(self, program: Any, inputs: Sequence[Any], eqn: Any) -> None:
        """Converts a closed JAX program of the variables `inputs`, in the place of an equation."""
        PLUGIN_REGISTRY["jit"].lower(self.context, eqn.replace(invars=list(inputs), params={"jaxpr": program}))

    def constant(self, value: Any, dtype: Any) -> Tensor:
        """An array, a number or a symbolic size. A tensor stays as it is."""
        if isinstance(value, Tensor):
            return value
        if not is_static(value):
            return self.ints(value).reshape().astype(dtype)
        array = np.array(value, dtype, order="C")
        return self.node("Constant", value=ir.tensor(array), shape=array.shape, dtype=dtype)

    def ints(self, *sizes: int) -> Tensor:
        """A vector of int64, as ONNX takes shapes, axes and paddings."""
        if is_static(*sizes):
            return self.constant(sizes, np.int64)
        # A graph computes each only once, because jax2onnx's optimiser takes up to cubic time in the number of nodes.
        written = vars(self.context).setdefault("jax_deform_sizes", {})
        if sizes not in written:
            parts = list(map(self.ints, sizes)) if len(sizes) > 1 else [self._computed(*sizes).reshape(1)]
            written[sizes] = concatenate(parts, 0)
        return written[sizes]

    def _computed(self, size: Any) -> Tensor:
        """A symbolic size as an int64 scalar, from the shapes that the graph's inputs have when it runs."""
        return _sizes.evaluate(size, lambda number: self.constant(number, np.int64), self._symbol, Tensor.elementwise)

    def _symbol(self, symbol: str) -> Tensor:
        for value in self.context.builder.inputs:
            for axis, label in enumerate(value.shape or ()):
                if terms := _sizes.factor_and_addend(label, symbol):
                    size, (factor, addend) = self._size_of(value, axis), terms
                    size = size - addend if addend else size
                    return size / factor if factor != 1 else size
        origin = self.context.get_symbolic_dim_origin(symbol)  # The body of a loop may have no input that names it.
        if origin is None:
            raise NotImplementedError(
                f'the dynamic size {symbol} cannot be exported to ONNX unless an input has an axis like "{symbol}",'
                f' "{symbol} + 8" or "32*{symbol}"'
            )
        return self._size_of(origin.value, origin.axis)

    def _size_of(self, value: ir.Value, axis: int) -> Tensor:
        """The length of an axis of any of the graph's values, as an int64 scalar."""
        unread = Tensor(self, value, (), np.dtype(np.int64))
        return self.node("Shape", unread, start=axis, end=axis + 1, shape=(1,)).reshape()

    def arange(self, size: int) -> Tensor:
        return self.node("Range", *(self.constant(n, np.int64) for n in (0, size, 1)), shape=(size,))


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    graph: Graph
    value: ir.Value
    shape: Ints
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def elementwise(self, kind: str, *others: Any, **attributes: Any) -> Tensor:
        """Numbers among `others` take this tensor's dtype."""
        inputs = [self, *(self.graph.constant(other, self.dtype) for other in others)]
        shape = _broadcast_shape(*inputs)
        return self.graph.node(kind, *inputs, shape=shape, dtype=bool if kind in _COMPARISONS else None, **attributes)

    __add__ = functools.partialmethod(elementwise, "Add")
    __sub__ = functools.partialmethod(elementwise, "Sub")
    __mul__ = functools.partialmethod(elementwise, "Mul")
    __truediv__ = functools.partialmethod(elementwise, "Div")
    __lt__ = functools.partialmethod(elementwise, "Less")
    __gt__ = functools.partialmethod(elementwise, "Greater")
    equals = functools.partialmethod(elementwise, "Equal")
    floor = functools.partialmethod(elementwise, "Floor")
    ceil = functools.partialmethod(elementwise, "Ceil")
    abs = functools.partialmethod(elementwise, "Abs")
    clip = functools.partialmethod(elementwise, "Clip")  # Between two scalars.
    mod = functools.partialmethod(elementwise, "Mod")  # Of integers, with the sign of the divisor.
    fmod = functools.partialmethod(elementwise, "Mod", fmod=1)  # Of floats, exact, with the sign of the dividend.

    def where(self, condition: Tensor, other: Any) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere."""
        other = self.graph.constant(other, self.dtype)
        shape = _broadcast_shape(condition, self, other)
        return self.graph.node("Where", condition, self, other, shape=shape, dtype=self.dtype)

    def converted(self, dtype: Any) -> Tensor:
        to = int(ir.DataType.from_numpy(np.dtype(dtype)))
        return self.graph.node("Cast", self, to=to, shape=self.shape, dtype=dtype)

    def astype(self, dtype: Any) -> Tensor:
        return self if self.dtype == dtype else self.converted(dtype)

    def reshape(self, *shape: int) -> Tensor:
        if shape == self.shape:
            return self
        inferred = [size if is_static(size) else -1 for size in shape]
        if inferred.count(-1) <= 1 and 0 not in inferred:  # A constant shape is easier for runtimes to optimise.
            return self.graph.node("Reshape", self, self.graph.ints(*inferred), shape=shape)
        return self.graph.node("Reshape", self, self.graph.ints(*shape), shape=shape, allowzero=1)

    def broadcast_to(self, *shape: int) -> Tensor:
        return self if shape == self.shape else self.graph.node("Expand", self, self.graph.ints(*shape), shape=shape)

    def transpose(self, *axes: int) -> Tensor:
        if list(axes) == sorted(axes):
            return self
        return self.graph.node("Transpose", self, perm=list(axes), shape=tuple(self.shape[axis] for axis in axes))

    def moveaxis(self, source: int, destination: int) -> Tensor:
        axes = list(range(self.ndim))
        moved = axes.pop(source)
        axes.insert(destination % self.ndim, moved)
        return self.transpose(*axes)

    def expand_dims(self, axis: int) -> Tensor:
        axis %= self.ndim + 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return self.graph.node("Unsqueeze", self, self.graph.ints(axis), shape=shape)

    def _shape_with(self, axis: int, *sizes: int) -> Ints:
        axis %= self.ndim
        return (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def slice(self, axis: int, start: int, stop: int) -> Tensor:
        if stop - start == self.shape[axis]:
            return self
        bounds = map(self.graph.ints, (start, stop, axis))
        return self.graph.node("Slice", self, *bounds, shape=self._shape_with(axis, stop - start))

    def take(self, indices: Tensor | int, axis: int, name: str = "") -> Tensor:
        indices = self.graph.constant(indices, np.int64)
        shape = self._shape_with(axis, *indices.shape)
        return self.graph.node("Gather", self, indices, axis=axis, shape=shape, name=name)

    def pad(self, low: Ints, high: Ints, value: Any = None, mode: str = "constant") -> Tensor:
        """Pads the last axes, by default with zeros. A negative amount crops."""
        low, high = ((0,) * (self.ndim - len(amounts)) + tuple(amounts) for amounts in (low, high))
        if all(amount == 0 for amount in (*low, *high)):
            return self
        shape = tuple(map(sum, zip(low, self.shape, high, strict=True)))
        fill = None if value is None else self.graph.constant(value, self.dtype)
        return self.graph.node("Pad", self, self.graph.ints(*low, *high), fill, shape=shape, mode=mode)

    def sum(self, axis: int) -> Tensor:
        if self.shape[axis] == 1:
            return self.reshape(*self._shape_with(axis))
        axes = self.graph.ints(axis % self.ndim)
        return self.graph.node("ReduceSum", self, axes, keepdims=0, shape=self._shape_with(axis))


def _broadcast_shape(*tensors: Tensor) -> Ints:
    """JAX's own also tries to prove each size non-negative, which fails on a product of several strided sizes."""
    axes = itertools.zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)[::-1]


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first
    shape = list(first.shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return first.graph.node("Concat", *tensors, axis=axis, shape=tuple(shape))


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """Along a new last axis."""
    return concatenate([tensor.expand_dims(-1) for tensor in tensors], -1)
