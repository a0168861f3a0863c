"""Sums of millions of equal terms, on which a float32 total that takes them one by one drifts and then stalls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.checks import TOLERANCES, assert_close, cpu_only

import jax_deform

TERM = 0.1  # Not a power of two, which would add up exactly for longer.


def gradients_of_the_mean(function, **shapes):
    """Each argument is given as a shape and the value that fills it."""

    def run(values):
        arrays = {name: jnp.full(shape, values[name]) for name, (shape, _) in shapes.items()}
        y, pullback = jax.vjp(lambda arrays: function(**arrays), arrays)
        (gradients,) = pullback(jnp.full_like(y, 1 / y.size))
        return {name: gradient.ravel()[0] for name, gradient in gradients.items()} | {"y": y.ravel()[0]}

    return jax.jit(run)({name: float(value) for name, (_, value) in shapes.items()})


@pytest.mark.parametrize("size", [(256, 224, 224), (1, 2048, 2048), (2**22, 1, 1)], ids=str)
def test_operands_that_every_pixel_shares(size, implementation):
    def conv(**arrays):
        return jax_deform.deform_conv(jnp.ones((*size, 1)), **arrays, boundary="edge", implementation=implementation)

    found = gradients_of_the_mean(
        conv, offset=((1, 1, 1, 1, 1, 2), 0), mask=((1, 1, 1, 1, 1), 1), kernel=((1, 1, 1, 1), 1), bias=((1,), 0)
    )
    assert_close(found, {"y": 1, "offset": 0, "mask": 1, "kernel": 1, "bias": 1})


def test_an_offset_that_every_pixel_shares(implementation):
    """Every sample lies on a slope of 3."""

    def aggregate(offset):
        x = jnp.broadcast_to(jnp.array([0.0, 3.0])[:, None], (3 * 2**20, 2, 1))
        options = {"strides": 2, "implementation": implementation}
        return jax_deform.deform_aggregate(x, offset, jnp.ones((1, 1, 1, 1)), 1, **options)

    assert_close(gradients_of_the_mean(aggregate, offset=((1, 1, 1, 1, 1), 0.5)), {"y": 1.5, "offset": 3})


@pytest.mark.parametrize(("images", "queries"), [(1, 3 * 2**20), (3 * 2**18, 1)])
@pytest.mark.parametrize("method", ["linear", "cubic"])
def test_a_pixel_that_every_sample_reads(images, queries, method, implementation):
    def resample(x):
        positions = jnp.zeros((images, queries, 1))
        return jax_deform.resample(x, positions, method=method, implementation=implementation, reproducible=True)

    assert_close(gradients_of_the_mean(resample, x=((1, 2, 1), TERM)), {"y": TERM, "x": 1})


@cpu_only("millions of boxes take too many launches on the twin")
def test_a_pixel_that_every_box_covers():
    def pool(x):
        return jax_deform.deform_roi_align(x, jnp.tile(jnp.array([0.0, 0, 1, 1]), (3 * 2**18, 1)), output_size=1)

    assert_close(gradients_of_the_mean(pool, x=((1, 1, 1), TERM)), {"y": TERM, "x": 1})


@cpu_only("a long bin takes too many launches on the twin")
@pytest.mark.parametrize("size", [(1, 4_000_000), (4_000_000, 1), (300, 700)], ids=str)
def test_one_adaptive_bin_over_a_whole_image(implementation, size):
    options = {"output_size": 1, "sampling_ratio": 0, "implementation": implementation}
    y = jax_deform.deform_roi_align(jnp.full((*size, 2), TERM), [[0, 0, size[1], size[0]]], **options)
    assert_close(y.ravel(), np.full(2, TERM))


@cpu_only("a large bin takes too many launches on the twin")
def test_a_large_bin_of_small_float16_values(implementation):
    options = {"output_size": 1, "sampling_ratio": 0, "implementation": implementation}
    x = jnp.full((200, 200, 1), 1e-4, jnp.float16)
    assert_close(jax_deform.deform_roi_align(x, [[0, 0, 200, 200]], **options).ravel(), x[0, 0], TOLERANCES["float16"])


@cpu_only("elsewhere, each of the 10⁸ samples is read")
def test_very_many_samples_of_a_bin_between_two_pixels():
    y = jax_deform.deform_roi_align(jnp.ones((2, 2, 1)), [[0.6, 0.6, 0.6, 0.6]], output_size=1, sampling_ratio=10_000)
    assert_close(y.ravel(), np.ones(1))


@op.native_in_subset
def test_very_many_points_of_one_query(implementation):
    y = jax_deform.deform_sample([[TERM]], np.zeros((1, 1, 2**20, 1), np.float32), implementation=implementation)
    assert_close(y, np.array([[TERM * 2**20]]))
