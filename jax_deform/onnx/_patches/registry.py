"""Puts a patch in the place of one of jax2onnx's functions."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY, import_all_plugins

Patch = TypeVar("Patch", bound=Callable[..., Any])
Lowering = Callable[[Any, Any], None]  # Converts one equation of a JAX program, given jax2onnx's context.

# Each call looks its patch up here by name, so that a test can take one patch out and see that it is still needed.
PATCHES: dict[str, Callable[..., Any]] = {}

import_all_plugins()


def replaces(owner: Any, attribute: str) -> Callable[[Patch], Patch]:
    """The decorated function is called instead of `owner`'s, which it gets as its first argument."""

    def decorate(patch: Patch) -> Patch:
        theirs = getattr(owner, attribute)
        PATCHES[patch.__name__] = patch
        setattr(owner, attribute, lambda *args, **keywords: PATCHES[patch.__name__](theirs, *args, **keywords))
        return patch

    return decorate


def lowers(*primitives: str) -> Callable[[Patch], Patch]:
    """`replaces` for the lowerings of these primitives."""

    def decorate(patch: Patch) -> Patch:
        for name in primitives:
            plugin = PLUGIN_REGISTRY[name]
            replaces(plugin, "lower")(patch)
            PLUGIN_REGISTRY[name] = plugin  # The registry reads a plugin's `lower` only when the plugin is put in.
        return patch

    return decorate
