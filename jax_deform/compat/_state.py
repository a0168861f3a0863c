"""Loads PyTorch weights into NNX and Linen layers."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jax_deform.compat._checkpoint import Checkpoint
from jax_deform.compat._keys import Parameters, read_parameters


def _read(framework: str, layer: Any, state_dict: Mapping[str, Any], prefix: str) -> Parameters:
    # The layer's class is recognised by its module's name, because `compat` must import without Flax.
    if not any(cls.__module__.startswith(f"jax_deform.{framework}.") for cls in type(layer).__mro__):
        raise TypeError(
            f"layer must be a layer of jax_deform.{framework}, got {type(layer).__module__}.{type(layer).__name__}:"
            " load_torch_state is for jax_deform.nnx, and convert_torch_state for jax_deform.linen"
        )
    widths = layer._input_widths() if framework == "nnx" else None
    checkpoint = Checkpoint(state_dict, prefix)
    checkpoint.check_unwrapped()
    parameters = read_parameters(layer._definition(), checkpoint, widths)
    if parameters is None:
        raise TypeError(
            f"layer must be one with a known PyTorch counterpart, got {type(layer).__name__}, which has none"
        )
    return jax.tree.map(lambda array: array.astype(layer.param_dtype), parameters)


def _placed_like(old: Any, value: jax.Array) -> jax.Array:
    """`value` with the sharding of `old`, the parameter that it replaces. `old` may be abstract or traced."""
    if isinstance(old, jax.core.Tracer):
        sharding = jax.typeof(old).sharding
        return jax.sharding.reshard(value, sharding) if any(sharding.spec) else value
    is_placed = old.committed if isinstance(old, jax.Array) else isinstance(old, jax.ShapeDtypeStruct) and old.sharding
    if not is_placed:
        return value
    if not isinstance(old.sharding, NamedSharding) or not isinstance(old.sharding.mesh, AbstractMesh):
        return jax.device_put(value, old.sharding)
    if not old.sharding.mesh.empty and old.sharding.mesh == jax.sharding.get_abstract_mesh():
        return jax.device_put(value, old.sharding.spec)
    if any(old.sharding.spec):
        warnings.warn(
            f"a parameter's sharding, {old.sharding.spec}, names no devices and is dropped: call load_torch_state under"
            " the jax.set_mesh that the layer was built in",
            stacklevel=3,
        )
    return value


def load_torch_state(layer: Any, state_dict: Mapping[str, Any], prefix: str = "") -> None:
    """Fills a layer of `jax_deform.nnx` with the weights of its PyTorch counterpart, in place.

    Weights are transposed from `(out, in, *k)` to `(*k, in, out)` and cast to `param_dtype`, and never rescaled.
    Each keeps the sharding of the parameter that it replaces.

    Args:
        layer: A `DeformConv1D`, `2D` or `3D`, `DepthDeformConv2D`, `DCNv3`, `DCNv4`, `MultiScaleDeformAttention`,
            `DeformPSRoIPool` or `DeformRoIAlign`.
        state_dict: Tensors or arrays under PyTorch's keys. Those of other modules are ignored.
        prefix: The module's name in `state_dict`, such as "layer2.0.conv2", with or without the last dot.

    Raises:
        ValueError: If the layer would not compute what the weights were trained for: a key is missing or has no place,
            a shape is wrong, the mask activation is not the module's own, `num_points` disagrees with the stored point
            scales, a strided layer has "SAME" padding, ALIKED's offsets have no bound, or a dilated layer meets a
            predictor that is undilated. The layer is then unchanged.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_deform import compat
        >>> from jax_deform.nnx import DeformConv2D
        >>> state_dict = {"conv.weight": jnp.ones((4, 2, 3, 3)), "conv.bias": jnp.ones(4)}  # Of torchvision's layer.
        >>> layer = DeformConv2D(2, 4, 3, padding=1, predict_offsets=False, rngs=nnx.Rngs(0))
        >>> compat.load_torch_state(layer, state_dict, prefix="conv")
        >>> layer.bias[...].tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    leaves = jax.tree.leaves_with_path(_read("nnx", layer, state_dict, prefix))
    updates = [(functools.reduce(getattr, [entry.key for entry in path], layer), value) for path, value in leaves]
    for variable, value in updates:
        variable.set_value(_placed_like(variable.get_value(), value))


def convert_torch_state(layer: Any, state_dict: Mapping[str, Any], prefix: str = "") -> Parameters:
    """`load_torch_state` for a layer of `jax_deform.linen`, with kernels likewise of shape `(*k, in, out)`.

    Args:
        layer: The Linen layer, whose input and guide take their widths from the weights.
        state_dict: Tensors or arrays under PyTorch's keys. Those of other modules are ignored.
        prefix: The module's name in `state_dict`, such as "layer2.0.conv2", with or without the last dot.

    Returns:
        The layer's parameters, for `layer.apply({"params": parameters}, ...)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import compat
        >>> from jax_deform.linen import DeformConv2D
        >>> state_dict = {"conv.weight": jnp.ones((4, 2, 3, 3)), "conv.bias": jnp.ones(4)}  # Of torchvision's layer.
        >>> layer = DeformConv2D(4, 3, padding=1, predict_offsets=False)
        >>> compat.convert_torch_state(layer, state_dict, prefix="conv")["kernel"].shape
        (3, 3, 2, 4)
    """
    return _read("linen", layer, state_dict, prefix)
