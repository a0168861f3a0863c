"""Splines, lists of points, pyramids, affine grids and flows in ONNX: right, or refused by name."""

import functools

import numpy as np
import pytest
from flax import nnx
from support.composites import BOXES, COMPOSITES, IMAGES, POINTS, each_composite
from support.onnx_export import Exported, export, normal

import jax_deform.nnx
import jax_deform.onnx
from jax_deform import compat

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize("axes", [(), ("b, _, _, _", "b, _, _")], ids=["static", "dynamic batch"])
@each_composite("spline", "pyramid", "affine_grid")
def test_it_exports(function, x, axes):
    Exported(function, (x, POINTS), axes).check((x, POINTS))


@pytest.mark.parametrize("boundary", ["zeros", "edge", "reflect"])
def test_a_spline_warp_of_any_size(boundary):
    warp = functools.partial(jax_deform.warp, method="spline3", boundary=boundary)
    model = Exported(warp, (IMAGES, normal(4, 6, 5, 2)), ("b, h, w, _",) * 2)
    model.check((normal(2, 20, 3, 2), 3 * normal(2, 20, 3, 2)))


def test_a_pyramid_of_any_size():
    def pool(fine, coarse, boxes):
        return jax_deform.deform_roi_align([fine, coarse], boxes, output_size=2, spatial_scale=(1 / 8, 1 / 16))

    model = Exported(pool, (IMAGES, IMAGES, BOXES), ("_, h, w, _", "_, h2, w2, _", "_, r, _"))
    model.check((normal(4, 9, 4, 2), normal(4, 5, 7, 2), BOXES))


def test_an_integer_spline_saturates():
    arrays = np.repeat(np.uint8([0, 255]), 5), np.float32([[3.5, 5.5, 4.25]])
    Exported(functools.partial(compat.map_coordinates, order=3, mode="nearest"), arrays).check(arrays, tolerance=0)


def test_a_layer_with_a_flow():
    layer, arrays = jax_deform.nnx.DeformConv2D(2, 3, 3, rngs=nnx.Rngs(0)), (IMAGES, normal(4, 6, 5, 2))
    Exported(lambda x, flow: layer(x, flow=flow), arrays).check(arrays)


@pytest.mark.parametrize(
    ("name", "words"), [("splat_points", "splat_points"), ("adaptive_pyramid", "sampling_ratio=2")]
)
def test_it_is_refused(name, words):
    function, x = COMPOSITES[name]
    with pytest.raises(NotImplementedError, match=words):
        export(function, (x, POINTS))
