"""Arrays and columns of more than 2³¹ elements, checked at their far ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.checks import TOLERANCES, assert_close, both_passes

pytestmark = pytest.mark.huge


def tiled(array, *repeats):
    return jax.jit(lambda a: jnp.tile(a, repeats + (1,) * (a.ndim - len(repeats))))(array)


@op.each("conv", "transposed", "aggregate")
def test_one_full_hd_image(build):
    """Its columns have 2.4 billion elements. It repeats a small wrapping image, so its results repeat too. 12 GB."""
    features = {} if build is op.aggregate else {"features": 8}
    groups = 4 if build is op.transposed else 16  # It keeps a second copy of its offsets.
    case, repeats = build((1,), (8, 10), 128, groups=groups, boundary="wrap", **features), (1, 135, 192)
    y, pullback = case.analytic()
    cotangent = np.random.default_rng(1).normal(size=y.shape).astype(np.float32)
    expected = pullback(cotangent)
    large = case.replace(**{name: tiled(case.arrays[name], *repeats) for name in case.batched}).replace(bias=None)
    if build is op.transposed:
        large = large.with_options(output_shape=(1080, 1920))
    passes = jax.jit(both_passes(large.function(), large.floats))
    result, gradients = passes(large.arrays, tiled(cotangent, *repeats))
    assert_close(result[:, -8:, -10:], y - case.arrays.get("bias", 0))
    for name in case.batched:
        assert_close(gradients[name][:, -8:, -10:], expected[name], what=name)
    if "kernel" in gradients:  # A float32 sum of two million terms.
        assert_close(gradients["kernel"] / np.prod(repeats), expected["kernel"], 1e-3)


@op.each("conv", "aggregate")
def test_an_offset_array_of_more_than_2_to_the_31_elements(build):
    """4.3 GB of offsets, and as much for their gradient."""
    case = build((1,), (4, 4), 16, groups=16, window=7, boundary="wrap").astype("bfloat16")
    case, repeats = case.shared(case.weights, 1, 2), (1, 300, 290)
    y, pullback = case.analytic()
    large = case.replace(**{name: tiled(case.arrays[name], *repeats) for name in ("x", "offset")})
    assert large.arrays["offset"].size > 2**31
    cotangent = np.ones(y.shape, jnp.bfloat16)
    passes = jax.jit(both_passes(large.function(), ("x", "offset")))
    result, gradients = passes(large.arrays, tiled(cotangent, *repeats))
    corners = jax.tree.map(lambda array: np.asarray(array)[:, -4:, -4:], (result, gradients))
    assert_close(corners, (y, {name: pullback(cotangent)[name] for name in gradients}), TOLERANCES["bfloat16"])


def test_an_image_of_more_than_2_to_the_31_elements():
    """4.4 GB, of which only the last pixels are read."""
    case = op.sample((1,), (4, 4), 1024, boundary="wrap").astype("bfloat16", positions="float32")
    x = tiled(case.arrays["x"], 1, 365, 365)
    assert x.size > 2**31
    large = case.replace(x=x, positions=np.round(64 * case.arrays["positions"]) / 64 + 1456)
    expected, _ = case.replace(positions=large.arrays["positions"]).analytic()
    assert_close(jax.jit(large.function())(large.arrays), expected, TOLERANCES["bfloat16"])
