"""Runs an operator as one compiled program, even when it is called outside `jit`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jax_deform._core.arguments import real_number
from jax_deform._core.arrays import FLOAT_DTYPES, real_array
from jax_deform._core.wide_integers import check_integers_fit

P = ParamSpec("P")
R = TypeVar("R")


def one_program(
    arrays: Sequence[str],
    numbers: Sequence[str] = (),
    scalars: Callable[[dict[str, Any]], dict[str, Any]] = lambda arguments: {},
    sequences: Sequence[str] = (),
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`jax.jit` for arguments as users write them. The named `arrays` and `numbers` are traced, and the rest static.

    Those of them that are named in `sequences` too hold several arrays or numbers.

    `scalars` is for an argument whose valid values depend on the others. It takes the given arguments, checks such a
    value while that is still known, and returns what to trace in its place, by name.

    Without `jit`, each step of an eager call would compile on its own for every new shape, and would run, and allocate,
    before a later step could refuse the call.
    """
    converters: dict[str, Callable[[str, Any], Any]] = dict.fromkeys(arrays, _array) | dict.fromkeys(numbers, _number)
    converters |= {name: functools.partial(_each, converters[name]) for name in sequences}

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)

        def with_options(traced: dict[str, Any], options: tuple, spelling: str) -> R:
            return function(**traced, **dict(options))  # type: ignore[call-arg]

        with_options.__name__ = function.__name__
        compiled = jax.jit(with_options, static_argnums=(1, 2))

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function.__name__}(): {error}") from None
            given: dict[str, Any] = dict(zip(signature.parameters, args, strict=False)) | kwargs
            traced = {k: converters[k](k, value) for k, value in given.items() if k in converters and value is not None}
            traced |= scalars(given | traced)
            options = tuple((name, _frozen(value)) for name, value in given.items() if name not in traced)
            try:
                hash(options)
            except TypeError:  # Such as a traced size. The function's own checks will name the argument.
                return function(**given | traced)  # type: ignore[call-arg]
            with sending_scalars(jax.tree.leaves([traced.get(name) for name in arrays])):
                # The spelling is part of the cache's key, because 1, 1.0 and True are equal but not equally valid.
                return compiled(traced, options, repr(options))

        return call

    return decorate


def sending_scalars(arrays: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Lets a call send its scalar options to the device under `jax.transfer_guard`, as if they were static.

    The guard stays on if one of the call's `arrays` is on the host, because it is there to report just that.
    """
    if any(isinstance(array, np.ndarray) for array in arrays):
        return contextlib.nullcontext()
    return jax.transfer_guard_host_to_device("allow")


def on_host(value: Any) -> Any:
    """A concrete JAX array as a NumPy array, by a transfer that `jax.transfer_guard` allows. Others are unchanged."""
    return jax.device_get(value) if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) else value


def _each(convert: Callable[[str, Any], Any], name: str, values: Iterable[Any]) -> list[Any]:
    return [convert(f"{name}[{index}]", value) for index, value in enumerate(values)]


def _number(name: str, value: Any) -> Any:
    return real_number(name, on_host(value))


def _array(name: str, value: Any) -> Any:
    """A NumPy array goes to `jit` as it is, since converting it first would compile one more program for each shape."""
    if type(value) is np.ndarray and (value.dtype.kind in "biu" or value.dtype in FLOAT_DTYPES):
        check_integers_fit(name, value)
        return value
    return real_array(name, value)


def _frozen(value: Any) -> Any:
    """Lists and arrays as tuples of Python's own numbers."""
    if hasattr(value, "tolist") and not isinstance(value, jax.core.Tracer):
        value = value.tolist()
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value
