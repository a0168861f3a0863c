"""The DCNv3 and DCNv4 blocks. Their predictors keep the published channel order, so checkpoints load as they are."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_deform._core.arguments import flag, integer, per_axis
from jax_deform._core.arrays import whole_examples
from jax_deform._layers.arrays import check_unprojected, widen
from jax_deform._layers.dcn_window import DCNWindow
from jax_deform._layers.definition import Definition
from jax_deform._layers.options import DCNOptions, DCNv4Options
from jax_deform._layers.sublayers import (
    LECUN_NORMAL,
    XAVIER_UNIFORM,
    ZEROS,
    Conv,
    Dense,
    LayerNorm,
    RunSublayer,
    Sublayer,
    with_whole_features,
)


class DCNBlock(Definition, DCNWindow):
    project = True
    projections = ("input_proj", "value_proj", "output_proj")

    def __init__(self, options: DCNOptions, precision: lax.PrecisionLike) -> None:
        Definition.__init__(self, options, precision)
        DCNWindow.__init__(self, options.kernel_size, options.groups, options.offset_scale, options.remove_center)
        self.features = integer("features", options.features)
        self.center_feature_scale = flag("center_feature_scale", options.center_feature_scale)
        self.kernel_dilation = per_axis("kernel_dilation", options.kernel_dilation, 2)
        size = options.dw_kernel_size
        self.dw_kernel_size = None if size is None else per_axis("dw_kernel_size", size, 2)
        self.check_width(self.features, "the features")

    def _depthwise(self, features: int) -> Conv:
        size = self.dw_kernel_size or self.kernel_size
        return Conv(features, features, size, LECUN_NORMAL, (1, 1), "SAME", (1, 1), feature_group_count=features)

    def _gate(self, in_features: int) -> dict[str, Sublayer]:
        """The sublayer, if any, that predicts how much of the window's centre is blended into each group's sum."""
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
        mixed = self._mix(with_whole_features(run), whole_examples(x, x.ndim - 3))
        return run("output_proj", mixed) if self.project else mixed

    def offsets(self, run: RunSublayer, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        offset, weights, _ = self._predict(with_whole_features(run), whole_examples(x, x.ndim - 3))
        return self.as_taps(offset, weights, self.kernel_dilation)

    def _predict(self, run: RunSublayer, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The offsets and the weights in the published order, and the features that they were predicted from."""
        raise NotImplementedError

    def _aggregate(self, value: jax.Array, offset: jax.Array, weights: jax.Array) -> jax.Array:
        return self.aggregate(value, offset, weights, kernel_dilation=self.kernel_dilation, **self.operator_keywords)

    def _mix(self, run: RunSublayer, x: jax.Array) -> jax.Array:
        """Everything but the last projection."""
        raise NotImplementedError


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

    def _predict(self, run: RunSublayer, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        context = run("dw_conv", x)
        with jax.numpy_dtype_promotion("standard"):  # Flax's norm mixes float32 with half precision.
            context = run("dw_norm", context)
        context = jax.nn.gelu(context, approximate=False)
        offset = self.by_group(run("offset", context))
        return offset, jax.nn.softmax(widen(self.by_group(run("mask", context)))), context

    def _mix(self, run: RunSublayer, x: jax.Array) -> jax.Array:
        value = run("input_proj", x)
        offset, weights, context = self._predict(run, x)
        return self._blend_center(run, self._aggregate(value, offset, weights), value, context)


class DCNv4(DCNBlock):
    def __init__(self, options: DCNv4Options, precision: lax.PrecisionLike) -> None:
        super().__init__(options, precision)
        self.output_bias = flag("output_bias", options.output_bias)
        self.project = flag("project", options.project)

    def sublayers(self, in_features: int) -> dict[str, Sublayer]:
        depthwise: dict[str, Sublayer] = {"offset_mask_dw": self._depthwise(in_features)} if self.dw_kernel_size else {}
        layers: dict[str, Sublayer] = {
            "value_proj": Dense(in_features, self.features, XAVIER_UNIFORM),
            **depthwise,
            "offset_mask": Dense(in_features, self.packed_features, ZEROS),
            "output_proj": Dense(self.features, self.features, XAVIER_UNIFORM, use_bias=self.output_bias),
            **self._gate(self.features),
        }
        if not self.project:
            check_unprojected("x", in_features, self.features)
            del layers["value_proj"], layers["output_proj"]
        return layers

    def _predict(self, run: RunSublayer, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        context = run("offset_mask_dw", x) if self.dw_kernel_size else x
        return (*self.unpack(run("offset_mask", context)), context)

    def _mix(self, run: RunSublayer, x: jax.Array) -> jax.Array:
        value = run("value_proj", x) if self.project else x
        offset, weights, _ = self._predict(run, x)
        if not self.project:  # `value_proj` would have cast the values to the layer's dtype, as `weights` are.
            value = value.astype(weights.dtype)
        aggregate = self._aggregate(value, offset, weights)
        return self._blend_center(run, aggregate, value, aggregate)
