"""Calls that could fall off a cliff, each beside the call that it should cost about as much as."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_deform
import jax_deform.nnx
from benchmarks import torch_peers
from benchmarks.cases import Conv, noise
from benchmarks.contender import Contender, from_jax, from_layer
from jax_deform import compat

Pair = tuple[Contender, Contender]


@dataclasses.dataclass(frozen=True)
class Comparison:
    name: str
    subject: str
    mark: str
    contenders: Callable[[], Pair]


def _arguments(function: Callable[..., jax.Array], *inputs: np.ndarray) -> tuple[Sequence[np.ndarray], np.ndarray]:
    return inputs, noise(*jax.eval_shape(function, *inputs).shape)


def alone(function: Callable[..., jax.Array], *inputs: np.ndarray, dtype: str = "float32") -> Contender:
    return from_jax(function, *_arguments(function, *inputs), dtype, comparable=False)


def _conv(shape: tuple[int, ...], channels: int, features: int, dtype: str = "float32") -> Contender:
    case = Conv("", 0, 0, shape, channels, features)
    return alone(case, *case.inputs(1), dtype=dtype)


def _beside_grid_sample(shape: tuple[int, ...], channels: int, operator: str, method: str = "linear") -> Pair:
    """Every pixel reads a few pixels from its own place."""

    def as_points(x: jax.Array, positions: jax.Array) -> jax.Array:
        return jax_deform.deform_sample(x, positions.reshape(1, -1, 1, 1, len(shape))).reshape(x.shape)

    function = as_points if operator == "deform_sample" else partial(getattr(jax_deform, operator), method=method)
    x, flow = noise(1, *shape, channels), 2 * noise(1, *shape, len(shape))
    positions = np.moveaxis(np.indices(shape, np.float32), 0, -1) + flow
    inputs, cotangent = _arguments(function, x, flow if operator == "warp" else positions)
    return from_jax(function, inputs, cotangent, "float32"), torch_peers.resampling(x, positions, cotangent, method)


def _beside_map_coordinates(images: int, shape: tuple[int, ...], side: int | None = None) -> Pair:
    """One channel, read near every pixel, or in each image on a square of `side` points. Each has its own layout."""
    x, rank = noise(images, *shape), len(shape)
    if side is None:
        moves = 2 * noise(images, *shape, rank)
    else:
        moves = (
            np.random.default_rng(0).random((images, *[1] * rank, rank), np.float32) * np.array(shape, np.float32)
            - side // 2
        )
    positions = np.moveaxis(np.indices((side,) * rank if side else shape, np.float32), 0, -1) + moves
    cotangent = noise(*positions.shape[:-1])
    ours = from_jax(jax_deform.resample, [x[..., None], positions], cotangent[..., None], "float32")
    mapped = jax.vmap(lambda x, *axes: jax.scipy.ndimage.map_coordinates(x, axes, order=1))
    theirs = from_jax(mapped, [x, *np.moveaxis(positions, -1, 0)], cotangent, "float32")

    def results() -> list[np.ndarray]:
        assert theirs.results
        y, dx, *daxes = theirs.results()
        return [y[..., None], dx[..., None], np.stack(daxes, -1)]

    return ours, dataclasses.replace(theirs, results=results)


def _long_image() -> Pair:
    def along(*shape: int) -> Contender:
        window = tuple(3 if size > 1 else 1 for size in shape)
        inputs = noise(1, *shape, 16), 2 * noise(1, *shape, 1, 3, 2), noise(*window, 16, 16)
        return alone(jax_deform.deform_conv, *inputs)

    return along(2**16, 1), along(1, 2**16)


def _single_points() -> Pair:
    x, positions = noise(128, 128, 16), 64 + 24 * noise(2**17, 1, 1, 2)
    mapped = jax.vmap(lambda x, point: jax_deform.deform_sample(x, point[None])[0], (None, 0))
    return alone(mapped, x, positions), alone(jax_deform.deform_sample, x, positions)


def _boxes(count: int, shape: tuple[int, int], smallest: float, largest: float) -> np.ndarray:
    rng = np.random.default_rng(0)
    sizes = np.minimum(rng.uniform(smallest, largest, (1, count, 2)), shape[::-1])
    low = rng.random(sizes.shape) * (shape[::-1] - sizes)
    return np.concatenate([low, low + sizes], -1, dtype=np.float32)


def _psroi_pooling(classes: int, count: int) -> Pair:
    """As in R-FCN. torchvision's has no offsets, so it computes something else."""
    x, boxes = noise(1, 38, 63, classes * 49), _boxes(count, (38, 63), 2, 30)
    pool = partial(jax_deform.deform_psroi_pool, output_size=7, group_size=7)
    ours = alone(lambda x, offset: pool(x, boxes, offset), x, noise(1, count, 7, 7, classes, 2))
    return ours, torch_peers.ps_roi_align(x, boxes, noise(count, 7, 7, classes))


def _adaptive_pooling() -> Pair:
    x, boxes = noise(1, 200, 336, 256), _boxes(512, (200, 336), 8, 60)
    cotangent = noise(512, 7, 7, 256)

    def pool(x: jax.Array) -> jax.Array:
        return jax_deform.deform_roi_align(x, boxes, output_size=7, sampling_ratio=0)[0]

    return from_jax(pool, [x], cotangent, "float32"), torch_peers.roi_align(x, boxes, cotangent)


def _boxes_over_images() -> Pair:
    """On the stride-16 map of an 800×1333 image."""

    def over(images: int) -> Contender:
        boxes = np.insert(_boxes(512, (50, 84), 2, 30)[0], 0, np.arange(512) % images, axis=1)
        return alone(lambda x: compat.roi_align(x, boxes, 7), noise(images, 256, 50, 84))

    return over(8), over(1)


def _dcn() -> Pair:
    x = noise(8, 56, 56, 64)
    v3, v4 = (layer(64, rngs=nnx.Rngs(0)) for layer in (jax_deform.nnx.DCNv3, jax_deform.nnx.DCNv4))
    return from_layer(v3, x, x, "float32"), from_layer(v4, x, x, "float32")


def _volume() -> Pair:
    x, layer = noise(1, 24, 24, 24, 32), jax_deform.nnx.DeformConv3D(32, 32, 3, rngs=nnx.Rngs(0))
    return from_layer(layer, x, x, "float32"), _conv(x.shape[1:-1], 32, 32 + 4 * 27)


def _plain_volume(channels: int, features: int) -> Pair:
    case = Conv("", 0, 0, (32, 32, 32), channels, features)
    x, _, _, kernel = case.inputs(1)
    arguments = _arguments(case.plain, x, kernel)
    ours = from_jax(lambda x, kernel: jax_deform.deform_conv(x, None, kernel), *arguments, "float32")
    return ours, from_jax(case.plain, *arguments, "float32")


def _hessian() -> Pair:
    case = Conv("", 0, 0, (64, 64), 64, 64)
    inputs, cotangent = _arguments(case, *case.inputs(1))
    gradient = jax.grad(lambda inputs, cotangent: (case(*inputs) * cotangent).sum())

    def product(inputs: tuple, cotangent: jax.Array, tangents: tuple) -> tuple:
        return jax.jvp(lambda inputs: gradient(inputs, cotangent), (inputs,), (tangents,))[1]

    def contender(function: Callable, *arguments: object) -> Contender:
        arrays = jax.tree.map(jnp.asarray, arguments)
        compiled = jax.jit(function).lower(*arrays).compile()
        return Contender(None, partial(compiled, *arrays), jax.block_until_ready, None, partial(_bytes, compiled))

    tangents = tuple(noise(*array.shape) for array in inputs)
    return contender(product, inputs, cotangent, tangents), contender(gradient, inputs, cotangent)


def _bytes(compiled: jax.stages.Compiled) -> int:
    return compiled.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]


def depth_memory() -> float:
    """The temporary memory of a large gated depth convolution's two passes, over its offsets' size. Nothing runs."""
    image = 8, 480, 640
    shapes = [(*image, 32), (*image, 1), (*image, 8, 9, 2), (3, 3, 32, 32), (*image, 8, 9)]
    inputs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]

    def passes(inputs: list[jax.Array], cotangent: jax.Array) -> tuple:
        y, pullback = jax.vjp(lambda *a: jax_deform.depth_deform_conv(*a[:4], mask=a[4], gated=True), *inputs)
        return y, pullback(cotangent)

    return _bytes(jax.jit(passes).lower(inputs, inputs[0]).compile()) / (4 * math.prod(shapes[2]))


def _samplings(operator: str, shape: tuple[int, ...], *widths: int, method: str = "linear") -> list[Comparison]:
    return [
        Comparison(
            f"{operator if method == 'linear' else method}-{len(shape)}d-{channels}",
            f"{'' if method == 'linear' else 'Cubic '}`{operator}`, {'×'.join(map(str, (*shape, channels)))}",
            "`grid_sample`",
            partial(_beside_grid_sample, shape, channels, operator, method),
        )
        for channels in widths
    ]


def _one_channel(name: str, subject: str, images: int, shape: tuple[int, ...], side: int | None = None) -> Comparison:
    contenders = partial(_beside_map_coordinates, images, shape, side)
    return Comparison(f"resample-{name}", f"`resample`, {subject}", "`map_coordinates`", contenders)


COMPARISONS: tuple[Comparison, ...] = (
    Comparison(
        "few-outputs", "128×128, 64→8 channels", "64→9", lambda: (_conv((128, 128), 64, 8), _conv((128, 128), 64, 9))
    ),
    Comparison(
        "float16",
        "float16, 256×256, 3→32 channels",
        "float32",
        lambda: (_conv((256, 256), 3, 32, "float16"), _conv((256, 256), 3, 32)),
    ),
    Comparison("long-image", "65,536×1, 16→16 channels", "1×65,536", _long_image),
    Comparison("single-points", "`vmap` over 131,072 single points", "one call", _single_points),
    Comparison("dcnv3", "`DCNv3` layer, 8×56×56×64", "`DCNv4`", _dcn),
    Comparison("3-d-layer", "`DeformConv3D` layer, 24×24×24, 32→32", "`deform_conv`, 32→140", _volume),
    Comparison("plain-3-d-16", "No offsets, 32×32×32, 16→16 channels", "`lax.conv`", partial(_plain_volume, 16, 16)),
    Comparison("plain-3-d-32", "No offsets, 32×32×32, 32→32 channels", "`lax.conv`", partial(_plain_volume, 32, 32)),
    Comparison("hessian", "Hessian product, 64×64, 64→64", "the gradient", _hessian),
    *_samplings("deform_sample", (512, 512), 1, 2, 3),
    *_samplings("warp", (512, 512), 1, 2, 3, 64),
    *_samplings("warp", (64, 64, 64), 1, 2, 3, 64),
    *_samplings("resample", (512, 512), 3, method="cubic"),
    _one_channel("2d", "512×512×1", 1, (512, 512)),
    _one_channel("3d", "64×64×64×1", 1, (64, 64, 64)),
    _one_channel("sparse", "9×9 points in 2,852 images of 46×62×1", 2852, (46, 62), side=9),
    Comparison("psroi-21", "PS-RoI pooling, 21 classes, 300 boxes", "`ps_roi_align`", partial(_psroi_pooling, 21, 300)),
    Comparison(
        "psroi-81", "PS-RoI pooling, 81 classes, 2,000 boxes", "`ps_roi_align`", partial(_psroi_pooling, 81, 2000)
    ),
    Comparison("adaptive", "Adaptive RoIAlign, 512 boxes, 200×336×256", "`roi_align`", _adaptive_pooling),
    Comparison("boxes-over-images", "`compat.roi_align`, 512 boxes, 8×256×50×84", "one image", _boxes_over_images),
)
