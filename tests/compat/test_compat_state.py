"""Loading state dicts: every key lands where it belongs, and whatever would compute something else is refused."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from layers import formulas
from layers.catalogue import LAYERS
from layers.harness import Layer, assert_close, jit, nnx_parameters, normal, random_like, two_devices

from jax_deform._layers.options import twice_sigmoid
from jax_deform.compat import convert_torch_state, load_torch_state

_CONV = LAYERS["DeformConv2D"].but(padding=1, mask_activation=jax.nn.sigmoid)
_PLAIN = _CONV.but(call=lambda module, x: module(x, offset=np.zeros((1, 1, 1, 1, 6, 2))), predict_offsets=False)
_ATTENTION = LAYERS["MultiScaleDeformAttention"]
_WIDE_INPUTS = normal(2, 5, 8), normal(2, 18, 8), _ATTENTION.inputs[2]
_MLP = {"offset_fc1": "offset_fc.0.", "offset_fc2": "offset_fc.2.", "offset_fc3": "offset_fc.4."}
_GATE = {"center_feature_scale_proj": "center_feature_scale_proj_"}

# A layer, and how its sublayers' keys start where that is not their name and a dot.
_MODULES = {
    "torchvision": (_PLAIN, {}),
    "mmcv": (_CONV.but(modulated=False, use_bias=False, mask_activation=jnp.exp), {"predictor": "conv_offset."}),
    "mmcv modulated": (_CONV, {"predictor": "conv_offset."}),
    "CharlesShang": (_CONV.but(padding="SAME_LOWER"), {"predictor": "conv_offset_mask."}),
    "3-D": (LAYERS["DeformConv3D"], {"predictor": "conv_offset."}),
    "DCNv3": (LAYERS["DCNv3"], {"dw_conv": "dw_conv.0.", "dw_norm": "dw_conv.1.1."} | _GATE),
    "DCNv4": (LAYERS["DCNv4"], _GATE),
    "bare DCNv4": (LAYERS["DCNv4"].but(output_bias=False, dw_kernel_size=None, center_feature_scale=False), {}),
    "attention": (_ATTENTION, {}),
    "narrow attention": (_ATTENTION.but(*_WIDE_INPUTS, features=8, num_heads=2, value_features=4), {}),
    "DCNv4 of one group": (Layer("DCNv4", (normal(1, 3, 4, 16),), {"features": 16, "groups": 1}), {}),
    "unprojected DCNv4": (LAYERS["DCNv4"].but(project=False), _GATE),
    "RoIAlign": (LAYERS["DeformRoIAlign"], _MLP | {"mask_fc1": "mask_fc.0.", "mask_fc2": "mask_fc.2."}),
    "PS-RoI": (LAYERS["DeformPSRoIPool"].but(modulated=False), _MLP),
    "modulated PS-RoI": (
        LAYERS["DeformPSRoIPool"],
        {
            "offset_mask_fc1": "offset_mask_fc.0.",
            "offset_mask_fc2": "offset_mask_fc.2.",
            "offset_mask_fc3": "offset_mask_fc.4.",
        },
    ),
}


def _as_torch(parameters, stems, prefix="net.conv."):
    state = {"net.conv2.weight": np.zeros(3)}
    for path, leaf in jax.tree.leaves_with_path(parameters):
        *sublayer, name = (entry.key for entry in path)
        stem = "".join(stems.get(part, f"{part}.") for part in sublayer)
        if name == "kernel":
            leaf = leaf.transpose(-1, -2, *range(leaf.ndim - 2))
        state[prefix + stem + ("bias" if name == "bias" else "weight")] = leaf
    return state


def _state_dict(module, prefix="net.conv."):
    """Random parameters, and the same as PyTorch would hold them."""
    layer, stems = _MODULES[module]
    parameters = layer.random_parameters()
    return parameters, _as_torch(parameters, stems, prefix)


def _nnx_layer(layer):
    graph, state = nnx.split(nnx.eval_shape(layer.nnx))
    return nnx.merge(graph, random_like(state, scale=7))


def _assert_loads(layer, state, prefix, expected):
    module = _nnx_layer(layer)
    load_torch_state(module, state, prefix)
    for parameters in (nnx_parameters(module), convert_torch_state(layer.linen(), state, prefix)):
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), parameters, expected)


@pytest.mark.parametrize("module", [pytest.param(m, marks=[pytest.mark.subset] * (m == "DCNv3")) for m in _MODULES])
def test_every_key_lands_unscaled(module):
    parameters, state = _state_dict(module)
    _assert_loads(_MODULES[module][0], state, "net.conv.", parameters)


@pytest.mark.parametrize("module", ["mmcv modulated", "3-D", "DCNv3", "attention", "RoIAlign"])
def test_haiku_gets_the_same_weights_under_its_own_names(module):
    layer, (parameters, state) = _MODULES[module][0], _state_dict(module)
    converted = layer.but(call=lambda module: convert_torch_state(module, state, "net.conv.")).haiku().apply({}, None)
    assert_close(jit(layer.haiku().apply)(converted, None, *layer.inputs), layer.run("linen", parameters))


def test_detectron2s_sibling_and_a_prefix_without_its_dot():
    parameters, state = _state_dict("mmcv modulated")
    state = {key.replace("conv.conv_offset.", "conv_offset."): value for key, value in state.items()}
    _assert_loads(_CONV, state, "net.conv", parameters)
    del parameters["predictor"]
    _assert_loads(_PLAIN, state, "net.conv", parameters)


def test_values_may_be_lists_and_take_the_param_dtype():
    parameters, state = _state_dict("torchvision", prefix="")
    expected = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), parameters)
    _assert_loads(_PLAIN.but(param_dtype=jnp.bfloat16), {k: v.tolist() for k, v in state.items()}, "", expected)


def test_an_abstract_layer_is_filled_and_a_sharded_one_stays_sharded():
    parameters, state = _state_dict("torchvision", prefix="")
    layer = nnx.eval_shape(_PLAIN.nnx)
    load_torch_state(layer, state)
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:2], ("model",)), PartitionSpec("model"))
    layer.bias.set_value(jax.device_put(np.zeros(6, np.float32), sharding))
    load_torch_state(layer, state)
    assert layer.bias[...].sharding == sharding
    jax.tree.map(np.testing.assert_array_equal, nnx_parameters(layer), parameters)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_an_abstract_layer_keeps_its_sharding(axis_type):
    parameters, state = _state_dict("torchvision", prefix="")
    mesh, spec = two_devices().update(axis_types=(axis_type,)), PartitionSpec(None, None, None, "m")
    with jax.set_mesh(mesh):
        create = _PLAIN.but(kernel_init=nnx.with_partitioning(nnx.initializers.zeros, tuple(spec))).nnx
        layer, late = nnx.eval_shape(create), nnx.eval_shape(create)
        load_torch_state(layer, state)
    assert layer.kernel[...].sharding == NamedSharding(mesh, spec)
    jax.tree.map(np.testing.assert_array_equal, nnx_parameters(layer), parameters)
    with pytest.warns(UserWarning, match="under the jax.set_mesh"):
        load_torch_state(late, state)
    late.kernel.set_value(jax.ShapeDtypeStruct(late.kernel.shape, np.float32, sharding=NamedSharding(mesh, spec)))
    load_torch_state(late, state)
    assert late.kernel[...].sharding == NamedSharding(mesh, spec)


def _assert_refuses(layer, state, message, prefix="net.conv.", error=ValueError):
    module = _nnx_layer(layer)
    before = nnx_parameters(module)
    with pytest.raises(error, match=message):
        load_torch_state(module, state, prefix)
    jax.tree.map(np.testing.assert_array_equal, nnx_parameters(module), before)
    with pytest.raises(error, match=message) as raised:
        convert_torch_state(layer.linen(), state, prefix)
    return raised.value


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        ("mmcv modulated", {"mask_activation": jnp.tanh}, "tanh: build it with mask_activation=jax.nn.sigmoid"),
        (
            "mmcv modulated",
            {"padding": "same", "kernel_dilation": (2, 3)},
            r"'SAME' with strides.* padding=..2, 2., .1, 1..",
        ),
        ("mmcv modulated", {"padding": "SAME_LOWER", "strides": 3}, "reads other pixels"),
        ("mmcv modulated", {"modulated": False}, r"conv_offset.weight.* \(24, 4, 3, 2\), got \(36, .*modulated"),
        ("mmcv modulated", {"offset_groups": 1}, "check the layer's modulated and offset_groups"),
        ("mmcv modulated", {"kernel_size": (2, 3)}, r"'net.conv.weight'. must have shape \(6, 2, 2, 3\)"),
        ("mmcv modulated", {"use_bias": False}, "has 'net.conv.bias'.* use_bias=True"),
        ("mmcv modulated", {"predict_offsets": False}, "has 'net.conv.conv_offset.weight'.* predict_offsets=True"),
        ("mmcv", {"use_bias": True}, "no key 'net.conv.bias'.* use_bias=False"),
        ("torchvision", {"predict_offsets": True}, "'net.conv_offset.weight'.* predict_offsets=False"),
        ("DCNv3", {"center_feature_scale": False}, "has 'net.conv.center_feature_scale_proj_weight'"),
        ("DCNv3", {"groups": 4}, "offset.weight.* check the layer's features, groups"),
        ("DCNv4", {"output_bias": False}, "output_bias=True"),
        ("DCNv4", {"dw_kernel_size": None}, "offset_mask_dw.weight.* dw_kernel_size"),
        ("bare DCNv4", {"dw_kernel_size": 3}, "no key 'net.conv.offset_mask_dw.weight'.* dw_kernel_size"),
        ("bare DCNv4", {"output_bias": True}, "output_bias=False"),
        ("attention", {"num_points": 2}, "sampling_offsets.weight.* num_points"),
        ("RoIAlign", {"modulated": False}, "has 'net.conv.mask_fc.0.weight'.* modulated"),
        ("RoIAlign", {"hidden_features": 8}, "hidden_features"),
        ("PS-RoI", {"modulated": True}, "modulated"),
    ],
)
def test_a_layer_built_for_other_weights_is_refused_unchanged(module, options, message):
    _assert_refuses(_MODULES[module][0].but(**options), _state_dict(module)[1], message)


def _split_predictor(state, modulated):
    """mmcv's keys as BiRefNet's, or without the mask as ALIKED's."""
    renamed = {}
    for name in ("weight", "bias"):
        offsets, logits = np.split(state[f"net.conv.conv_offset.{name}"], [24])
        parts = {"regular_conv": state[f"net.conv.{name}"], "offset_conv": offsets}
        parts |= {"modulator_conv": logits} if modulated else {}
        renamed |= {f"net.conv.{part}.{name}": value for part, value in parts.items()}
    return renamed


def _with_scales(state):
    return state | {"net.conv.n_points_scale": [1 / 2] * 2 + [1 / 6] * 6}


_BIREFNET, _ALIKED = (functools.partial(_split_predictor, modulated=modulated) for modulated in (True, False))
_DEFAULT_MASK = {"mask_activation": twice_sigmoid}


@pytest.mark.parametrize("framework", ["linen", "haiku"])
@pytest.mark.parametrize(
    ("module", "rename", "options", "advice"),
    [
        ("mmcv modulated", dict, {"mask_activation": jnp.tanh}, "build it with (.*)"),
        ("mmcv modulated", dict, {"padding": "SAME", "kernel_dilation": (2, 3)}, "usually (.*)"),
        ("3-D", dict, {"padding": "SAME", "strides": 2}, "usually (.*)"),
        ("mmcv modulated", dict, {"use_bias": False}, "build it with (.*)"),
        ("mmcv modulated", dict, {"predict_offsets": False}, "build it with (.*)"),
        ("mmcv", dict, {"use_bias": True}, "build the layer with (.*)"),
        ("torchvision", dict, {"predict_offsets": True}, "DeformConv2d build the layer with (.*)"),
        ("mmcv modulated", _BIREFNET, _DEFAULT_MASK | {"modulated": False}, "with (.*) and no offset_activation"),
        ("mmcv modulated", _BIREFNET, _DEFAULT_MASK | {"predict_offsets": False}, "build it with (.*)"),
        ("mmcv modulated", _ALIKED, {}, r"with (modulated=\w+) and .* 4: (.*)\. The nearest"),
        ("mmcv modulated", _ALIKED, {"predict_offsets": False}, r"with (.*), and .* (modulated=\w+) and .* 4: (.*)"),
        ("mmcv modulated", _ALIKED, {"modulated": False}, "does not clip, pass (.*)"),
        ("DCNv4", dict, {"output_bias": False}, "build it with (.*)"),
        ("bare DCNv4", dict, {"output_bias": True}, "build the layer with (.*)"),
        ("DCNv4", dict, {"project": False}, "build it with (.*)"),
        ("unprojected DCNv4", dict, {"project": True}, r"build the layer with (project=\w+)"),
        ("attention", _with_scales, {}, "build it with (.*)"),
    ],
)
def test_a_layer_loads_once_it_is_built_as_the_error_says(module, rename, options, advice, framework):
    """The advised options go to the framework's constructor as they are written."""
    layer, state = _MODULES[module][0].but(**options), rename(_state_dict(module)[1])
    if framework == "haiku" and layer.options.get("padding") == 1:
        layer = layer.but(padding=(1, 1))

    def convert(**advised):
        def rebuilt(module, *_):
            fields = {field.name: getattr(module, field.name) for field in dataclasses.fields(module) if field.init}
            return convert_torch_state(type(module)(**fields | advised), state, "net.conv.")

        return rebuilt(layer.linen()) if framework == "linen" else layer.but(call=rebuilt).haiku().apply({}, None)

    with pytest.raises(ValueError, match=advice) as raised:
        convert()
    advised = eval(f"dict({', '.join(re.search(advice, str(raised.value)).groups())})")
    stored = [value for key, value in state.items() if key.startswith("net.conv.") and not key.endswith("_scale")]
    assert sum(map(np.size, jax.tree.leaves(convert(**advised)))) == sum(map(np.size, stored))


def test_the_default_mask_activation_is_refused():
    _assert_refuses(LAYERS["DeformConv2D"].but(padding=1), _state_dict("mmcv modulated")[1], "is twice_sigmoid")


def test_a_bad_state_dict_is_refused_and_nothing_changes():
    _, state = _state_dict("mmcv modulated")
    last = "net.conv.conv_offset.bias"
    _assert_refuses(
        _CONV, state, "no key 'conv.weight': check prefix.* nearest keys .*'net.conv.weight'", prefix="conv"
    )
    _assert_refuses(_CONV, {key: value for key, value in state.items() if key != last}, f"no key '{last}'")
    _assert_refuses(_CONV, state | {last: np.zeros(35)}, rf"{last}'. must have shape \(36,\), got \(35,\)")
    _assert_refuses(_CONV, state | {last: np.zeros(36, complex)}, f"{last}'. must be float32", error=TypeError)
    _assert_refuses(_CONV, state | {"net.conv_offset.weight": np.zeros(1)}, "one of the predictor keys .* got 2")
    _assert_refuses(_CONV, list(state.items()), "state_dict must map keys to arrays", error=TypeError)
    _assert_refuses(_CONV, state, "prefix must be a string", prefix=None, error=TypeError)


@pytest.mark.parametrize("name", ["DeformConvTranspose2D", "EquiConv2D"])
def test_layers_without_a_counterpart(name):
    _assert_refuses(LAYERS[name], {}, f"got {name}, which has none", error=TypeError)


def test_each_loader_points_to_the_other():
    with pytest.raises(TypeError, match=r"convert_torch_state for jax_deform\.linen"):
        load_torch_state(_CONV.linen(), {})
    with pytest.raises(TypeError, match=r"load_torch_state is for jax_deform\.nnx"):
        convert_torch_state(_nnx_layer(_CONV), {})


def test_unpadded_dcnv4_rows_are_padded_with_zeros():
    parameters, state = _state_dict("DCNv4 of one group")
    assert state["net.conv.offset_mask.weight"].shape == (32, 16)
    for leaf in parameters["offset_mask"].values():
        leaf[..., 27:] = 0

    def cut(rows):
        return {key: value[:rows] if ".offset_mask." in key else value for key, value in state.items()}

    layer = _MODULES["DCNv4 of one group"][0]
    _assert_loads(layer, cut(27), "net.conv.", parameters)
    _assert_refuses(layer, cut(28), r"offset_mask.weight.* got \(28, 16\)")


def test_a_narrow_value_proj_needs_value_features():
    layer, (parameters, state) = _MODULES["narrow attention"][0], _state_dict("narrow attention")
    assert state["net.conv.value_proj.weight"].shape == (4, 8)
    _assert_loads(layer, state, "net.conv.", parameters)
    _assert_refuses(layer.but(value_features=None), state, r"value_proj.weight.* got \(4, 8\).* value_features")


def test_point_scales_and_projections_must_be_the_layers():
    layer, (_, state) = _MODULES["attention"][0], _state_dict("attention")
    for scales, fix in (
        ([1 / 2] * 2 + [1 / 6] * 6, r"num_points=\(4, 4\): build it with num_levels=2, num_points=\(2, 6\)"),
        (jnp.array([1 / 3] * 9, jnp.bfloat16), r"build it with num_levels=3, num_points=\(3, 3, 3\)"),
        ([0] * 8, "check the checkpoint"),
    ):
        _assert_refuses(layer, state | {"net.conv.num_points_scale": scales}, fix)
    _assert_refuses(layer.but(project=False), state, "value_proj.weight.* project=True")
    bare = {key: value for key, value in state.items() if "_proj" not in key}
    _assert_refuses(layer, bare, "project=False")
    _assert_refuses(layer.but(project=False), bare | {"net.conv.output_proj.bias": 0}, "bias.* project=True")


def test_birefnets_keys_demand_its_own_mask():
    parameters, state = _state_dict("mmcv modulated")
    renamed = _BIREFNET(state)
    layer = LAYERS["DeformConv2D"].but(padding=1)
    _assert_loads(layer, renamed, "net.conv.", parameters)
    _assert_refuses(_CONV, renamed, "build it without mask_activation")
    _assert_refuses(layer.but(modulated=False), renamed, "modulated=True")
    aliked = {key: value for key, value in renamed.items() if "modulator" not in key}
    _assert_refuses(layer, aliked, "modulated=False and its clip")
    _assert_refuses(layer.but(modulated=False, predict_offsets=False), aliked, "predict_offsets=True, .* its clip")
    _assert_refuses(layer.but(predict_offsets=False), renamed, "modulator_conv.* predict_offsets=True$")
    unknown = {key.replace("modulator", "mask"): value for key, value in renamed.items()}
    for modulated in (True, False):
        _assert_refuses(layer.but(modulated=modulated), unknown, "mask_conv.weight.* shape of a mask predictor")


def test_an_offset_conv_without_a_regular_conv_is_another_modules():
    parameters, state = _state_dict("mmcv")
    state = {key.replace("conv_offset", "offset_conv"): value for key, value in state.items()}
    _assert_refuses(_MODULES["mmcv"][0], state, "one of the predictor keys")
    _assert_loads(_PLAIN.but(use_bias=False), state, "net.conv.", {"kernel": parameters["kernel"]})


def _with_regular_conv(state):
    """mmcv's keys under ALIKED's names."""
    names = {"conv.weight": "conv.regular_conv.weight", "conv_offset": "offset_conv"}
    return {re.sub("|".join(names), lambda old: names[old[0]], key): value for key, value in state.items()}


def test_aliked_is_refused_without_a_bound_and_loads_with_the_clip_that_the_error_shows():
    layer = Layer("DeformConv2D", (3 * normal(1, 4, 6, 2),), {"features": 2, "kernel_size": 3, "use_bias": False})
    layer = layer.but(modulated=False)
    parameters = layer.random_parameters()
    state = _with_regular_conv(_as_torch(parameters, {"predictor": "conv_offset."}))
    error = _assert_refuses(layer, state, "offset_conv.weight.* ALIKED clips")
    clipped = layer.but(offset_activation=eval(re.search(r"offset_activation=(.*)\. For", str(error))[1]))
    _assert_loads(clipped, state, "net.conv.", parameters)
    _assert_loads(layer.but(max_offset=1.5), state, "net.conv.", parameters)
    offset, _ = formulas.predicted(parameters, *layer.inputs, modulated=False)
    assert np.abs(offset).max() > 3
    expected = formulas.convolve(*layer.inputs, parameters, offset=offset.clip(-1.5, 1.5))
    assert_close(clipped.run("linen", parameters), expected)


@pytest.mark.parametrize("dilation", [2, (1, 3)])
def test_an_undilated_predictor_is_refused_and_the_errors_advice_gives_its_result(dilation):
    x = normal(1, 5, 6, 2)
    undilated = Layer("DeformConv2D", (x,), {"features": 2, "kernel_size": 3, "mask_activation": jax.nn.sigmoid})
    parameters = undilated.random_parameters()
    state = _as_torch(parameters, {"predictor": "conv_offset_mask."})
    error = _assert_refuses(undilated.but(kernel_dilation=dilation), state, "undilated .* predict_offsets=False")

    dilated = undilated.but(kernel_dilation=dilation, predict_offsets=False)
    _assert_loads(dilated, state, "net.conv.", {name: parameters[name] for name in ("kernel", "bias")})
    names = {"x": x, "layer": _nnx_layer(dilated), "undilated": _nnx_layer(undilated)}
    for name in ("layer", "undilated"):
        load_torch_state(names[name], state, "net.conv.")
    predict, call = str(error).rpartition(": ")[2].split("; ")
    exec(predict, names)
    offset, twice_mask = formulas.predicted(parameters, x)
    assert_close(eval(call, names), formulas.convolve(x, parameters, 1, np.array(dilation), offset, twice_mask / 2))


def test_only_a_dilation_that_the_predictor_lacks_is_refused():
    parameters, state = _state_dict("mmcv modulated")
    _assert_loads(_CONV.but(kernel_dilation=2), state, "net.conv.", parameters)
    _assert_refuses(_PLAIN.but(kernel_dilation=2), state, "conv_offset.weight.* predict_offsets=True")
    _assert_refuses(_PLAIN, _state_dict("CharlesShang")[1], "conv_offset_mask.weight.* predict_offsets=True")
    row = _CONV.but(kernel_size=(1, 3), kernel_dilation=(2, 1))
    parameters = row.random_parameters()
    _assert_loads(row, _as_torch(parameters, {"predictor": "conv_offset_mask."}), "net.conv.", parameters)


@pytest.mark.parametrize(
    ("wrap", "advice"),
    [
        (lambda state: {"meta": {"loss_weight": 1}, "state_dict": state}, "state_dict['state_dict']"),
        (lambda state: {"params": state, "params_ema": state}, "state_dict['params'] or state_dict['params_ema']"),
        (lambda state: {"epoch": 3, "model": state, "critic": {"fc.weight": 0}}, "state_dict['model']"),
        (lambda state: {"optimizer": {0: {}}, "ema": {"module": state}}, "state_dict['ema']['module']"),
        (lambda state: {"model": {f"module.{key}": value for key, value in state.items()}}, "state_dict['model']"),
    ],
    ids=["state_dict", "params_ema", "model", "twice", "with another prefix"],
)
def test_a_wrapped_checkpoint_is_refused_by_its_key(wrap, advice):
    for module in ("mmcv modulated", "attention"):
        layer, (parameters, state) = _MODULES[module][0], _state_dict(module)
        _assert_refuses(layer, wrap(state), f"pass {re.escape(advice)}$")
        inner = eval(advice.partition(" or ")[0], {"state_dict": wrap(state)})
        _assert_loads(layer, inner, "net.conv." if "net.conv2.weight" in inner else "module.net.conv.", parameters)


def test_a_copy_beside_the_weights_is_no_wrapping():
    parameters, state = _state_dict("torchvision")
    _assert_loads(_PLAIN, state | {"ema": state}, "net.conv.", parameters)


@pytest.mark.parametrize("rename", [dict, _with_regular_conv], ids=["mmcv", "ALIKED"])
def test_a_predictor_that_reads_a_wider_guide(rename):
    guided = _MODULES["mmcv"][0].but(call=lambda module, x: module(x, guide=normal(2, 5, 6, 8)), offset_activation=abs)
    parameters = guided.random_parameters()
    assert parameters["predictor"]["kernel"].shape == (3, 2, 8, 24)
    state = rename(_as_torch(parameters, {"predictor": "conv_offset."}))
    _assert_loads(guided.but(guide_features=8), state, "net.conv.", parameters)
    with pytest.raises(ValueError, match="reads 4: build it with guide_features=8"):
        load_torch_state(_nnx_layer(guided), state, "net.conv.")


def test_nnx_checks_the_feature_groups():
    """To Linen, which infers its widths, these are the weights of a narrower input with a wider guide."""
    with pytest.raises(ValueError, match=r"must have shape .*feature_group_count"):
        load_torch_state(_nnx_layer(_CONV.but(feature_group_count=1)), _state_dict("mmcv modulated")[1], "net.conv.")


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        *((module, absent) for module in ("attention", "bare DCNv4") for absent in ("value_proj", "output_proj")),
        ("DCNv3", "input_proj"),
    ],
)
def test_one_projection_alone_loads_with_the_identity_that_the_error_shows(module, absent):
    layer, (parameters, state) = _MODULES[module][0], _state_dict(module)
    state = {key: value for key, value in state.items() if absent not in key}
    if module != "DCNv3":
        _assert_refuses(layer.but(project=False), state, "with project=True, and load an identity")
    error = _assert_refuses(layer, state, f"but no {absent}")
    mended = eval(str(error).rpartition("by passing ")[2], {"np": np, "state_dict": state})
    identity = {"kernel": np.eye(layer.options["features"], dtype=np.float32)}
    parameters[absent] = jax.tree.map(np.zeros_like, parameters[absent]) | identity
    _assert_loads(layer, mended, "net.conv.", parameters)


def test_a_missing_bias_loads_as_the_zeros_that_the_error_shows():
    parameters, state = _state_dict("attention")
    del state["net.conv.value_proj.bias"]
    error = _assert_refuses(_ATTENTION, state, "no key 'net.conv.value_proj.bias': for a module without")
    state["net.conv.value_proj.bias"] = eval(re.search("add (.*) under it", str(error))[1])
    parameters["value_proj"]["bias"][:] = 0
    _assert_loads(_ATTENTION, state, "net.conv.", parameters)
