"""The DCNv3 and DCNv4 blocks. Their predictors keep the published channel order, so checkpoints load as they are."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_deform._core.arguments import Ints, flag, integer, per_axis
from jax_deform._core.arrays import check_divides
from jax_deform._layers.dcn_window import DCNWindow
from jax_deform._layers.definition import widen
from jax_deform._layers.sublayers import (
    LECUN_NORMAL,
    XAVIER_UNIFORM,
    ZEROS,
    Conv,
    Dense,
    LayerNorm,
    RunSublayer,
    Sublayer,
)


@dataclass(kw_only=True)
class DCNBlock(DCNWindow):
    features: int
    dw_kernel_size: Ints | None
    center_feature_scale: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.features = integer("features", self.features)
        check_divides("groups", self.groups, self.features, "the features")
        self.center_feature_scale = flag("center_feature_scale", self.center_feature_scale)
        if self.dw_kernel_size is not None:
            self.dw_kernel_size = per_axis("dw_kernel_size", self.dw_kernel_size, 2)

    def _depthwise(self, features: int) -> Conv:
        size = self.dw_kernel_size or self.kernel_size
        return Conv(features, features, size, LECUN_NORMAL, (1, 1), "SAME", (1, 1), feature_group_count=features)

    def _gate(self, in_features: int) -> dict[str, Sublayer]:
        return (
            {"center_feature_scale_proj": Dense(in_features, self.groups, ZEROS)} if self.center_feature_scale else {}
        )

    def _blend_center(self, run: RunSublayer, aggregate: jax.Array, value: jax.Array, source: jax.Array) -> jax.Array:
        if not self.center_feature_scale:
            return aggregate
        share = jax.nn.sigmoid(run("center_feature_scale_proj", source))
        share = jnp.repeat(share, self.features // self.groups, axis=-1)
        return (1 - share) * aggregate + share * value

    def apply(self, run: RunSublayer, x: jax.Array) -> jax.Array:
        raise NotImplementedError


@dataclass(kw_only=True)
class DCNv3(DCNBlock):
    def sublayers(self, in_features: int) -> dict[str, Sublayer]:
        points = self.groups * self.num_points
        return {
            "input_proj": Dense(in_features, self.features, XAVIER_UNIFORM),
            "dw_conv": self._depthwise(in_features),
            "dw_norm": LayerNorm(in_features, epsilon=1e-6),
            "offset": Dense(in_features, 2 * points, ZEROS),
            "mask": Dense(in_features, points, ZEROS),
            "output_proj": Dense(self.features, self.features, XAVIER_UNIFORM),
            **self._gate(in_features),
        }

    def apply(self, run: RunSublayer, x: jax.Array) -> jax.Array:
        value = run("input_proj", x)
        context = jax.nn.gelu(run("dw_norm", run("dw_conv", x)), approximate=False)
        offset = self.by_group(run("offset", context))
        weights = jax.nn.softmax(widen(self.by_group(run("mask", context))))
        return run("output_proj", self._blend_center(run, self.aggregate(value, offset, weights), value, context))


@dataclass(kw_only=True)
class DCNv4(DCNBlock):
    output_bias: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.output_bias = flag("output_bias", self.output_bias)

    def sublayers(self, in_features: int) -> dict[str, Sublayer]:
        depthwise: dict[str, Sublayer] = {"offset_mask_dw": self._depthwise(in_features)} if self.dw_kernel_size else {}
        return {
            "value_proj": Dense(in_features, self.features, XAVIER_UNIFORM),
            **depthwise,
            "offset_mask": Dense(in_features, self.packed_features, ZEROS),
            "output_proj": Dense(self.features, self.features, XAVIER_UNIFORM, use_bias=self.output_bias),
            **self._gate(self.features),
        }

    def apply(self, run: RunSublayer, x: jax.Array) -> jax.Array:
        value = run("value_proj", x)
        context = run("offset_mask_dw", x) if self.dw_kernel_size else x
        aggregate = self.aggregate(value, *self.unpack(run("offset_mask", context)))
        return run("output_proj", self._blend_center(run, aggregate, value, aggregate))
