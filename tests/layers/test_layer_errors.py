"""A bad option or input is refused at trace time, with its cause."""

import haiku as hk
import jax
import numpy as np
import pytest
from flax import nnx
from layers.catalogue import LAYERS, LEVELS
from layers.harness import FRAMEWORKS

import jax_deform.nnx

_CONV, _ATTENTION = LAYERS["DeformConv1D"], LAYERS["MultiScaleDeformAttention"]
_QUERY, _VALUE, _REFERENCE = _ATTENTION.inputs
_OFFSET, _MASK = np.zeros((2, 7, 1, 3, 1)), np.ones((2, 7, 1, 3))


def _refuses(layer, framework, message, error=ValueError):
    with pytest.raises(error, match=message):
        layer.trace(framework)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("DeformConv2D", {"padding": "REFLECT", "boundary": "symmetric"}, "'REFLECT' .* reflects every axis"),
        ("DeformConv2D", {"max_offset": 1, "offset_activation": abs}, "both given"),
        ("MultiScaleDeformAttention", {"project": False, "value_features": 3}, "value_features must be None"),
        ("DeformConv2D", {"padding": "CAUSAL"}, "'CAUSAL' is for 1-D layers"),
        ("DeformConv2D", {"padding": [1, 1, 1]}, r"padding .* 2 axes, got .1, 1, 1."),
        ("DeformConv2D", {"kernel_size": (3, 3, 3)}, r"kernel_(size|shape) must be an int or 2 ints"),
        ("DeformConv2D", {"strides": 0}, "strides? must be at least 1, got 0"),
        ("DeformConv2D", {"offset_groups": 3}, "offset_groups is 3, .* input features, 4"),
        ("DeformConv2D", {"feature_group_count": 3}, "feature_group_count is 3, .* input features, 4"),
        ("DeformConv2D", {"feature_group_count": 4}, "feature_group_count is 4, .* output features, 6"),
        ("DeformConv2D", {"max_offset": 0}, "max_offset must be positive"),
        ("DeformConv2D", {"boundary": "mirror"}, "boundary must be one of"),
        ("DeformConv2D", {"boundary": "edge", "padding": "CIRCULAR"}, "boundary .* 'CIRCULAR'"),
        ("DeformConv2D", {"boundary": ("zeros", "wrap"), "padding": "CIRCULAR"}, "wraps every axis"),
        ("DeformConv2D", {"mask": np.ones((3, 2))}, r"mask must have the kernel's shape, \(3, 2, 2, 6\), got \(3, 2\)"),
        ("DeformConv2D", {"implementation": "cuda"}, "implementation must be one of"),
        ("DeformConv1D", {"boundary": "wrap", "padding": "CAUSAL"}, "boundary .* reads the future"),
        ("DeformConv1D", {"boundary": "reflect", "padding": "CAUSAL"}, "boundary .* reads the future"),
        ("DeformConv1D", {"boundary": "symmetric", "padding": "CAUSAL"}, "boundary .* reads the future"),
        ("DeformConvTranspose2D", {"padding": "CIRCULAR"}, "padding must be one of 'SAME', 'VALID', got 'CIRCULAR'"),
        ("DeformConvTranspose2D", {"offset_groups": 4}, "offset_groups is 4, .* output features, 6"),
        ("DeformConvTranspose1D", {"padding": [(-9, -9)]}, "padding must leave some output"),
        ("DepthDeformConv2D", {"padding": "CIRCULAR"}, "padding must be one of"),
        ("DepthDeformConv2D", {"alpha": np.nan}, "alpha must be finite"),
        ("EquiConv2D", {"padding": 1}, "padding must be 'SAME'"),
        ("EquiConv2D", {"kernel_dilation": 2}, "kernel_dilation .* must be 1"),
        ("DCNv3", {"groups": 3}, "groups is 3, .* features, 4"),
        ("DCNv3", {"remove_center": True}, r"kernel_size must be odd .* got \(3, 2\)"),
        ("DCNv4", {"kernel_size": 1, "remove_center": True}, "above 1x1"),
        ("MultiScaleDeformAttention", {"num_heads": 4}, "num_heads is 4, .* features, 6"),
        ("MultiScaleDeformAttention", {"num_levels": 3}, "spatial_shapes must have num_levels = 3 levels"),
        ("DeformPSRoIPool", {"group_size": 3}, "square of group_size is 9, .* 8"),
        ("DeformRoIAlign", {"sampling_ratio": -2}, "sampling_ratio must be"),
    ],
)
def test_bad_option(name, options, message, framework):
    _refuses(LAYERS[name].but(**options), framework, message)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("options", [{"mask_activation": "sigmoid"}, {"modulated": "no"}, {"offset_groups": 2.0}])
def test_option_of_the_wrong_type(options, framework):
    _refuses(_CONV.but(**options), framework, f"{next(iter(options))} must be", TypeError)


@pytest.mark.parametrize("framework", ["nnx", "linen"])
@pytest.mark.parametrize("options", [{"input_dilation": 2}, {"conv_general_dilated": print}, {"precision": "best"}])
def test_flax_option_that_cannot_be_honoured(options, framework):
    _refuses(_CONV.but(**options), framework, next(iter(options)))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("DeformConv1D", {"data_format": "WCN"}, "data_format must be .* got 'WCN'"),
        ("DeformConv1D", {"padding": hk.pad.causal, "boundary": "wrap"}, "reads the future"),
        ("DeformConvTranspose1D", {"padding": hk.pad.causal}, "transposed layer, got hk.pad.causal"),
        ("DeformConvTranspose1D", {"output_shape": 20}, r"output_shape \(20,\) does not fit"),
        ("DeformConvTranspose1D", {"output_shape": 14, "padding": [(1, 1)]}, "padding must be 'SAME' or 'VALID'"),
    ],
)
def test_bad_haiku_option(name, options, message):
    _refuses(LAYERS[name].but(**options), "haiku", message)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({}, {"mask": _MASK}, "mask was given without offset"),
        ({}, {"offset": _OFFSET, "guide": np.zeros((2, 7, 4))}, "guide and offset were both given"),
        ({}, {"guide": np.zeros((2, 8, 4))}, r"guide must have .* \(2, 7\), got \(2, 8\)"),
        ({}, {"guide": np.zeros((7, 4))}, "guide must have the batch and spatial axes of x"),
        ({}, {"guide": np.zeros((3, 7, 4))}, r"guide must have .* \(2, 7\), got \(3, 7\)"),
        ({}, {"offset": _OFFSET[0]}, r"offset must have shape"),
        ({"padding": "CAUSAL"}, {"offset": _OFFSET[..., 0]}, r"offset must have shape"),
        ({"predict_offsets": False}, {}, "offset is missing"),
    ],
)
def test_bad_call(options, keywords, message, framework):
    _refuses(_CONV.but(call=lambda module, x: module(x, **keywords), **options), framework, message)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (LAYERS["DeformConv2D"].but(np.zeros((5, 4))), r"x must have shape \(\*batch, H, W, C\), got \(5, 4\)"),
        (_ATTENTION.but(_QUERY, _VALUE[:, 1:], _REFERENCE), r"value must have shape .* 18, C\) .* got \(2, 17, 6\)"),
        (_ATTENTION.but(_QUERY, _VALUE[0], _REFERENCE), "value must have shape"),
        (_ATTENTION.but(_QUERY, _VALUE, _REFERENCE[:, :, 0]), "reference must have shape"),
        (_ATTENTION.but(_QUERY, _VALUE, np.zeros((2, 5, 2, 3))), r"= \(2, 5, 2, 2\) for points, .* 2, 4\) for boxes"),
        (_ATTENTION.but(_QUERY, _VALUE, np.zeros((3, 5, 2, 2))), "reference must have shape"),
        (_ATTENTION.but(_QUERY, _VALUE, _REFERENCE, np.ones(18, bool)), r"mask must have shape"),
        (_ATTENTION.but(_QUERY, _VALUE, _REFERENCE, np.ones((3, 18), bool)), r"mask must have shape"),
        (LAYERS["DeformRoIAlign"].but(np.zeros((2, 5, 6, 4)), np.zeros((2, 5))), "boxes must have shape"),
    ],
)
def test_bad_input(layer, message, framework):
    _refuses(layer, framework, message)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_complex_input_and_traced_levels(framework):
    _refuses(_CONV.but(np.zeros((2, 7, 4), np.complex64)), framework, "x must be float32", TypeError)
    traced = _ATTENTION.but(call=lambda module, *inputs: module(*inputs, jax.numpy.ones(()) * np.array(LEVELS)))
    _refuses(traced, framework, "spatial_shapes must be static", TypeError)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("mask", [np.full((2, 18), -1e9), jax.numpy.zeros((2, 18), "bfloat16"), [[1.0] * 18] * 2])
def test_an_attention_mask_of_floats(mask, framework):
    _refuses(_ATTENTION.but(*_ATTENTION.inputs, mask), framework, "mask must be boolean .* mask == 0", TypeError)


@pytest.mark.parametrize("name", LAYERS)
def test_nnx_layers_check_their_input_width(name):
    layer = LAYERS[name]
    first, *others = layer.inputs
    with pytest.raises(ValueError, match=f"must end in the {first.shape[-1]} channels that the layer was built for"):
        jax.eval_shape(lambda: layer.call(layer.nnx(), first[..., 1:], *others))


@pytest.mark.parametrize(
    ("name", "option"),
    [("DepthDeformConv2D", "alpha"), ("DeformConv1D", "max_offset"), ("DCNv4", "offset_scale")],
)
def test_an_nnx_parameter_is_not_frozen_into_an_option(name, option):
    _refuses(LAYERS[name].but(**{option: nnx.Param(1.0)}), "nnx", f"{option} must be a plain value", TypeError)


@pytest.mark.parametrize("guide", [None, np.zeros((7, 5))])
def test_nnx_guide_width(guide):
    with pytest.raises(ValueError, match="guide_features = 3 channels"):
        jax.eval_shape(
            lambda: jax_deform.nnx.DeformConv1D(4, 6, 3, guide_features=3, rngs=nnx.Rngs(0))(
                np.zeros((7, 4)), guide=guide
            )
        )


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", ["DeformConv1D", "DeformConvTranspose2D", "DepthDeformConv2D"])
@pytest.mark.parametrize("arrays", [(_OFFSET,), (_OFFSET.tolist(), _MASK)], ids=["offset", "offset and mask"])
def test_torchvisions_call(arrays, name, framework):
    _refuses(LAYERS[name].but(call=lambda module, *x: module(*x, *arrays)), framework, "offset=offset", TypeError)


def test_an_array_is_no_out_sharding():
    _refuses(LAYERS["EquiConv2D"].but(call=lambda module, x: module(x, x)), "nnx", "out_sharding must be", TypeError)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DeformRoIAlign", {"output_size": 50000}),
        ("DeformRoIAlign", {"sampling_ratio": 2**15}),
        ("DeformPSRoIPool", {"output_size": 50000}),
        ("DeformPSRoIPool", {"samples_per_bin": 2**15}),
        ("DeformConv1D", {"kernel_size": 2**28, "padding": "CAUSAL"}),
        ("DeformConvTranspose2D", {"kernel_size": 2**14}),
        ("EquiConv2D", {"kernel_size": (2**28, 1)}),
        ("DCNv4", {"kernel_size": 2**14}),
        ("MultiScaleDeformAttention", {"num_points": 2**28}),
    ],
)
def test_a_limit_is_met_before_any_parameter_is_made(name, options, framework):
    with pytest.raises(ValueError, match="past the limit"):
        LAYERS[name].but(**options).init(framework)  # Not traced, so a parameter would take gigabytes.


@pytest.mark.parametrize("name", LAYERS)
def test_integers_past_32_bits_are_refused_and_never_cut(name):
    layer = LAYERS[name]
    x, *others = layer.inputs
    with pytest.raises(ValueError, match="holds 4,294,967,301, but without x64"):
        layer.apply("linen", layer.random_parameters(), np.full(x.shape, 2**32 + 5, np.int64), *others)
