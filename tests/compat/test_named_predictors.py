"""A trained predictor is never dropped: it loads by `predictor=`, or an error names it and its advice works."""

import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layers import formulas
from layers.catalogue import LAYERS
from layers.harness import FRAMEWORKS, Layer, assert_close, normal

from jax_deform.compat import convert_torch_state, load_torch_state

X = normal(1, 4, 5, 4)
CONV = Layer("DeformConv2D", (X,), {"features": 6, "kernel_size": 3, "mask_activation": jax.nn.sigmoid})


def module(name, *shape):
    return {f"{name}.weight": normal(*shape) / 4, f"{name}.bias": normal(shape[0]) / 4}


def modules(**outputs):
    """Under "m", a 3×3 convolution from 4 channels for each name, in which "__" stands for a dot."""
    named = (module(f"m.{name.replace('__', '.')}", count, 4, 3, 3) for name, count in outputs.items())
    return {key: value for each in named for key, value in each.items()}


def loaded(layer, state, prefix, framework="linen", **options):
    """The layer's result on its inputs."""
    if framework == "nnx":
        filled = nnx.eval_shape(layer.nnx)
        load_torch_state(filled, state, prefix, **options)
        return layer.call(filled, *layer.inputs)
    if framework == "linen":
        return layer.run("linen", convert_torch_state(layer.linen(), state, prefix, **options))
    converting = layer.but(call=lambda each, *_: convert_torch_state(each, state, prefix, **options))
    return layer.haiku().apply(converting.haiku().apply({}, None), None, *layer.inputs)


def refusal(layer, state, prefix, **options):
    with pytest.raises(ValueError) as raised:
        convert_torch_state(layer.linen(), state, prefix, **options)
    return str(raised.value)


def expected(state, convolution, predictor, mask_scale=1):
    def flax(name):
        return {"kernel": state[f"{name}.weight"].transpose(2, 3, 1, 0), "bias": state[f"{name}.bias"]}

    parameters = flax(convolution) | {"predictor": flax(predictor)}
    offset, twice_mask = formulas.predicted(parameters, X)
    return formulas.convolve(X, parameters, offset=offset, mask=mask_scale * twice_mask / 2)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", ["m.offset_conv", "m.offset_net", "m.deform_conv.conv_offset2d"])
def test_both_errors_name_the_predictor_that_shifts_the_image(name, framework):
    image = np.arange(4.0, dtype=np.float32).reshape(1, 1, 4, 1)
    layer = Layer("DeformConv2D", (image,), {"features": 1, "kernel_size": 1, "use_bias": False, "modulated": False})
    state = {"m.deform_conv.weight": np.ones((1, 1, 1, 1))}
    state |= {f"{name}.weight": np.zeros((2, 1, 1, 1)), f"{name}.bias": np.array([0, 1.0])}
    assert "plain=True" not in refusal(layer, state, "m.deform_conv")
    for plain in (False, True):
        assert f"pass predictor='{name}'" in refusal(layer, state, "m.deform_conv", plain=plain)
    assert loaded(layer, state, "m.deform_conv", framework, predictor=name).ravel().tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("layer", "others", "predictor"),
    [
        ("conv", {"conv__offset_conv": 27}, "conv.offset_conv"),
        ("conv", {"offset_net__0": 27}, "offset_net.0"),
        ("conv", {"OffsetMask": 27, "fuse": 6}, "OffsetMask"),
        ("dcn", {"conv_offset": 27, "conv": 6}, "conv_offset"),
        ("conv", {"offset_conv": 27, "dcn": 6, "dcn__conv_offset": 27}, "offset_conv"),
        ("dcn", {"offset1": 27, "conv1": 6}, "offset1"),
        ("dcn2", {"offset1": 27, "dcn1": 6, "offset2": 27}, "offset2"),
        ("conv2", {"offset_conv1": 27, "conv1": 6, "offset_conv2": 27}, "offset_conv2"),
        ("cls_dcn", {"reg_offset": 27, "reg_dcn": 6, "cls_offset": 27}, "cls_offset"),
    ],
)
def test_the_advised_predictor_is_this_layers(layer, others, predictor):
    state = modules(**{layer: 6}, **others)
    for plain in (False, True):
        advised = re.findall("predictor='(.*?)'", refusal(CONV, state, f"m.{layer}", plain=plain))
        assert advised == [f"m.{predictor}"]
    assert_close(loaded(CONV, state, f"m.{layer}", predictor=advised[0]), expected(state, f"m.{layer}", advised[0]))


@pytest.mark.parametrize(
    "others",
    [
        {"conv2": 6, "conv2_offset": 27},
        {"conv2_offset": 18},
        {"conv2": 6, "offset2": 18},
        {"conv2": 6, "conv2__conv_offset": 27},
        {"deform_conv": 6, "offset_conv": 18},
        {"offset_head": 2},
        {"offset_head": 54 + 36},
        {"classes": 18, "mask_head": 9},
    ],
    ids=lambda others: " ".join(others),
)
def test_what_predicts_for_no_one_or_for_another_layer_is_no_obstacle(others):
    state, layer = modules(conv1=6, **others), CONV.but(modulated=False)
    assert "pass plain=True" in refusal(layer, state, "m.conv1")
    parameters = convert_torch_state(layer.linen(), state, "m.conv1", plain=True)
    np.testing.assert_array_equal(parameters["kernel"], state["m.conv1.weight"].transpose(2, 3, 1, 0))


def test_a_wrong_guess_is_overcome_by_leaving_its_keys_out():
    state, layer = modules(conv=6, offset_head=18), CONV.but(modulated=False)
    assert "leave its keys out" in refusal(layer, state, "m.conv", plain=True)
    assert not convert_torch_state(layer.linen(), modules(conv=6), "m.conv", plain=True)["predictor"]["kernel"].any()


@pytest.mark.parametrize(
    "others",
    [
        modules(offset_net__0=4, offset_net__2=27),
        modules(conv__conv_offset__0=4, conv__conv_offset__2=27),
        module("m.offset_conv", 27, 4, 1, 1),
        module("m.conv.conv_offset", 27, 4, 1, 1),
    ],
    ids=["a network", "a network inside", "another window", "another window inside"],
)
def test_a_predictor_that_the_layer_cannot_run_is_run_apart(others):
    state = modules(conv=6) | others
    assert "leave plain out" in refusal(CONV, state, "m.conv", plain=True)
    assert "predict_offsets=False, port the predictor" in refusal(CONV, state, "m.conv")
    offset = normal(1, 4, 5, 1, 9, 2)
    apart = CONV.but(predict_offsets=False, call=lambda layer, x: layer(x, offset=offset))
    parameters = {"kernel": state["m.conv.weight"].transpose(2, 3, 1, 0), "bias": state["m.conv.bias"]}
    assert_close(loaded(apart, state, "m.conv"), formulas.convolve(X, parameters, offset=offset))


@pytest.mark.parametrize(
    ("kernel", "offsets", "mask", "predictor"),
    [
        ("dcn", "offset_conv", "mask_conv", "m.offset_conv"),
        ("dcn", "dcn__conv_offset", "dcn__gate", None),
        ("dcn__regular_conv", "dcn__offset_conv", "dcn__mask_conv", None),
    ],
)
def test_a_mask_from_a_second_convolution_is_joined_as_the_error_says(kernel, offsets, mask, predictor):
    state = modules(**{kernel: 6, offsets: 18, mask: 9})
    for layer in (CONV, CONV.but(modulated=False)):
        message = refusal(layer, state, "m.dcn", predictor=predictor)
        parts = re.search("concatenate the weights of '(.*?)' and '(.*?)' along axis 0", message).groups()
    state |= {f"new.{key}": np.concatenate([state[f"{part}.{key}"] for part in parts]) for key in ("weight", "bias")}
    y = loaded(CONV, state, "m.dcn", predictor="new")
    assert_close(y, expected(state, f"m.{kernel.replace('__', '.')}", "new"))


def test_an_unknown_modules_mask_activation_must_be_chosen():
    state = modules(dcn=6, head=27)
    default = Layer("DeformConv2D", (X,), {"features": 6, "kernel_size": 3})
    message = refusal(default, state, "m.dcn", predictor="m.head")
    advised = re.search("usually mask_activation=(.*), or else such as mask_activation=(.*)", message).groups()
    for scale, activation in enumerate(advised, 1):
        y = loaded(default.but(mask_activation=eval(activation)), state, "m.dcn", predictor="m.head")
        assert_close(y, expected(state, "m.dcn", "m.head", scale))


@pytest.mark.parametrize("spelling", ["m.head", "m.head.", "m.head.weight"])
def test_a_named_predictor_may_lack_a_bias(spelling):
    state = modules(dcn=6, head=27)
    del state["m.head.bias"]
    predictor = convert_torch_state(CONV.linen(), state, "m.dcn", predictor=spelling)["predictor"]
    np.testing.assert_array_equal(predictor["kernel"], state["m.head.weight"].transpose(2, 3, 1, 0))
    np.testing.assert_array_equal(predictor["bias"], np.zeros(27, np.float32), strict=True)


def test_naming_a_known_predictor_chooses_it_and_keeps_its_checks():
    state = modules(dcn=6, dcn__conv_offset_mask=27) | {"m.dcn_offset.weight": np.zeros(1)}
    name = re.search("Choose with predictor='(.*?)'", refusal(CONV, state, "m.dcn"))[1]
    assert_close(loaded(CONV, state, "m.dcn", predictor=name), expected(state, "m.dcn", name))
    assert "undilated" in refusal(CONV.but(kernel_dilation=2), state, "m.dcn", predictor=name)
    assert "a plain sigmoid" in refusal(CONV.but(mask_activation=jnp.tanh), state, "m.dcn", predictor=name)
    aliked = modules(dcn__regular_conv=6, dcn__offset_conv=18)
    assert "ALIKED clips" in refusal(CONV.but(modulated=False), aliked, "m.dcn", predictor="m.dcn.offset_conv")


@pytest.mark.parametrize(
    ("layer", "options", "error", "message"),
    [
        (CONV, {"predictor": "head"}, ValueError, r"whole name .* got 'head'. The nearest names are \['m.head'"),
        (CONV, {"predictor": ""}, ValueError, "whole name"),
        (CONV, {"predictor": True}, TypeError, "predictor must be a name"),
        (CONV, {"predictor": "m.head", "plain": True}, ValueError, "leave plain out"),
        (CONV.but(predict_offsets=False), {"predictor": "m.head"}, ValueError, "predict_offsets=True"),
        (CONV.but(modulated=False), {"predictor": "m.head"}, ValueError, "check the layer's modulated"),
        (LAYERS["DCNv3"], {"predictor": "m.head"}, TypeError, "for predictor='m.head', got DCNv3"),
    ],
)
def test_a_bad_predictor(layer, options, error, message):
    with pytest.raises(error, match=message):
        convert_torch_state(layer.linen(), modules(dcn=6, head=27), "m.dcn", **options)


def test_the_advice_for_a_misplaced_predictor_loads_it():
    state, without = modules(dcn=6, offset_conv=27), CONV.but(predict_offsets=False)
    assert "predict_offsets=True and pass predictor='m.offset_conv'" in refusal(without, state, "m.dcn", plain=True)
    assert "build it with predict_offsets=True" in refusal(without, state, "m.dcn", predictor="m.offset_conv")
    assert "leave plain out" in refusal(CONV, state, "m.dcn", predictor="m.offset_conv", plain=True)
    name = re.search(r"nearest names are \['(.*?)'", refusal(CONV, state, "m.dcn", predictor="offset_conv"))[1]
    assert_close(loaded(CONV, state, "m.dcn", predictor=name), expected(state, "m.dcn", "m.offset_conv"))


def test_a_weight_that_only_looks_like_a_masks_is_left_out():
    state, layer = modules(dcn=6, dcn__conv_offset=18), CONV.but(modulated=False)
    assert "leave it out of state_dict" in refusal(layer, state | modules(dcn__gate=9), "m.dcn")
    kernel = convert_torch_state(layer.linen(), state, "m.dcn")["predictor"]["kernel"]
    np.testing.assert_array_equal(kernel, state["m.dcn.conv_offset.weight"].transpose(2, 3, 1, 0))


def test_an_activation_must_not_hold_a_traced_value():
    def convert(scale):
        layer = CONV.but(mask_activation=lambda logits: scale * jax.nn.sigmoid(logits))
        return convert_torch_state(layer.linen(), modules(dcn=6, dcn__conv_offset=27), "m.dcn")

    with pytest.raises(ValueError, match="must not depend on a traced value"):
        jax.jit(convert)(1.0)
    assert "predictor" in jax.jit(convert, static_argnums=0)(1.0)


def test_an_activation_is_judged_by_its_values():
    state = modules(dcn=6, dcn__conv_offset=27)
    copied = copy.deepcopy(CONV.nnx())
    load_torch_state(copied, state, "m.dcn")
    assert_close(copied(X), expected(state, "m.dcn", "m.dcn.conv_offset"))
    for activation in (jax.lax.logistic, lambda logits: (jnp.tanh(logits / 2) + 1) / 2):
        linen = CONV.but(mask_activation=activation).linen()
        assert "predictor" in jax.eval_shape(lambda linen=linen: convert_torch_state(linen, state, "m.dcn"))
    for activation in (jax.nn.hard_sigmoid, jax.nn.softmax, lambda logits: jax.nn.sigmoid(logits.clip(-8, 8))):
        assert "a plain sigmoid" in refusal(CONV.but(mask_activation=activation), state, "m.dcn")

    birefnet = modules(dcn__regular_conv=6, dcn__offset_conv=18, dcn__modulator_conv=9)
    doubled = CONV.but(mask_activation=lambda logits: 1 + jnp.tanh(logits / 2))
    assert "predictor" in convert_torch_state(doubled.linen(), birefnet, "m.dcn")
