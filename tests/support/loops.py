"""Each operator's defining formula as plain float64 loops, on one example. It shares no code with the package."""

import itertools
import math

import numpy as np

from support.windows import per_axis, tap_grid, window_centres

KEYS = {"cubic": -0.75, "catmull_rom": -0.5}  # The parameter of Keys' kernel.


def _padded_index(index, size, rule):
    """Which pixel `numpy.pad` puts at an index. With "zeros", one outside is left outside."""
    if rule == "zeros" or 0 <= index < size:
        return index
    return np.pad(np.arange(size), abs(index), rule)[index + abs(index)]


def _keys(distance, a):
    if distance <= 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance**3 - 5 * distance**2 + 8 * distance - 4)


def _corners(shape, position, boundary, method="linear"):
    """The pixels that a position reads, and their weights."""
    for steps in itertools.product((-1, 0, 1, 2) if method in KEYS else (0, 1), repeat=len(shape)):
        pixel, weight = [], 1.0
        for size, p, step, rule in zip(shape, position, steps, per_axis(boundary, len(shape)), strict=True):
            index = math.floor(p) + step
            weight *= _keys(abs(p - index), KEYS[method]) if method in KEYS else 1 - abs(p - index)
            pixel.append(_padded_index(index, size, rule))
        if all(0 <= index < size for index, size in zip(pixel, shape, strict=True)):
            yield tuple(pixel), weight


def _read(plane, position, boundary, method="linear"):
    position = [round(float(p)) for p in position] if method == "nearest" else position
    return sum(weight * plane[pixel] for pixel, weight in _corners(plane.shape, position, boundary, method))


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


def resample(x, positions, method="linear", boundary="zeros"):
    y = np.zeros((*positions.shape[:-1], x.shape[-1]))
    for *q, c in np.ndindex(y.shape):
        y[*q, c] = _read(x[..., c], positions[*q], boundary, method)
    return y


def warp(x, flow, **options):
    return resample(x, np.moveaxis(np.indices(x.shape[:-1]), 0, -1) + flow, **options)


def splat(x, flow, method="linear", boundary="zeros"):
    y, targets = np.zeros(x.shape), np.moveaxis(np.indices(x.shape[:-1]), 0, -1) + flow
    for q in np.ndindex(x.shape[:-1]):
        target = np.rint(targets[q]) if method == "nearest" else targets[q]
        for pixel, share in _corners(x.shape[:-1], target, boundary, method):
            y[pixel] += share * x[q]
    return y


def deform_correlate(x, positions, query, boundary="zeros"):
    y = np.zeros(positions.shape[:-1])
    for q, c, p in np.ndindex(*query.shape, y.shape[-1]):
        g = c // (x.shape[-1] // y.shape[1])
        y[q, g, p] += query[q, c] * _read(x[..., c], positions[q, g, p], boundary)
    return y


def multi_scale_deform_attention(value, spatial_shapes, locations, weights, points_per_level=None, method="linear"):
    y, starts = np.zeros((len(locations), *value.shape[1:])), np.cumsum([0, *map(math.prod, spatial_shapes)])
    levels = np.repeat(range(len(spatial_shapes)), points_per_level or weights.shape[-1])
    locations, weights = locations.reshape(*y.shape[:2], len(levels), -1), weights.reshape(*y.shape[:2], -1)
    for q, m, d, p in np.ndindex(*y.shape, len(levels)):
        shape = spatial_shapes[levels[p]]
        plane, scaled = (
            value[starts[levels[p]] : starts[levels[p] + 1], m, d].reshape(shape),
            locations[q, m, p, ::-1] * shape,
        )
        if method == "discrete":
            sample = plane[*(min(max(int(at + 0.5), 0), size - 1) for at, size in zip(scaled, shape, strict=True))]
        else:
            sample = _read(plane, scaled - 0.5, "zeros")
        y[q, m, d] += weights[q, m, p] * sample
    return y.reshape(len(y), -1)


def round_away_from_zero(value):
    return np.sign(value) * np.floor(np.abs(value) + 0.5)


def _bin_samples(plane, start, size, bin_index, bins, steps, shift, margin):
    """The samples of one bin that lie within `margin` of the image."""
    samples = []
    for step in itertools.product(*steps):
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
        kept = _bin_samples(
            plane, start, size, (i, j), bins, [np.arange(samples_per_bin) / samples_per_bin] * 2, shift, 0.5
        )
        y[r, i, j, d] = np.mean(kept) if kept else 0
    return y


def aligned_box(box, bins, spatial_scale, sampling_ratio, aligned):
    """Its start and size, and along each axis its samples' places in a bin."""
    x1, y1, x2, y2 = box
    start, size = np.array([y1, x1]) * spatial_scale, np.array([y2 - y1, x2 - x1]) * spatial_scale
    start, size = (start - 0.5, size) if aligned else (start, size.clip(1))
    counts = [sampling_ratio] * 2 if sampling_ratio > 0 else np.ceil(size / bins)
    return start, size, [(np.arange(count) + 0.5) / count for count in counts]


def deform_roi_align(
    x, boxes, output_size, offset=None, spatial_scale=1.0, sampling_ratio=2, aligned=True, offset_scale=0.1
):
    bins = per_axis(output_size, 2)
    y = np.zeros((len(boxes), *bins, x.shape[-1]))
    for r, i, j, c in np.ndindex(y.shape):
        start, size, steps = aligned_box(boxes[r], bins, spatial_scale, sampling_ratio, aligned)
        shift = 0 if offset is None else offset_scale * offset[r, i, j]
        samples = _bin_samples(x[..., c], start, size, (i, j), bins, steps, shift, 1)
        y[r, i, j, c] = sum(samples) / max(len(steps[0]) * len(steps[1]), 1)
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
