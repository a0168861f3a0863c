"""Chooses the back end for the platform being compiled for."""

import functools
import warnings

from jax_deform._backends import cpu, cuda, xla
from jax_deform._backends.protocol import Backend
from jax_deform._core.arguments import Implementation

# By the name of the platform in JAX.
NATIVE: dict[str, Backend] = {
    "cpu": cpu,
    "cuda": cuda,
}


def choose(platform: str, implementation: Implementation | None, exporting: bool) -> Backend:
    """An export must run without this package, so it keeps the custom calls only if "native" asks for them."""
    native, plain_jax = NATIVE.get(platform), xla.FOR_CPU if platform == "cpu" else xla.FOR_ACCELERATORS
    if implementation == "xla" or (implementation is None and exporting):
        return plain_jax
    if native and native.problem is None:
        return native
    if implementation == "native":
        reason = native.problem if native else 'use implementation=None or "xla"'
        raise ValueError(f'implementation="native" has no kernels for the platform {platform!r}: {reason}')
    if native:
        _warn_once(f"jax_deform is running its slower plain-JAX path on the platform {platform!r}: {native.problem}.")
    return plain_jax


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
