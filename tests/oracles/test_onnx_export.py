"""Exported operators and layers, run by onnxruntime, against our own results."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from layers.catalogue import LAYERS as CATALOGUE
from layers.harness import FRAMEWORKS
from support.onnx_export import DEFORM, EXACT, GRID, ROI, Exported, export, normal

import jax_deform as jd
import jax_deform.nnx
import jax_deform.onnx
from jax_deform import compat

pytestmark = pytest.mark.oracle

# A float64 in the trace is jax2onnx's promotion at work, and can leave a graph whose types disagree.
no_float64 = pytest.mark.filterwarnings("error:Explicitly requested dtype")


def inputs(shapes, batch):
    rng = np.random.default_rng(batch)
    return [2 * rng.standard_normal((batch, *shape), np.float32) for shape in shapes]


def check(function, shapes, nodes, batch=None):
    """With a dynamic batch, unless a size is given."""
    exported = Exported(function, inputs(shapes, batch or 2), [] if batch else ["B"] * len(shapes))
    assert exported.sampling_nodes == nodes
    exported.check(inputs(shapes, batch or 3))


def conv(kernel_shape, **options):
    kernel, bias = normal(*kernel_shape), normal(kernel_shape[-1])
    return lambda x, offset, mask=None: jd.deform_conv(x, offset, kernel, bias, mask=mask, **options)


def boxes(corners):
    """Half of the corners lie at halves, where ways to round differ."""
    return jax.numpy.floor(corners) / 2 + np.float32([1, 1, 5, 4])


def regions(pool, **options):
    return lambda x, corners, offset: pool(x, boxes(corners), offset, output_size=2, **options)


def attention(value, locations, weights, **options):
    return jd.multi_scale_deform_attention(value, ((3, 4), (2, 1)), locations / 8 + 0.5, weights, **options)


def depth(x, depths, offset, gated=True):
    kernel = np.sin(np.arange(72, dtype=np.float32)).reshape(3, 3, 4, 2)
    return jd.depth_deform_conv(x, depths, offset, kernel, gated=gated)


IMAGE = (5, 6, 4)
OPERATORS = {
    "conv2": (conv((3, 2, 2, 6), feature_group_count=2, strides=2), [IMAGE, (3, 3, 2, 6, 2), (3, 3, 2, 6)], DEFORM),
    "cropped": (conv((2, 2, 4, 3), padding=((-1, 0), (1, -2))), [IMAGE, (1, 1, 1, 4, 2)], DEFORM),
    "conv1": (conv((3, 2, 6), feature_group_count=2, boundary="reflect"), [(7, 4), (7, 2, 3, 1), (7, 2, 3)], GRID),
    "conv3": (conv((2, 2, 2, 2, 3), boundary="edge"), [(3, 4, 5, 2), (3, 4, 5, 1, 8, 3)], GRID),
    "depth": (depth, [IMAGE, (5, 6, 1), (5, 6, 1, 9, 2)], DEFORM),
    "sample": (partial(jd.deform_sample, boundary="symmetric"), [IMAGE, (7, 2, 3, 2), (7, 2, 3)], GRID),
    "aggregate": (partial(jd.deform_aggregate, kernel_size=3), [IMAGE, (5, 6, 2, 9, 2), (5, 6, 2, 9)], GRID),
    "cubic-zeros": (partial(jd.resample, method="cubic"), [IMAGE, (7, 8, 2)], GRID),
    "cubic-edge": (partial(jd.resample, method="cubic", boundary="edge"), [IMAGE, (7, 8, 2)], GRID),
    "cubic-reflect": (partial(jd.warp, method="cubic", boundary="reflect"), [IMAGE, (5, 6, 2)], GRID),
    "cubic-1d": (partial(jd.warp, method="cubic", boundary="symmetric"), [(7, 2), (7, 1)], EXACT),
    "one-row": (partial(jd.warp, boundary="reflect"), [(1, 6, 2), (1, 6, 2)], GRID),
    "nearest": (partial(jd.warp, method="nearest"), [IMAGE, (5, 6, 2)], EXACT),
    "grid_sample": (partial(compat.grid_sample, padding_mode="reflection"), [IMAGE, (3, 7, 2)], GRID),
    "discrete": (partial(attention, method="discrete"), [(14, 2, 3), (5, 2, 2, 3, 2), (5, 2, 2, 3)], EXACT),
    "depth-ungated": (partial(depth, gated=False), [IMAGE, (5, 6, 1), (5, 6, 1, 9, 2)], DEFORM),
    "own-kernels": (jax.vmap(jd.deform_conv), [IMAGE, (5, 6, 1, 4, 2), (2, 2, 4, 3), (3,)], GRID),
    "attention": (attention, [(14, 2, 3), (5, 2, 2, 3, 2), (5, 2, 2, 3)], GRID),
    "roi_align": (regions(jd.deform_roi_align), [IMAGE, (3, 4), (3, 2, 2, 2)], GRID),
    "unaligned": (regions(jd.deform_roi_align, aligned=False), [IMAGE, (3, 4), (3, 2, 2, 2)], GRID),
    "grid-border": (partial(compat.grid_sample, padding_mode="border", mode="nearest"), [IMAGE, (3, 7, 2)], EXACT),
    "mapped-pool": (jax.vmap(regions(jd.deform_roi_align)), [IMAGE, (3, 4), (3, 2, 2, 2)], GRID),
    "wrap": (partial(jd.warp, boundary=("zeros", "wrap")), [IMAGE, (5, 6, 2)], EXACT),
    "mixed": (partial(jd.warp, boundary=("symmetric", "zeros")), [IMAGE, (5, 6, 2)], GRID),
    "catmull_rom": (partial(jd.warp, method="catmull_rom"), [IMAGE, (5, 6, 2)], EXACT),
    "bspline2": (partial(jd.resample, method="bspline2", boundary="wrap"), [IMAGE, (7, 8, 2)], EXACT),
    "bspline3": (partial(jd.warp, method="bspline3", boundary="edge"), [IMAGE, (5, 6, 2)], EXACT),
    "bspline4": (partial(jd.warp, method="bspline4", boundary="reflect"), [(7, 2), (7, 1)], EXACT),
    "bspline5": (partial(jd.resample, method="bspline5"), [IMAGE, (7, 8, 2)], EXACT),
    "cubic-3d": (partial(jd.warp, method="cubic"), [(3, *IMAGE), (3, 5, 6, 3)], EXACT),
    "panorama": (lambda x: jd.equi_conv(x, normal(3, 3, 4, 2)), [(4, 8, 4)], EXACT),
    "adaptive": (regions(jd.deform_roi_align, sampling_ratio=0), [IMAGE, (3, 4), (3, 2, 2, 2)], ROI),
    "psroi_pool": (regions(jd.deform_psroi_pool, group_size=2), [IMAGE, (3, 4), (3, 2, 2, 1, 2)], EXACT),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    check(*OPERATORS[name])


@pytest.mark.parametrize("name", ["conv2", "cropped", "conv1", "aggregate", "attention", "psroi_pool"])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_fixed_batch(name, batch):
    check(*OPERATORS[name], batch)


def on_boxes(layer, x, corners):
    return layer(x, boxes(corners))


def on_pyramid(layer, query, value, reference):
    return layer(query, value, reference / 8 + 0.5, ((3, 4), (2, 1)))


def called(layer, *arrays):
    return layer(*arrays)


LAYERS = {
    "DeformConv1D": ((4, 3, 3), {"padding": "REFLECT"}, called, [(7, 4)], GRID),
    "DeformConv2D": ((4, 3, 3), {}, called, [IMAGE], DEFORM),
    "DeformConv3D": ((2, 3, (2, 1, 3)), {"implementation": "xla"}, called, [(3, 4, 5, 2)], EXACT),
    "DepthDeformConv2D": ((4, 3, 3), {}, called, [IMAGE, (5, 6, 1)], DEFORM),
    "DCNv3": ((16,), {}, called, [(5, 6, 16)], GRID),
    "DCNv4": ((16,), {}, called, [(5, 6, 16)], GRID),
    "MultiScaleDeformAttention": ((16,), {"num_levels": 2}, on_pyramid, [(5, 16), (14, 16), (5, 2, 2)], GRID),
    "DeformRoIAlign": ((4,), {"output_size": 2}, on_boxes, [IMAGE, (3, 4)], GRID),
    "DeformPSRoIPool": ((4,), {"output_size": 2, "group_size": 2}, on_boxes, [IMAGE, (3, 4)], EXACT),
}


def shaken(parameters):
    """Fresh predictors are zero, which would leave the offsets untested."""
    return jax.tree.map(lambda a: jax.numpy.asarray(normal(*a.shape) / np.sqrt(np.float32(a.size))), parameters)


@no_float64
@pytest.mark.parametrize("name", LAYERS)
def test_nnx_layer(name):
    arguments, options, call, shapes, nodes = LAYERS[name]
    layer = getattr(jax_deform.nnx, name)(*arguments, **options, rngs=nnx.Rngs(0))
    nnx.update(layer, shaken(nnx.state(layer, nnx.Param)))
    check(partial(call, layer), shapes, nodes)


def check_layer(layer, framework, nodes):
    parameters = shaken(layer.abstract_parameters())
    check(partial(layer.apply, framework, parameters), [array.shape[1:] for array in layer.inputs], nodes)


@pytest.mark.parametrize("framework", ["linen", "haiku"])
@pytest.mark.parametrize("name", LAYERS)
def test_linen_and_haiku_layers(name, framework):
    check_layer(CATALOGUE[name], framework, LAYERS[name][-1])


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("padding", ["SAME_LOWER", ((-1, 0), (1, -2))], ids=["lower", "negative"])
def test_a_predictor_pads_as_its_layer_does(padding, framework):
    check_layer(CATALOGUE["DeformConv2D"].but(padding=padding, kernel_dilation=(1, 3)), framework, DEFORM)


@pytest.mark.parametrize("boundary", ["zeros", ("wrap", "edge"), ("reflect", "symmetric")], ids=str)
@pytest.mark.parametrize("axes", [(), ["b, h, w"]], ids=["static", "dynamic"])
def test_no_offsets_give_one_conv_node(boundary, axes):
    def function(x):
        return jd.deform_conv(x, None, normal(5, 3, 2, 6), normal(6), strides=(1, 2), **options)

    options = {"boundary": boundary, "feature_group_count": 2}
    exported = Exported(function, [normal(2, 6, 7, 4)], axes)
    assert [node.op_type for node in exported.model.graph.node].count("Conv") == 1
    assert not exported.sampling_nodes
    for shape in [(2, 6, 7, 4), (1, 2, 4, 4)][: 1 + len(axes)]:
        exported.check([normal(*shape)])


def test_no_offsets_with_a_kernel_for_each_image():
    function = jax.vmap(lambda x, kernel: jd.deform_conv(x, None, kernel, boundary=("zeros", "wrap")))
    arrays = [normal(3, 5, 6, 2), normal(3, 3, 3, 2, 4)]
    Exported(function, arrays).check(arrays)


def test_a_stride_wider_than_the_window():
    """The predictor reads pixels 0 and 4, so the offsets are 0 and 0.5."""
    layer = jax_deform.nnx.DeformConv1D(1, 1, 1, 4, modulated=False, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel[...], layer.predictor.kernel[...] = np.ones((1, 1, 1), "float32"), np.full((1, 1, 1), 0.125, "float32")
    x = np.arange(8, dtype=np.float32).reshape(1, 8, 1)
    np.testing.assert_allclose(Exported(layer, [x])(x).ravel(), [0, 4.5], atol=1e-5)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("axes", [[], ["b, h, w"]], ids=["static", "dynamic"])
def test_a_predictor_with_wide_strides(axes, framework):
    layer = CATALOGUE["DeformConv2D"].but(normal(1, 12, 18, 4), kernel_size=3, strides=6, padding="SAME")
    Exported(partial(layer.apply, framework, layer.random_parameters()), layer.inputs, axes).check(layer.inputs)


@no_float64
def test_attention_with_a_mask():
    layer = CATALOGUE["MultiScaleDeformAttention"]
    masked = layer.but(*layer.inputs, normal(2, 18), call=lambda *inputs: layer.call(*inputs[:-1], inputs[-1] > 0))
    check_layer(masked, "nnx", GRID)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_circular_padding(framework):
    check_layer(CATALOGUE["DeformConv2D"].but(padding="CIRCULAR"), framework, EXACT)


def test_an_export_leaves_later_calls_alone():
    """jax2onnx replaces functions of jax.numpy while it traces, so a cached trace of that time could not run."""
    function, shapes, _ = OPERATORS["roi_align"]
    arrays = inputs(shapes, 4)
    actual = Exported(function, arrays)(*arrays)
    np.testing.assert_allclose(actual, function(*arrays), atol=1e-4)


@pytest.mark.parametrize(
    ("function", "shapes", "word"),
    [
        (
            partial(jd.deform_conv_transpose, kernel=normal(1, 2, 2), output_shape=4),
            [(4, 2), (4, 1, 1, 1)],
            "deform_conv_transpose",
        ),
        (jd.splat, [(4, 2), (4, 1)], "splat"),
        (jd.deform_correlate, [(4, 2), (3, 1, 2, 1), (3, 2)], "deform_correlate"),
        (lambda x, flow: jax.jvp(partial(jd.warp, x), (flow,), (flow,))[1], [IMAGE, (5, 6, 2)], "derivative"),
    ],
)
def test_what_onnx_lacks_is_refused(function, shapes, word):
    with pytest.raises(NotImplementedError, match=word):
        export(function, inputs(shapes, 2))


def test_opset_19_is_enough_for_deform_conv():
    layer = CATALOGUE["DeformConv2D"]
    exported = Exported(partial(layer.apply, "nnx", layer.random_parameters()), layer.inputs, ["B"], opset=19)
    assert exported.sampling_nodes == DEFORM
    exported.check(layer.inputs)


def test_roi_align_lowers_the_opset_for_the_rest_of_the_model():
    pool, shapes, _ = OPERATORS["adaptive"]
    arrays, norm = inputs(shapes, 2), nnx.RMSNorm(4, rngs=nnx.Rngs(0))
    options = {"normalization_mode": "prefer_native"}  # RMSNormalization, a node of opset 23.
    after = Exported(lambda *arrays: norm(pool(*arrays)), arrays, **options)
    assert [opset.version for opset in after.model.opset_import] == [21]
    after.check(arrays)
