"""Normalises static arguments, and says what is wrong with those that cannot be."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

Ints = tuple[int, ...]
IntOrInts = int | Sequence[int]


def is_sequence(value: Any) -> bool:
    return not isinstance(value, str) and (isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0)


def integer(name: str, value: Any, minimum: int | None = 1) -> int:
    """`value` as a Python int that is at least `minimum`."""
    try:
        if isinstance(value, bool):
            raise TypeError
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a static integer, got {value!r}") from None
    if minimum is not None and result < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {result}")
    return result


def per_axis(name: str, value: Any, rank: int, minimum: int | None = 1) -> Ints:
    """An int, or one int per axis, as one int per axis."""
    if not is_sequence(value):
        return (integer(name, value, minimum),) * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be an int or {rank} ints, one per spatial axis, got {value!r}")
    return tuple(integer(name, item, minimum) for item in value)


def spatial_shape(name: str, value: Any, rank: int) -> Ints:
    """A shape, which unlike a stride is never a bare int above one dimension."""
    if (len(value) if is_sequence(value) else 1) != rank:
        raise ValueError(f"{name} must hold {rank} spatial sizes, without batch or channels, got {value!r}")
    return per_axis(name, value, rank)


def real_number(name: str, value: Any) -> Any:
    """A finite number as a Python float, which promotes nothing. A traced scalar is returned as it is."""
    if isinstance(value, jax.core.Tracer) and value.shape == ():
        return value
    scalar = isinstance(value, int | float | np.generic | np.ndarray | jax.Array) and np.ndim(value) == 0
    if not scalar or np.asarray(value).dtype.kind not in "iufV":
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """The one of `choices` that `value` spells, in any letter case."""
    for option in choices:
        if isinstance(value, str) and value.lower() == option.lower():
            return option
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def matmul_precision(value: lax.PrecisionLike) -> lax.PrecisionLike:
    """Resolves `jax.default_matmul_precision` now, because matrix products are traced only while lowering."""
    if value is None:
        return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    resolved: Any = tuple(value) if isinstance(value, list) else value
    if isinstance(value, str) and value not in lax.DotAlgorithmPreset.__members__:
        resolved = value.lower()
    matrix = jax.ShapeDtypeStruct((1, 1), np.float32)
    try:
        jax.eval_shape(lambda a: lax.dot(a, a, precision=resolved), matrix)
    except (TypeError, ValueError) as error:
        raise ValueError(f"precision={value!r} is not a precision that jax.lax accepts: {error}") from None
    return resolved
