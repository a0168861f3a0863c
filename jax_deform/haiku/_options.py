"""Translates the arguments of Haiku's convolutions, whose names and shorthands differ from Flax's."""

from typing import Any

import haiku as hk

from jax_deform._core.arguments import Ints, integer, is_sequence, per_axis
from jax_deform._layers.convolution import dilated


def convolution_options(arguments: dict[str, Any], rank: int) -> dict[str, Any]:
    """A constructor's `arguments`, plus the same under the names that a definition knows."""
    kernel_size = _per_axis("kernel_shape", arguments["kernel_shape"], rank)
    dilation = _per_axis("rate", arguments.get("rate", 1), rank)
    padding, causal_axes = _padding(arguments["padding"], dilated(kernel_size, dilation))
    output_shape = arguments.get("output_shape")
    return arguments | {
        "rank": rank,
        "out_features": integer("output_channels", arguments["output_channels"]),
        "kernel_size": kernel_size,
        "strides": _per_axis("stride", arguments["stride"], rank),
        "kernel_dilation": dilation,
        "padding": padding,
        "causal_axes": causal_axes,
        "output_shape": None if output_shape is None else _per_axis("output_shape", output_shape, rank),
        "outputs_first": True,
    }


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


def _per_axis(name: str, value: Any, rank: int) -> Ints:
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
