"""Descriptions of the plain sublayers, which each framework builds from its own modules."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax.nn import initializers

Initializer = Callable[..., jax.Array]
Padding = str | tuple[tuple[int, int], ...]

LECUN_NORMAL: Initializer = initializers.lecun_normal()
XAVIER_UNIFORM: Initializer = initializers.xavier_uniform()
ZEROS: Initializer = initializers.zeros


@dataclass(frozen=True)
class Dense:
    in_features: int
    out_features: int
    kernel_init: Initializer
    bias_init: Initializer = ZEROS
    use_bias: bool = True


@dataclass(frozen=True)
class Conv:
    """A channels-last convolution with a bias that starts at zero. `padding` is one of lax's, or "CIRCULAR"."""

    in_features: int
    out_features: int
    kernel_size: tuple[int, ...]
    kernel_init: Initializer
    strides: tuple[int, ...] | int = 1
    padding: Padding = "SAME"
    kernel_dilation: tuple[int, ...] | int = 1
    feature_group_count: int = 1


@dataclass(frozen=True)
class LayerNorm:
    num_features: int
    epsilon: float


Sublayer = Dense | Conv | LayerNorm

# Applies the sublayer of the given name to an array. It is all that the maths knows of a framework.
RunSublayer = Callable[[str, jax.Array], jax.Array]
