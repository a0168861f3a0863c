"""Code that JAX programs use today, each beside the same code with a function of ours swapped in."""

import itertools
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import ndimage

import jax_deform
from benchmarks.cases import noise
from benchmarks.comparisons import Comparison
from benchmarks.contender import Contender, from_jax
from jax_deform import compat

_Pair = tuple[Contender, Contender]
_Sampler = Callable[..., Array]  # Has the signature of `map_coordinates`.


def _inside(sizes: tuple[int, ...], *shape: int) -> np.ndarray:
    """Random points of an image, as (*shape, n)."""
    return np.random.default_rng(shape).uniform(0, np.subtract(sizes, 1), (*shape, len(sizes))).astype(np.float32)


def _pixels(*shape: int) -> np.ndarray:
    return np.moveaxis(np.indices(shape, np.float32), 0, -1)


def _window(side: int) -> np.ndarray:
    return _pixels(side, side) - side // 2


def _pair(ours: Callable[..., Array], mark: Callable[..., Array], *inputs: np.ndarray) -> _Pair:
    cotangent = np.random.default_rng(1).standard_normal(jax.eval_shape(mark, *inputs).shape, np.float32)
    return from_jax(ours, inputs, cotangent, "float32"), from_jax(mark, inputs, cotangent, "float32")


def _with_each_import(program: Callable[..., Array], *inputs: np.ndarray) -> _Pair:
    return _pair(partial(program, compat.map_coordinates), partial(program, ndimage.map_coordinates), *inputs)


def _each_channel(sampler: _Sampler, mode: str, x: Array, points: Array) -> Array:
    """x (*in, C) at points (*out, n) -> (*out, C)."""
    return jax.vmap(lambda plane: sampler(plane, jnp.moveaxis(points, -1, 0), 1, mode), -1, -1)(x)


def _query_points() -> _Pair:
    """A point tracker reads the features of its queries from a video."""

    def program(sampler: _Sampler, video: Array, points: Array) -> Array:
        return _each_channel(sampler, "nearest", video, points)

    return _with_each_import(program, noise(8, 32, 32, 256), _inside((8, 32, 32), 256))


def _tracks() -> _Pair:
    """A point tracker reads a window around each track in each frame."""

    def program(sampler: _Sampler, video: Array, centres: Array) -> Array:
        each_frame = jax.vmap(partial(_each_channel, sampler, "constant"))
        return jax.vmap(each_frame, (None, 0))(video, centres[:, :, None, None] + _window(7))

    return _with_each_import(program, noise(8, 64, 64, 128), _inside((64, 64), 64, 8))


def _look_ups() -> _Pair:
    """RAFT reads a window of each pixel's own image of costs, at every level of a pyramid."""

    def program(sampler: _Sampler, centres: Array, *levels: Array) -> Array:
        each_image = jax.vmap(partial(_each_channel, sampler, "constant"))
        windows = [each_image(costs, centres[:, None, None] / 2**i + _window(9)) for i, costs in enumerate(levels)]
        return jnp.concatenate([window.reshape(len(centres), -1) for window in windows], -1)

    centres = (_pixels(46, 62) + 4 * noise(46, 62, 2)).reshape(-1, 2)
    return _with_each_import(program, centres, *(noise(len(centres), 46 >> i, 62 >> i, 1) for i in range(4)))


def _rotation(channels: int) -> _Pair:
    """An augmentation turns an image about its centre."""

    def program(sampler: _Sampler, image: Array, points: Array) -> Array:
        return _each_channel(sampler, "nearest", image, points)

    turn = np.array([[np.cos(0.5), np.sin(0.5)], [-np.sin(0.5), np.cos(0.5)]], np.float32)
    return _with_each_import(program, noise(512, 512, channels), (_pixels(512, 512) - 255.5) @ turn + 255.5)


def _correlation() -> _Pair:
    """Each pixel of one frame's features against a window of the next frame's."""

    def by_samples(x: Array, positions: Array, query: Array) -> Array:
        return jnp.einsum("qpc,qc->qp", jax_deform.resample(x, positions[:, 0]), query)[:, None]

    centres = (_pixels(46, 62) + 4 * noise(46, 62, 2)).reshape(-1, 1, 1, 2)
    inputs = noise(46, 62, 256), centres + _window(9).reshape(81, 2), noise(len(centres), 256)
    return _pair(jax_deform.deform_correlate, by_samples, *inputs)


def _splatting() -> _Pair:
    def by_scatters(x: Array, flow: Array) -> Array:
        whole = jnp.floor(flow)
        fraction, low = flow - whole, (_pixels(*x.shape[:2]) + whole).astype(jnp.int32)
        y = jnp.zeros_like(x)
        for corner in map(np.array, itertools.product((0, 1), repeat=2)):
            (rows, columns), weights = jnp.moveaxis(low + corner, -1, 0), jnp.where(corner, fraction, 1 - fraction)
            share = weights[..., :1] * weights[..., 1:] * x
            y = y.at[rows, columns].add(share, mode="drop", wrap_negative_indices=False)
        return y

    return _pair(jax_deform.splat, by_scatters, noise(500, 741, 4), 2 * noise(500, 741, 2))


_JAX = "JAX's `map_coordinates`"
# With only the import changed.
MAP_COORDINATES: tuple[Comparison, ...] = (
    Comparison("swapped-points", "256 points in 8×32×32×256", _JAX, _query_points),
    Comparison("swapped-tracks", "64 tracks of 7×7 points in 8 frames of 64×64×128", _JAX, _tracks),
    Comparison("swapped-look-ups", "9×9 look-ups in 2,852 images of 46×62×1, at four levels", _JAX, _look_ups),
    Comparison("swapped-rotation-1", "Rotating 512×512×1", _JAX, partial(_rotation, 1)),
    Comparison("swapped-rotation-3", "Rotating 512×512×3", _JAX, partial(_rotation, 3)),
)
ADJOINTS: tuple[Comparison, ...] = (
    Comparison(
        "correlate",
        "`deform_correlate`, 81 points a pixel on 46×62×256",
        "`resample`, then a dot product",
        _correlation,
    ),
    Comparison("splat", "`splat`, 500×741×4", "`.at[].add`", _splatting),
)
SWAPPED: tuple[Comparison, ...] = MAP_COORDINATES + ADJOINTS
