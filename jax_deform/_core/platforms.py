"""Chooses between a platform's native kernels and the plain-JAX reference."""

import functools
import warnings
from collections.abc import Callable

from jax_deform._core import cpu, cuda, extensions
from jax_deform._core.spec import Kernels, Spec

LOWERINGS: dict[str, Callable[[Spec], Kernels]] = {"cpu": cpu.kernels}

cuda_problem: str | None = None  # Why the CUDA kernels did not load.
try:
    extensions.load("_cuda", "CUDA")
    LOWERINGS["cuda"] = cuda.kernels
except ImportError as error:
    cuda_problem = (
        f"{'this build has no CUDA kernels' if isinstance(error, ModuleNotFoundError) else error}. To build them, put"
        " nvcc on PATH and run `JAX_DEFORM_CUDA=ON pip install .` in a clone of jax_deform"
    )


def kernels(platform: str, spec: Spec, implementation: str | None) -> Kernels | None:
    """The kernels for the platform being compiled for, or None for the reference."""
    if implementation == "xla":
        return None
    if platform in LOWERINGS:
        return LOWERINGS[platform](spec)
    if implementation == "native":
        reason = cuda_problem if platform == "cuda" else 'use implementation=None or "xla"'
        raise ValueError(f'implementation="native" has no kernels for the platform {platform!r}: {reason}')
    if platform == "cuda":
        _warn_of_missing_cuda()
    return None


@functools.cache
def _warn_of_missing_cuda() -> None:
    warnings.warn(f"jax_deform is running its slower plain-JAX path on this GPU: {cuda_problem}.", stacklevel=1)
