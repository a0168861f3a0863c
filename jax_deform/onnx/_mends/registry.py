"""Puts a mend in the place of one of jax2onnx's functions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY, import_all_plugins

Mend = TypeVar("Mend", bound=Callable[..., Any])
Lowering = Callable[[Any, Any], Any]  # Converts one equation of a JAX program, given jax2onnx's context.

MENDS: set[str] = set()  # Their names, so that a test can tell that each is still needed.

import_all_plugins()


def replaces(owner: Any, attribute: str) -> Callable[[Mend], Mend]:
    """The decorated function is called instead of `owner`'s, which it gets as its first argument."""

    def decorate(mend: Mend) -> Mend:
        theirs = getattr(owner, attribute)
        setattr(owner, attribute, lambda *arguments: mend(theirs, *arguments))
        MENDS.add(mend.__name__)
        return mend

    return decorate


def lowers(*primitives: str) -> Callable[[Mend], Mend]:
    """`replaces` for the lowerings of these primitives."""
    decorators = [replaces(PLUGIN_REGISTRY[name], "lower") for name in primitives]
    return lambda mend: functools.reduce(lambda function, decorate: decorate(function), decorators, mend)
