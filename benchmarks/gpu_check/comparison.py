"""Runs a case on the CUDA kernels and on the CPU's, and compares them."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contender import Contender, from_jax
from benchmarks.gpu_check.records import Record

# Relative to an array's largest element, as in the test suite. Results are compared in float32, which limits float64's.
TOLERANCES = {"float64": 1e-6, "float32": 1e-5, "float16": 2.0**-9, "bfloat16": 2.0**-6}
# TF32 has float16's precision, and a card may truncate to it, which errs twice as much as rounding.
TF32_TOLERANCE = 2 * TOLERANCES["float16"]


def cuda_kernels(rehearsal: bool) -> contextlib.AbstractContextManager:
    """Inside, "native" means the CUDA kernels: on the GPU, or in a rehearsal on their host twin."""
    if not rehearsal:
        return jax.default_device(jax.devices("cuda")[0])
    from twin import library  # In tests/, which a rehearsal has on its path.

    library.load()
    return library.cuda_lowering("cpu")


@dataclasses.dataclass(frozen=True)
class Problem:
    """A function with its inputs and cotangent, rounded to `dtype` so that every contender gets the same numbers."""

    function: Callable[..., jax.Array]
    inputs: Sequence[np.ndarray]
    cotangent: np.ndarray
    dtype: str

    @classmethod
    def of(cls, function: Callable[..., jax.Array], inputs: Sequence[np.ndarray], dtype: str) -> Self:
        with jax.default_device(jax.devices("cpu")[0]):
            shape = jax.eval_shape(function, *inputs).shape
        cotangent = np.random.default_rng(1).standard_normal(shape, np.float32)
        *inputs, cotangent = (array.astype(jnp.dtype(dtype)).astype(np.float32) for array in (*inputs, cotangent))
        return cls(function, inputs, cotangent, dtype)

    def compile(self) -> Contender:
        return from_jax(self.function, self.inputs, self.cotangent, self.dtype)

    def on_the_cpu(self) -> Sequence[np.ndarray]:
        """The result and the gradients from the CPU kernels, in at least float32."""
        wide = dataclasses.replace(self, dtype="float64" if self.dtype == "float64" else "float32")
        with jax.default_device(jax.devices("cpu")[0]):
            return results(wide.compile())


def results(contender: Contender) -> Sequence[np.ndarray]:
    assert contender.results
    return contender.results()


def compare(found: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float, details: Record) -> None:
    """Notes each array's error in `details`, and raises an AssertionError if one is too large."""
    names = ("y", "dx", "doffset", "dmask", "dkernel")[: len(expected)]
    errors = details["errors"] = {
        name: float(np.abs(ours - theirs).max() / np.abs(theirs).max())
        for name, ours, theirs in zip(names, found, expected, strict=True)
    }
    # Written so that NaN fails.
    if wrong := [f"{name} by {error:.1e}" for name, error in errors.items() if not error <= tolerance]:
        raise AssertionError(f"differs from the CPU's, by more than {tolerance:.1e}: {', '.join(wrong)}")
