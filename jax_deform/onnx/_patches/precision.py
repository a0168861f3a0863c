"""Patches the Flax modules that our layers are built from, where a dtype is float16 or bfloat16."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax2onnx.plugins._patching import MonkeyPatchSpec
from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY

from jax_deform.onnx._patches.registry import replaces


@replaces(type(PLUGIN_REGISTRY["nnx.layer_norm"]), "binding_specs")
@replaces(type(PLUGIN_REGISTRY["linen.layer_norm"]), "binding_specs")
def mixed_precision(theirs: Callable[[], list]) -> list:
    """jax2onnx's stand-in for a module's call computes in the input's dtype, whatever the module's own dtypes are."""
    specs = theirs()
    return [*specs, *(MonkeyPatchSpec(s.target, s.attr, _promoting) for s in specs if s.attr == "__call__")]


def _promoting(stand_in: Callable[..., Array]) -> Callable[..., Array]:
    def call(module: Any, x: Array, *arguments: Any, **keywords: Any) -> Array:
        dtypes = [jnp.dtype(dtype) for dtype in (x.dtype, module.param_dtype, module.dtype or x.dtype)]
        if jnp.float16 not in dtypes and jnp.bfloat16 not in dtypes:
            return stand_in(module, x, *arguments, **keywords)
        dtype = module.dtype or jnp.promote_types(x.dtype, module.param_dtype)
        return stand_in(module, x.astype(dtype), *arguments, **keywords).astype(dtype)

    return call
