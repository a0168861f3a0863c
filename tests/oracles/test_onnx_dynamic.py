"""One exported model serves images of any size, and any number of boxes or queries, on the default implementation."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from jax2onnx.converter import conversion_api
from layers.catalogue import LAYERS
from support.onnx_export import DEFORM, EXACT, ROI, Exported, export, normal

import jax_deform as jd
import jax_deform.onnx
from jax_deform.nnx import DeformConv2D

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("error:Explicitly requested dtype")]

SIZES = [{"b": 1, "d": 2, "h": 7, "w": 4, "q": 1}, {"b": 3, "d": 3, "h": 4, "w": 9, "q": 6}]
IMAGE, BOXES = "b, h, w", "b, q"


def check(function, arrays, axes, nodes, tolerance=1e-4):
    exported = Exported(function, arrays, axes)
    assert exported.sampling_nodes == nodes
    for sizes in SIZES:
        shapes = [[sizes[name[0]] for name in own.split(", ")] for own in axes]
        shapes = [(*shape, *array.shape[len(shape) :]) for shape, array in zip(shapes, arrays, strict=True)]
        exported.check([np.resize(array, shape) for array, shape in zip(arrays, shapes, strict=True)], tolerance)


CASES = {
    "causal": (LAYERS["DeformConv1D"].but(padding="CAUSAL"), ["b, w"], EXACT),
    "strided": (LAYERS["DeformConv2D"], [IMAGE], DEFORM),
    "dilated": (LAYERS["DeformConv2D"].but(kernel_dilation=2, strides=(1, 3)), [IMAGE], DEFORM),
    "lower": (LAYERS["DeformConv2D"].but(padding="SAME_LOWER"), [IMAGE], DEFORM),
    "valid": (LAYERS["DeformConv2D"].but(padding="VALID"), ["b, h + 3, w + 3"], DEFORM),
    "cropped": (LAYERS["DeformConv2D"].but(padding=((2, -1), (-1, 0))), ["b, h + 3, w + 3"], DEFORM),
    "reflect": (LAYERS["DeformConv2D"].but(padding="REFLECT"), ["b, h + 3, w + 3"], EXACT),
    "volume": (LAYERS["DeformConv3D"], ["b, d, h, w"], EXACT),
    "depth": (LAYERS["DepthDeformConv2D"].but(gated=True), [IMAGE, IMAGE], DEFORM),
    "dcnv3": (LAYERS["DCNv3"], [IMAGE], EXACT),
    "dcnv4": (LAYERS["DCNv4"].but(remove_center=True), [IMAGE], EXACT),
    "attention": (LAYERS["MultiScaleDeformAttention"], [BOXES, "b", BOXES], {"GridSample"}),
    "psroi": (LAYERS["DeformPSRoIPool"], [IMAGE, BOXES], EXACT),
    "roi_align": (LAYERS["DeformRoIAlign"], [IMAGE, BOXES], EXACT),
    "adaptive": (LAYERS["DeformRoIAlign"].but(sampling_ratio=0), [IMAGE, BOXES], ROI),
}


@pytest.mark.parametrize(
    ("name", "framework"),
    [(name, "nnx") for name in CASES]
    + [
        (name, other)
        for other in ("linen", "haiku")
        for name in ("dilated", "cropped", "reflect", "dcnv3", "attention")
    ],
)
def test_layer(name, framework):
    layer, axes, nodes = CASES[name]
    check(partial(layer.apply, framework, layer.random_parameters()), layer.inputs, axes, nodes)


def test_dynamic_sizes_do_not_swamp_the_optimiser(monkeypatch):
    """Its time grows much faster than the number of nodes that it is given."""
    (layer, axes, _), nodes = CASES["psroi"], []
    monkeypatch.setattr(conversion_api, "optimize_graph", lambda model: nodes.append(len(model.graph)))
    for own in ((), axes):
        export(partial(layer.apply, "haiku", layer.random_parameters()), layer.inputs, own)
    static, dynamic = nodes
    assert dynamic < 2.5 * static


def test_the_stem_of_a_resnet():
    rngs = nnx.Rngs(0)
    stem, layer = nnx.Conv(3, 4, (3, 3), 2, padding=1, rngs=rngs), DeformConv2D(4, 4, 3, 2, padding=1, rngs=rngs)
    nnx.update(layer, jax.tree.map(lambda a: normal(*a.shape) / 4, nnx.state(layer)))

    def function(x):
        return layer(nnx.max_pool(stem(x), (3, 3), (2, 2), ((1, 1), (1, 1))))

    exported = Exported(function, [normal(1, 32, 32, 3)], [IMAGE])
    for shape in ((1, 32, 32, 3), (2, 17, 45, 3), (1, 1, 2, 3)):
        exported.check([normal(*shape)])


def test_labels_of_any_size():
    """Halves go to the even pixel, so the graph must count the pixels."""
    arrays = [np.int32(2**28 * normal(1, 5, 6, 1)), np.round(4 * normal(1, 5, 6, 2)) / 2]
    check(partial(jd.warp, method="nearest"), arrays, [IMAGE] * 2, EXACT, tolerance=0)


def test_a_square_image_of_any_size():
    arrays = [normal(1, 5, 5, 2), 9 * normal(1, 5, 5, 2)]
    check(partial(jd.warp, boundary="symmetric"), arrays, ["b, h, h"] * 2, EXACT)


def test_deform_conv_is_right_on_a_long_axis_or_fails():
    def arrays(length):
        return [normal(1, 2, length, 1), normal(1, 2, length, 1, 9, 2)]

    exported = Exported(partial(jd.deform_conv, kernel=normal(3, 3, 1, 1)), arrays(5), [IMAGE] * 2)
    exported.check(arrays(8192), 1e-3)
    with pytest.raises(Exception, match="at_most_8192_pixels"):
        exported(*arrays(8193))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_integer_positions_read_their_own_pixel_or_fail(dtype):
    x, positions = np.arange(2**24 + 2, dtype=np.float32)[:, None] % 1021, np.array([[3], [2**24 - 1]], dtype)
    exported = Exported(jd.resample, [x[:5], positions], ["w", "q"])
    np.testing.assert_array_equal(exported(x[: 2**24], positions), x[positions[:, 0]])
    with pytest.raises(Exception, match="at_most_16777216_pixels"):
        exported(x, positions + 2)


@pytest.mark.parametrize("ratio", [0, 2])
def test_pooling_from_no_boxes_to_the_longest_axis(ratio):
    pool, x, longer = (
        partial(jd.deform_roi_align, output_size=2, sampling_ratio=ratio),
        normal(1, 4, 8192, 2),
        normal(1, 4, 8193, 2),
    )
    boxes = np.float32([8000, 1, 8005, 3]) + normal(1, 50, 4)
    exported = Exported(pool, [x, boxes], ["_, _, w", "_, q"])
    exported.check([x, boxes], 1e-3)
    assert exported(x, boxes[:, :0]).shape == (1, 0, 2, 2, 2)
    with pytest.raises(Exception, match="at_most_8192_pixels"):
        exported(longer, boxes)
    with pytest.raises(NotImplementedError, match="axis of over 8192"):
        export(pool, [longer, boxes])


@pytest.mark.parametrize(
    ("name", "framework"), [("roi_align", "haiku"), ("adaptive", "linen"), ("psroi", "nnx"), ("attention", "nnx")]
)
def test_a_layer_runs_with_no_boxes_or_queries(name, framework):
    layer, axes, _ = CASES[name]
    exported = Exported(partial(layer.apply, framework, layer.random_parameters()), layer.inputs, axes)
    exported.check(layer.inputs)
    exported.check([array[:, :0] if own == BOXES else array for array, own in zip(layer.inputs, axes, strict=True)])


def test_a_panorama_must_be_static():
    with pytest.raises(TypeError, match="panorama's height and width must be static"):
        export(partial(jd.equi_conv, kernel=normal(3, 3, 1, 1)), [normal(1, 4, 8, 1)], [IMAGE])
