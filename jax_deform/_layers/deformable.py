"""The convolution layers that predict their offsets, and the depth-aware one among them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_deform._core.arguments import flag, integer, real_number
from jax_deform._core.arrays import check_divides, whole_examples
from jax_deform._core.geometry import boundaries
from jax_deform._layers.convolution import Convolution
from jax_deform._layers.definition import as_float, as_image, widen
from jax_deform._layers.sublayers import ZEROS, Conv, Padding, RunSublayer, Sublayer
from jax_deform._ops.conv import deform_conv
from jax_deform._ops.depth import depth_deform_conv

Activation = Callable[[jax.Array], jax.Array]
OffsetAndMask = tuple[jax.Array, jax.Array | None]


def twice_sigmoid(logits: jax.Array) -> jax.Array:
    """The default mask activation. It is 1 at 0, so a fresh layer leaves every tap's weight as it is."""
    return 2 * jax.nn.sigmoid(logits)


@dataclass(kw_only=True)
class DeformConv(Convolution):
    padding_names: ClassVar[tuple[str, ...]] = ("SAME", "SAME_LOWER", "VALID", "CIRCULAR", "CAUSAL")

    offset_groups: int
    modulated: bool
    max_offset: float | None
    mask_activation: Activation
    predict_offsets: bool
    boundary: str | tuple[str, ...] = "zeros"
    causal_axes: tuple[int, ...] = ()  # Haiku's padding functions make single axes causal, at any rank.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.offset_groups = integer("offset_groups", self.offset_groups)
        self.modulated = flag("modulated", self.modulated)
        self.predict_offsets = flag("predict_offsets", self.predict_offsets)
        if self.max_offset is not None:
            self.max_offset = real_number("max_offset", self.max_offset)
            if isinstance(self.max_offset, float) and self.max_offset <= 0:  # It may be traced.
                raise ValueError(f"max_offset must be positive or None, got {self.max_offset}")
        if not callable(self.mask_activation):
            raise TypeError(f"mask_activation must be a function such as jax.nn.sigmoid, got {self.mask_activation!r}")
        if self.padding == "CAUSAL":
            if self.rank != 1:
                raise ValueError(f"padding 'CAUSAL' is for 1-D layers, got it on a {self.rank}-D layer")
            self.causal_axes = (0,)
        names = boundaries(self.boundary, self.rank)
        self.boundary = names[0] if len(set(names)) == 1 else names
        if self.padding == "CIRCULAR" and self.boundary not in ("zeros", "wrap"):
            raise ValueError(
                f"boundary must be left out with 'CIRCULAR' padding, which wraps every axis, got {self.boundary!r}"
            )
        if any(names[axis] == "wrap" for axis in self.causal_axes):
            raise ValueError("boundary must be 'zeros' or 'edge' on a causal axis, got 'wrap', which reads the future")

    @property
    def _lax_padding(self) -> Padding:
        if self.padding == "CIRCULAR":
            return circular_padding(self.extents)
        if self.padding == "CAUSAL":
            return ((self.extents[0] - 1, 0),)
        return self.padding

    @property
    def _num_offsets(self) -> int:
        return self.offset_groups * math.prod(self.kernel_size) * self.rank

    @property
    def predictor_features(self) -> int:
        """(G, K, n) offsets, then (G, K) mask logits."""
        return self._num_offsets + (self._num_offsets // self.rank if self.modulated else 0)

    def kernel_shape(self, in_features: int) -> tuple[int, ...]:
        check_divides("offset_groups", self.offset_groups, in_features, "the input features")
        return super().kernel_shape(in_features)

    def sublayers(self, in_features: int) -> dict[str, Sublayer]:
        return {"predictor": self._predictor(in_features)} if self.predict_offsets else {}

    def _predictor(self, in_features: int) -> Conv:
        padding = self.padding if self.padding == "CIRCULAR" else self._lax_padding
        return Conv(
            in_features, self.predictor_features, self.kernel_size, ZEROS, self.strides, padding, self.kernel_dilation
        )

    def offsets(self, run: RunSublayer, x: jax.Array, guide: Any, offset: Any, mask: Any) -> OffsetAndMask:
        """What the operator gets: the caller's `offset` and `mask`, or else those predicted from `guide` or `x`."""
        if offset is None:
            if mask is not None:
                raise ValueError("mask was given without offset; pass both, offset alone or neither")
            if not self.predict_offsets:
                raise ValueError("offset is missing; a layer built with predict_offsets=False needs the caller's")
            offset, mask = self._predict(run, x if guide is None else self._checked_guide(guide, x))
        elif guide is not None:
            raise ValueError("guide and offset were both given; pass one, as guide only serves to predict offsets")
        else:
            offset, mask = as_float("offset", offset), None if mask is None else as_float("mask", mask)
        return self._clamp_to_past(offset) if self.causal_axes else offset, mask

    def _checked_guide(self, guide: Any, x: jax.Array) -> jax.Array:
        guide = as_image("guide", guide, self.rank)
        space = slice(-self.rank - 1, -1)
        batches = zip(guide.shape[: space.start], x.shape, strict=False)
        broadcasts = all(1 in sizes or sizes[0] == sizes[1] for sizes in batches)
        if guide.ndim != x.ndim or guide.shape[space] != x.shape[space] or not broadcasts:
            raise ValueError(f"guide must have the batch and spatial axes of x, {x.shape[:-1]}, got {guide.shape[:-1]}")
        return guide

    def _predict(self, run: RunSublayer, features: jax.Array) -> OffsetAndMask:
        features = whole_examples(features, features.ndim - self.rank - 1)
        offset, logits = jnp.split(widen(run("predictor", features)), [self._num_offsets], axis=-1)
        taps = (*offset.shape[:-1], self.offset_groups, math.prod(self.kernel_size))
        offset = offset.reshape(*taps, self.rank)
        if self.max_offset is not None:
            bound = jnp.asarray(self.max_offset, offset.dtype)
            offset = bound * jnp.tanh(offset / bound)
        return offset, self.mask_activation(logits.reshape(taps)) if self.modulated else None

    def _clamp_to_past(self, offset: jax.Array) -> jax.Array:
        taps = np.indices(self.kernel_size).reshape(self.rank, -1).T
        if offset.shape[-2:] != taps.shape:
            raise ValueError(f"offset must have shape (*batch, *out, G, {len(taps)}, {self.rank}), got {offset.shape}")
        room = (taps[-1] - taps) * self.kernel_dilation
        offset = widen(offset)
        limit = np.where(np.isin(range(self.rank), self.causal_axes), room, np.inf)
        limit = np.array(limit, offset.dtype, ndmin=offset.ndim)
        # No gradient at the limit itself, where the slope is towards the next, future sample.
        return jnp.where(offset < limit, offset, jax.lax.stop_gradient(jnp.minimum(offset, limit)))

    def _convolve(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, **keywords: Any) -> jax.Array:
        keywords |= {"padding": self._lax_padding, "kernel_dilation": self.kernel_dilation}
        boundary = "wrap" if self.padding == "CIRCULAR" else self.boundary
        return deform_conv(x, kernel=kernel, bias=bias, boundary=boundary, **keywords)


@dataclass(kw_only=True)
class DepthDeformConv(DeformConv):
    padding_names = ("SAME", "SAME_LOWER", "VALID")

    alpha: float
    gated: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.alpha = real_number("alpha", self.alpha)
        self.gated = flag("gated", self.gated)

    def _convolve(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, **keywords: Any) -> jax.Array:
        keywords |= {"padding": self.padding, "kernel_dilation": self.kernel_dilation}
        return depth_deform_conv(x, kernel=kernel, bias=bias, alpha=self.alpha, gated=self.gated, **keywords)


def circular_padding(extents: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """What "CIRCULAR" pads for a dilated kernel of the given sizes."""
    return tuple(((extent - 1) // 2, extent // 2) for extent in extents)
