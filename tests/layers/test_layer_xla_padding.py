"""XLA's convolution on the CPU is wrong at some paddings, which the layers must keep from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.catalogue import LAYERS
from layers.harness import FRAMEWORKS, assert_close, jit, normal
from support import loops

import jax_deform


def _convolve_by_taps(x, kernel, strides, pads, dilation, groups):
    """A product for each tap, with no convolution anywhere."""
    window, margin = kernel.shape[:-2], 8
    axes = list(zip(x.shape[1:-1], window, strides, pads, dilation, strict=True))
    padded = jnp.pad(x, [(0, 0), *[(margin, margin)] * len(window), (0, 0)])
    y = 0
    for tap in np.ndindex(window):
        under_tap = (
            slice(margin - low + index * step, margin + size + high - (taps - 1 - index) * step, stride)
            for index, (size, taps, stride, (low, high), step) in zip(tap, axes, strict=True)
        )
        pixels, weights = padded[:, *under_tap], kernel[tap].reshape(kernel.shape[-2], groups, -1)
        y += jnp.einsum("...gc,cgo->...go", pixels.reshape(*pixels.shape[:-1], groups, -1), weights)
    return y.reshape(*y.shape[:-2], -1)


@pytest.mark.parametrize(
    ("size", "window", "strides", "pads", "dilation", "groups"),
    [
        pytest.param((4,), (3,), (1,), ((-2, 2),), (1,), 1, id="cropped", marks=pytest.mark.subset),
        pytest.param((6, 7), (3, 3), (2, 2), ((-2, 1), (-2, 1)), (1, 1), 2, id="cropped and grouped"),
        pytest.param((3, 4, 3), (2, 1, 2), (1, 2, 1), ((-1, 1), (0, -1), (1, 2)), (1, 1, 2), 1, id="volume"),
        pytest.param((3,), (2,), (1,), ((-4, 4),), (1,), 1, id="cropped past the image"),
        pytest.param((6, 6), (2, 2), (1, 1), ((2, 0), (2, 0)), (1, 1), 1, id="padded past the kernel"),
        pytest.param((2,), (5,), (1,), ((4, 0),), (1,), 1, id="shorter than the kernel"),
    ],
)
def test_results_and_two_derivatives(size, window, strides, pads, dilation, groups):
    x, kernel = normal(2, *size, 8 * groups), normal(*window, 8, 8) / 8

    def ours(x, kernel):
        window = {"strides": strides, "padding": pads, "kernel_dilation": dilation, "feature_group_count": groups}
        return jax_deform.deform_conv(x, None, kernel, **window, implementation="xla")

    def results(convolve, *operands):
        def gradients(*operands):
            y, pullback = jax.vjp(convolve, *operands)
            return pullback(y / 8)

        first, pullback = jax.vjp(gradients, *operands)
        return convolve(*operands), first, pullback(operands)

    expected = jit(lambda *a: results(lambda *a: _convolve_by_taps(*a, strides, pads, dilation, groups), *a))(x, kernel)
    jax.tree.map(assert_close, jit(lambda *a: results(ours, *a))(x, kernel), expected)


def _layer(padding, **options):
    return LAYERS["DeformConv2D"].but(
        normal(2, 6, 6, 2),
        **{"features": 2, "kernel_size": 2, "strides": 1, "offset_groups": 1, "feature_group_count": 1},
        padding=(padding, padding),
        **options,
    )


def _predicted(parameters, x, padding):
    kernel, bias = parameters["predictor"]["kernel"], parameters["predictor"]["bias"]
    return np.asarray(jit(lambda x: _convolve_by_taps(x, kernel, (1, 1), (padding, padding), (1, 1), 1) + bias)(x))


@pytest.mark.parametrize("padding", [(-1, 1), (2, 0)])
def test_every_way_into_a_predictor(padding):
    native, xla = _layer(padding), _layer(padding, implementation="xla")
    through_offsets = native.but(
        call=lambda module, x: module(x, **dict(zip(("offset", "mask"), module.offsets(x), strict=True)))
    )
    parameters, (x,) = native.random_parameters(), native.inputs

    def results(layer, framework):
        def step(*arguments):
            y, pullback = jax.vjp(lambda *a: layer.apply(framework, *a), *arguments)
            return y, pullback(y / 10)

        return jit(step)(parameters, x)

    expected = results(native, "linen")  # The native kernels alone.
    offset, logits = np.split(_predicted(parameters, x, padding), [8], axis=-1)
    offset, mask = offset.reshape(*offset.shape[:-1], 1, 4, 2), 2 / (1 + np.exp(-logits[..., None, :]))
    window = {"kernel": parameters["kernel"], "bias": parameters["bias"], "padding": (padding, padding)}
    assert_close(expected[0][0], loops.deform_conv(x[0], offset[0], mask=mask[0], **window))
    for layer, framework in [(native, "haiku"), (xla, "linen"), *((through_offsets, name) for name in FRAMEWORKS)]:
        jax.tree.map(assert_close, results(layer, framework), expected)


def test_an_nnx_predictor_called_directly():
    layer = _layer((-1, 1)).but(call=lambda module, x: module.predictor(x))
    parameters = _layer((-1, 1)).random_parameters()
    assert_close(layer.run("nnx", parameters), _predicted(parameters, *layer.inputs, (-1, 1)))
