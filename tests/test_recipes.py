"""The manual's recipes in half precision: the results and gradients of float32, rounded.

test_docs.py runs the pages, whose own assertions check the recipes in float32.
"""

import ast
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layers.harness import highest_precision, jit, normal  # noqa: F401
from support.checks import TOLERANCES, assert_close
from test_docs import PYTHON_BLOCK

import jax_deform
import jax_deform.nnx

each_half = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


@functools.cache
def definitions(page, blocks=None):
    """The imports, functions and classes in a page's first `blocks` blocks, without the examples that use them."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    statements = ast.parse("".join(PYTHON_BLOCK.findall(text)[:blocks])).body
    kept = [
        each for each in statements if isinstance(each, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)
    ]
    namespace = {"__name__": "__main__"}
    exec(compile(ast.Module(kept, []), page, "exec"), namespace)
    return namespace


def recipe(name, page="recipes.md", blocks=None, **options):
    return lambda *arrays: definitions(page, blocks)[name](*arrays, **options)


def stereo(right, disparity):
    left = jax_deform.warp(right, -disparity[..., None], fill_value=jnp.nan)
    return jnp.where(jnp.isnan(left), 0, left)


def both_passes(function, arrays):
    """The result, and the gradients under a cotangent that both half precisions hold exactly."""
    y, pullback = jax.vjp(function, *arrays)
    return y, pullback((np.round(4 * normal(*y.shape)) / 4).astype(y.dtype))


# The wide images have more columns than bfloat16 can count.
RECIPES = {
    "stereo": (stereo, normal(1, 2, 300, 2), 3 * normal(1, 2, 300)),
    "softmax_splat": (recipe("softmax_splat"), 50 * normal(4, 6, 2), normal(4, 6, 2, seed=1), 8 * normal(4, 6, 1)),
    "look_up": (
        recipe("look_up", level=1, radius=1),
        normal(1, 2, 300, 4),
        normal(1, 2, 300, 4, seed=1),
        normal(1, 2, 300, 2),
    ),
    "large costs": (recipe("look_up", level=0, radius=1), *20 + normal(2, 1, 2, 3, 256), normal(1, 2, 3, 2) / 4),
    "integrate": (recipe("integrate"), jax.image.resize(3 * normal(3, 3, 2), (12, 12, 2), "cubic")),
    "slow velocities": (recipe("integrate"), normal(4, 5, 2) / 5000),
    "rotate": (recipe("rotate", degrees=17), normal(4, 300, 1)),
    "zoom": (recipe("zoom", shape=(3, 400)), normal(2, 300, 1)),
    "dysample": (recipe("dysample"), normal(1, 2, 150, 4), normal(1, 4, 300, 2, 2) / 4),
    "deform": (
        recipe("deform", "equinox-keras.md", 1),
        normal(2, 300, 2),
        normal(2, 300, 27),
        normal(3, 3, 2, 2),
        normal(2),
    ),
    "clip": (recipe("clip", "pytorch.md", 3), 2 * normal(4, 6, 1, 9, 2)),
}


@each_half
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_in_half_precision(name, dtype):
    function, *arrays = RECIPES[name]
    halves = [np.asarray(array).astype(jnp.dtype(dtype)) for array in arrays]
    passes = jit(functools.partial(both_passes, function))
    actual, expected = passes(halves), passes([array.astype(np.float32) for array in halves])
    assert {array.dtype.name for array in jax.tree.leaves(actual)} == {dtype}
    largest = float(jnp.finfo(dtype).max)
    assert_close(actual, jax.tree.map(lambda array: array.clip(-largest, largest), expected), TOLERANCES[dtype])


@each_half
@pytest.mark.parametrize("faint", [-10, -18, -50])
def test_softmax_splatting_keeps_a_faint_pixel(faint, dtype):
    x, flow, importance = (jnp.array([row], dtype) for row in ([[10], [20]], [[0, 0], [0, 0]], [[0], [faint]]))
    y, pullback = jax.vjp(recipe("softmax_splat"), x, flow, importance)
    dx, dflow, dimportance = pullback(jnp.ones_like(y))
    assert y.ravel().tolist() == [10, 20]
    assert dx.ravel().tolist() == [1, 1]
    assert_close(dimportance, np.zeros((1, 2, 1)), 1e-5, scale=20)
    # As the first pixel starts to move right, it takes over the second: the slope is (10 - 20) / the second's weight.
    slope = max(-10 * np.exp(min(-faint, 30)), float(jnp.finfo(dtype).min))
    assert_close(dflow, [[[0, slope], [0, 0]]], TOLERANCES[dtype])


def assert_trains_alike(passes, dtype):
    """`passes(dtype)` gives a layer's result and its parameters' gradients."""
    (y, gradients), expected = passes(dtype), passes("float32")
    assert y.dtype == dtype
    assert_close((y, gradients), expected, TOLERANCES[dtype])


def eighths(*shape):
    """Small enough for a predictor's sums to be exact in half precision, so that no tap crosses into another pixel."""
    return np.round(normal(*shape)).clip(-1, 1) / 8


@each_half
@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_a_normalised_layer_in_half_precision(name, dtype):
    def passes(dtype):
        layer = jax_deform.nnx.DeformConv2D(2, 3, 3, dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0))
        graph, parameters, rest = nnx.split(definitions("fine-tuning.md")[name](layer, nnx.Rngs(1)), nnx.Param, ...)

        def call(parameters):
            return nnx.merge(graph, parameters, rest, copy=True)(8 * eighths(1, 4, 5, 2))

        return jit(functools.partial(both_passes, call))([parameters])

    assert_trains_alike(passes, dtype)


@pytest.mark.oracle
@each_half
def test_the_equinox_layer_in_half_precision(dtype):
    layer = definitions("equinox-keras.md", 2)["EquinoxDeformConv"](2, 2, 3, key=jax.random.key(0))

    def passes(dtype):
        cast = jax.tree.map(lambda array: jnp.asarray(eighths(*array.shape), dtype), layer)
        y, (gradients,) = both_passes(lambda layer: layer(jnp.asarray(8 * eighths(2, 5, 6), dtype)), [cast])
        return y, jax.tree.leaves(gradients)

    assert_trains_alike(passes, dtype)


@pytest.mark.oracle
@each_half
@pytest.mark.parametrize("policy", ["", "mixed_"], ids=["pure", "mixed"])
def test_the_keras_layer_in_half_precision(policy, dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = definitions("equinox-keras.md")["keras"]

    def passes(dtype):
        layer = definitions("equinox-keras.md")["KerasDeformConv"](
            2, 3, dtype=dtype if dtype == "float32" else policy + dtype
        )
        x = 8 * eighths(1, 5, 6, 2)
        layer.build(x.shape)
        weights = [jnp.asarray(eighths(*weight.shape), weight.dtype) for weight in layer.trainable_variables]

        def call(*weights):
            with keras.StatelessScope(list(zip(layer.trainable_variables, weights, strict=True))):
                return layer(x)

        return both_passes(call, weights)

    assert_trains_alike(passes, dtype)
