"""On the CPU a layer runs its plain convolutions on the native kernels, and elsewhere on XLA's."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from layers import formulas
from layers.catalogue import LAYERS
from layers.harness import FRAMEWORKS, assert_close, jit, nnx_parameters, normal, random_like, two_devices

import jax_deform

_CONV = LAYERS["DeformConv1D"]
(_X,) = _CONV.inputs


def _program(function, *arguments, platform="cpu"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", ["DeformConv2D", "DeformConvTranspose1D", "DepthDeformConv2D", "DCNv3", "DCNv4"])
def test_only_the_cpu_leaves_xlas_convolution(name, framework):
    layer = LAYERS[name]
    parameters = layer.random_parameters()
    apply = partial(layer.apply, framework)
    assert "stablehlo.convolution" not in _program(apply, parameters)
    assert _program(apply, parameters, platform="tpu").count("stablehlo.convolution") == 1
    portable = _program(partial(layer.but(implementation="xla").apply, framework), parameters)
    assert "stablehlo.convolution" in portable
    assert "@jax_deform" not in portable


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_offsets_are_the_very_ones_that_a_call_uses(framework):
    """The layer is wide enough for Winograd's algorithm, whose last digits differ from any other's."""
    layer = LAYERS["DeformConv2D"].but(normal(1, 16, 16, 32), strides=1, feature_group_count=1)
    in_two_steps = layer.but(call=lambda m, x: m(x, **dict(zip(("offset", "mask"), m.offsets(x), strict=True))))
    parameters = layer.random_parameters()
    assert "stablehlo.convolution" not in _program(partial(in_two_steps.apply, framework), parameters)
    np.testing.assert_array_equal(in_two_steps.run(framework, parameters), layer.run(framework, parameters))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", ["DeformConv1D", "DCNv3"])
def test_an_export_keeps_every_kernel_or_none(name, framework):
    def kernels(implementation, **options):
        function = jax.jit(partial(LAYERS[name].but(implementation=implementation).apply, framework))
        exported = jax.export.export(function, platforms=["cpu"], **options)(LAYERS[name].random_parameters())
        return re.findall(r"custom_call @(jax_deform\w+)", exported.mlir_module())

    assert kernels(None) == []
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_deform_cpu_forward")]
    assert kernels("native", disabled_checks=allowed) == ["jax_deform_cpu_forward"] * 2


def test_a_sublayer_that_is_called_directly_makes_no_custom_call():
    layer = _CONV.but(call=lambda module, x: module.predictor(x))
    assert "@jax_deform" not in _program(partial(layer.apply, "nnx"), _CONV.random_parameters())


@pytest.mark.subset
@pytest.mark.parametrize("name", ["DeformConv1D", "DCNv4"])
def test_derivatives_and_vmap_agree_with_xlas_convolution(name):
    layer = LAYERS[name]
    parameters, (x,) = layer.random_parameters(), layer.inputs

    def results(implementation):
        apply = partial(layer.but(implementation=implementation).apply, "nnx")
        y, pullback = jax.vjp(apply, parameters, x)
        stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), parameters)
        tangent = jax.jvp(apply, (parameters, x), (parameters, x))[1]
        return pullback(y / 10), tangent, jax.vmap(apply)(stacked, x)

    jax.tree.map(assert_close, *jit(lambda: (results(None), results("xla")))())


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_a_sharded_batch_is_not_gathered(axis_type):
    parameters, mesh = _CONV.random_parameters(), two_devices().update(axis_types=(axis_type,))
    x = jax.device_put(_X, NamedSharding(mesh, PartitionSpec("m")))

    def step(p, x):
        y, pullback = jax.vjp(lambda p: _CONV.apply("linen", p, x), p)
        return y, pullback(y)

    with jax.set_mesh(mesh):
        compiled = jit(step).lower(parameters, x).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(parameters, x)[0], formulas.expected_output(_CONV, parameters))


def test_a_replicated_predictor_in_shard_map_and_a_symbolic_batch():
    parameters = _CONV.random_parameters()
    specs = {"mesh": two_devices(), "in_specs": (PartitionSpec(), PartitionSpec("m")), "out_specs": PartitionSpec("m")}
    apply = partial(_CONV.apply, "linen")
    x = jax.device_put(_X, NamedSharding(specs["mesh"], PartitionSpec("m")))
    assert_close(jit(jax.shard_map(apply, **specs))(parameters, x), formulas.expected_output(_CONV, parameters))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 7, 4"), np.float32)
    exported = jax.export.export(jax.jit(apply), platforms=["tpu"])(parameters, symbolic)
    assert str(exported.out_avals[0].shape) == "(b, 7, 6)"


class _Doubled(nnx.Conv):
    def __call__(self, x):
        return 2 * super().__call__(x)


def _set(**attributes):
    return lambda layer: layer.predictor.set_attributes(**attributes)


@pytest.mark.parametrize(
    "change",
    [
        _set(padding="CIRCULAR", kernel_dilation=3, mask=nnx.data(np.float32(normal(3, 4, 6) > 0))),
        _set(input_dilation=2, strides=2, padding=[(2, 2)]),
        _set(dtype=jnp.bfloat16, preferred_element_type=jnp.float32),
        _set(conv_general_dilated=lambda *a, **k: -jax.lax.conv_general_dilated(*a, **k)),
        lambda layer: setattr(layer.predictor, "__class__", _Doubled),
        lambda layer: setattr(layer, "predictor", nnx.WeightNorm(layer.predictor, rngs=nnx.Rngs(0))),
        lambda layer: setattr(layer, "predictor", nnx.Sequential(layer.predictor, jnp.tanh)),
    ],
    ids=["window", "input dilation", "result type", "own hook", "subclass", "WeightNorm", "wrapped"],
)
def test_a_changed_nnx_predictor_is_honoured(change):
    graph, state = nnx.split(nnx.eval_shape(_CONV.nnx))

    def results(state):
        layer = nnx.merge(graph, state)
        change(layer)
        y, channels = layer(_X), layer.predictor(_X).astype(np.float32)
        offset, mask = channels[..., :3].reshape(2, 7, 1, 3, 1), 2 * jax.nn.sigmoid(channels[..., None, 3:])
        p = nnx_parameters(layer)
        return y, jax_deform.deform_conv(_X, offset, p["kernel"], p["bias"], mask=mask, kernel_dilation=2)

    assert_close(*jit(results)(random_like(state)))
