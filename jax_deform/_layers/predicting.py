"""Where a convolution layer's offsets and mask come from: its predictor, or the caller."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_deform._core.arguments import flag, integer, real_number
from jax_deform._core.arrays import (
    Batch,
    channel_advice,
    check_divides,
    promoted,
    real_array,
    spatial_axes,
    whole_examples,
)
from jax_deform._core.call import Accuracy
from jax_deform._core.geometry import Pads
from jax_deform._layers.arrays import as_float, as_image, widen
from jax_deform._layers.convolution import ConvArguments, Convolution, tap_steps
from jax_deform._layers.options import PredictorOptions
from jax_deform._layers.sublayers import (
    PADDING_BOUNDARIES,
    ZEROS,
    Conv,
    Padding,
    RunSublayer,
    Sublayer,
    with_whole_features,
)

OffsetAndMask = tuple[jax.Array, jax.Array | None]


class PredictingConvolution(Convolution):
    def __init__(self, options: PredictorOptions, conv: ConvArguments) -> None:
        super().__init__(options, conv)
        self.offset_groups = integer("offset_groups", options.offset_groups)
        self.modulated = flag("modulated", options.modulated)
        self.predict_offsets = flag("predict_offsets", options.predict_offsets)
        self.max_offset = None if options.max_offset is None else real_number("max_offset", options.max_offset)
        if isinstance(self.max_offset, float) and self.max_offset <= 0:  # A traced bound is no float.
            raise ValueError(f"max_offset must be positive or None, got {self.max_offset}")
        self.offset_activation = options.offset_activation
        if self.offset_activation is not None and not callable(self.offset_activation):
            raise TypeError(f"offset_activation must be a function or None, got {self.offset_activation!r}")
        if self.offset_activation is not None and self.max_offset is not None:
            raise ValueError("max_offset and offset_activation were both given; pass one")
        self.mask_activation = options.mask_activation
        if not callable(self.mask_activation):
            raise TypeError(f"mask_activation must be a function such as jax.nn.sigmoid, got {self.mask_activation!r}")
        if self.padding == "CAUSAL" and self.rank != 1:
            raise ValueError(f"padding 'CAUSAL' is for 1-D layers, got it on a {self.rank}-D layer")
        self.causal_axes = (0,) if self.padding == "CAUSAL" else conv.causal_axes

    @property
    def _lax_padding(self) -> Padding:
        if self.padding in PADDING_BOUNDARIES:
            return centred_padding(self.extents)
        if self.padding == "CAUSAL":
            return ((self.extents[0] - 1, 0),)
        return self.padding

    @property
    def sublayer_accuracy(self) -> Accuracy:
        """Offsets need few digits, but a causal layer must not depend on the future even in its last bit."""
        return "exact_positions" if self.causal_axes else "offsets"

    @property
    def predictor_features(self) -> int:
        """(G, K, n) offsets, then (G, K) mask logits."""
        return self.offset_groups * self.taps * (self.rank + self.modulated)

    def check_width(self, in_features: int) -> None:
        self._check_offset_groups(in_features)
        super().check_width(in_features)

    def _check_offset_groups(self, in_features: int) -> None:
        check_divides("offset_groups", self.offset_groups, in_features, "the input features")

    def sublayers(self, in_features: int) -> dict[str, Sublayer]:
        return {"predictor": self._predictor(in_features)} if self.predict_offsets else {}

    def _predictor(self, in_features: int) -> Conv:
        padding = self.padding if self.padding in PADDING_BOUNDARIES else self._lax_padding
        return Conv(
            in_features, self.predictor_features, self.kernel_size, ZEROS, self.strides, padding, self.kernel_dilation
        )

    def offsets(
        self,
        run: RunSublayer,
        x: jax.Array,
        guide: ArrayLike | None,
        offset: ArrayLike | None,
        mask: ArrayLike | None,
        flow: ArrayLike | None = None,
    ) -> OffsetAndMask:
        """What the operator gets: the caller's `offset` and `mask`, or else those predicted from `guide` or `x`."""
        self.check_width(x.shape[-1])
        if offset is None:
            if mask is not None:
                raise ValueError("mask was given without offset; pass both, offset alone or neither")
            if not self.predict_offsets:
                raise ValueError("offset is missing; a layer built with predict_offsets=False needs the caller's")
            offset, mask = self._predict(run, x if guide is None else self._checked_guide(guide, x))
            if flow is not None:
                offset = self._along_flow(offset, flow)
        elif flow is not None:
            raise ValueError(
                "flow and offset were both given; flow moves predicted offsets, so add it to offset yourself"
            )
        elif guide is not None:
            raise ValueError("guide and offset were both given; pass one, as guide only serves to predict offsets")
        else:
            offset, mask = as_float("offset", offset), None if mask is None else as_float("mask", mask)
        return self._clamp_to_past(offset) if self.causal_axes else offset, mask

    def _checked_guide(self, guide: ArrayLike, x: jax.Array) -> jax.Array:
        guide = as_image("guide", guide, self.rank)
        space = slice(-self.rank - 1, -1)
        batches = zip(guide.shape[: space.start], x.shape, strict=False)
        broadcasts = all(1 in sizes or sizes[0] == sizes[1] for sizes in batches)
        if guide.ndim != x.ndim or guide.shape[space] != x.shape[space] or not broadcasts:
            raise ValueError(
                f"guide must have the batch and spatial axes of x, {x.shape[:-1]}, got {guide.shape[:-1]}"
                + (channel_advice("guide") if guide.shape == x.shape[:-1] else "")
            )
        return guide

    def _along_flow(self, offset: jax.Array, flow: ArrayLike) -> jax.Array:
        """Adds a flow to every tap's offset. The flow may have an axis of groups."""
        flow, outputs = real_array("flow", flow), spatial_axes(self.rank, "o")
        batch = Batch("the predicted offset", offset, [*outputs, "G", "K", "n"], allow_empty=True)
        axes: dict[str, int | None] = dict(zip(outputs, batch.example_shape, strict=False))
        has_groups = flow.ndim == offset.ndim - 1
        if has_groups:
            axes["G"] = self.offset_groups
        try:
            flow = batch.operand("flow", flow, axes | {"n": self.rank}, shared=len(axes))
        except ValueError:
            for_all, for_each = (offset.shape[:end] + offset.shape[-1:] for end in (-3, -2))
            raise ValueError(
                f"flow must have shape (*batch, *out, n) = {for_all}, or (*batch, *out, G, n) = {for_each} with one for"
                f" each group, got {flow.shape}. It lies on the output's grid, and has its channels last"
            ) from None
        offset, flow = promoted(offset, jnp.expand_dims(flow, -2 if has_groups else (-3, -2)))
        return offset + flow

    def _predict(self, run: RunSublayer, features: jax.Array) -> OffsetAndMask:
        channels = with_whole_features(run)("predictor", whole_examples(features, features.ndim - self.rank - 1))
        offset, logits = jnp.split(widen(channels), [self.offset_groups * self.taps * self.rank], axis=-1)
        taps = (*offset.shape[:-1], self.offset_groups, self.taps)
        offset = offset.reshape(*taps, self.rank)
        if self.max_offset is not None:
            bound = jnp.asarray(self.max_offset, offset.dtype)
            offset = bound * jnp.tanh(offset / bound)
        if self.offset_activation is not None:
            shape, offset = offset.shape, as_float("the result of offset_activation", self.offset_activation(offset))
            if offset.shape != shape:
                raise ValueError(f"offset_activation must keep the offsets' shape, {shape}, got {offset.shape}")
        return offset, self.mask_activation(logits.reshape(taps)) if self.modulated else None

    def _clamp_to_past(self, offset: jax.Array) -> jax.Array:
        """On a causal axis a tap may move forward as far as its window's last tap, which is the present."""
        if offset.shape[-2:] != (self.taps, self.rank):
            raise ValueError(f"offset must have shape (*batch, *out, G, {self.taps}, {self.rank}), got {offset.shape}")
        offset = widen(offset)
        room = tap_steps(self.kernel_size, self.kernel_dilation)[::-1].astype(offset.dtype)
        is_causal = jnp.array([[axis in self.causal_axes for axis in range(self.rank)]])
        limit = jnp.expand_dims(jnp.where(is_causal, room, jnp.inf), range(offset.ndim - 2))
        # An offset at its limit gets no gradient, because the slope there would read the next, future sample.
        return jnp.where(offset < limit, offset, jax.lax.stop_gradient(jnp.minimum(offset, limit)))


def centred_padding(extents: tuple[int, ...]) -> Pads:
    """What "CIRCULAR" and "REFLECT" pad for a dilated kernel of the given sizes."""
    return tuple(((extent - 1) // 2, extent // 2) for extent in extents)
