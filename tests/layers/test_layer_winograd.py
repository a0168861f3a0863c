"""Which layers' predictors take Winograd's algorithm."""

import haiku as hk
import jax
import numpy as np
import pytest
from flax import nnx
from support.checks import assert_close, assert_equal, cpu_only, quick_jit
from support.cpu_algorithms import observed

import jax_deform.haiku
import jax_deform.linen
import jax_deform.nnx

pytestmark = cpu_only("Winograd's algorithm is a pass of the CPU kernels")


@pytest.fixture
def highest_precision():
    """Replaces this folder's fixture, whose precision would rule the algorithm out."""


def _image():
    return np.random.default_rng(0).standard_normal((1, 24, 24, 32), np.float32)


def _call_layer(framework, x, **options):
    key = jax.random.key(0)
    if framework == "nnx":
        return jax_deform.nnx.DeformConv2D(32, 8, 3, **options, rngs=nnx.Rngs(key))(x)
    if framework == "linen":
        return jax_deform.linen.DeformConv2D(8, 3, **options).init_with_output(key, x)[0]
    model = hk.transform(lambda: jax_deform.haiku.DeformConv2D(8, 3, **options)(x))
    return model.apply(model.init(key), None)


@pytest.mark.parametrize(
    ("framework", "options", "expected"),
    [
        ("nnx", {}, "winograd"),
        ("linen", {"padding": "REFLECT"}, "winograd"),
        ("haiku", {}, "winograd"),
        ("nnx", {"precision": "highest"}, "plain"),
        ("nnx", {"kernel_dilation": 2}, "plain"),
        ("haiku", {"padding": [hk.pad.causal, hk.pad.same]}, "plain"),
    ],
)
def test_which_layers_take_it(framework, options, expected):
    x = _image()
    with observed() as ran:
        jax.block_until_ready(quick_jit(lambda x: _call_layer(framework, x, **options))(x))
    assert ran[0] == expected


def test_a_fresh_layer_is_the_plain_convolution():
    x = _image()
    x[0, 4, 4] = 1e30
    layer = jax_deform.nnx.DeformConv2D(32, 8, 3, use_bias=False, rngs=nnx.Rngs(0))
    assert_equal(layer(x), jax_deform.deform_conv(x, np.zeros((1, 1, 1, 1, 9, 2)), layer.kernel[...]))


def test_where_features_are_zero_the_offsets_are_too_and_take_the_right_hand_slope():
    rng, x = np.random.default_rng(0), np.zeros((1, 28, 28, 32), np.float32)
    x[0, 7:16, 9:21] = rng.standard_normal((9, 12, 32))
    predictor = 0.05 * rng.standard_normal((3, 3, 32, 27), np.float32)

    def dx(**options):
        layer = jax_deform.nnx.DeformConv2D(32, 8, 3, **options, rngs=nnx.Rngs(0))
        layer.predictor.kernel[...] = predictor
        with observed() as ran:
            gradient = jax.device_get(quick_jit(jax.grad(lambda x: layer(x).sum()))(x))
        return gradient, ran[0]

    (quick, quick_pass), (direct, direct_pass) = dx(), dx(precision="highest")
    assert (quick_pass, direct_pass) == ("winograd", "plain")
    assert_close(quick, direct, 1e-4)
