"""Each operator's defining formula as plain float64 loops, on one example. It shares no code with the package."""

import itertools
import math

import numpy as np

from support.windows import per_axis, tap_grid, window_centres


def _corners(shape, position, boundary):
    """The pixels that a position reads, and their weights."""
    for upper in itertools.product((0, 1), repeat=len(shape)):
        pixel, weight = [], 1.0
        for size, p, up, rule in zip(shape, position, upper, per_axis(boundary, len(shape)), strict=True):
            index = math.floor(p) + up
            weight *= 1 - abs(p - index)
            pixel.append({"zeros": index, "edge": min(max(index, 0), size - 1), "wrap": index % size}[rule])
        if all(0 <= index < size for index, size in zip(pixel, shape, strict=True)):
            yield tuple(pixel), weight


def _read(plane, position, boundary):
    return sum(weight * plane[pixel] for pixel, weight in _corners(plane.shape, position, boundary))


def _connections(taps, offset, mask, kernel, feature_groups):
    """Each term of a convolution: output pixel and channels, input channel, position and weights."""
    width, features = kernel.shape[-2:]
    kernel, channels, outputs = kernel.reshape(-1, width, features), width * feature_groups, features // feature_groups
    offset = np.broadcast_to(offset, taps.shape[:-2] + offset.shape[-3:])
    mask = np.broadcast_to(1.0 if mask is None else mask, offset.shape[:-1])
    for q in np.ndindex(taps.shape[:-2]):
        for k, c in np.ndindex(len(kernel), channels):
            g = c // (channels // offset.shape[-3])
            o = slice(c // width * outputs, (c // width + 1) * outputs)
            yield q, o, c, taps[q][k] + offset[q][g, k], kernel[k, c % width, o] * mask[q][g, k]


def deform_conv(x, offset, kernel, bias=0.0, mask=None, feature_group_count=1, boundary="zeros", **window):
    taps = tap_grid(x.shape[:-1], kernel.shape[:-2], **window)
    y = np.zeros((*taps.shape[:-2], kernel.shape[-1]))
    for q, o, c, position, weights in _connections(taps, offset, mask, kernel, feature_group_count):
        y[q][o] += weights * _read(x[..., c], position, boundary)
    return y + bias


def deform_conv_transpose(
    x, offset, kernel, output_shape, bias=0.0, mask=None, feature_group_count=1, boundary="zeros", **window
):
    taps = tap_grid(output_shape, kernel.shape[:-2], **window)
    y = np.zeros((*output_shape, kernel.shape[-2] * feature_group_count))
    for q, o, c, position, weights in _connections(taps, offset, mask, kernel, feature_group_count):
        for pixel, share in _corners(output_shape, position, boundary):
            y[pixel][c] += share * weights @ x[q][o]
    return y + bias


def deform_sample(x, positions, weights=None, boundary="zeros"):
    queries, groups, points, _ = positions.shape
    y = np.zeros((queries, x.shape[-1]))
    for q, c, p in np.ndindex(*y.shape, points):
        g = c // (x.shape[-1] // groups)
        y[q, c] += (1 if weights is None else weights[q, g, p]) * _read(x[..., c], positions[q, g, p], boundary)
    return y


def deform_aggregate(x, offset, weights, kernel_size, boundary="zeros", **window):
    taps = tap_grid(x.shape[:-1], kernel_size, **window)
    y = np.zeros((*taps.shape[:-2], x.shape[-1]))
    for *q, c, k in np.ndindex(*y.shape, taps.shape[-2]):
        g = c // (x.shape[-1] // offset.shape[-3])
        y[*q, c] += weights[*q, g, k] * _read(x[..., c], taps[*q, k] + offset[*q, g, k], boundary)
    return y


def multi_scale_deform_attention(value, spatial_shapes, locations, weights):
    y, first = np.zeros((len(locations), *value.shape[1:])), 0
    for level, (height, width) in enumerate(spatial_shapes):
        for q, m, d, p in np.ndindex(*y.shape, weights.shape[-1]):
            plane = value[first : first + height * width, m, d].reshape(height, width)
            across, down = locations[q, m, level, p]
            y[q, m, d] += weights[q, m, level, p] * _read(plane, (down * height - 0.5, across * width - 0.5), "zeros")
        first += height * width
    return y.reshape(len(y), -1)


def round_away_from_zero(value):
    return np.sign(value) * np.floor(np.abs(value) + 0.5)


def _bin_samples(plane, start, size, bin_index, bins, steps, shift, margin):
    """The samples of one bin that lie within `margin` of the image."""
    samples = []
    for step in itertools.product(steps, steps):
        position = start + np.add(bin_index, step) * size / bins + shift * size
        if np.all(position >= -margin) and np.all(position <= np.subtract(plane.shape, 1) + margin):
            samples.append(_read(plane, position, "edge"))
    return samples


def deform_psroi_pool(
    x, boxes, output_size, group_size, offset=None, spatial_scale=1.0, samples_per_bin=4, offset_scale=0.1
):
    rows, columns = bins = per_axis(output_size, 2)
    features = x.shape[-1] // group_size**2
    offset = np.zeros((len(boxes), 1, 1, 1, 2)) if offset is None else offset
    _, part_rows, part_columns, classes, _ = offset.shape
    y = np.zeros((len(boxes), *bins, features))
    for r, i, j, d in np.ndindex(y.shape):
        x1, y1, x2, y2 = round_away_from_zero(boxes[r])
        start = np.array([y1, x1]) * spatial_scale - 0.5
        size = np.maximum(np.array([y2 + 1, x2 + 1]) * spatial_scale - 0.5 - start, 0.1)
        shift = offset_scale * offset[r, i * part_rows // rows, j * part_columns // columns, d // (features // classes)]
        plane = x[..., (d * group_size + i * group_size // rows) * group_size + j * group_size // columns]
        kept = _bin_samples(plane, start, size, (i, j), bins, np.arange(samples_per_bin) / samples_per_bin, shift, 0.5)
        y[r, i, j, d] = np.mean(kept) if kept else 0
    return y


def deform_roi_align(x, boxes, output_size, offset=None, spatial_scale=1.0, sampling_ratio=2, offset_scale=0.1):
    bins, steps = per_axis(output_size, 2), (np.arange(sampling_ratio) + 0.5) / sampling_ratio
    y = np.zeros((len(boxes), *bins, x.shape[-1]))
    for r, i, j, c in np.ndindex(y.shape):
        x1, y1, x2, y2 = boxes[r]
        start, size = np.array([y1, x1]) * spatial_scale - 0.5, np.array([y2 - y1, x2 - x1]) * spatial_scale
        shift = 0 if offset is None else offset_scale * offset[r, i, j]
        y[r, i, j, c] = sum(_bin_samples(x[..., c], start, size, (i, j), bins, steps, shift, 1)) / sampling_ratio**2
    return y


def equi_offsets(input_shape, kernel_size, strides=1):
    (height, width), (kh, kw) = input_shape, per_axis(kernel_size, 2)
    tops = tap_grid(input_shape, kernel_size, strides)[:, 0, 0, 0]
    offset = np.zeros((len(tops), kh, kw, 2))
    for row, i, j in np.ndindex(offset.shape[:-1]):
        v, a, b = tops[row] + (kh - 1) / 2, j - (kw - 1) / 2, i - (kh - 1) / 2
        f, t = (kw / 2) / np.tan(np.pi * kw / width), np.pi * (v - height / 2) / height
        latitude = np.arcsin(min(max((b * np.cos(t) + f * np.sin(t)) / np.sqrt(a * a + b * b + f * f), -1), 1))
        longitude = np.arctan2(a, f * np.cos(t) - b * np.sin(t))
        offset[row, i, j] = height / 2 + height / np.pi * latitude - (v + b), width / (2 * np.pi) * longitude - a
    return offset.reshape(len(tops), 1, 1, kh * kw, 2)


def equi_conv(x, kernel, strides=1, **others):
    offset = equi_offsets(x.shape[:2], kernel.shape[:2], strides)
    return deform_conv(x, offset, kernel, strides=strides, boundary=("edge", "wrap"), **others)


def depth_deform_conv(
    x,
    depth,
    offset,
    kernel,
    bias=0.0,
    mask=None,
    depth_offset=None,
    alpha=1.0,
    gated=False,
    feature_group_count=1,
    **window,
):
    taps = tap_grid(x.shape[:2], kernel.shape[:2], **window)
    plane, rule = depth[..., 0], "zeros" if gated else "edge"
    moved, faded = np.zeros(offset.shape), np.ones(offset.shape[:-1]) * (1 if mask is None else mask)
    for i, j, g, k in np.ndindex(faded.shape):
        centre, tap = window_centres(taps[i, j]), taps[i, j, k]
        rate = 0 if gated and not all(0 <= c < size for c, size in zip(centre, plane.shape, strict=True)) else alpha
        centre_depth = _read(plane, centre, rule)
        gate = 1 - math.exp(-rate * abs(_read(plane, tap, rule) - centre_depth)) if gated else 1
        moved[i, j, g, k] = (0 if depth_offset is None else depth_offset[i, j, k]) + gate * offset[i, j, g, k]
        faded[i, j, g, k] *= math.exp(-rate * abs(_read(plane, tap + moved[i, j, g, k], rule) - centre_depth))
    return deform_conv(x, moved, kernel, bias, faded, feature_group_count, **window)
