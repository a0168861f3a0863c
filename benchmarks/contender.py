"""One way of computing a case, ready to be run and timed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


@dataclasses.dataclass
class Contender:
    forward: Callable[[], Any] | None
    both: Callable[[], Any] | None = None  # The result, then every input's gradient.
    wait: Callable[[Any], Any] = lambda result: result
    # What `both` gives, or else `forward`, in jax_deform's layouts. None if it computes something else.
    results: Callable[[], Sequence[np.ndarray]] | None = None
    temporary_bytes: Callable[[], int] | None = None  # Of `both`.


def from_jax(
    function: Callable[..., jax.Array],
    inputs: Sequence[np.ndarray],
    cotangent: np.ndarray,
    dtype: str,
    comparable: bool = True,
) -> Contender:
    def with_gradients(cotangent: jax.Array, *inputs: jax.Array) -> tuple[jax.Array, ...]:
        y, pullback = jax.vjp(function, *inputs)
        return y, *pullback(cotangent)

    dy, *arrays = (jnp.asarray(array, dtype) for array in (cotangent, *inputs))
    forward = jax.jit(function).lower(*arrays).compile()
    both = jax.jit(with_gradients).lower(dy, *arrays).compile()
    memory: Any = both.memory_analysis()
    return Contender(
        forward=lambda: forward(*arrays),
        both=lambda: both(dy, *arrays),
        wait=jax.block_until_ready,
        results=(lambda: [np.asarray(a, np.float32) for a in both(dy, *arrays)]) if comparable else None,
        temporary_bytes=lambda: memory.temp_size_in_bytes,
    )


def from_layer(
    layer: nnx.Module, x: np.ndarray, cotangent: np.ndarray, dtype: str, **keywords: np.ndarray
) -> Contender:
    """With random parameters, scaled so that on unit inputs a predictor's offsets are about 2·normal.

    The `keywords` are further inputs of the layer.
    """
    graph, state = nnx.split(layer)
    parameters, structure = jax.tree.flatten(state)
    rng = np.random.default_rng(0)
    parameters = [rng.normal(0, 2 / np.sqrt(a[..., 0].size) if a.ndim > 1 else 0.5, a.shape) for a in parameters]

    def apply(x: jax.Array, *others: jax.Array) -> jax.Array:
        module: Any = nnx.merge(graph, jax.tree.unflatten(structure, others[len(keywords) :]))
        return module(x, **dict(zip(keywords, others, strict=False)))

    return from_jax(apply, [x, *keywords.values(), *parameters], cotangent, dtype, comparable=False)
