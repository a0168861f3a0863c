"""The recipes of docs/fine-tuning.md normalise a layer's own kernel, and leave its predictor alone."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import linen, nnx
from layers.harness import assert_close, jit, normal, random_like

import jax_deform.linen
import jax_deform.nnx

_X = normal(1, 3, 4, 2)


@pytest.fixture(scope="module")
def recipes():
    page = (Path(__file__).parents[2] / "docs/fine-tuning.md").read_text("utf-8")
    namespace = {"__name__": __name__, "nnx": nnx, "linen": linen, "jax_deform": jax_deform}
    exec(re.search(r"normalisation\n.*?```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    return namespace


def _check(loss, parameters, own, predictor):
    """`own` and `predictor` find the two kernels in a tree like `parameters`."""
    predictor(parameters)[...] = 0
    step = jit(jax.value_and_grad(loss))
    value, gradients = step(parameters)
    assert 1e-3 < np.abs(predictor(gradients)).max() < 100
    own(parameters)[...] *= 3
    assert_close(step(parameters)[0], value)


@pytest.mark.parametrize("recipe", ["weight_norm", "spectral_norm"])
def test_nnx(recipe, recipes):
    def create():
        return recipes[recipe](jax_deform.nnx.DeformConv2D(2, 8, 3, rngs=nnx.Rngs(0)), nnx.Rngs(0))

    graph, state = jax.eval_shape(lambda: nnx.split(create()))
    leaves, structure = jax.tree.flatten(state)

    def of_shape(features):
        return lambda leaves: next(leaf for leaf in leaves if leaf.shape == (3, 3, 2, features))

    def loss(leaves):
        return nnx.merge(graph, structure.unflatten(leaves))(_X).mean()

    _check(loss, random_like(leaves), of_shape(8), of_shape(27))


@pytest.mark.parametrize(
    ("recipe", "predicting"), [("LinenWeightNorm", "conv"), ("LinenSpectralNorm", "DeformConv2D_0")]
)
def test_linen(recipe, predicting, recipes):
    model = recipes[recipe]()
    _check(
        lambda variables: model.apply(variables, _X).mean(),
        random_like(jax.eval_shape(model.init, jax.random.key(0), _X)),
        lambda variables: variables["params"]["conv"]["kernel"],
        lambda variables: variables["params"][predicting]["predictor"]["kernel"],
    )
