"""Random operators, options, sizes and coordinates: the exported model is valid, and onnxruntime agrees with JAX.

Set JAX_DEFORM_ONNX_CASES to run more cases than the suite does.
"""

import math
import os
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.onnx_export import Exported

import jax_deform as jd
import jax_deform.nnx
import jax_deform.onnx
from jax_deform import compat

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("error:Explicitly requested dtype")]

BOUNDARIES = ["zeros", "edge", "wrap", "reflect", "symmetric"]
# On both sides of the lengths at which GridSample and DeformConv give way to the exact form.
LONG = [640, 2048, 2049, 8192, 8193, 50_000]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]
FAR = [1e3, 65_086, 2.0**24, 1e9, 3e9, 1e19, 3e38]


class Case(NamedTuple):
    function: partial
    arrays: list
    axes: list  # For each array, the names of the leading axes that may be dynamic.
    tolerance: float = 1e-3
    batched: bool = True  # Whether the first axis of the first array, and of the result, is a batch.


class Draw:
    def __init__(self, seed, turn):
        """`turn` counts the earlier cases of the same kind. The first four cover every batch and kind of dtype."""
        self.rng = np.random.default_rng(seed)
        self.batch = (2, 3, 6, 1)[(turn + turn // 4) % 4]
        self.dtype = (np.float32, np.bool_, self.one_of(*INTEGERS), np.float32)[turn % 4]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, count, low, high):
        return tuple(self.number(low, high) for _ in range(count))

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sizes(self, rank, lengths=LONG):
        if self.rng.random() < 0.6:
            return self.numbers(rank, 1, 7)
        sizes = list(self.numbers(rank, 1, 2))
        sizes[self.rng.integers(rank)] = self.one_of(*lengths)
        return tuple(sizes)

    def boundary(self, rank):
        return self.one_of("zeros", self.one_of(*BOUNDARIES), tuple(self.one_of(*BOUNDARIES) for _ in range(rank)))

    def noise(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def array(self, *shape):
        return self.noise(self.batch, *shape)

    def converted(self, x, dtype, largest=2**32):
        """Noise of the shape of `x` in another dtype. Integers wrap around."""
        if dtype == np.float32:
            return x
        return x > 0 if dtype == np.bool_ else self.rng.integers(-largest, largest, x.shape).astype(dtype)

    def fill(self, dtype):
        return self.one_of(0, 1, {"b": True, "f": -2.5, "i": -100, "u": 200}[np.dtype(dtype).kind])

    def spoilt(self, coordinates):
        """Some become whole, some halves, and some far."""
        kind, far = self.rng.integers(12, size=coordinates.shape), self.rng.choice(FAR, coordinates.shape)
        special = [np.round(coordinates), np.round(coordinates) + 0.5, far * self.rng.uniform(-1, 1, far.shape)]
        return np.select([kind == 0, kind == 1, kind == 2], special, coordinates).astype(np.float32)

    def offsets(self, *shape):
        return self.spoilt(self.array(*shape))

    def positions(self, sizes, *shape):
        return self.spoilt(self.rng.uniform(-1.5, np.add(sizes, 0.5), (self.batch, *shape, len(sizes))))

    def window(self, rank, lengths=LONG):
        """The image's sizes, the kernel's, the output's, and the options."""
        while True:
            sizes, kernel = self.sizes(rank, lengths), self.numbers(rank, 1, 2 if rank == 3 else 3)
            pads = tuple(self.numbers(2, -1, 3) for _ in range(rank))
            options = {
                "strides": self.numbers(rank, 1, self.one_of(3, 7)),  # Many are wider than the window.
                "kernel_dilation": self.numbers(rank, 1, 2),
                "padding": self.one_of("SAME", "SAME_LOWER", "VALID", pads),
            }
            if min(sizes) > 1 or options["padding"] != pads:
                shared = np.zeros((1,) * rank + (1, math.prod(kernel), rank), np.float32)
                if 0 not in (out := jd.sampling_positions(shared, kernel, sizes, **options).shape[:rank]):
                    return sizes, kernel, out, options


def spatial(rank):
    return ", ".join(["b", *"dhw"[-rank:]])


def on_window(draw, rank, groups):
    sizes, kernel, out, options = draw.window(rank)
    out = tuple(draw.one_of(size, size, size, 1) for size in out)
    taps = math.prod(kernel)
    return sizes, kernel, options, draw.offsets(*out, groups, taps, rank), draw.array(*out, groups, taps)


def window_axes(options, rank, offset, x):
    """An output that is not the image's size has no name, so only an offset that all pixels share fits any image."""
    same = offset.shape[1 : rank + 1] == x.shape[1:-1] and set(options["strides"]) == {1}
    if same and options["padding"] in ("SAME", "SAME_LOWER"):
        return spatial(rank), spatial(rank)
    return (spatial(rank) if set(offset.shape[1 : rank + 1]) == {1} else "b"), "b"


def conv(draw):
    rank, groups, feature_groups = draw.one_of(1, 2, 2, 2, 3), draw.number(1, 2), draw.number(1, 2)
    sizes, size, options, offset, mask = on_window(draw, rank, groups)
    x, kernel = draw.array(*sizes, 2), draw.noise(*size, 2 // feature_groups, 2 * draw.number(1, 2))
    options |= {"boundary": draw.one_of("zeros", draw.boundary(rank)), "feature_group_count": feature_groups}
    bias, masked = draw.one_of(None, draw.noise(kernel.shape[-1])), draw.number(0, 1)

    def function(x, offset, mask=None, **options):
        return jd.deform_conv(x, offset, kernel, bias, mask=mask, **options)

    image, per_pixel = window_axes(options, rank, offset, x)
    return Case(partial(function, **options), [x, offset, mask][: 2 + masked], [image, per_pixel, per_pixel])


def plain(draw):
    rank, feature_groups = draw.number(1, 3), draw.number(1, 2)
    sizes, size, _, options = draw.window(rank, [24, 41])
    kernel = draw.noise(*size, 2 // feature_groups, 2 * draw.number(1, 2))
    options |= {"boundary": draw.boundary(rank), "feature_group_count": feature_groups}
    bias = draw.one_of(None, draw.noise(kernel.shape[-1]))
    function = partial(jd.deform_conv, offset=None, kernel=kernel, bias=bias, **options)
    any_size = options["padding"] in ("SAME", "SAME_LOWER")
    return Case(function, [draw.array(*sizes, 2)], [spatial(rank) if any_size else "b"])


def layer(draw):
    """Its offsets come from a plain convolution with the same window."""
    rank = draw.one_of(1, 2, 2, 3)
    sizes, size, _, options = draw.window(rank, [24, 41])
    module = getattr(jax_deform.nnx, f"DeformConv{rank}D")(2, 3, size, **options, rngs=nnx.Rngs(0))
    nnx.update(module, jax.tree.map(lambda parameter: jnp.asarray(draw.noise(*parameter.shape)), nnx.state(module)))
    any_size = options["padding"] in ("SAME", "SAME_LOWER")
    return Case(partial(module), [draw.array(*sizes, 2)], [spatial(rank) if any_size else "b"])


def aggregate(draw):
    rank = draw.number(1, 3)
    sizes, size, options, offset, weights = on_window(draw, rank, draw.number(1, 2))
    function = partial(jd.deform_aggregate, kernel_size=size, boundary=draw.boundary(rank), **options)
    x = draw.array(*sizes, 2)
    image, per_pixel = window_axes(options, rank, offset, x)
    return Case(function, [x, offset, weights], [image, per_pixel, per_pixel])


def depth(draw):
    sizes, size, options, offset, _ = on_window(draw, 2, draw.number(1, 2))
    kernel, x = draw.noise(*size, 2, 3), draw.array(*sizes, 2)
    depths = np.where(draw.array(*sizes, 1) > 1, 5000, 1000).astype(np.float32)

    def function(x, depths, offset, **options):
        return jd.depth_deform_conv(x, depths, offset, kernel, **options)

    image, per_pixel = window_axes(options, 2, offset, x)
    options |= {"gated": draw.one_of(False, True), "alpha": 0.1}
    return Case(partial(function, **options), [x, depths, offset], [image, image, per_pixel])


def sample(draw):
    rank, groups, points = draw.numbers(3, 1, 3)
    sizes = draw.sizes(rank)
    arrays = [draw.array(*sizes, 2 * groups), draw.positions(sizes, 60, groups, points), draw.array(60, groups, points)]
    return Case(partial(jd.deform_sample, boundary=draw.boundary(rank)), arrays, [spatial(rank), "b, q", "b, q"])


def image_and_options(draw, rank):
    x = draw.converted(draw.array(*draw.sizes(rank), draw.number(1, 2)), draw.dtype)
    method = draw.one_of("linear", "cubic", "nearest", "nearest", "catmull_rom", "bspline2", "bspline3")
    options = {"method": method, "boundary": draw.boundary(rank), "fill_value": draw.fill(x.dtype)}
    return x, options, 0 if method == "nearest" else 1e-3


def resample(draw):
    rank = draw.number(1, 3)
    x, options, tolerance = image_and_options(draw, rank)
    positions = draw.positions(x.shape[1:-1], 40, *draw.numbers(rank - 1, 1, 2))
    return Case(partial(jd.resample, **options), [x, positions], [spatial(rank), "b, q"], tolerance=tolerance)


def warp(draw):
    rank = draw.number(1, 3)
    x, options, tolerance = image_and_options(draw, rank)
    flow = draw.offsets(*x.shape[1:-1], rank)
    return Case(partial(jd.warp, **options), [x, flow], [spatial(rank)] * 2, tolerance=tolerance)


def map_coordinates(draw):
    """It rounds a blend of integers, and any blend with a True is True, so a small error would be a whole one."""
    rank, order, dtype = draw.number(1, 3), draw.one_of(0, 1, 1), draw.dtype
    sizes, mode = draw.sizes(rank, [640, 2049]), draw.one_of("constant", "nearest", "wrap", "mirror", "reflect")
    image, fill = draw.converted(draw.noise(*sizes), dtype, 100), draw.fill(dtype)
    if np.issubdtype(dtype, np.unsignedinteger):
        image %= 200
    # Quarters of a pixel make every product exact, so that a blend that lies at a half is rounded the same way.
    steps = draw.one_of(1, 4)
    coordinates = np.round(steps * draw.rng.uniform(-3, np.add(sizes, 3), (60, rank))) / steps
    coordinates = coordinates.astype(draw.one_of(np.float32, np.float32, np.int32))

    def function(image, *coordinates, **options):
        return compat.map_coordinates(image, coordinates, **options)

    axes, tolerance = [", ".join("dhw"[-rank:]), *["q"] * rank], 1e-3 if order and dtype == np.float32 else 0
    return Case(partial(function, order=order, mode=mode, cval=fill), [image, *coordinates.T], axes, tolerance, False)


def grid_sample(draw):
    """Its coordinates are scaled in float32 before they are read, so JAX too is only that accurate on a long axis."""
    rank, mode = draw.number(2, 3), draw.one_of("bilinear", "nearest", "bicubic")
    padding, aligned = draw.one_of("zeros", "border", "reflection"), draw.one_of(False, True)
    grid = draw.array(20, *draw.numbers(rank - 1, 1, 2), rank)
    arrays = [draw.array(2, *draw.sizes(rank, [640])), grid if padding == "reflection" else draw.spoilt(grid)]
    function = partial(compat.grid_sample, mode=mode, padding_mode=padding, align_corners=aligned)
    return Case(function, arrays, [spatial(rank).replace("b", "b, _"), "b, q"])


def attention(draw):
    rank, heads, method = draw.number(1, 3), draw.number(1, 2), draw.one_of("linear", "discrete")
    levels = [draw.sizes(rank, [640, 2049]) for _ in range(draw.number(1, 3))]
    points = draw.numbers(len(levels), 1, 3)
    value, weights = draw.array(sum(map(math.prod, levels)), heads, 2), draw.array(30, heads, sum(points))

    def function(value, locations, weights, **options):
        return jd.multi_scale_deform_attention(value, levels, locations, weights, **options)

    locations = draw.spoilt(0.5 + draw.array(*weights.shape[1:], rank) / 3)
    return Case(
        partial(function, points_per_level=points, method=method), [value, locations, weights], ["b", "b, q", "b, q"]
    )


def on_boxes(draw, channels, offset_shape):
    """Half of the boxes have whole corners, which puts samples exactly on the margin."""
    sizes, scale = draw.sizes(2, [640]), draw.one_of(1.0, 0.5)
    corners = draw.rng.uniform(-0.5, 1.5, (draw.batch, 12, 2, 2)) * sizes[::-1] + draw.array(12, 2, 2)
    boxes = np.sort(corners, -2).reshape(draw.batch, 12, 4) / scale
    boxes = np.concatenate([np.round(boxes[:, :6]), boxes[:, 6:]], 1).astype(np.float32)
    arrays = [draw.array(*sizes, channels), boxes, draw.array(12, *offset_shape, 2)]
    return arrays[: draw.number(2, 3)], [spatial(2), "b, q", "b, q"], scale


def roi_align(draw):
    bins = draw.numbers(2, 1, 4)
    arrays, axes, scale = on_boxes(draw, 2, bins)
    options = {"sampling_ratio": draw.one_of(0, -1, 1, 3), "aligned": draw.one_of(False, True)}
    return Case(partial(jd.deform_roi_align, output_size=bins, spatial_scale=scale, **options), arrays, axes)


def indexed_roi_align(draw):
    """Each box names its image, so one call reads the whole batch."""
    (x, boxes, *_), axes, scale = on_boxes(draw, 2, ())
    indices = np.broadcast_to(np.arange(draw.batch, dtype=np.float32)[:, None, None], (*boxes.shape[:2], 1))

    def function(x, boxes, **options):
        pooled = compat.roi_align(x, boxes.reshape(-1, 5), **options)
        return pooled.reshape(*boxes.shape[:2], *pooled.shape[1:])

    options = {"sampling_ratio": draw.one_of(-1, 1, 2, 3), "aligned": draw.one_of(False, True)}
    function = partial(function, output_size=draw.numbers(2, 1, 4), spatial_scale=scale, **options)
    return Case(function, [np.moveaxis(x, -1, 1), np.concatenate([indices, boxes], -1)], ["b, _, h, w", axes[1]])


def psroi_pool(draw):
    side, classes = draw.numbers(2, 1, 2)
    arrays, axes, scale = on_boxes(draw, 2 * side**2, (*draw.numbers(2, 1, 3), classes))
    options = {"output_size": draw.numbers(2, 1, 3), "group_size": side, "samples_per_bin": draw.number(1, 3)}
    return Case(partial(jd.deform_psroi_pool, spatial_scale=scale, **options), arrays, axes)


KINDS = [conv, conv, layer, aggregate, depth, sample, resample, warp, map_coordinates, grid_sample, attention]
KINDS += [roi_align, indexed_roi_align, psroi_pool, plain]


def check_that_images_stay_apart(exported, arrays, image):
    """A huge value in one image of the batch changes no bit of the others' results."""
    x, *others = arrays
    changed = x.copy()
    changed[image] = 1e30 if x.dtype == np.float32 else ~x[image]
    before, after = (np.delete(exported(images, *others), image, 0) for images in (x, changed))
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAX_DEFORM_ONNX_CASES", 4 * len(KINDS)))))
def test_a_random_case(seed):
    draw = Draw(seed, seed // len(KINDS))
    function, arrays, axes, tolerance, batched = KINDS[seed % len(KINDS)](draw)
    names = {"b": draw.one_of("_", "b"), "q": draw.one_of("_", "q"), "_": "_"}
    image = {"d": "d", "h": "h", "w": "w"} if draw.number(0, 1) else {}
    axes = [", ".join((image | names).get(name, "_") for name in own.split(", ")) for own in axes]
    exported = Exported(function, arrays, axes)
    # DeformConv promises a dynamic axis only so far.
    if image and "DeformConv" in exported.sampling_nodes and "w" in axes[0] and max(arrays[0].shape[1:-1]) > 8192:
        with pytest.raises(Exception, match="at_most_8192_pixels"):
            exported(*arrays)
    else:
        exported.check(arrays, tolerance)
        if batched:
            check_that_images_stay_apart(exported, arrays, draw.number(0, draw.batch - 1))
