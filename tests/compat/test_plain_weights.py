"""`plain=True`: a layer that loads a plain convolution's weights is that convolution."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layers.catalogue import LAYERS
from layers.harness import FRAMEWORKS, Layer, assert_close, nnx_parameters, normal, random_like

import jax_deform.haiku
from jax_deform.compat import convert_torch_state, load_torch_state

STATE = {"conv.weight": normal(6, 4, 3, 3), "conv.bias": normal(6)}
CONV = Layer("DeformConv2D", (normal(2, 6, 5, 4),), {"features": 6, "kernel_size": 3, "padding": 1})


def torch_convolution(x, weight, bias=0, stride=1, dilation=1, groups=1):
    """PyTorch's layouts are `lax`'s defaults. `x` and the result have their channels last."""
    rank = x.ndim - 2
    window = (stride,) * rank, [(1, 1)] * rank, None, (dilation,) * rank
    y = jax.lax.conv_general_dilated(np.moveaxis(x, -1, 1), weight, *window, feature_group_count=groups)
    return np.moveaxis(y, 1, -1) + bias


def loaded(layer, framework, state):
    """The layer's result on its inputs."""
    if framework == "nnx":
        graph, parameters = nnx.split(nnx.eval_shape(layer.nnx))
        module = nnx.merge(graph, random_like(parameters))  # So that the predictor is not zero already.
        load_torch_state(module, state, "conv", plain=True)
        return layer.run("nnx", nnx_parameters(module))
    if framework == "linen":
        return layer.run("linen", convert_torch_state(layer.linen(), state, "conv", plain=True))
    converting = layer.but(call=lambda module, *_: convert_torch_state(module, state, "conv", plain=True))
    return layer.haiku().apply(converting.haiku().apply({}, None), None, *layer.inputs)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_layer_equals_the_plain_convolution(framework, rank):
    x, state = normal(2, *(6, 5, 4)[:rank], 4), STATE | {"conv.weight": normal(6, 2, *[3] * rank)}
    options = {"strides": 2, "kernel_dilation": 2, "feature_group_count": 2, "offset_groups": 2, "max_offset": 3.0}
    layer = Layer(f"DeformConv{rank}D", (x,), CONV.options | options)
    assert_close(loaded(layer, framework, state), torch_convolution(x, *state.values(), 2, 2, 2))


@pytest.mark.parametrize(
    "layer",
    [
        CONV.but(modulated=False, mask_activation=jax.nn.sigmoid),
        CONV.but(mask_activation=lambda logits: 9 * jax.nn.softmax(logits), offset_activation=jnp.tanh),
        CONV.but(guide_features=3, call=lambda module, x: module(x, guide=x[..., :3])),
        CONV.but(predict_offsets=False, call=lambda module, x: module(x, offset=np.zeros((1, 1, 1, 1, 9, 2)))),
        Layer("DepthDeformConv2D", (*CONV.inputs, np.ones((2, 6, 5, 1))), CONV.options),
    ],
    ids=["no mask", "other activations", "a guide", "no predictor", "flat depth"],
)
def test_other_layers_that_can_equal_it(layer):
    assert_close(loaded(layer, "nnx", STATE), torch_convolution(*CONV.inputs, *STATE.values()))


def test_a_nested_haiku_layer_with_channels_first():
    def layer():
        return jax_deform.haiku.DeformConv2D(6, 3, padding=(1, 1), data_format="NCHW")

    def in_block(function):
        return hk.transform(lambda: hk.to_module(function)("block")())

    x = np.moveaxis(CONV.inputs[0], -1, 1)
    parameters = in_block(lambda: convert_torch_state(layer(), STATE, "conv", plain=True)).apply({}, None)
    y = in_block(lambda: layer()(x)).apply(parameters, None)
    assert_close(np.moveaxis(y, 1, -1), torch_convolution(*CONV.inputs, *STATE.values()))


def test_the_weights_may_be_traced():
    converted = jax.jit(lambda state: convert_torch_state(CONV.linen(), state, "conv", plain=True))(STATE)
    assert_close(CONV.run("linen", converted), torch_convolution(*CONV.inputs, *STATE.values()))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({"mask_activation": jax.nn.sigmoid}, (), "mask_activation is 1 at 0.* got 0.5"),
        ({"offset_activation": jnp.exp}, (), "offset_activation is 0 at 0.* got 1"),
        ({"use_bias": False}, (), "(use|with)_bias=True"),
        ({"strides": 2, "padding": "SAME"}, (), "other pixels than PyTorch"),
        *(({}, (key,), "leave plain out") for key in ("conv.conv_offset", "conv_offset", "conv.offset_conv")),
    ],
)
def test_what_would_not_be_the_plain_convolution_is_refused(framework, options, keys, message):
    with pytest.raises(ValueError, match=message):
        loaded(CONV.but(**options), framework, STATE | {f"{key}.weight": normal(27, 4, 3, 3) for key in keys})


@pytest.mark.parametrize("name", ["DCNv3", "EquiConv2D", "DeformConvTranspose2D"])
def test_other_layers_are_refused(name):
    with pytest.raises(TypeError, match=f"for plain=True, got {name}"):
        loaded(LAYERS[name], "linen", STATE)


@pytest.mark.parametrize("option", ["mask_activation", "offset_activation"])
def test_it_loads_without_the_activation_that_the_error_names(option):
    with pytest.raises(ValueError, match=f"build it without {option}$"):
        loaded(CONV.but(**{option: jax.nn.sigmoid}), "linen", STATE)
    assert_close(loaded(CONV, "linen", STATE), torch_convolution(*CONV.inputs, *STATE.values()))


def test_the_error_for_a_missing_predictor_names_the_option():
    with pytest.raises(ValueError, match="pass plain=True"):
        convert_torch_state(CONV.linen(), STATE, "conv")
