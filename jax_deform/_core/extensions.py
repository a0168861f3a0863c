"""Loads an extension module and registers its handlers with XLA, without starting a backend."""

import importlib
import re
from types import ModuleType

import jax
import jaxlib


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def load(name: str, platform: str) -> ModuleType:
    """The module has `handlers()`, a dict of capsules by target, and the `jaxlib_version` of its headers."""
    module = importlib.import_module(f"jax_deform.{name}")
    # Registering a handler with newer headers would break jaxlib's whole backend, not only our calls.
    if _release(module.jaxlib_version) > _release(jaxlib.__version__):
        raise ImportError(
            f"{module.__name__} was built with the headers of jaxlib {module.jaxlib_version}, but jaxlib"
            f" {jaxlib.__version__} is installed. Upgrade jaxlib, or reinstall jax_deform with build isolation."
        )
    for target, handler in module.handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform=platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return module
