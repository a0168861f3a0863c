"""Reads a PyTorch state dict, and says what does not fit."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import real_array

Parameters = dict[str, Any]

_DEEPEST_WRAPPING = 3  # RT-DETR's files, for one, keep a state dict two levels down: ["ema"]["module"].


def _has_weights(state_dict: Mapping[str, Any], prefix: str) -> bool:
    return any(key.startswith(prefix) and key.rpartition(".")[2] == "weight" for key in map(str, state_dict))


def _wrapped(outer: Mapping[str, Any], prefix: str, levels: int = _DEEPEST_WRAPPING) -> Iterator[str]:
    """The subscripts, such as "['model']", that lead to an inner mapping with weights under `prefix`."""
    for key, inner in outer.items():
        if isinstance(inner, Mapping) and _has_weights(inner, prefix):
            yield f"[{key!r}]"
        elif isinstance(inner, Mapping) and levels > 1:
            yield from (f"[{key!r}]{rest}" for rest in _wrapped(inner, prefix, levels - 1))


class Checkpoint:
    """The arrays of one module of a state dict. Keys are given without the prefix."""

    def __init__(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"state_dict must map keys to arrays, as state_dict() does, got {type(state_dict).__name__}"
            )
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a string such as 'layer1.0.conv2.', got {prefix!r}")
        self._arrays = state_dict
        self.prefix = prefix if not prefix or prefix.endswith(".") else f"{prefix}."

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self._arrays

    def check_unwrapped(self) -> None:
        """A training script often saves the state dict under a key, beside its optimiser and other records."""
        if _has_weights(self._arrays, self.prefix):
            return
        places = list(_wrapped(self._arrays, self.prefix))
        if not places and not _has_weights(self._arrays, ""):  # The prefix may be wrong as well.
            places = list(_wrapped(self._arrays, ""))
        if places:
            choices = " or ".join(f"state_dict{place}" for place in places)
            raise ValueError(f"state_dict only wraps the weights: pass {choices}")

    def child(self, name: str) -> "Checkpoint":
        return Checkpoint(self._arrays, self.prefix + name)

    @property
    def name(self) -> str:
        """The module's whole name in the state dict."""
        return self.prefix.removesuffix(".")

    @property
    def own_name(self) -> str:
        """The module's name within its parent."""
        return self.name.rpartition(".")[2]

    def module(self, name: str) -> "Checkpoint":
        """Any module of the same state dict, by its whole name."""
        return Checkpoint(self._arrays, name)

    def parent(self) -> "Checkpoint":
        return self.module(self.name.rpartition(".")[0])

    def _keys(self) -> list[str]:
        return [key.removeprefix(self.prefix) for key in map(str, self._arrays) if key.startswith(self.prefix)]

    def children(self) -> list[str]:
        """The names of the modules directly inside this module."""
        return list(dict.fromkeys(key.partition(".")[0] for key in self._keys() if "." in key))

    def weight_shapes(self) -> dict[str, Ints]:
        """The shape of each weight in this module at any depth, by the whole name of the module that holds it."""
        keys = (key for key in self._keys() if key.rpartition(".")[2] == "weight")
        return {(self.prefix + key).rpartition(".")[0]: self.shape(key) for key in keys}

    def siblings(self, suffix: str) -> list["Checkpoint"]:
        """The module named as this module plus `suffix`, in a list that is empty if there is no prefix."""
        return [self.module(self.name + suffix)] if self.prefix else []

    def nearest(self, key: str, ending: str = "") -> list[str]:
        """The whole keys that are most like `key`, of those that end in `ending`."""
        keys = [whole for whole in map(str, self._arrays) if whole.endswith(ending)]
        return difflib.get_close_matches(self.prefix + key, keys, cutoff=0.3)

    def shape(self, key: str, fix: str = "") -> Ints:
        """The shape under `key`. `fix` is the error's advice if the key is missing."""
        if key not in self:
            raise ValueError(
                f"state_dict has no key {self.prefix + key!r}: check prefix{fix and ', or '}{fix}."
                f" The nearest keys are {self.nearest(key)}"
            )
        return tuple(np.shape(self._arrays[self.prefix + key]))

    def read(self, key: str, shape: Ints, if_missing: str, sized_by: str) -> Any:
        """The array under `key`. For errors, `if_missing` is advice and `sized_by` the options that decide `shape`."""
        if (found := self.shape(key, if_missing)) != shape:
            raise ValueError(
                f"state_dict[{self.prefix + key!r}] must have shape {shape}, got {found}: check the layer's {sized_by}"
            )
        value = self._arrays[self.prefix + key]
        if hasattr(value, "detach"):  # A tensor, which may need gradients, be on a GPU or have a dtype NumPy lacks.
            value = value.detach().cpu()
            value = (value.float() if value.element_size() < 4 else value).numpy().copy()
        return real_array(f"state_dict[{self.prefix + key!r}]", value)

    def refuse(self, key: str, fix: str) -> None:
        """Raises if `key` is present, for weights that the layer would otherwise drop in silence."""
        if key in self:
            raise ValueError(f"state_dict has {self.prefix + key!r}, but the layer has no place for it: {fix}")


def read_affine(
    checkpoint: Checkpoint,
    stem: str,
    shape: Ints,
    use_bias: bool,
    *,
    bias_option: str,
    if_missing: str = "",
    sized_by: str,
) -> Parameters:
    """A dense or convolutional layer, from PyTorch's (out, in, *k) to `shape`, which is (*k, in, out)."""
    weight = checkpoint.read(f"{stem}weight", (shape[-1], shape[-2], *shape[:-2]), if_missing, sized_by)
    parameters = {"kernel": jnp.moveaxis(weight, (0, 1), (-1, -2))}
    if not use_bias:
        checkpoint.refuse(f"{stem}bias", f"build it with {bias_option}=True")
        return parameters
    if f"{stem}bias" not in checkpoint:
        fix = f"build the layer with {bias_option}=False" if bias_option else f"add np.zeros({shape[-1]}) under it"
        raise ValueError(
            f"state_dict has no key {checkpoint.prefix + stem + 'bias'!r}: for a module without this bias, {fix}"
        )
    return parameters | {"bias": checkpoint.read(f"{stem}bias", shape[-1:], "", sized_by)}


def input_width(checkpoint: Checkpoint, key: str, if_missing: str = "") -> int:
    shape = checkpoint.shape(key, if_missing)
    return shape[1] if len(shape) > 1 else 1  # A wrong rank is reported when the array is read.
