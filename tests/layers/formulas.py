"""Each layer's maths as NumPy loops, over parameters under Flax's names.

The depth, panorama and pooling layers call their operators, which have oracles of their own.
"""

import itertools
import math

import numpy as np
from layers.catalogue import LEVELS
from layers.harness import jit

import jax_deform


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _dense(p, x):
    return np.float64(x) @ p["kernel"] + p.get("bias", 0)


def _corners(position, shape):
    """The pixels around a position that lie in the image, with their weights."""
    for pixel in itertools.product(*[(math.floor(p), math.floor(p) + 1) for p in position]):
        if all(0 <= i < n for i, n in zip(pixel, shape, strict=True)):
            yield pixel, math.prod(1 - abs(p - i) for p, i in zip(position, pixel, strict=True))


def sample(image, position):
    return sum((w * image[pixel] for pixel, w in _corners(position, image.shape[:-1])), np.zeros(image.shape[-1]))


def convolve(x, p, strides=1, dilation=1, offset=None, mask=None):
    """With "SAME" padding. The number of feature groups is the kernel's."""
    *size, width, features = p["kernel"].shape
    space = np.array(x.shape[1:-1])
    out = -(-space // strides)
    low = np.maximum((out - 1) * strides + (np.array(size) - 1) * dilation + 1 - space, 0) // 2
    groups = 1 if offset is None else offset.shape[-3]
    y = np.zeros((len(x), *out, features)) + p.get("bias", 0)
    for b, *q in np.ndindex(y.shape[:-1]):
        for k, tap in enumerate(np.ndindex(*size)):
            column = []
            for g, image in enumerate(np.split(x[b], groups, -1)):
                position = np.multiply(q, strides) - low + np.multiply(tap, dilation)
                position = position if offset is None else position + offset[b, *q, g, k]
                column.extend(sample(image, position) * (1 if mask is None else mask[b, *q, g, k]))
            columns = np.reshape(column, (-1, width))
            y[b, *q] += np.einsum("gc,cgo->go", columns, p["kernel"][tap].reshape(width, len(columns), -1)).ravel()
    return y


def predicted(
    p, x, strides=1, kernel_dilation=1, offset_groups=1, modulated=True, max_offset=None, offset_activation=None, **_
):
    *size, _, _ = p["kernel"].shape
    channels = convolve(x, p["predictor"], strides, kernel_dilation)
    taps = (*channels.shape[:-1], offset_groups, math.prod(size))
    count = offset_groups * math.prod(size) * len(size)
    offset = channels[..., :count].reshape(*taps, len(size))
    offset = offset if max_offset is None else max_offset * np.tanh(offset / max_offset)
    offset = offset if offset_activation is None else offset_activation(offset)
    return offset, 2 * _sigmoid(channels[..., count:].reshape(taps)) if modulated else None


def deform_conv(p, x, guide=None, strides=1, kernel_dilation=1, **options):
    offset, mask = predicted(p, x if guide is None else guide, strides, kernel_dilation, **options)
    return convolve(x, p, strides, kernel_dilation, offset, mask)


def deform_conv_transpose(p, x, strides=1, padding="SAME", offset_groups=1, offset_activation=None, **_):
    """For kernels no smaller than their strides. Each input pixel is spread by the flipped kernel."""
    *size, _, features = p["kernel"].shape
    offset, mask = predicted(p, x, offset_groups=offset_groups, offset_activation=offset_activation)
    overhang = np.subtract(size, strides)
    out = np.multiply(x.shape[1:-1], strides) + (overhang if padding == "VALID" else 0)
    low = 0 if padding == "VALID" else overhang // 2
    y = np.zeros((len(x), *out, offset_groups, features // offset_groups))
    for b, *q in np.ndindex(x.shape[:-1]):
        for k, tap in enumerate(np.ndindex(*size)):
            values = x[b, *q] @ p["kernel"][tuple(-1 - i for i in tap)]
            for g, part in enumerate(np.split(values, offset_groups)):
                for pixel, weight in _corners(np.multiply(q, strides) - low + tap + offset[b, *q, g, k], out):
                    y[b, *pixel, g] += weight * mask[b, *q, g, k] * part
    return y.reshape(len(x), *out, features) + p["bias"]


def depth_deform_conv(p, x, depth, alpha=1.0, gated=False, **options):
    offset, mask = predicted(p, x, **options)
    convolve = jit(jax_deform.depth_deform_conv, static_argnames="gated")
    return convolve(x, depth, offset, p["kernel"], p["bias"], mask=mask, alpha=alpha, gated=gated)


def equi_conv(p, x, strides, **_):
    return jit(lambda: jax_deform.equi_conv(x, p["kernel"], p["bias"], strides=strides))()


def dcn_core(x, offset, weights, size, offset_scale=1.0, remove_center=False, stride=1, padding=None, dilation=1):
    """`offset` is (N, Ho, Wo, G, 2P) and `weights` (N, Ho, Wo, G, P). Without `padding`, windows are centred."""
    kh, kw = size
    centre = (np.array(size) - 1) * dilation // 2
    points = [(i, j) for j in range(kw) for i in range(kh) if not (remove_center and (i, j) == (kh // 2, kw // 2))]
    images = x.reshape(*x.shape[:-1], weights.shape[-2], -1)
    y = np.zeros((*weights.shape[:-1], images.shape[-1]))
    for b, row, column, g, point in np.ndindex(weights.shape):
        dx, dy = offset[b, row, column, g, 2 * point : 2 * point + 2]
        middle = np.multiply((row, column), stride) + (0 if padding is None else centre - padding)
        position = middle + offset_scale * (np.multiply(points[point], dilation) - centre + (dy, dx))
        y[b, row, column, g] += weights[b, row, column, g, point] * sample(images[b, :, :, g], position)
    return y.reshape(*y.shape[:3], -1)


def _gated_output(p, aggregate, value, source):
    if "center_feature_scale_proj" in p:
        share = _sigmoid(_dense(p["center_feature_scale_proj"], source))[..., None]
        by_group = (*share.shape[:-1], -1)
        aggregate = ((1 - share) * aggregate.reshape(by_group) + share * value.reshape(by_group)).reshape(value.shape)
    return _dense(p["output_proj"], aggregate) if "output_proj" in p else aggregate


def dcnv3(p, x, groups, kernel_size=(3, 3), offset_scale=1.0, remove_center=False, kernel_dilation=1, **_):
    value, h = _dense(p["input_proj"], x), convolve(x, p["dw_conv"])
    h = (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-6)
    h = h * p["dw_norm"]["scale"] + p["dw_norm"]["bias"]
    h = h * (1 + np.vectorize(math.erf)(h / math.sqrt(2))) / 2
    offset, logits = (_dense(p[name], h).reshape(*x.shape[:-1], groups, -1) for name in ("offset", "mask"))
    aggregate = dcn_core(
        value, offset, _softmax(logits), kernel_size, offset_scale, remove_center, dilation=kernel_dilation
    )
    return _gated_output(p, aggregate, value, h)


def dcnv4(p, x, groups, kernel_size=(3, 3), offset_scale=1.0, remove_center=False, kernel_dilation=1, **_):
    value, points = _dense(p["value_proj"], x) if "value_proj" in p else x, math.prod(kernel_size) - remove_center
    packed = _dense(p["offset_mask"], convolve(x, p["offset_mask_dw"]) if "offset_mask_dw" in p else x)
    packed = packed[..., : groups * points * 3].reshape(*x.shape[:-1], groups, -1)
    aggregate = dcn_core(
        value,
        packed[..., :-points],
        packed[..., -points:],
        kernel_size,
        offset_scale,
        remove_center,
        dilation=kernel_dilation,
    )
    return _gated_output(p, aggregate, value, aggregate)


def attention(p, query, value, reference, mask=None, *, num_heads, num_points, offset_scale=0.5, method="linear", **_):
    value = (_dense(p["value_proj"], value) if "value_proj" in p else value) * (1 if mask is None else mask[..., None])
    heads, counts = (*query.shape[:2], num_heads), np.broadcast_to(num_points, len(LEVELS))
    weights = _softmax(_dense(p["attention_weights"], query).reshape(*heads, counts.sum()))
    offset = _dense(p["sampling_offsets"], query).reshape(*weights.shape, 2)
    maps = np.split(value, np.cumsum([h * w for h, w in LEVELS])[:-1], axis=1)
    y = np.zeros((*heads, value.shape[-1] // num_heads))
    for index in np.ndindex(weights.shape):
        b, q, head, point = index
        level = np.repeat(range(len(LEVELS)), counts)[point]
        size, anchor = np.array(LEVELS[level]), reference[b, q, level % reference.shape[2]]
        unit = anchor[2:] * offset_scale / counts[level] if len(anchor) == 4 else 1 / size[::-1]
        pixel = (anchor[:2] + offset[index] * unit)[::-1] * size
        position = np.clip(np.trunc(pixel + 0.5), 0, size - 1) if method == "discrete" else pixel - 0.5
        y[b, q, head] += weights[index] * sample(maps[level][b].reshape(*size, num_heads, -1)[:, :, head], position)
    y = y.reshape(*query.shape[:2], -1)
    return _dense(p["output_proj"], y) if "output_proj" in p else y


def _pool_twice(p, pool):
    pool = jit(pool)
    rigid = np.asarray(pool(None))
    planes = []
    for mlp, depth in (("offset_fc", 3), ("offset_mask_fc", 3), ("mask_fc", 2)):
        if f"{mlp}1" in p:
            h = rigid.transpose(0, 1, 4, 2, 3).reshape(*rigid.shape[:2], -1)
            for number in range(1, depth):
                h = np.maximum(_dense(p[f"{mlp}{number}"], h), 0)
            h = _dense(p[f"{mlp}{depth}"], h).reshape(*rigid.shape[:2], -1, *rigid.shape[2:4])
            planes.extend(np.moveaxis(h, 2, 0))
    dx, dy, *logits = planes
    return np.asarray(pool(np.stack([dy, dx], -1))) * (_sigmoid(logits[0])[..., None] if logits else 1)


def psroi_pool(p, x, boxes, hidden_features, modulated, **options):
    def pool(offset):
        return jax_deform.deform_psroi_pool(x, boxes, None if offset is None else offset[..., None, :], **options)

    return _pool_twice(p, pool)


def roi_align(p, x, boxes, hidden_features, modulated, **options):
    return _pool_twice(p, lambda offset: jax_deform.deform_roi_align(x, boxes, offset, **options))


_FORMULAS = {
    **dict.fromkeys(("DeformConv1D", "DeformConv2D", "DeformConv3D"), deform_conv),
    **{f"DeformConvTranspose{rank}D": deform_conv_transpose for rank in (1, 2, 3)},
    "DepthDeformConv2D": depth_deform_conv,
    "EquiConv2D": equi_conv,
    "DCNv3": dcnv3,
    "DCNv4": dcnv4,
    "MultiScaleDeformAttention": attention,
    "DeformPSRoIPool": psroi_pool,
    "DeformRoIAlign": roi_align,
}


def expected_output(layer, parameters):
    return _FORMULAS[layer.name](parameters, *layer.inputs, **layer.options)
