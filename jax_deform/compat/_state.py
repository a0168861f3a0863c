"""Loads PyTorch weights into NNX, Linen and Haiku layers."""

import functools
import re
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from jax_deform._core.arguments import flag
from jax_deform._layers.convolution import Convolution
from jax_deform.compat._checkpoint import Checkpoint, Parameters
from jax_deform.compat._keys import read_parameters

# The errors name a convolution's options as Flax does.
_HAIKU_OPTIONS = {
    "use_bias": "with_bias",
    "kernel_size": "kernel_shape",
    "strides": "stride",
    "kernel_dilation": "rate",
}


def _framework(layer: Any, *allowed: str) -> str:
    """A layer's class is recognised by its module's name, because `compat` must import without Flax and Haiku."""
    for framework in allowed:
        if any(cls.__module__.startswith(f"jax_deform.{framework}.") for cls in type(layer).__mro__):
            return framework
    raise TypeError(
        f"layer must be a layer of {' or '.join(f'jax_deform.{name}' for name in allowed)}, got"
        f" {type(layer).__module__}.{type(layer).__name__}: load_torch_state is for jax_deform.nnx, and"
        " convert_torch_state for jax_deform.linen and jax_deform.haiku"
    )


def _read(
    framework: str, layer: Any, state_dict: Mapping[str, Any], prefix: str, plain: bool, predictor: str | None
) -> Parameters:
    """The layer's parameters, under Flax's names."""
    plain = flag("plain", plain)
    if predictor is not None and not isinstance(predictor, str):
        raise TypeError(f"predictor must be a name such as 'block.offset_conv', or None, got {predictor!r}")
    if plain and predictor is not None:
        raise ValueError(f"plain=True would zero the predictor that predictor={predictor!r} names: leave plain out")
    widths = layer._input_widths() if framework == "nnx" else None
    checkpoint = Checkpoint(state_dict, prefix)
    checkpoint.check_unwrapped()
    definition = layer._definition()
    try:
        parameters = read_parameters(definition, checkpoint, widths, plain, predictor)
    except ValueError as error:
        if framework != "haiku" or not isinstance(definition, Convolution):
            raise
        raise ValueError(re.sub(r"\w+", lambda word: _HAIKU_OPTIONS.get(word[0], word[0]), str(error))) from None
    if parameters is None:
        name = type(layer).__name__
        if plain or predictor is not None:
            option = "plain=True" if plain else f"predictor={predictor!r}"
            raise TypeError(f"layer must be a DeformConv1D, 2D or 3D or a DepthDeformConv2D for {option}, got {name}")
        raise TypeError(f"layer must be one with a known PyTorch counterpart, got {name}, which has none")
    dtype = np.float32 if framework == "haiku" else layer.param_dtype
    return jax.tree.map(lambda array: array.astype(dtype), parameters)


def _for_haiku(layer: Any, parameters: Parameters) -> Parameters:
    """Haiku keeps each module's arrays under the module's whole path, and has its own names for them."""
    modules: Parameters = {}
    for path, array in jax.tree.leaves_with_path(parameters):
        *sublayer, name = (entry.key for entry in path)
        is_norm = sublayer and "scale" in parameters[sublayer[0]]
        if name == "bias" and not sublayer and layer._channels_first:
            array = array.reshape(-1, *[1] * layer._rank)
        name = {"kernel": "w", "bias": "offset" if is_norm else "b"}.get(name, name)
        modules.setdefault("/".join([layer.module_name, *sublayer]), {})[name] = array
    return modules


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


def load_torch_state(
    layer: Any, state_dict: Mapping[str, Any], prefix: str = "", *, plain: bool = False, predictor: str | None = None
) -> None:
    """Fills a layer of `jax_deform.nnx` with the weights of its PyTorch counterpart, in place.

    Weights are transposed from `(out, in, *k)` to `(*k, in, out)` and cast to `param_dtype`, and never rescaled.
    Each keeps the sharding of the parameter that it replaces.

    Args:
        layer: A `DeformConv1D`, `2D` or `3D`, `DepthDeformConv2D`, `DCNv3`, `DCNv4`, `MultiScaleDeformAttention`,
            `DeformPSRoIPool` or `DeformRoIAlign`.
        state_dict: Tensors or arrays under PyTorch's keys. Those of other modules are ignored.
        prefix: The module's name in `state_dict`, such as "layer2.0.conv2", with or without the last dot.
        plain: Whether the weights are a plain convolution's. The layer's predictor is then zeroed, so that the layer
            starts as that convolution.
        predictor: The whole name in `state_dict`, such as "layer2.0.offset_conv", of the one convolution that predicts
            a convolution layer's offsets and then its mask. None looks under the names of the known modules.

    Raises:
        ValueError: If the layer would not compute what the weights were trained for: a key is missing or has no place,
            a shape is wrong, the mask activation is not the module's own, `num_points` disagrees with the stored point
            scales, a strided layer has "SAME" padding, ALIKED's offsets have no bound, or a dilated layer meets a
            predictor that is undilated; or `plain` meets a trained predictor, a mask activation that is not 1 at 0, or
            an offset activation that is not 0 at 0. The layer is then unchanged.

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
    leaves = jax.tree.leaves_with_path(_read(_framework(layer, "nnx"), layer, state_dict, prefix, plain, predictor))
    updates = [(functools.reduce(getattr, [entry.key for entry in path], layer), value) for path, value in leaves]
    for variable, value in updates:
        variable.set_value(_placed_like(variable.get_value(), value))


def convert_torch_state(
    layer: Any, state_dict: Mapping[str, Any], prefix: str = "", *, plain: bool = False, predictor: str | None = None
) -> Parameters:
    """`load_torch_state` for a layer of `jax_deform.linen` or `jax_deform.haiku`. Kernels become `(*k, in, out)`.

    Args:
        layer: The layer, whose input and guide take their widths from the weights. For a Haiku layer, make this call
            inside `hk.transform`.
        state_dict: Tensors or arrays under PyTorch's keys. Those of other modules are ignored.
        prefix: The module's name in `state_dict`, such as "layer2.0.conv2", with or without the last dot.
        plain: Whether the weights are a plain convolution's. The layer's predictor is then zeroed, so that the layer
            starts as that convolution.
        predictor: The whole name in `state_dict`, such as "layer2.0.offset_conv", of the one convolution that predicts
            a convolution layer's offsets and then its mask. None looks under the names of the known modules.

    Returns:
        A Linen layer's parameters, for `layer.apply({"params": parameters}, ...)`. A Haiku layer's are float32, and
        lie under the names of its modules, to be merged into the model's.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_deform import compat
        >>> from jax_deform.linen import DeformConv2D
        >>> state_dict = {"conv.weight": jnp.ones((4, 2, 3, 3)), "conv.bias": jnp.ones(4)}  # Of torchvision's layer.
        >>> layer = DeformConv2D(4, 3, padding=1, predict_offsets=False)
        >>> compat.convert_torch_state(layer, state_dict, prefix="conv")["kernel"].shape
        (3, 3, 2, 4)
    """
    framework = _framework(layer, "linen", "haiku")
    parameters = _read(framework, layer, state_dict, prefix, plain, predictor)
    return _for_haiku(layer, parameters) if framework == "haiku" else parameters
