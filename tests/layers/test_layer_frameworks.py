"""The layers under their frameworks' own machinery."""

import dataclasses
from functools import partial

import haiku as hk
import jax
import jax.numpy as jnp
import jmp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from layers import formulas
from layers.catalogue import LAYERS
from layers.harness import FRAMEWORKS, assert_close, equations, jit, nnx_parameters, normal, random_like, shapes

import jax_deform.haiku
import jax_deform.linen
import jax_deform.nnx

_X = normal(2, 7, 4)


@pytest.mark.parametrize("name", LAYERS)
def test_nnx_layers_split_into_parameters_and_a_hashable_rest(name):
    layer = LAYERS[name]
    (graph, parameters, rest), (other_graph, _, _) = (
        nnx.split(nnx.eval_shape(layer.nnx), nnx.Param, ...) for _ in "ab"
    )
    assert not rest
    assert (graph, hash(graph)) == (other_graph, hash(other_graph))  # Or every new layer would compile again.
    rematerialised = nnx.remat(layer.call)
    gradients = jax.eval_shape(jax.grad(lambda p: rematerialised(nnx.merge(graph, p), *layer.inputs).sum()), parameters)
    assert shapes(nnx.to_pure_dict(gradients)) == shapes(nnx.to_pure_dict(parameters))


def test_lists_and_arrays_give_the_same_nnx_layer_as_tuples():
    def graph(*arguments, **options):
        return nnx.graphdef(
            nnx.eval_shape(lambda: jax_deform.nnx.DeformConv2D(*arguments, **options, rngs=nnx.Rngs(0)))
        )

    clean = graph(4, 6, 3, (2, 1), padding=(1, (0, 2)), boundary=("edge", "wrap"), max_offset=2.0)
    loose = {"padding": [1, np.array([0, 2])], "boundary": ["edge", "wrap"], "max_offset": jnp.float32(2)}
    assert graph(np.int64(4), np.int32(6), 3, np.array([2, 1]), **loose) == clean


@pytest.mark.parametrize("name", LAYERS)
def test_every_numeric_nnx_option_may_be_an_array(name):
    layer = LAYERS[name]
    clean = nnx.eval_shape(layer.nnx)
    values = {field.name: getattr(clean, field.name) for field in dataclasses.fields(clean)}
    arrays = {key: np.array(value) for key, value in values.items() if type(value) in (int, float, tuple)}
    assert arrays
    assert nnx.graphdef(nnx.eval_shape(lambda: type(clean)(**values | arrays, rngs=nnx.Rngs(0)))) == nnx.graphdef(clean)


def _scan_nnx(parameters, x):
    @nnx.vmap
    def create(key):
        return jax_deform.nnx.DeformConv1D(4, 4, 3, rngs=nnx.Rngs(key))

    graph, state = nnx.split(create(jax.random.split(jax.random.key(0), 2)))
    nnx.replace_by_pure_dict(state, parameters)
    step = nnx.remat(lambda x, layer: layer(x))
    return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, nnx.merge(graph, state))


def _scan_linen(parameters, x):
    scan = nn.scan(
        lambda layer, x: (layer(x), None), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
    )
    return nn.remat(jax_deform.linen.DeformConv1D)(4, 3).apply({"params": parameters}, x, method=scan)[0]


def _scan_haiku(parameters, x):
    def stack(x):
        step = hk.remat(lambda x: jax_deform.haiku.DeformConv1D(4, 3, name="conv")(x))
        return hk.layer_stack(2, name="stack")(step)(x)

    modules = {"stack/conv": parameters, "stack/conv/predictor": parameters["predictor"]}
    return hk.transform(stack).apply({name: {"w": p["kernel"], "b": p["bias"]} for name, p in modules.items()}, None, x)


@pytest.mark.subset
def test_a_rematerialised_stack_under_scan():
    layer = LAYERS["DeformConv1D"].but(features=4, kernel_dilation=1)
    stacked = random_like(jax.tree.map(lambda leaf: np.zeros((2, *leaf.shape)), layer.abstract_parameters()))

    def loop(parameters, x):
        for index in range(2):
            x = layer.apply("linen", jax.tree.map(lambda leaf, index=index: leaf[index], parameters), x)
        return x

    expected, *results = (
        jit(jax.value_and_grad(lambda p, stack=stack: stack(p, _X).mean()))(stacked)
        for stack in (loop, _scan_nnx, _scan_linen, _scan_haiku)
    )
    for result in results:
        jax.tree.map(assert_close, result, expected)


@pytest.mark.subset
def test_orbax_restores_every_layer(tmp_path):
    graph, abstract = nnx.split(nnx.eval_shape(lambda: nnx.Dict({name: layer.nnx() for name, layer in LAYERS.items()})))
    trained = {"nnx": random_like(abstract)}
    for name, layer in LAYERS.items():
        trained[f"linen {name}"] = layer.random_parameters()
        trained[f"haiku {name}"] = random_like(jax.eval_shape(layer.haiku().init, jax.random.key(0), *layer.inputs))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", trained)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "checkpoint", jax.tree.map(np.zeros_like, trained))
    jax.tree.map(np.testing.assert_array_equal, restored, trained)
    layer = nnx.merge(graph, restored["nnx"])["DeformConv1D"]
    assert_close(jit(lambda x: layer(x))(_X), formulas.expected_output(LAYERS["DeformConv1D"], nnx_parameters(layer)))


def test_set_attributes_reaches_the_operator():
    layer = nnx.eval_shape(LAYERS["DeformConv1D"].nnx)
    layer.set_attributes(implementation="neither")
    with pytest.raises(ValueError, match="implementation"):
        jax.eval_shape(lambda layer: layer(_X), layer)


def _with_precision(layer, framework, precision):
    if framework != "haiku":
        return layer.but(precision=precision)
    return layer.but(call=lambda module, *inputs: layer.call(partial(module, precision=precision), *inputs))


@pytest.mark.parametrize("name", LAYERS)
@jax.default_matmul_precision(None)
def test_precision_and_the_common_keywords_reach_everything(name):
    layer = LAYERS[name].but(implementation="XLA", reproducible=True)
    parameters = LAYERS[name].abstract_parameters()
    for framework in FRAMEWORKS:
        apply = partial(_with_precision(layer, framework, "highest").apply, framework)
        steps = list(equations(jax.make_jaxpr(apply)(parameters).jaxpr))
        operations = [step.params["of"].operation for step in steps if step.primitive.name == "jax_deform_forward"]
        assert {(operation.implementation, operation.call.reproducible) for operation in operations} == {("xla", True)}
        precisions = [step.params["precision"] for step in steps if "precision" in step.params]
        precisions += [operation.call.precision for operation in operations if "conv" in operation.name]
        assert precisions
        assert all("HIGHEST" in str(precision).upper() for precision in precisions)


@pytest.mark.parametrize("name", ["DeformConv2D", "DCNv3"])
@jax.default_matmul_precision(None)
def test_the_default_precision_is_the_platforms(name):
    layer = LAYERS[name]
    parameters = layer.random_parameters()
    lowered = jit(lambda p: [layer.apply(framework, p) for framework in FRAMEWORKS]).lower(parameters)
    assert "HIGH" not in lowered.as_text()
    expected = formulas.expected_output(layer, parameters)
    for y in lowered.compile()(parameters):
        assert np.abs(y - expected).max() < 2e-2 * np.abs(expected).max()  # TF32 rounds each factor to 11 bits.


@pytest.mark.parametrize("name", ["DeformConvTranspose1D", "DCNv3", "MultiScaleDeformAttention", "DeformRoIAlign"])
def test_an_algorithm_is_a_precision_in_every_mode(name):
    layer = LAYERS[name]
    parameters = layer.random_parameters()

    def derivatives(p):
        results = []
        for framework in FRAMEWORKS:
            apply = partial(_with_precision(layer, framework, "TF32_TF32_F32").apply, framework)
            y, tangent = jax.jvp(apply, (p,), (p,))
            results.append((tangent, jax.vjp(apply, p)[1](y)))
        return results

    text = jax.jit(derivatives).trace(parameters).lower(lowering_platforms=("cpu", "tpu")).as_text()
    assert "HIGH" in text
    assert "algorithm" not in text  # Which only some platforms compile.


@pytest.mark.parametrize("build", [nnx.jit, lambda create: lambda: nnx.eval_shape(create)], ids=["jit", "eval_shape"])
@pytest.mark.parametrize("wrap", [np.asarray, nnx.Variable], ids=["array", "variable"])
def test_an_nnx_weight_mask_is_state_however_the_layer_is_built(wrap, build):
    mask = np.float32(normal(3, 4, 6) > 0)
    given = wrap(mask)
    layer = build(
        lambda: jax_deform.nnx.DeformConv1D(4, 6, 3, mask=given, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    )()
    assert shapes(nnx.to_pure_dict(nnx.state(layer)))["mask"] == mask.shape
    if isinstance(layer.mask, jax.Array):
        expected = jax.lax.conv_general_dilated(_X, mask, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
        assert_close(jit(lambda layer: layer(_X))(layer), expected)
    else:
        assert jax.eval_shape(lambda layer: layer(_X), layer).shape == (2, 7, 6)


def test_haikus_mixed_precision_policy():
    def model(x):
        with hk.mixed_precision.push_policy(jax_deform.haiku.DeformConv1D, jmp.get_policy("p=f32,c=bf16,o=bf16")):
            return jax_deform.haiku.DeformConv1D(6, 3)(x)

    model = hk.transform(model)
    parameters = jax.eval_shape(model.init, jax.random.key(0), jnp.asarray(_X))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(parameters)} == {"float32"}
    assert jax.eval_shape(model.apply, parameters, None, _X).dtype == jnp.bfloat16


@pytest.mark.parametrize("module", [jax_deform.nnx, jax_deform.linen, jax_deform.haiku], ids=FRAMEWORKS)
def test_each_module_shows_the_layers_and_nothing_else(module):
    names = sorted([*LAYERS, *(["make_deformable", "predictor_filter"] if module is jax_deform.nnx else [])])
    assert dir(module) == sorted(name for name in vars(module) if not name.startswith("_")) == names
    assert all("*batch" in getattr(module, name).__doc__ for name in LAYERS)
