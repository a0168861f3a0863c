"""With finite inputs, no step of a layer makes a NaN that `jax.debug_nans` could see under `jax.disable_jit`."""

import jax
import numpy as np
import pytest
from layers.catalogue import LAYERS


# Compiling each step is slow, and the layers in one and three dimensions run the code of those in two.
@pytest.mark.parametrize("name", [name for name in LAYERS if not name.endswith(("1D", "3D"))])
def test_result_and_gradients(name):
    layer = LAYERS[name]
    passes = jax.value_and_grad(lambda parameters, inputs: layer.apply("linen", parameters, *inputs).sum(), (0, 1))
    arguments = layer.random_parameters(), layer.inputs
    with jax.debug_nans(True), jax.disable_jit():
        found = passes(*arguments)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(found))
