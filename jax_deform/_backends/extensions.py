"""Loads an extension module and registers its handlers with XLA, without starting a backend."""

import importlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jaxlib
from packaging.version import Version

from jax_deform._core.arguments import Ints
from jax_deform._core.limits import MAX_IMAGES


def load(name: str, platform: str) -> ModuleType:
    """The module has `handlers()`, a dict of capsules by target, and the `jaxlib_version` of its headers."""
    module = importlib.import_module(f"jax_deform.{name}")
    # Registering a handler with newer headers would break jaxlib's whole backend, not only our calls.
    if Version(module.jaxlib_version).release > Version(jaxlib.__version__).release:
        raise ImportError(
            f"{module.__name__} was built with the headers of jaxlib {module.jaxlib_version}, but jaxlib"
            f" {jaxlib.__version__} is installed. Upgrade jaxlib, or reinstall jax_deform with build isolation."
        )
    for target, handler in module.handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform=platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return module


def described(
    buffers: Mapping[str, Any], batch: Sequence[Any], shards: Ints, most_images: int = MAX_IMAGES
) -> Iterator[dict[str, tuple[str, Ints]]]:
    """The dtype and shape of one shard of each buffer that is not None, as csrc/common/python_support.h reads them.

    A workspace must suit any value of a symbolic batch axis. The extremes are a very long axis, and a length of 1, at
    which no operand is shared along the axis. This yields one description for each combination of the extremes.
    """
    own = dict(enumerate(batch[len(shards) :], len(shards)))
    symbolic = [axis for axis, size in own.items() if not isinstance(size, int)]
    room = max(most_images // max(math.prod(size for size in own.values() if isinstance(size, int)), 1), 1)
    for long in itertools.product((False, True), repeat=len(symbolic)):
        longest = math.floor(room ** (1 / max(sum(long), 1)))
        sizes = {axis: longest if is_long else 1 for axis, is_long in zip(symbolic, long, strict=True)}
        sizes |= dict.fromkeys(range(len(shards)), 1)
        yield {
            name: (array.dtype.name, tuple(n if n == 1 else sizes.get(axis, n) for axis, n in enumerate(array.shape)))
            for name, array in buffers.items()
            if array is not None
        }
