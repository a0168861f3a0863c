"""With no option, a layer exports on images of any size, as the plain convolution does."""

import jax
import pytest
from flax import nnx
from jax import export
from layers.catalogue import LAYERS
from layers.harness import normal
from support.checks import assert_close

from jax_deform import nnx as layers

IMAGE = ("b, h, w, _", (3, 7, 4, 2))
BOXES = ("b, r, _", (3, 5, 4))
POOLING = {"output_size": 2, "hidden_features": 3}
CALLS = {
    "DeformConv1D": ((2, 3, 3), {"padding": "CAUSAL"}, [("b, w, _", (3, 7, 2))]),
    "DeformConv2D": ((2, 3, 3), {"strides": (2, 1)}, [IMAGE]),
    "DeformConv3D": ((2, 3, (1, 1, 2)), {}, [("b, d, h, w, _", (1, 2, 3, 4, 2))]),
    "DeformConvTranspose1D": ((2, 3, 3), {"strides": 2, "padding": "VALID"}, [("b, w, _", (3, 7, 2))]),
    "DeformConvTranspose2D": ((2, 3, 4), {"strides": 2, "padding": 2}, [IMAGE]),
    "DepthDeformConv2D": ((2, 3, 3), {}, [IMAGE, ("b, h, w, _", (3, 7, 4, 1))]),
    "DCNv3": ((2,), {"groups": 2}, [IMAGE]),
    "DCNv4": ((2,), {"groups": 1, "remove_center": True}, [IMAGE]),
    "DeformPSRoIPool": ((2,), POOLING | {"group_size": 1}, [IMAGE, BOXES]),
    "DeformRoIAlign": ((2,), POOLING, [IMAGE, BOXES]),
    "MultiScaleDeformAttention": (
        (2,),
        {"num_heads": 2, "num_levels": 1},
        [("b, q, _", (3, 5, 2)), ("b, _, _", (3, 6, 2)), ("b, q, _, _", (3, 5, 1, 4))],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_one_export_serves_any_size(name):
    arguments, options, inputs = CALLS[name]
    patterns, arrays = [pattern for pattern, _ in inputs], [normal(*shape) for _, shape in inputs]
    levels = [[(2, 3)]] if "Attention" in name else []

    def function(implementation):
        def build():
            return getattr(layers, name)(
                *arguments, **options, precision="highest", implementation=implementation, rngs=nnx.Rngs(0)
            )

        graph, state = nnx.split(nnx.eval_shape(build))
        state = jax.tree.map(lambda parameter: 0.3 * normal(*parameter.shape), state)
        return jax.jit(lambda arrays: nnx.merge(graph, state)(*arrays, *levels))

    program = export.export(function(None))(export.symbolic_args_specs(arrays, patterns))
    assert_close(program.call(arrays), function("native")(arrays), 1e-4)


@pytest.mark.parametrize("framework", ["linen", "haiku"])
@pytest.mark.parametrize(("name", "pattern"), [("DCNv3", "b, h, w, _"), ("DeformConvTranspose3D", "b, d, h, w, _")])
def test_linen_and_haiku_layers_export_too(name, pattern, framework):
    layer = LAYERS[name]
    parameters, (x,) = layer.random_parameters(), layer.inputs
    function = jax.jit(lambda x: layer.apply(framework, parameters, x))
    program = export.export(function)(*export.symbolic_args_specs((x,), pattern))
    assert_close(program.call(x), layer.run(framework, parameters), 1e-4)
