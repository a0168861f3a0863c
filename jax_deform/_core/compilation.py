"""Runs an operator as one compiled program, even when it is called outside `jit`."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jax_deform._core.arguments import real_number
from jax_deform._core.arrays import FLOAT_DTYPES, real_array

P = ParamSpec("P")
R = TypeVar("R")


def one_program(
    arrays: Sequence[str], numbers: Sequence[str] = (), scalars: Sequence[str] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`jax.jit` for arguments as users write them. The named `arrays` and `numbers` are traced, and the rest static.

    The named `scalars` are static too, so that their values can be checked, unless they are already traced.

    Without `jit`, each step of an eager call would compile on its own for every new shape, and would run, and allocate,
    before a later step could refuse the call.
    """
    converters = dict.fromkeys(arrays, _array) | dict.fromkeys(numbers, real_number)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)

        def with_options(traced: dict[str, Any], options: tuple, spelling: str) -> R:
            return function(**traced, **dict(options))  # type: ignore[call-arg]

        with_options.__name__ = function.__name__
        compiled = jax.jit(with_options, static_argnums=(1, 2))

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{function.__name__}(): {error}") from None
            traced = {k: converters[k](k, value) for k, value in given.items() if k in converters and value is not None}
            traced |= {k: value for k, value in given.items() if k in scalars and isinstance(value, jax.core.Tracer)}
            options = tuple((name, _frozen(value)) for name, value in given.items() if name not in traced)
            try:
                hash(options)
            except TypeError:  # Such as a traced size. The function's own checks will name the argument.
                return function(*args, **kwargs)
            # The spelling is part of the cache's key, because 1, 1.0 and True are equal but not equally valid.
            return compiled(traced, options, repr(options))

        return call

    return decorate


def _array(name: str, value: Any) -> Any:
    """A NumPy array goes to `jit` as it is, since converting it first would compile one more program for each shape."""
    if type(value) is np.ndarray and (value.dtype.kind in "biu" or value.dtype in FLOAT_DTYPES):
        return value
    return real_array(name, value)


def _frozen(value: Any) -> Any:
    """Lists and arrays as tuples of Python's own numbers."""
    if hasattr(value, "tolist") and not isinstance(value, jax.core.Tracer):
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):
        return math.nan  # A NaN equals nothing, so the cache of programs finds only the very same object.
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value
