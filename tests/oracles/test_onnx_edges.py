"""Labels, long axes, far positions, other dtypes and empty results in exported models."""

from functools import partial

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layers.catalogue import LAYERS
from layers.harness import FRAMEWORKS, Layer
from support.onnx_export import DEFORM, EXACT, GRID, ROI, Exported, export, normal

import jax_deform as jd
import jax_deform.onnx
from jax_deform import compat
from jax_deform.nnx import DeformConv1D

pytestmark = pytest.mark.oracle


def trained(layer, framework="nnx"):
    return partial(layer.apply, framework, layer.random_parameters())


@pytest.mark.parametrize(
    "labels",
    [
        np.float32([0, 2, 41, 1035, 2035]),
        np.float32([0, 2, np.inf, np.nan, 3e38]),
        np.int32([997, 16777217, 500000003, -(2**31), 2**31 - 1]),
        np.uint8([0, 1, 128, 254, 255]),
        np.array([False, True]),
    ],
    ids=["float", "non-finite", "int32", "uint8", "bool"],
)
def test_nearest_copies_labels(labels):
    x, flow = np.random.default_rng(0).choice(labels, (1, 20, 160, 1)), 3 * normal(1, 20, 160, 2)
    rows, columns = np.moveaxis(np.rint(np.indices((20, 160)).transpose(1, 2, 0) + flow[0]).astype(int), -1, 0)
    y = Exported(partial(jd.warp, method="nearest", boundary="edge"), [x, flow])(x, flow)
    np.testing.assert_array_equal(y, x[:, rows.clip(0, 19), columns.clip(0, 159)], strict=True)


@pytest.mark.parametrize("axes", [[], ["b, w"]], ids=["static", "dynamic"])
def test_a_fresh_layer_on_a_long_signal_is_the_plain_convolution(axes):
    layer, x = DeformConv1D(1, 1, 3, modulated=False, rngs=nnx.Rngs(0)), normal(1, 480_000, 1)
    expected = np.correlate(x.ravel(), np.ravel(layer.kernel[...]), "same")
    np.testing.assert_allclose(Exported(layer, [x], axes)(x).ravel(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "framework"),
    [
        (Layer("DeformConv1D", (normal(1, 50_000, 1),), {"kernel_size": 3, "padding": "CAUSAL"}), "nnx"),
        (Layer("DeformConv1D", (normal(1, 101, 1),), {"kernel_size": 1, "padding": "CAUSAL"}), "linen"),
        (Layer("DeformConv2D", (normal(1, 101, 3, 1),), {"kernel_size": 3, "padding": hk.pad.causal}), "haiku"),
        (Layer("DeformConv3D", (normal(1, 101, 2, 2, 1),), {"kernel_size": 2, "padding": hk.pad.causal}), "haiku"),
    ],
    ids=["long", "one-tap", "2d", "3d"],
)
def test_a_causal_layer_never_reads_the_future(layer, framework):
    layer, (x,) = layer.but(features=2), layer.inputs
    parameters = jax.tree.map(lambda a: normal(*a.shape), layer.abstract_parameters(framework))
    exported = Exported(partial(layer.apply, framework, parameters), [x])
    exported.check([x], 1e-3)
    for now in range(x.shape[1] - 40, x.shape[1]):
        changed = x.copy()
        changed[:, now:] = 1e6
        np.testing.assert_array_equal(exported(changed)[:, :now], exported(x)[:, :now])


def test_a_causal_aggregation_never_reads_the_future():
    arrays = [np.eye(101, dtype=np.float32), np.zeros((1, 1, 3, 1), np.float32), np.ones((1, 1, 3), np.float32)]
    y = Exported(partial(jd.deform_aggregate, kernel_size=3, padding=((2, 0),)), arrays)(*arrays)
    assert not np.triu(y, 1).any()  # Channel c is an impulse at time c.


def test_far_integer_positions():
    x, positions = normal(5, 7, 1), np.int32([[[2**24 + 1, -500_000_003], [-(2**31), 2**31 - 1], [-1, 2]]])
    Exported(partial(jd.resample, boundary=("reflect", "wrap")), [x, positions]).check([x, positions])


@pytest.mark.parametrize("gated", [False, True])
def test_a_depth_layer_beside_deep_steps(gated):
    x = normal(1, 4, 640, 2)
    depth = np.where(normal(1, 4, 640, 1) > 1, 5000, 1000).astype(np.float32)
    layer = LAYERS["DepthDeformConv2D"].but(x, depth, gated=gated, alpha=1.0)
    fresh = partial(layer.apply, "nnx", layer.init("nnx"))
    Exported(fresh, [x, depth]).check([x, depth])


@pytest.mark.parametrize(
    ("length", "method", "nodes"), [(2048, "linear", GRID), (2048, "cubic", GRID), (2049, "linear", EXACT)]
)
def test_the_longest_axis_of_grid_sample(length, method, nodes):
    arrays = [normal(1, 16, length, 1), normal(1, 16, length, 2)]
    exported = Exported(partial(jd.warp, method=method, boundary="reflect"), arrays)
    assert exported.sampling_nodes == nodes
    exported.check(arrays, 1e-3)


@pytest.mark.parametrize(("length", "nodes"), [(8192, DEFORM), (40_000, EXACT)])
def test_the_longest_axis_of_deform_conv(length, nodes):
    arrays = [normal(1, 3, length, 1), normal(1, 3, length, 1, 9, 2)]
    exported = Exported(partial(jd.deform_conv, kernel=normal(3, 3, 1, 1)), arrays)
    assert exported.sampling_nodes == nodes
    exported.check(arrays, 1e-3)


@pytest.mark.parametrize("method", ["linear", "cubic", "nearest"])
@pytest.mark.parametrize("boundary", ["zeros", "edge", "wrap", "reflect", "symmetric"])
def test_far_positions(boundary, method):
    """The row is (7, ..., 12). Python's integers find each far position's place in its period."""
    x = np.arange(1, 31, dtype=np.float32).reshape(5, 6, 1)
    far = np.float32([1e9, -1e9, 3e9, 1e19, -1e19, 3e38])
    positions = np.stack([np.ones_like(far), far], -1)[None]
    periods = np.pad(x[1, :, 0], (0, 54), "constant" if boundary == "zeros" else boundary)
    expected = {"zeros": 0 * far, "edge": np.where(far > 0, 12, 7)}.get(boundary, [periods[int(p) % 60] for p in far])
    exported = Exported(partial(jd.resample, method=method, boundary=boundary), [x, positions])
    np.testing.assert_allclose(exported(x, positions).ravel(), expected, atol=1e-4)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_far_positions_in_pytorchs_coordinates(padding):
    grid = normal(1, 6, 20, 2).round(0) * np.float32([1e3, 65_086, 1e7, 3e9, 1e19, 3e38 / 8])[:, None, None]
    arrays = [normal(1, 2, 7, 11), grid]
    Exported(partial(compat.grid_sample, padding_mode=padding, align_corners=True), arrays).check(arrays)


def test_a_period_that_float32_cannot_hold():
    length = 2**24 + 3
    x, positions = np.arange(length, dtype=np.uint8)[:, None], np.float32([[-1.25 * length], [1e19]])
    y = Exported(partial(jd.resample, method="nearest", boundary="wrap"), [x, positions])(x, positions)
    assert y.ravel().tolist() == [int(p) % length % 256 for p in positions.ravel()]


def test_adaptive_bins_of_any_size():
    """Among them are boxes that are empty, inverted, far away, far larger than the map, and on its margin."""
    x = normal(1, 9, 11, 2)
    boxes = [[2, 3, 2, 3], [7, 6, 1, 2], [1e9, 0, 2e9, 4], [-3e4, -2e4, 3e4, 5e4], [-4, -3, 17, 11], [1, 1, 1.2, 1.1]]
    for aligned in (False, True):
        pool = partial(jd.deform_roi_align, output_size=(1, 7), sampling_ratio=0, aligned=aligned)
        exported = Exported(pool, [x, np.float32([boxes[:1]])])
        assert exported.sampling_nodes == ROI
        for box in boxes:
            exported.check([x, np.float32([[box]])], 1e-3)


@pytest.mark.parametrize("framework", ["nnx", "linen"])
@pytest.mark.parametrize("name", ["DeformConv2D", "DCNv3", "MultiScaleDeformAttention", "DeformRoIAlign"])
def test_half_precision_parameters(name, framework):
    layer = LAYERS[name].but(param_dtype=jnp.float16)
    parameters = jax.tree.map(lambda a: jnp.asarray(a, jnp.float16), layer.random_parameters())
    Exported(partial(layer.apply, framework, parameters), layer.inputs).check(layer.inputs, 1e-3)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_half_precision_layer(framework):
    layer = LAYERS["DeformConv2D"]
    parameters, (x,) = jax.tree.map(jnp.float16, (layer.random_parameters(), layer.inputs))
    Exported(partial(layer.apply, framework, parameters), [x]).check([np.asarray(x)], 1e-2)


@pytest.mark.parametrize("name", ["EquiConv2D", "MultiScaleDeformAttention", "DeformPSRoIPool"])
def test_double_precision(name):
    """onnxruntime has no float64 Conv for the other layers' predictors."""
    layer = LAYERS[name]
    parameters, arrays = jax.tree.map(np.float64, (layer.random_parameters(), layer.inputs))
    with jax.enable_x64():
        Exported(partial(layer.apply, "linen", parameters), arrays).check(arrays, 1e-6)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (partial(jd.deform_roi_align, output_size=2), [(1, 5, 6, 2), (1, 0, 4)]),
        (partial(jd.deform_roi_align, output_size=2, sampling_ratio=0), [(1, 5, 6, 2), (1, 0, 4)]),
        (partial(jd.deform_psroi_pool, output_size=2, group_size=1), [(1, 5, 6, 2), (1, 0, 4)]),
        (jd.deform_sample, [(1, 5, 6, 2), (1, 0, 1, 1, 2)]),
        (partial(jd.deform_conv, padding="VALID"), [(1, 2, 6, 2), (1, 0, 4, 1, 9, 2), (3, 3, 2, 2)]),
        (jd.warp, [(0, 5, 6, 2), (0, 5, 6, 2)]),
        (trained(LAYERS["DeformConv2D"].but(padding="VALID")), [(1, 2, 6, 4)]),
        (trained(LAYERS["DeformRoIAlign"]), [(1, 5, 6, 4), (1, 0, 4)]),
    ],
    ids=["boxes", "adaptive", "psroi", "queries", "output", "batch", "conv-layer", "pooling-layer"],
)
def test_an_empty_result_is_refused(function, shapes):
    with pytest.raises(ValueError, match="empty result"):
        export(function, [normal(*shape) for shape in shapes])


@pytest.mark.parametrize("method", ["nearest", "catmull_rom", "bspline2", "bspline3", "bspline4"])
def test_whole_and_half_positions(method):
    x, flow = (
        normal(12, 2),
        np.float32([0, 1, -2, 0.5, 0.5, -0.5, -0.5, 1.5, -1.5, 2**-25 - 0.5, 2**-25 - 0.5, 3])[:, None],
    )
    Exported(partial(jd.warp, method=method, boundary="wrap"), [x, flow]).check([x, flow])
