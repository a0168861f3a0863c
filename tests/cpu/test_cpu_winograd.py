"""A layer's predictor runs by Winograd's algorithm: nearly exact, and with no pixel reaching beyond its windows."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import assert_equal, cpu_only, quick_jit
from support.cpu_algorithms import observed

from jax_deform._ops.conv import convolve

pytestmark = cpu_only("only the CPU kernels have Winograd's algorithm")


def _predict(x, kernel, padding="SAME"):
    options = {"precision": None, "implementation": None, "reproducible": False, "accuracy": "offsets"}
    return convolve(x, None, kernel, None, None, (1, padding), 1, **options)


def _passes(x, kernel, cotangent, padding="SAME", threads=1):
    def both(x, kernel, cotangent):
        y, pullback = jax.vjp(lambda x, kernel: _predict(x, kernel, padding), x, kernel)
        return y, *pullback(cotangent)

    with observed(threads) as ran:
        results = jax.device_get(quick_jit(both)(x, kernel, cotangent))
    return results, ran


@np.errstate(invalid="ignore")
def _exact(x, kernel, cotangent, padding=None):
    """The result and both gradients, tap by tap in float64."""
    x, kernel, cotangent = (np.asarray(a, np.float64) for a in (x, kernel, cotangent))
    padding = padding or [(n // 2, n // 2) for n in kernel.shape[:-2]]
    room = 4  # So that negative padding is a slice too.
    padded = np.pad(x, [(0, 0), *[(room, room)] * len(padding), (0, 0)])
    y, dpadded, dkernel = np.zeros_like(cotangent), np.zeros_like(padded), np.zeros_like(kernel)
    for tap in np.ndindex(kernel.shape[:-2]):
        starts = (room - low + k for k, (low, _) in zip(tap, padding, strict=True))
        window = (slice(None), *(slice(s, s + n) for s, n in zip(starts, y.shape[1:-1], strict=True)))
        y += padded[window] @ kernel[tap]
        dpadded[window] += cotangent @ kernel[tap].T
        dkernel[tap] = padded[window].reshape(-1, x.shape[-1]).T @ cotangent.reshape(-1, y.shape[-1])
    return y, dpadded[(slice(None), *[slice(room, -room)] * len(padding))], dkernel


def _arrays(shape, outputs, window=None, padding="SAME"):
    """Features after a ReLU, and a kernel that makes offsets of a few pixels."""
    rng, window = np.random.default_rng(0), window or (3,) * (len(shape) - 2)
    x = np.maximum(rng.standard_normal(shape, np.float32), 0)
    kernel = rng.standard_normal((*window, shape[-1], outputs), np.float32)
    kernel *= 3 / np.sqrt(kernel[..., 0].size)
    y = jax.eval_shape(lambda: _predict(x, kernel, padding))
    return x, kernel, rng.standard_normal(y.shape, np.float32)


def _relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


each_geometry = pytest.mark.parametrize(
    ("shape", "outputs", "window", "padding"),
    [
        pytest.param((3, 31, 33, 40), 27, None, None, marks=pytest.mark.subset, id="odd_sizes"),
        pytest.param((1, 24, 23, 300), 18, None, None, id="many_inputs"),
        pytest.param((2, 20, 28, 33), 216, None, None, id="many_outputs"),
        pytest.param((2, 30, 26, 48), 27, None, ((0, 3), (2, -1)), id="uneven_padding"),
        pytest.param((1, 5, 16, 15, 24), 108, None, None, marks=pytest.mark.subset, id="volume"),
        pytest.param((2, 3, 20, 20, 32), 36, (1, 3, 3), None, id="flat_window"),
    ],
)


@each_geometry
def test_result_and_gradients(shape, outputs, window, padding):
    arrays = _arrays(shape, outputs, window, padding or "SAME")
    results, ran = _passes(*arrays, padding or "SAME")
    assert ran == ["winograd"] * 3
    assert max(map(_relative_error, results, _exact(*arrays, padding))) < 1e-5
    assert_equal(_passes(*arrays, padding or "SAME", threads=7)[0], results)


def _sparse(array):
    """Few pixels are left, and half of those hold one channel. Masking leaves zeros of both signs."""
    rng, pixels = np.random.default_rng(1), (*array.shape[:-1], 1)
    one_channel = rng.integers(array.shape[-1], size=pixels) == np.arange(array.shape[-1])
    kept = (rng.random(pixels) < 0.04) & (one_channel | (rng.random(pixels) < 0.5))
    return (rng.standard_normal(array.shape) * kept).astype(array.dtype)


def _assert_zero_just_where_exact(found, exact):
    assert 0.2 < (exact == 0).mean() < 0.9
    assert_equal((found == 0).all(-1), (exact == 0).all(-1))


@each_geometry
def test_a_window_of_zeros_gives_exactly_zero(shape, outputs, window, padding):
    x, kernel, cotangent = _arrays(shape, outputs, window, padding or "SAME")
    arrays = _sparse(x), kernel, _sparse(cotangent)
    (results, ran), exact = _passes(*arrays, padding or "SAME"), _exact(*arrays, padding)
    assert ran == ["winograd"] * 3
    for y_or_dx in range(2):
        _assert_zero_just_where_exact(results[y_or_dx], exact[y_or_dx])
    assert max(map(_relative_error, results, exact)) < 1e-5
    assert_equal(_passes(*arrays, padding or "SAME", threads=7)[0], results)
    last_alone = quick_jit(lambda x: _predict(x, kernel, padding or "SAME"))(arrays[0][-1:])
    assert np.asarray(last_alone).tobytes() == results[0][-1:].tobytes()


@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 1), ("float16", 100), ("float32", 1e-25)])
def test_a_window_of_zeros_in_half_precision_and_beside_pixels_whose_squares_underflow(dtype, scale):
    x, kernel, cotangent = _arrays((1, 40, 40, 128), 64)
    arrays = [a.astype(jnp.dtype(dtype)) for a in (_sparse(x) * scale / 8, kernel, cotangent)]
    (y, _, _), ran = _passes(*arrays)
    assert ran == ["winograd"] * 3
    _assert_zero_just_where_exact(y, _exact(*arrays)[0])


def test_a_nan_in_the_kernel_reaches_windows_of_zeros_too():
    x, kernel, _ = _arrays((1, 24, 24, 32), 27)
    kernel[1, 1, 3, 5] = np.nan
    y = np.asarray(quick_jit(_predict)(_sparse(x), kernel))
    assert_equal(np.isnan(y), np.broadcast_to(np.arange(27) == 5, y.shape))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_rounded_once(dtype):
    arrays = [a.astype(jnp.dtype(dtype)) for a in _arrays((1, 40, 40, 128), 64)]
    results, ran = _passes(*arrays)
    assert ran == ["winograd"] * 3
    assert max(map(_relative_error, results, _exact(*arrays))) < jnp.finfo(dtype).eps / 2


@pytest.mark.parametrize("channels", [32, 95, 512])
@pytest.mark.parametrize("pattern", ["one_channel", "all_channels", "cancelling"])
@pytest.mark.parametrize("equal_weights", [False, True])
def test_no_pixel_moves_an_offset_beyond_its_windows(equal_weights, pattern, channels):
    """Each image has one such pixel, of every size and in every place of a tile. The weights add its errors up."""
    x, kernel, _ = _arrays((1, 24, 24, channels), 32)
    kernel = np.full_like(kernel, 0.02) if equal_weights else np.abs(kernel)
    signs = {
        "one_channel": np.arange(channels) == 5,
        "all_channels": 1,
        "cancelling": np.sign(np.arange(channels) - channels / 2),
    }
    sizes = [*np.geomspace(10, 1e7, 60), 1e19, 1e30, 3e38, np.inf, np.nan]
    images, outside = np.repeat(x / 8, len(sizes), 0), np.ones((len(sizes), 24, 24), bool)
    for image, far, size, (i, j) in zip(images, outside, sizes, itertools.cycle(np.ndindex(4, 4))):
        image[8 + i, 8 + j] = np.where(signs[pattern], size, 0) * np.where(signs[pattern] == 0, 1, signs[pattern])
        far[7 + i : 10 + i, 7 + j : 10 + j] = False
    with observed() as ran:
        y = np.asarray(quick_jit(_predict)(images, kernel))
    assert ran == ["winograd"]
    expected = _exact(x / 8, kernel, y[:1])[0]
    assert np.abs(y - expected)[outside].max() < 0.01
    assert np.isnan(y[-1][~outside[-1]]).all()


@pytest.mark.parametrize("outputs", [27, 216])
def test_huge_offsets_everywhere_are_computed_directly(outputs):
    x, kernel, cotangent = _arrays((2, 22, 70, 130), outputs)
    assert _relative_error(quick_jit(_predict)(x, 100 * kernel), 100 * _exact(x, kernel, cotangent)[0]) < 4e-7


def test_an_image_keeps_its_bits_beside_a_nan():
    x, kernel, _ = _arrays((3, 24, 26, 32), 27)
    x[1, 3, 4] = np.nan
    assert_equal(quick_jit(_predict)(x, kernel)[2], quick_jit(_predict)(x[2:], kernel)[0])


def test_a_large_cotangent_stays_fast_and_a_nan_stays_in_its_windows():
    x, kernel, cotangent = _arrays((1, 24, 24, 32), 27)
    assert _passes(x, kernel, 1e9 * cotangent)[1] == ["winograd"] * 3
    cotangent[0, 9, 9, 2] = x[0, 0, 0, 1] = np.nan
    for found, expected in zip(_passes(x, kernel, cotangent)[0], _exact(x, kernel, cotangent), strict=True):
        assert_equal(np.isnan(found), np.isnan(expected))


def test_a_kernel_for_each_image():
    x, kernel, cotangent = _arrays((2, 24, 24, 32), 27)
    x[:, 5, 5, 0], kernels = 1e6, np.stack([kernel, -kernel[::-1]])
    y = quick_jit(jax.vmap(_predict))(x[:, None], kernels)
    for i in range(2):
        assert _relative_error(y[i], _exact(x[i : i + 1], kernels[i], cotangent[:1])[0]) < 1e-5
