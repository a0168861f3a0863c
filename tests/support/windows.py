"""Where a convolution's taps lie, worked out without the package or JAX."""

import numpy as np


def per_axis(value, rank):
    return (value,) * rank if isinstance(value, int | str) else tuple(value)


def _pads(padding, size, span, stride):
    if padding in ("SAME", "SAME_LOWER"):
        total = max((-(-size // stride) - 1) * stride + span - size, 0)
        low = total // 2 if padding == "SAME" else total - total // 2
        return low, total - low
    return per_axis(0 if padding == "VALID" else padding, 2)


def tap_grid(input_shape, kernel_size, strides=1, padding="SAME", kernel_dilation=1):
    """The integer position of each tap of each output pixel, as (*out, K, n)."""
    n = len(input_shape)
    kernel_size, strides, padding, dilation = (per_axis(v, n) for v in (kernel_size, strides, padding, kernel_dilation))
    lows, outputs = [], []
    for size, taps, stride, pad, step in zip(input_shape, kernel_size, strides, padding, dilation, strict=True):
        span = (taps - 1) * step + 1
        low, high = _pads(pad, size, span, stride)
        lows.append(low)
        outputs.append(max((size + low + high - span) // stride + 1, 0))
    starts = np.moveaxis(np.indices(outputs), 0, -1) * strides - lows
    return starts[..., None, :] + np.indices(kernel_size).reshape(n, -1).T * dilation


def window_centres(taps):
    """(*out, n), rounding down in an even window."""
    return (taps[..., 0, :] + taps[..., -1, :]) // 2
