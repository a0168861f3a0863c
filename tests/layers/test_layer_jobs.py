"""`flow=`, where the blocks looked, and pooling from a pyramid, in every framework."""

import jax
import numpy as np
import pytest
from layers.catalogue import BOXES, LAYERS, LEVELS
from layers.harness import FRAMEWORKS, assert_close, highest_precision, normal  # noqa: F401

import jax_deform

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def offsets(module, x, flow=None):
    return module.offsets(x, flow=flow)


@each_framework
@pytest.mark.parametrize(
    ("name", "flow"),
    [("DeformConv1D", (2, 7, 1)), ("DeformConv2D", (2, 3, 6, 2, 2)), ("DeformConv3D", (1, 1, 4, 1, 3))],
    ids=["shared by the groups", "one for each group", "broadcast"],
)
def test_a_flow_is_added_to_the_bounded_offsets(name, flow, framework):
    layer, flow = LAYERS[name].but(max_offset=0.5), 3 * normal(*flow)
    (x,), parameters = layer.inputs, layer.random_parameters()
    offset, mask = layer.but(call=offsets).run(framework, parameters)
    moved = offset + np.expand_dims(flow, -2 if name == "DeformConv2D" else (-3, -2))
    assert_close(layer.but(x, flow, call=offsets).run(framework, parameters)[0], moved)
    with_flow = layer.but(x, flow, call=lambda module, x, flow: module(x, flow=flow))
    with_offset = layer.but(call=lambda module, x: module(x, offset=moved, mask=mask))
    assert_close(with_flow.run(framework, parameters), with_offset.run(framework, parameters))


def test_a_flow_stays_precise_has_a_gradient_and_cannot_reach_the_future():
    x, flow = normal(2, 7, 4), np.full((2, 7, 1), 300.25, np.float32)
    layer = LAYERS["DeformConv1D"].but(dtype="bfloat16").nnx()
    assert (layer.offsets(x, flow=flow.tolist())[0] == 300.25).all()
    assert jax.grad(lambda flow: layer(x, flow=flow).sum())(0 * flow).any()
    causal = LAYERS["DeformConv1D"].but(padding="CAUSAL").nnx()
    assert (causal.offsets(x, flow=flow)[0].reshape(-1, 3) == np.array([4, 2, 0])).all()


def test_a_flow_has_its_channels_last_under_any_data_format():
    layer, flow = LAYERS["DeformConv1D"], normal(2, 7, 1)
    first = layer.but(layer.inputs[0].swapaxes(1, 2), flow, call=offsets, data_format="NCW")
    assert_close(first.run("haiku", first.init("haiku"))[0][:, :, 0, 1], flow)


@each_framework
@pytest.mark.parametrize(
    ("name", "keywords", "error", "words"),
    [
        ("DeformConv2D", {"flow": np.ones((2, 5, 6, 2))}, ValueError, r"= \(2, 3, 6, 2\), or .* = \(2, 3, 6, 2, 2\)"),
        ("DeformConv2D", {"flow": np.ones((3, 6, 2))}, ValueError, "flow must have shape"),
        ("DeformConv2D", {"flow": 0, "offset": 0}, ValueError, "flow and offset were both given"),
        ("DeformConvTranspose2D", {"flow": 0}, TypeError, "flow"),
    ],
)
def test_flows_that_are_refused(name, keywords, error, words, framework):
    with pytest.raises(error, match=words):
        LAYERS[name].but(call=lambda module, x: module(x, **keywords)).trace(framework)


def dense(x, parameters):
    return x @ parameters["kernel"] + parameters["bias"]


@each_framework
@pytest.mark.parametrize(("name", "projection"), [("DCNv3", "input_proj"), ("DCNv4", "value_proj")])
def test_a_blocks_offsets_give_its_sums(name, projection, framework):
    layer = LAYERS[name].but(kernel_size=3, kernel_dilation=(1, 2), remove_center=True, center_feature_scale=False)
    parameters = layer.random_parameters()
    offset, weights = layer.but(call=lambda module, x: module.offsets(x)).run(framework, parameters)
    assert not offset[..., 4, :].any() and not weights[..., 4].any()
    value = dense(layer.inputs[0], parameters[projection])
    sums = jax_deform.deform_aggregate(value, offset, weights, 3, kernel_dilation=(1, 2))
    assert_close(dense(sums, parameters["output_proj"]), layer.run(framework, parameters))


@each_framework
def test_attentions_locations_give_its_result(framework):
    layer = LAYERS["MultiScaleDeformAttention"].but(num_points=(3, 1))
    parameters = layer.random_parameters()
    looking = layer.but(call=lambda module, query, value, reference: module.locations(query, reference, LEVELS))
    locations, weights = looking.run(framework, parameters)
    assert locations.shape == (2, 5, 3, 4, 2)
    value = dense(layer.inputs[1], parameters["value_proj"]).reshape(2, 18, 3, 2)
    sums = jax_deform.multi_scale_deform_attention(value, LEVELS, locations, weights, points_per_level=(3, 1))
    assert_close(dense(sums, parameters["output_proj"]), layer.run(framework, parameters))


@each_framework
def test_a_layer_on_a_pyramid_has_the_parameters_and_results_of_one_on_a_map(framework):
    single, level = LAYERS["DeformRoIAlign"], np.array([[0, 1], [1, 0]])
    parameters, coarse = single.random_parameters(), normal(2, 3, 3, 4)
    on_fine = single.run(framework, parameters)
    on_coarse = single.but(coarse, BOXES, spatial_scale=0.25).run(framework, parameters)

    def on_pyramid(**keywords):
        layer = single.but(
            call=lambda module, x, boxes: module([x, coarse], boxes, **keywords), spatial_scale=[0.5, 0.25]
        )
        return layer.run(framework, parameters)

    assert_close(on_pyramid(level=level), np.where(level[..., None, None, None], on_coarse, on_fine))
    assert_close(on_pyramid(), on_fine)
    with pytest.raises(TypeError, match="pass a sequence as spatial_scale"):
        single.but(call=lambda module, x, boxes: module([x, coarse], boxes)).trace(framework)
