"""Loads PyTorch weights into NNX and Linen layers."""

import functools
from collections.abc import Mapping
from typing import Any

import jax

from jax_deform.compat._checkpoint import Checkpoint
from jax_deform.compat._keys import Parameters, read_parameters


def _read(framework: str, layer: Any, state_dict: Mapping[str, Any], prefix: str) -> Parameters:
    # By name, because this module must import without Flax.
    if not any(cls.__module__.startswith(f"jax_deform.{framework}.") for cls in type(layer).__mro__):
        raise TypeError(
            f"layer must be a layer of jax_deform.{framework}, got {type(layer).__module__}.{type(layer).__name__}:"
            " load_torch_state is for jax_deform.nnx, and convert_torch_state for jax_deform.linen"
        )
    parameters = read_parameters(layer, Checkpoint(state_dict, prefix))
    return jax.tree.map(lambda array: array.astype(layer.param_dtype), parameters)


def load_torch_state(layer: Any, state_dict: Mapping[str, Any], prefix: str = "") -> None:
    """Fills a layer of `jax_deform.nnx` with the weights of its PyTorch counterpart, in place.

    Weights are transposed from `(out, in, *k)` to `(*k, in, out)` and cast to `param_dtype`, and never rescaled.

    Args:
        layer: A `DeformConv1D`, `2D` or `3D`, `DepthDeformConv2D`, `DCNv3`, `DCNv4`, `MultiScaleDeformAttention`,
            `DeformPSRoIPool` or `DeformRoIAlign`.
        state_dict: Tensors or arrays under PyTorch's keys. Those of other modules are ignored.
        prefix: The module's name in `state_dict`, such as "layer2.0.conv2", with or without the last dot.

    Raises:
        ValueError: If the layer would not compute what the weights were trained for: a key is missing or has no place,
            a shape is wrong, a mask predictor meets an activation other than `jax.nn.sigmoid`, or a strided layer has
            "SAME" padding. The layer is then unchanged.
    """
    leaves = jax.tree.leaves_with_path(_read("nnx", layer, state_dict, prefix))
    updates = [(functools.reduce(getattr, [entry.key for entry in path], layer), value) for path, value in leaves]
    for variable, value in updates:
        old = variable.get_value()
        if isinstance(old, jax.Array) and not isinstance(old, jax.core.Tracer) and old.committed:
            value = jax.device_put(value, old.sharding)
        variable.set_value(value)


def convert_torch_state(layer: Any, state_dict: Mapping[str, Any], prefix: str = "") -> Parameters:
    """`load_torch_state` for a layer of `jax_deform.linen`, with kernels likewise of shape `(*k, in, out)`.

    Returns:
        The layer's parameters, for `layer.apply({"params": parameters}, ...)`.
    """
    return _read("linen", layer, state_dict, prefix)
