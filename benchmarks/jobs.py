"""The pieces of whole jobs: splines, feature pyramids, particles and flow-guided alignment."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from scipy import ndimage

import jax_deform
import jax_deform.nnx
from benchmarks.cases import noise
from benchmarks.comparisons import Comparison, Pair
from benchmarks.contender import Contender, from_jax, from_layer
from jax_deform import compat

_SCALES = 1 / 4, 1 / 8, 1 / 16, 1 / 32


def _beside_scipy(shape: tuple[int, ...], mode: str) -> Pair:
    """Every pixel reads a few pixels from its own place."""
    x, coordinates = noise(*shape), np.indices(shape, np.float32) + 2 * noise(len(shape), *shape)
    ours = from_jax(partial(compat.map_coordinates, order=3, mode=mode), [x, coordinates], x, "float32")
    theirs = partial(ndimage.map_coordinates, x, coordinates, order=3, mode=mode)
    return ours, Contender(theirs, results=lambda: [theirs()])


def _pyramid() -> Pair:
    """Boxes of 16 to 640 pixels on an 800×1344 image. The other contender has them sorted by level beforehand."""
    rng = np.random.default_rng(0)
    sides = np.minimum(np.exp(rng.uniform(np.log(16), np.log(640), (512, 1)) + rng.uniform(-0.3, 0.3, (512, 2))), 800)
    low = rng.random((512, 2)) * ((1344, 800) - sides)
    boxes = np.concatenate([low, low + sides], -1, dtype=np.float32)
    levels = np.clip(np.floor(2 + np.log2(np.sqrt(sides.prod(-1)) / 224)), 0, 3)
    maps = [jnp.asarray(noise(int(800 * scale), int(1344 * scale), 256)) for scale in _SCALES]
    pool = partial(jax_deform.deform_roi_align, output_size=7)

    def contender(function: Any, boxes: Any) -> Contender:
        """The result of `function` may be a list, which `from_jax` does not take."""

        def passes(maps: Sequence[Array], boxes: Any, cotangent: Any) -> Any:
            y, pullback = jax.vjp(lambda maps: function(maps, boxes), maps)
            return y, pullback(cotangent)

        arguments = maps, jax.tree.map(jnp.asarray, boxes)
        forward = jax.jit(function).lower(*arguments).compile()
        cotangent = forward(*arguments)
        both = jax.jit(passes).lower(*arguments, cotangent).compile()
        memory: Any = both.memory_analysis()
        calls = partial(forward, *arguments), partial(both, *arguments, cotangent)
        return Contender(*calls, jax.block_until_ready, None, lambda: memory.temp_size_in_bytes)

    def level_by_level(maps: Sequence[Array], boxes: Sequence[Array]) -> list[Array]:
        return [pool(x, own, spatial_scale=scale) for x, own, scale in zip(maps, boxes, _SCALES, strict=True)]

    sorted_boxes = [boxes[levels == level] for level in range(4)]
    return contender(partial(pool, spatial_scale=_SCALES), boxes), contender(level_by_level, sorted_boxes)


def _particles(count: int, side: int) -> Pair:
    def by_scatters(values: Array, points: Array) -> Array:
        whole = jnp.floor(points)
        fraction, mesh = points - whole, jnp.zeros(side**3, values.dtype)
        for corner in itertools.product((0, 1), repeat=3):
            z, y, x = ((whole[:, axis].astype(jnp.int32) + step) % side for axis, step in enumerate(corner))
            weight = jnp.where(np.array([corner], bool), fraction, 1 - fraction).prod(-1)
            mesh = mesh.at[(z * side + y) * side + x].add(weight * values[:, 0])
        return mesh.reshape(side, side, side, 1)

    inputs = noise(count, 1), side * np.random.default_rng(0).random((count, 3), np.float32)
    ours = partial(jax_deform.splat_points, shape=(side,) * 3, boundary="wrap")
    cotangent = noise(side, side, side, 1)
    return from_jax(ours, inputs, cotangent, "float32"), from_jax(by_scatters, inputs, cotangent, "float32")


def _guided_by_flow(shape: tuple[int, ...], channels: int, groups: int) -> Pair:
    x = noise(*shape, channels)
    layer = jax_deform.nnx.DeformConv2D(channels, channels, 3, offset_groups=groups, rngs=nnx.Rngs(0))
    return from_layer(layer, x, x, "float32", flow=2 * noise(*shape, 2)), from_layer(layer, x, x, "float32")


JOBS: tuple[Comparison, ...] = (
    *(
        Comparison(
            f"spline-{len(shape)}d-{mode}",
            f'`map_coordinates`, order 3, `"{mode}"`, {"×".join(map(str, shape))}',
            "SciPy's",
            partial(_beside_scipy, shape, mode),
        )
        for shape in ((1080, 1920), (128, 128, 128))
        for mode in ("mirror", "grid-constant")
    ),
    Comparison("pyramid", "512 boxes on four levels from 200×336×256", "four calls on sorted boxes", _pyramid),
    Comparison(
        "particles", "`splat_points`, 10⁶ points into 128×128×128", "eight `.at[].add`", partial(_particles, 10**6, 128)
    ),
    Comparison(
        "flow", "A layer with `flow=`, 2×64×64×64, 8 groups", "without", partial(_guided_by_flow, (2, 64, 64), 64, 8)
    ),
)
