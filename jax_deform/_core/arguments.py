"""Normalises static arguments, or says what is wrong with them."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jax import export, lax

Ints = tuple[int, ...]
IntOrInts = int | Sequence[int]
Implementation = Literal["native", "xla"]

Word = TypeVar("Word", bound=str)


def is_sequence(value: Any) -> bool:
    return not isinstance(value, str) and (isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0)


def is_static(*sizes: Any) -> bool:
    """Whether all of `sizes` are known numbers, and not symbolic sizes of `jax.export`."""
    return not any(map(export.is_symbolic_dim, sizes))


def integer(name: str, value: Any, minimum: int | None = 1) -> int:
    """`value` as a Python int that is at least `minimum`."""
    try:
        if isinstance(value, bool) or not is_static(value):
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


def spatial_shape(name: str, value: Any, rank: int, symbolic: bool = False) -> Ints:
    """One size for each axis. Unlike a stride, a shape may be a bare int only in one dimension."""
    sizes = value if is_sequence(value) else [value]
    if len(sizes) != rank:
        raise ValueError(f"{name} must hold {rank} spatial sizes, without batch or channels, got {value!r}")
    return tuple(size if symbolic and not is_static(size) else integer(name, size) for size in sizes)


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


def choice(name: str, value: Any, choices: Sequence[Word]) -> Word:
    """The one of `choices` that `value` spells, in any letter case."""
    for option in choices:
        if isinstance(value, str) and value.lower() == option.lower():
            return option
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def checked_implementation(value: Any) -> Implementation | None:
    choices: tuple[Implementation, ...] = ("native", "xla")
    return None if value is None else choice("implementation", value, choices)


def matmul_precision(value: lax.PrecisionLike) -> lax.PrecisionLike:
    """Resolves `jax.default_matmul_precision` now, because matrix products are traced only while lowering."""
    resolved: Any = jax.config.jax_default_matmul_precision if value is None else value  # type: ignore[attr-defined]
    if resolved is None:
        return None
    if isinstance(resolved, list):
        resolved = tuple(resolved)
    if isinstance(resolved, str):
        resolved = lax.DotAlgorithmPreset.__members__.get(resolved.upper(), resolved.lower())
    if isinstance(resolved, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return _at_least(resolved)
    matrix = jax.ShapeDtypeStruct((1, 1), np.float32)
    try:
        jax.eval_shape(lambda a: lax.dot(a, a, precision=resolved), matrix)
    except (TypeError, ValueError) as error:
        raise ValueError(f"precision={value!r} is not a precision that jax.lax accepts: {error}") from None
    return resolved


def _at_least(algorithm: lax.DotAlgorithm | lax.DotAlgorithmPreset) -> lax.Precision:
    """A precision as exact as `algorithm`. `lax.conv` takes any algorithm, but `lax.dot` only the platform's own."""
    if isinstance(algorithm, lax.DotAlgorithm):
        exact = np.dtype(algorithm.lhs_precision_type).itemsize >= 4 or algorithm.num_primitive_operations > 1
    else:
        exact = algorithm.name.startswith(("F32", "F64")) or "_X" in algorithm.name
    if exact:
        return lax.Precision.HIGHEST
    return lax.Precision.HIGH if algorithm is lax.DotAlgorithmPreset.TF32_TF32_F32 else lax.Precision.DEFAULT
