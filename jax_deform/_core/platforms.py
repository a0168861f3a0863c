"""Chooses between a platform's native kernels and the plain-JAX reference."""

import functools
import warnings
from collections.abc import Callable

from jax_deform._core.spec import Kernels, Spec

LOWERINGS: dict[str, Callable[[Spec], Kernels]] = {}


def kernels(platform: str, spec: Spec, implementation: str | None) -> Kernels | None:
    """The kernels for the platform being compiled for, or None for the reference."""
    if implementation == "xla":
        return None
    if platform in LOWERINGS:
        return LOWERINGS[platform](spec)
    return None
