"""A small call of each function that is some JAX around an operation. The operations have suites of their own."""

import functools

import numpy as np
import pytest

import jax_deform
from jax_deform import compat

_rng = np.random.default_rng(0)
IMAGES, VALUES = np.float32(_rng.normal(size=(4, 6, 5, 2))), np.float32(_rng.normal(size=(4, 3, 2)))
POINTS = np.float32(_rng.uniform(-1, 6, (4, 3, 2)))
BOXES = np.float32([[[3, 5, 60, 41], [-9, 11, 230, 150], [9, 2, 33, 90]]] * 4) + np.float32(_rng.random((4, 3, 4)))


def _pyramid(x, offset, implementation=None, **options):
    maps, boxes = [x, 2 * x[:, :2, :2]], 0 * offset[..., :1] + BOXES[:1]
    options |= {"output_size": 2, "spatial_scale": (1 / 8, 1 / 16), "implementation": implementation}
    return jax_deform.deform_roi_align(maps, boxes, offset[:, :, None, None] / 8, **options)


def _affine(x, points, implementation=None):
    grid = compat.affine_grid(points.swapaxes(-1, -2) / 6, (points.shape[0], 2, 3, 4))
    return compat.grid_sample(x, grid, implementation=implementation)


# Each takes an array and its coordinates, which share one batch axis, and `implementation`.
COMPOSITES = {
    "spline": (
        functools.partial(jax_deform.sample_points, method="spline2", boundary=("zeros", "wrap"), fill_value=1.5),
        IMAGES,
    ),
    "splat_points": (functools.partial(jax_deform.splat_points, shape=(6, 5), method="bspline2"), VALUES),
    "pyramid": (_pyramid, IMAGES),
    "adaptive_pyramid": (functools.partial(_pyramid, sampling_ratio=0), IMAGES),
    "affine_grid": (_affine, IMAGES),
}


def each_composite(*names):
    return pytest.mark.parametrize(("function", "x"), [pytest.param(*COMPOSITES[n], id=n) for n in names or COMPOSITES])
