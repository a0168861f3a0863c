"""A faster float64 oracle with derivatives worked out by hand, itself checked against `loops` and finite differences.

Each function takes one example and returns the result and its pullback, which gives gradients by argument name.
A gradient may come unsummed, in a shape that its argument broadcasts to. It is NaN wherever a non-finite coordinate
leaves it unspecified.
"""

import itertools
import math

import numpy as np

from support import loops
from support.windows import per_axis, tap_grid, window_centres


def _b_spline(degree, distance):
    """The centred B-spline and its slope, as sums of truncated powers."""
    gaps = [np.maximum((degree + 1) / 2 - np.abs(distance) - k, 0) for k in range(degree + 1)]
    terms = [(-1) ** k * math.comb(degree + 1, k) * gap ** (degree - 1) for k, gap in enumerate(gaps)]
    value = sum(term * gap for term, gap in zip(terms, gaps, strict=True)) / math.factorial(degree)
    return value, -np.sign(distance) * sum(terms) / math.factorial(degree - 1)


def _neighbours(t, method):
    """The step to each, its weight at fraction t, and that weight's slope."""
    if method.startswith("bspline"):
        degree = int(method[-1])
        return [(step, *_b_spline(degree, t - step)) for step in range(-(degree // 2), degree // 2 + 2)]
    if method not in loops.KEYS:
        return [(0, 1 - t, -1.0), (1, t, 1.0)]
    a, u = loops.KEYS[method], 1 - t
    return [
        (-1, a * t * u * u, a * u * (u - 2 * t)),
        (0, u * (1 + t - (a + 2) * t * t), t * (3 * (a + 2) * t - 2 * (a + 3))),
        (1, t * (1 + u - (a + 2) * u * u), u * (2 * (a + 3) - 3 * (a + 2) * u)),
        (2, a * u * t * t, a * t * (2 * u - t)),
    ]


def _period(size, rule):
    """The pixels in one period of a boundary that repeats."""
    forth = np.arange(size)
    return {"wrap": forth, "reflect": np.r_[forth, forth[-2:0:-1]], "symmetric": np.r_[forth, forth[::-1]]}.get(rule)


def _interpolate(x, base, offset, boundary, method="linear"):
    """x (*in, G·D) at base + offset, (..., G, P, n) -> (..., G, P, D). Its pullback serves x and offset."""
    shape, groups = x.shape[:-1], offset.shape[-3]
    base, offset = np.broadcast_arrays(base, offset)
    rows = x.reshape(-1, x.shape[-1] // groups)
    finite = np.isfinite(offset).all(-1)
    offset = np.where(finite[..., None], offset, 0)
    axes = []
    for axis, (size, rule) in enumerate(zip(shape, per_axis(boundary, len(shape)), strict=True)):
        whole, period = np.floor(offset[..., axis]), _period(size, rule)
        fraction = offset[..., axis] - whole
        whole = whole.clip(-1e15, 1e15) if period is None else np.fmod(whole, len(period))
        stride, sides = math.prod(shape[axis + 1 :]) * groups, []
        for step, weight, slope in _neighbours(fraction, method):
            index = base[..., axis] + whole.astype(np.int64) + step
            near = index.clip(0, size - 1) if period is None else period[index % len(period)]
            present = finite & (near == index) if rule == "zeros" else finite
            sides.append((near * stride, weight * present, slope * present))
        axes.append(sides)
    corners = []
    for sides in itertools.product(*axes):
        indices, weights, slopes = zip(*sides, strict=True)
        corners.append((sum(indices) + np.arange(groups)[:, None], weights, slopes))
    lost = np.where(finite, 0, np.nan)[..., None]

    def pullback(cotangent):
        dx, doffset = np.zeros(x.size), np.zeros(offset.shape) + lost
        for row, weights, slopes in corners:
            elements = row[..., None] * rows.shape[1] + np.arange(rows.shape[1])
            shares = np.where(finite[..., None], math.prod(weights)[..., None] * cotangent, 0)
            dx += np.bincount(elements.ravel(), shares.ravel(), x.size)
            dot = (rows[row] * cotangent).sum(-1)
            for axis, slope in enumerate(slopes):
                doffset[..., axis] += math.prod(weights[:axis] + weights[axis + 1 :]) * slope * dot
        return dx.reshape(x.shape), doffset

    return sum(math.prod(weights)[..., None] * rows[row] for row, weights, _ in corners) + lost, pullback


def _weighted_samples(x, base, offset, weights, boundary):
    samples, pull_samples = _interpolate(x, base, offset, boundary)
    weights = np.asarray(weights)[..., None]
    return samples * weights, lambda ct: (*pull_samples(ct * weights), (ct * samples).sum(-1))


def _weighted_sum(x, base, offset, weights, boundary, names):
    samples, pull = _weighted_samples(x, base, offset, weights, boundary)
    y = samples.sum(-2, keepdims=True)
    return y.reshape(*y.shape[:-3], x.shape[-1]), lambda ct: dict(zip(names, pull(ct.reshape(y.shape)), strict=True))


def deform_conv(x, offset, kernel, bias=0.0, mask=1.0, feature_group_count=1, boundary="zeros", **window):
    taps = tap_grid(x.shape[:-1], kernel.shape[:-2], **window)
    samples, pull_samples = _weighted_samples(x, taps[..., None, :, :], offset, mask, boundary)
    by_tap, count, (width, features) = samples.swapaxes(-2, -3), taps.shape[-2], kernel.shape[-2:]
    pixels, groups = math.prod(taps.shape[:-2]), feature_group_count
    columns = np.moveaxis(by_tap.reshape(pixels, count, groups, width), 2, 0).reshape(groups, pixels, count * width)
    matrices = kernel.reshape(count * width, groups, -1).swapaxes(0, 1)

    def pullback(ct):
        grouped = ct.reshape(pixels, groups, features // groups).swapaxes(0, 1)
        dcolumns = np.moveaxis((grouped @ matrices.swapaxes(1, 2)).reshape(groups, pixels, count, width), 0, 2)
        dx, doffset, dmask = pull_samples(dcolumns.reshape(by_tap.shape).swapaxes(-2, -3))
        dkernel = (columns.swapaxes(1, 2) @ grouped).swapaxes(0, 1).reshape(kernel.shape)
        return {"x": dx, "offset": doffset, "mask": dmask, "kernel": dkernel, "bias": ct}

    return (columns @ matrices).swapaxes(0, 1).reshape(*taps.shape[:-2], features) + bias, pullback


def deform_conv_transpose(x, offset, kernel, output_shape, bias=0.0, mask=1.0, feature_group_count=1, **options):
    def conv(image, offset, kernel, mask, **changes):
        return deform_conv(image, offset, kernel, 0.0, mask, feature_group_count, **options | changes)

    def pullback(ct):
        dx, pull = conv(ct, offset, kernel, mask)
        return pull(x) | {"x": dx, "bias": ct}

    blank = np.zeros((*output_shape, kernel.shape[-2] * feature_group_count))
    y = conv(blank, offset, kernel, mask)[1](x)["x"]
    if (
        lost := ~np.isfinite(offset).all(-1)
    ).any():  # Such a tap writes NaN to the pixel nearest its undisplaced position.
        _, spread = conv(blank, np.zeros_like(offset), np.ones_like(kernel), lost * 1.0, boundary="edge")
        hits = spread(np.ones_like(x))["x"]
        y[hits > 0] = np.nan
    return y + bias, pullback


def deform_sample(x, positions, weights=1.0, boundary="zeros"):
    return _weighted_sum(x, 0, positions, weights, boundary, ("x", "positions", "weights"))


def deform_aggregate(x, offset, weights, kernel_size, boundary="zeros", **window):
    base = tap_grid(x.shape[:-1], kernel_size, **window)[..., None, :, :]
    return _weighted_sum(x, base, offset, weights, boundary, ("x", "offset", "weights"))


def _read_once(x, base, offset, name, method="linear", boundary="zeros", fill_value=0):
    """A finite fill is the same as a fill of 0 on an image that is lower by that much."""
    if method == "nearest":
        offset = np.where(np.abs(offset) < 2**40, np.rint(base + offset) - base, offset)
    y, pull = _interpolate(x - fill_value, base[..., None, None, :], offset[..., None, None, :], boundary, method)

    def pullback(ct):
        dx, doffset = pull(ct[..., None, None, :])
        return {"x": dx, name: doffset[..., 0, 0, :] * (method != "nearest")}

    return y[..., 0, 0, :] + fill_value, pullback


def resample(x, positions, **options):
    return _read_once(x, np.zeros(positions.shape[-1], int), positions, "positions", **options)


def warp(x, flow, **options):
    return _read_once(x, np.moveaxis(np.indices(x.shape[:-1]), 0, -1), flow, "flow", **options)


def splat(x, flow, **options):
    def pullback(ct):
        dx, pull = warp(ct, flow, **options)
        return pull(x) | {"x": dx}

    y = warp(x, flow, **options)[1](x)["x"]
    return np.where(np.isfinite(flow).all(-1, keepdims=True), y, np.nan), pullback


def deform_correlate(x, positions, query, boundary="zeros"):
    samples, pull = _interpolate(x, 0, positions, boundary)
    grouped = query.reshape(*samples.shape[:2], 1, samples.shape[-1])

    def pullback(ct):
        dx, dpositions = pull(ct[..., None] * grouped)
        return {"x": dx, "positions": dpositions, "query": (ct[..., None] * samples).sum(2).reshape(query.shape)}

    return (samples * grouped).sum(-1), pullback


def multi_scale_deform_attention(value, spatial_shapes, locations, weights, points_per_level=None, method="linear"):
    images = np.split(value, np.cumsum(np.prod(spatial_shapes, axis=1))[:-1])
    ends = np.cumsum(points_per_level or [weights.shape[-1]] * len(spatial_shapes))
    weights = np.broadcast_to(weights, locations.shape[:-1])
    flat = *weights.shape[:2], ends[-1]
    places = np.split(locations.reshape(*flat, locations.shape[-1])[..., ::-1], ends[:-1], 2)

    def level(image, shape, at, weights):
        pixels = np.trunc(at * shape + 0.5).clip(0, np.subtract(shape, 1)) + 0 * at
        return deform_sample(image.reshape(*shape, -1), pixels if method == "discrete" else at * shape - 0.5, weights)

    levels = list(map(level, images, spatial_shapes, places, np.split(weights.reshape(flat), ends[:-1], 2)))

    def pullback(ct):
        parts = [pull(ct) for _, pull in levels]
        dpositions = [part["positions"] * shape for part, shape in zip(parts, spatial_shapes, strict=True)]
        return {
            "value": np.concatenate([part["x"].reshape(-1, *value.shape[1:]) for part in parts]),
            "locations": np.concatenate(dpositions, 2)[..., ::-1].reshape(locations.shape) * (method != "discrete"),
            "weights": np.concatenate([part["weights"] for part in parts], 2).reshape(weights.shape),
        }

    return sum(y for y, _ in levels), pullback


def _pool(x, channels, start, size, shift, steps, margin, count_dropped):
    """Bin (i, j) reads `channels[i, j]`. `shift` is (R, Ph, Pw, classes, 2), in box sizes, and gets a gradient."""
    regions, bins, groups = len(start), channels.shape[:2], math.prod(shift.shape[1:4])
    start, size = start[:, None, None, None, None], size[:, None, None, None, None]
    grid = np.moveaxis(np.indices(bins), 0, -1)[:, :, None, None] + np.reshape(list(itertools.product(*steps)), (-1, 2))
    positions = (start + grid * size / bins + shift[..., None, :] * size).reshape(regions, groups, grid.shape[-2], 2)
    kept = ((positions >= -margin) & (positions <= np.subtract(x.shape[:2], 1) + margin)).all(-1)
    counts = max(grid.shape[-2], 1) if count_dropped else kept.sum(-1, keepdims=True).clip(1)
    y, pull = deform_sample(x[..., channels.ravel()], positions, kept / counts, "edge")

    def pullback(ct):
        gradients = pull(ct)
        dx = gradients["x"] @ np.eye(x.shape[-1])[channels.ravel()]
        return dx, gradients["positions"].sum(-2).reshape(shift.shape) * size[..., 0, :]

    return y.reshape(regions, *channels.shape), pullback


def deform_psroi_pool(
    x, boxes, output_size, group_size, offset=None, spatial_scale=1.0, samples_per_bin=4, offset_scale=0.1
):
    rows, columns = per_axis(output_size, 2)
    offset = np.zeros((len(boxes), 1, 1, 1, 2)) if offset is None else offset
    corners = loops.round_away_from_zero(boxes)
    start = corners[:, [1, 0]] * spatial_scale - 0.5
    size = np.maximum((corners[:, [3, 2]] + 1) * spatial_scale - 0.5 - start, 0.1)
    i, j, d = np.indices((rows, columns, x.shape[-1] // group_size**2))
    channels = (d * group_size + i * group_size // rows) * group_size + j * group_size // columns
    parts = (slice(None), i[..., 0] * offset.shape[1] // rows, j[..., 0] * offset.shape[2] // columns)
    steps = [np.arange(samples_per_bin) / samples_per_bin] * 2
    y, pull = _pool(x, channels, start, size, offset_scale * offset[parts], steps, 0.5, count_dropped=False)

    def pullback(ct):
        (dx, dshift), doffset = pull(ct), np.zeros(offset.shape)
        np.add.at(doffset, parts, offset_scale * dshift)
        return {"x": dx, "offset": doffset, "boxes": np.zeros(boxes.shape)}

    return y, pullback


def deform_roi_align(
    x, boxes, output_size, offset=0.0, spatial_scale=1.0, sampling_ratio=2, aligned=True, offset_scale=0.1
):
    bins = per_axis(output_size, 2)
    shifts, channels = (
        np.broadcast_to(offset_scale * offset, (len(boxes), *bins, 2)),
        np.indices((*bins, x.shape[-1]))[2],
    )
    y, pulls = np.zeros((len(boxes), *channels.shape)), []
    for number, box in enumerate(boxes):
        start, size, steps = loops.aligned_box(box, bins, spatial_scale, sampling_ratio, aligned)
        shift = shifts[number][None, ..., None, :]
        (y[number],), pull = _pool(x, channels, start[None], size[None], shift, steps, 1, count_dropped=True)
        pulls.append(pull)
    lost = np.where(np.isfinite(shifts).all(-1, keepdims=True), 0, np.nan)  # Even in a bin that has no samples.

    def pullback(ct):
        dx, doffset = np.zeros(x.shape), np.zeros(shifts.shape) + lost
        for number, pull in enumerate(pulls):
            own_dx, dshift = pull(ct[number])
            dx, doffset[number] = dx + own_dx, doffset[number] + offset_scale * dshift[0, ..., 0, :]
        return {"x": dx, "offset": doffset, "boxes": np.zeros(boxes.shape)}

    return y + lost, pullback


def equi_conv(x, kernel, strides=1, **others):
    offset = loops.equi_offsets(x.shape[:2], kernel.shape[:2], strides)
    return deform_conv(x, offset, kernel, strides=strides, boundary=("edge", "wrap"), **others)


def depth_deform_conv(x, depth, offset, kernel, mask=1.0, depth_offset=None, alpha=1.0, gated=False, **options):
    window = {name: options[name] for name in ("strides", "padding", "kernel_dilation") if name in options}
    taps = tap_grid(x.shape[:2], kernel.shape[:2], **window)[:, :, None]
    centres = window_centres(taps)[..., None, :]
    rate = alpha * ((centres >= 0) & (centres < x.shape[:2])).all(-1) if gated else alpha

    def read(base, shift):  # (Ho, Wo, G, K, 2) -> (Ho, Wo, G, K), with every group reading the one channel.
        values, pull = _interpolate(depth, base[..., None, :, :], shift[..., None, :, :], "zeros" if gated else "edge")
        return values[..., 0, :, 0], lambda ct: pull(ct[..., None, :, None])

    centre_depth, pull_centre = read(centres, np.zeros(centres.shape))

    def similarity(shift):
        tap_depth, pull_taps = read(taps, shift)
        value = np.exp(-rate * np.abs(tap_depth - centre_depth))

        def pull(ct):
            ddifference = -rate * np.sign(tap_depth - centre_depth) * value * ct
            ddepth, dshift = pull_taps(ddifference)
            return ddepth - pull_centre(ddifference.sum((2, 3), keepdims=True))[0], dshift[..., 0, :, :]

        return value, pull

    resting, pull_resting = similarity(np.zeros(taps.shape))
    gate = 1 - resting[..., None] if gated else 1
    moved = gate * offset + (0 if depth_offset is None else depth_offset[:, :, None])
    fading, pull_fading = similarity(moved)
    y, pull_conv = deform_conv(x, moved, kernel, mask=mask * fading, **options)

    def pullback(ct):
        gradients = pull_conv(ct)
        ddepth, dmoved = pull_fading(gradients["mask"] * mask)
        dmoved = dmoved + gradients["offset"]
        if gated:
            ddepth += pull_resting(-(dmoved * offset).sum((2, 4))[:, :, None])[0]
        ours = {"depth": ddepth, "offset": dmoved * gate, "depth_offset": dmoved.sum(2)}
        return gradients | ours | {"mask": gradients["mask"] * fading}

    return y, pullback


def indexed_roi_align(images, boxes, cotangent, ratio=-1, scale=1.0):
    """torchvision's `roi_align`, whose boxes name their images: the result and the images' gradient."""
    images, boxes, cotangent = (np.asarray(array, np.float64) for array in (images, boxes, cotangent))
    y, gradient = np.full(cotangent.shape, np.nan), np.zeros(images.shape)
    for row, (index, *corners) in enumerate(boxes):
        if -1 < index < len(images) and np.isfinite(corners).all():
            image = images[int(index)].transpose(1, 2, 0)
            pooled, pullback = deform_roi_align(image, np.array([corners]), y.shape[2:], 0.0, scale, ratio, False)
            y[row] = pooled[0].transpose(2, 0, 1)
            gradient[int(index)] += pullback(cotangent[row].transpose(1, 2, 0)[None])["x"].transpose(2, 0, 1)
    return y, gradient
