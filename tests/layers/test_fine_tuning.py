"""`make_deformable` and `predictor_filter`."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from layers.catalogue import LAYERS
from layers.harness import assert_close, highest_precision, normal  # noqa: F401

from jax_deform.nnx import DCNv3, DeformConv1D, DeformConv2D, DeformConv3D, make_deformable, predictor_filter

X = normal(2, 6, 5, 4)


def conv(kernel_size=(3, 3), **options):
    return nnx.Conv(4, 4, kernel_size, bias_init=nnx.initializers.normal(), rngs=nnx.Rngs(0), **options)


class Model(nnx.Module):
    def __init__(self):
        self.predictor = conv((1, 1))
        self.shared = conv(padding="CIRCULAR")
        self.stages = nnx.List([conv(use_bias=False), self.shared, DCNv3(4, rngs=nnx.Rngs(0))])
        self.heads = nnx.data({"a": (conv((1, 2), strides=2),)})

    def __call__(self, x):
        x = self.shared(self.predictor(x))
        for stage in self.stages:
            x = stage(x)
        return self.heads["a"][0](x)


def paths(state):
    return {path for path, _ in nnx.to_flat_state(state)}


def test_a_model_keeps_its_results_parameters_and_sharing():
    model = Model()
    before, kernel, names = model(X), model.shared.kernel, paths(nnx.state(model))
    assert set(make_deformable(model)) == {("shared",), ("stages", 0), ("stages", 1), ("heads", "a", 0)}
    assert_close(nnx.jit(Model.__call__)(model, X), before)
    assert type(model.shared) is DeformConv2D and model.shared is model.stages[1] and model.shared.kernel is kernel
    assert type(model.predictor) is type(model.stages[2].dw_conv) is nnx.Conv
    assert all(path[-2] == "predictor" for path in paths(nnx.state(model)) - names) and names < paths(nnx.state(model))
    assert make_deformable(model) == []


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}, DeformConv1D),
        ({"padding": [(0, 2), 1], "strides": (2, 1), "feature_group_count": 2}, DeformConv2D),
        ({"mask": np.float32(normal(3, 3, 4, 4) > 0), "padding": "REFLECT", "precision": "highest"}, DeformConv2D),
        ({"kernel_size": (1, 2, 3), "padding": "VALID", "kernel_metadata": {"tag": "mine"}}, DeformConv3D),
    ],
)
def test_settings_and_metadata_carry_over(options, kind):
    model = nnx.Sequential(conv(**options))
    before, metadata = model(X), model.layers[0].kernel.get_metadata()
    model.layers[0].note = "the user's"
    assert make_deformable(model) == [("layers", 0)]
    assert type(model.layers[0]) is kind and model.layers[0].kernel.get_metadata() == metadata
    assert model.layers[0].note == "the user's"
    assert_close(model(X), before)


def test_where_and_options():
    model = Model()
    changed = make_deformable(model, lambda path, conv: path in [("predictor",), ("stages", 1)], offset_groups=2)
    assert set(changed) == {("predictor",), ("shared",), ("stages", 1)}
    assert model.predictor.offsets(X)[0].shape == (2, 6, 5, 2, 1, 2)


def test_keys_that_are_digits_and_the_order_of_a_dict():
    model = nnx.Sequential(nnx.Dict({"8": conv()}))
    model.plain = nnx.data({"stem": conv(), "head": [conv()]})
    assert set(make_deformable(model)) == {("layers", 0, "8"), ("plain", "stem"), ("plain", "head", 0)}
    assert list(model.plain) == ["stem", "head"] and type(model.plain["head"][0]) is DeformConv2D
    assert len(paths(nnx.state(model, predictor_filter(model)))) == 6


def test_the_filter_finds_a_layer_inside_a_subclass_of_ours():
    class Two(DeformConv2D):
        pass

    layer = Two(4, 4, 3, rngs=nnx.Rngs(0))
    layer.second = DeformConv2D(4, 4, 3, rngs=nnx.Rngs(0))
    assert len(paths(nnx.state(layer, predictor_filter(layer)))) == 4


def test_the_filter_labels_parameters_for_optax():
    model = nnx.Sequential(DeformConv2D(4, 4, 3, rngs=nnx.Rngs(0)))
    is_predictor, kernel = predictor_filter(model), model.layers[0].kernel[...]
    rates = optax.partition({True: optax.sgd(1), False: optax.sgd(0)}, lambda state: nnx.map_state(is_predictor, state))
    nnx.Optimizer(model, rates, wrt=nnx.Param).update(model, nnx.grad(lambda model: model(X).sum())(model))
    assert model.layers[0].predictor.kernel[...].any() and (model.layers[0].kernel[...] == kernel).all()


def test_an_abstract_model():
    model = nnx.eval_shape(Model)
    assert len(make_deformable(model)) == 4


class Standardised(nnx.Conv):
    pass


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Standardised(4, 4, (3, 3), rngs=nnx.Rngs(0)), "subclass"),
        (lambda: nnx.vmap(lambda _: conv())(np.arange(2)), "stacked"),
        (lambda: nnx.WeightNorm(conv(), rngs=nnx.Rngs(0)), "inside a WeightNorm"),
        (lambda: nnx.SpectralNorm(nnx.Sequential(conv()), rngs=nnx.Rngs(0)), "inside a SpectralNorm"),
        (lambda: conv(input_dilation=2), "input_dilation must be 1"),
        (lambda: conv(param_dtype="complex64"), "only real floats"),
        (lambda: conv((2,) * 4), "4 spatial axes"),
        (lambda: conv(conv_general_dilated=print), "conv_general_dilated must keep"),
    ],
)
def test_a_refusal_names_the_path_and_changes_nothing(build, words):
    model = nnx.Sequential(conv(), build())
    with pytest.raises((TypeError, ValueError), match=rf"at \('layers', 1.*{words}.*pass a `where`"):
        make_deformable(model)
    assert type(model.layers[0]) is nnx.Conv
    assert make_deformable(model, lambda path, conv: path[1] == 0) == [("layers", 0)]


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"pass nnx.Sequential\(model\)"):
        make_deformable(conv())
    with pytest.raises(TypeError, match=r"got offset_group$"):
        make_deformable(nnx.Sequential(), offset_group=2)
    with pytest.raises(TypeError, match="where must be a function"):
        make_deformable(Model(), "stages")
    with pytest.raises(TypeError, match="model must be an nnx"):
        predictor_filter(nnx.state(Model()))


@pytest.mark.parametrize(
    ("name", "sublayers"),
    [
        ("DeformConv2D", "predictor"),
        ("DeformConvTranspose1D", "predictor"),
        ("DepthDeformConv2D", "predictor"),
        ("EquiConv2D", ""),
        ("DCNv3", "dw_conv dw_norm offset mask center_feature_scale_proj"),
        ("DCNv4", "offset_mask_dw offset_mask center_feature_scale_proj"),
        ("MultiScaleDeformAttention", "sampling_offsets attention_weights"),
        ("DeformPSRoIPool", "offset_mask_fc1 offset_mask_fc2 offset_mask_fc3"),
        ("DeformRoIAlign", "offset_fc1 offset_fc2 offset_fc3 mask_fc1 mask_fc2"),
    ],
)
def test_what_the_filter_matches_in_each_layer(name, sublayers):
    layer = nnx.eval_shape(LAYERS[name].nnx)
    assert {path[0] for path in paths(nnx.state(layer, predictor_filter(layer)))} == set(sublayers.split())


def test_the_filter_trains_the_predictors_alone():
    model = Model()
    make_deformable(model)
    predictors, others = predictor_filter(model), nnx.Not(predictor_filter(model))
    optimizer, before = nnx.Optimizer(model, optax.sgd(0.1), wrt=predictors), nnx.clone(model)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(X).sum(), argnums=nnx.DiffState(0, predictors))(model))

    step(model, optimizer)
    assert model.shared.predictor.kernel[...].any() and model.heads["a"][0].predictor.kernel[...].any()
    assert ("predictor", "kernel") in paths(nnx.state(model, others))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(model, others), nnx.state(before, others))
