"""Descriptions of the plain sublayers, which each framework builds from its own modules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
from jax.nn import initializers

from jax_deform._core.arguments import Ints
from jax_deform._core.arrays import whole_examples
from jax_deform._core.geometry import Pads

Initializer = Callable[..., jax.Array]
Padding = str | Pads

# Flax's paddings that repeat or mirror the image. Each value is both our `boundary` and a mode of `jnp.pad`.
PADDING_BOUNDARIES: dict[Padding, str] = {"CIRCULAR": "wrap", "REFLECT": "reflect"}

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

    @property
    def kernel_shape(self) -> Ints:
        return (self.in_features, self.out_features)


@dataclass(frozen=True)
class Conv:
    """A channels-last convolution with a bias that starts at zero. `padding` is lax's, or in `PADDING_BOUNDARIES`."""

    in_features: int
    out_features: int
    kernel_size: Ints
    kernel_init: Initializer
    strides: Ints
    padding: Padding
    kernel_dilation: Ints
    feature_group_count: int = 1

    use_bias: ClassVar[bool] = True

    @property
    def kernel_shape(self) -> Ints:
        return (*self.kernel_size, self.in_features // self.feature_group_count, self.out_features)


@dataclass(frozen=True)
class LayerNorm:
    num_features: int
    epsilon: float


Sublayer = Dense | Conv | LayerNorm

# Applies the sublayer of the given name to an array. A layer's maths reaches its framework only through this function.
RunSublayer = Callable[[str, jax.Array], jax.Array]


def with_whole_features(run: RunSublayer) -> RunSublayer:
    """`run`, with the channels of each sublayer's input and result gathered if an explicit mesh divides them."""

    def whole(array: jax.Array) -> jax.Array:
        return whole_examples(array, array.ndim - 1)

    return lambda name, x: whole(run(name, whole(x)))
