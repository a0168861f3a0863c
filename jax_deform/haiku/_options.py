"""Translates the arguments of Haiku's convolutions, whose names and shorthands differ from Flax's."""

from collections.abc import Sequence
from typing import Any

import haiku as hk
from jax import lax

from jax_deform._core.arguments import IntOrInts, Ints, integer, is_sequence, per_axis
from jax_deform._core.geometry import Padding, dilated
from jax_deform._layers.convolution import ConvArguments

HaikuPadding = Padding | hk.pad.PadFn | Sequence[hk.pad.PadFn]


def conv_arguments(
    rank: int,
    output_channels: int,
    kernel_shape: IntOrInts,
    stride: IntOrInts,
    padding: HaikuPadding,
    with_bias: bool,
    precision: lax.PrecisionLike,
    rate: IntOrInts = 1,
    feature_group_count: int = 1,
) -> ConvArguments:
    kernel_size, dilation = sizes("kernel_shape", kernel_shape, rank), sizes("rate", rate, rank)
    pads, causal_axes = _padding(padding, dilated(kernel_size, dilation))
    return ConvArguments(
        rank=rank,
        out_features=integer("output_channels", output_channels),
        kernel_size=kernel_size,
        strides=sizes("stride", stride, rank),
        padding=pads,
        kernel_dilation=dilation,
        use_bias=with_bias,
        precision=precision,
        feature_group_count=feature_group_count,
        causal_axes=causal_axes,
    )


def channels_first(data_format: Any) -> bool:
    spelling = str(data_format)
    spelling = spelling.lower() if spelling.lower().startswith("channels") else spelling.upper()
    try:
        return hk.get_channel_index(spelling) == 1
    except ValueError:
        raise ValueError(f"data_format must be like 'NHWC', 'NCHW' or 'channels_last', got {data_format!r}") from None


def _repeated(value: Any, rank: int) -> Any:
    """To Haiku, a sequence of one item means that item on every axis."""
    return [value[0]] * rank if is_sequence(value) and len(value) == 1 else value


def sizes(name: str, value: IntOrInts, rank: int) -> Ints:
    return per_axis(name, _repeated(value, rank), rank)


def _padding(padding: Any, extents: Ints) -> tuple[Any, Ints]:
    """The padding in the operators' terms, and the axes that `hk.pad.causal` pads."""
    rank = len(extents)
    if is_sequence(padding) and len(padding) == 2 and not any(is_sequence(p) or callable(p) for p in padding):
        return [padding] * rank, ()  # To Haiku two ints are (low, high) on every axis, not one int for each.
    padding = [padding] * rank if callable(padding) else _repeated(padding, rank)
    if not is_sequence(padding) or len(padding) != rank:
        return padding, ()
    causal_axes = tuple(axis for axis, pad in enumerate(padding) if pad is hk.pad.causal)
    return [pad(extent) if callable(pad) else pad for pad, extent in zip(padding, extents, strict=True)], causal_axes
