"""Converts array arguments and checks their shapes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_deform._core.arguments import Ints
from jax_deform._core.wide_integers import check_integers_fit

FLOAT_DTYPES = tuple(map(jnp.dtype, ("float32", "float64", "bfloat16", "float16")))


def accumulation_dtype(*arrays: Any) -> jnp.dtype:
    """The dtype of sums and coordinates: float32, or float64 if any of `arrays` is."""
    return jnp.dtype("float64" if any(a.dtype == jnp.float64 for a in arrays) else "float32")


def sum_to(array: Array, shape: Ints) -> Array:
    """Sums over the axes that are 1 in `shape`, in at least float32."""
    shared = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return array.sum(shared, accumulation_dtype(array), keepdims=True) if shared else array


def zero_unless(condition: Array, values: Array) -> Array:
    """The zero has a dtype, because jax2onnx's `jnp.where` makes float64 of a Python number."""
    return jnp.where(condition, values, values.dtype.type(0))


def constant(values: Any, dtype: DTypeLike, rank: int = 0) -> Array:
    """Sizes, which may be symbolic, as an array with at least `rank` axes."""
    return jnp.array(values, dtype, ndmin=rank)


def listed_shapes(value: Any) -> list[Ints]:
    """The shapes of a list or tuple of arrays. For any other value there are none."""
    is_list = isinstance(value, list | tuple) and all(hasattr(item, "shape") for item in value)
    return [tuple(item.shape) for item in value] if is_list else []


def channel_advice(name: str, axes_after: int = 0) -> str:
    """The end of an error about an array that would fit with an axis for its one channel, before `axes_after` axes."""
    return f". If {name} lacks its channel axis, pass {name}[..., None{', :' * axes_after}]"


def real_array(name: str, value: Any) -> Array:
    """`value` as an array of integers or of a supported float dtype."""
    check_integers_fit(name, value)
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        if len(set(shapes := listed_shapes(value))) > 1:
            raise TypeError(f"{name} must be one array, got a list of arrays of different shapes, {shapes}") from None
        raise TypeError(f"{name} must be an array of real numbers, got {type(value).__name__}: {error}") from None
    if array.dtype not in FLOAT_DTYPES and not jnp.isdtype(array.dtype, ("integral", "bool")):
        raise TypeError(f"{name} must be float32, float64, bfloat16, float16 or integer, got {array.dtype}")
    return array


def promoted(*arrays: Array | None) -> list[Any]:
    """The arrays in their common float dtype."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(a for a in arrays if a is not None), float)
    return [None if a is None else a.astype(dtype) for a in arrays]


def whole_examples(array: Array, batch_rank: int) -> Array:
    """On an explicit mesh, gathers all but the batch axes, because a sample may land anywhere in its image."""
    sharding = jax.typeof(array).sharding
    spec = tuple(sharding.spec)
    if not any(spec[batch_rank:]):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*spec[:batch_rank])))


def reshape_examples(array: Array, batch_rank: int, example_shape: Ints) -> Array:
    """Reshapes each example, leaving the batch axes and their sharding alone."""
    sharding = jax.typeof(array).sharding
    kept = sharding.update(spec=PartitionSpec(*sharding.spec[:batch_rank])) if any(sharding.spec) else None
    return array.reshape((*array.shape[:batch_rank], *example_shape), out_sharding=kept)


def parameter(name: str, value: Any) -> Array:
    """An argument without batch axes."""
    return whole_examples(real_array(name, value), 0)


def bias_array(value: Any, features: int) -> Array | None:
    if value is None:
        return None
    bias = parameter("bias", value)
    if bias.shape != (features,):
        raise ValueError(f"bias must have shape ({features},), one value per output channel, got {bias.shape}")
    return bias


class Batch:
    """The leading argument of an operator, and the batch axes that all its other arguments must share."""

    def __init__(self, name: str, value: Any, axes: Sequence[str], allow_empty: bool = False) -> None:
        array = real_array(name, value)
        self.rank = array.ndim - len(axes)
        self._name, self._axes = name, list(axes)
        self._rank_is_confirmed = False  # By an operand that has as many batch axes.
        if self.rank < 0 or (0 in array.shape[self.rank :] and not allow_empty):
            raise ValueError(
                f"{name} must have shape (*batch, {', '.join(axes)}), with only batch axes empty, got {array.shape}"
                + (self._channel_advice() if self.rank == -1 and "C" in axes else "")
            )
        self.array = whole_examples(array, self.rank)
        self.example_shape: Ints = array.shape[self.rank :]
        self.shape: Ints = array.shape[: self.rank]
        self._context = f"{name} has shape {array.shape}, read as (*batch, {', '.join(axes)})"

    def operand(self, name: str, value: Any, axes: dict[str, int | None], shared: int = 0) -> Array:
        """A float array of shape (*batch, *axes). An axis given as None is free, and the first `shared` may be 1."""
        (array,) = promoted(real_array(name, value))
        if not _fits(array.shape, self.shape, axes, shared):
            sizes = [*self.shape, *(label if size is None else size for label, size in axes.items())]
            message = (
                f"{name} must have shape (*batch, {', '.join(axes)}) = ({', '.join(map(str, sizes))}), got"
                f" {array.shape}. Batch axes{''.join(f', {label}' for label in list(axes)[:shared])} may be 1, but"
                f" none may be left out; {self._context}"
            )
            if advice := self._missing_axis_advice(array.shape, axes, shared):
                too_few = f"{self._name} of shape {self.array.shape} has one axis too few for {name}"
                raise ValueError(f"{too_few}{advice}. Otherwise {message}")
            if list(axes.values())[-1:] == [1] and _fits((*array.shape, 1), self.shape, axes, shared):
                message += f". If {name} lacks its last axis, pass {name}[..., None]"
            raise ValueError(message)
        self.shape = jnp.broadcast_shapes(self.shape, array.shape[: self.rank])
        self._rank_is_confirmed = True
        return whole_examples(array, self.rank)

    def _channel_advice(self) -> str:
        return channel_advice(self._name, axes_after=self._axes[::-1].index("C"))

    def _missing_axis_advice(self, shape: Ints, axes: dict[str, int | None], shared: int) -> str:
        """Names the axes that the leading argument may lack, if an operand of `shape` would fit with one more."""
        if self._rank_is_confirmed:
            return ""
        advice = ""
        if "C" in self._axes:
            # With a channel axis, what was read as the example's first axis is a batch axis, and the others move up.
            batch, rest = self.array.shape[: self.rank + 1], self.array.shape[self.rank + 1 :]
            moved = dict(zip([label for label in self._axes if label != "C"], rest, strict=True))
            outputs = dict.fromkeys(f"{label}o" for label in moved)  # Their sizes follow from the input's.
            if _fits(shape, batch, {label: (outputs | moved).get(label, size) for label, size in axes.items()}, shared):
                advice += self._channel_advice()
        if _fits(shape, (1, *self.shape), axes, shared):
            advice += f". If {self._name} lacks a batch axis, pass {self._name}[None]"
        return advice

    def reshape(self, array: Array, *example_shape: int) -> Array:
        return reshape_examples(array, self.rank, example_shape)

    def shared(self, array: Array) -> Array:
        """`array` as an operand that the whole batch shares."""
        return jnp.expand_dims(array, range(self.rank))


def _fits(shape: Ints, batch: Ints, axes: dict[str, int | None], shared: int) -> bool:
    """Whether `shape` is (*batch, *axes), as `Batch.operand` means that."""
    return (
        len(shape) == len(batch) + len(axes)
        and all(size == full or size == 1 or full == 1 for size, full in zip(shape, batch, strict=False))
        and all(
            full is None or size == full or (size == 1 and axis < shared)
            for axis, (size, full) in enumerate(zip(shape[len(batch) :], axes.values(), strict=True))
        )
    )


def spatial_axes(rank: int, suffix: str = "") -> list[str]:
    """Names for error messages."""
    return [axis + suffix for axis in "DHW"[3 - rank :]]


def check_divides(name: str, count: int, channels: int, what: str) -> None:
    if count < 1 or channels % count:
        raise ValueError(f"{name} is {count}, but must be a positive divisor of {what}, {channels}")
