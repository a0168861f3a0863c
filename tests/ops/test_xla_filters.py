"""The plain-JAX path takes any filter as a table of polynomials. B-splines stand in for the cubic filter here."""

import jax
import numpy as np
import pytest
from scipy import interpolate, ndimage
from support.checks import assert_close

import jax_deform
from jax_deform._core import interpolation

SCIPY_MODES = {"zeros": "grid-constant", "wrap": "grid-wrap", "reflect": "mirror"}


@pytest.fixture(autouse=True)
def no_cached_programs():
    jax.clear_caches()
    yield
    jax.clear_caches()


def b_spline_table(degree):
    """Each row is one polynomial piece of the spline, from the piece at its right end to that at its left."""
    spline, fractions = interpolate.BSpline.basis_element(np.arange(degree + 2)), np.linspace(0.1, 0.9, degree + 1)
    return tuple(tuple(np.polyfit(fractions, spline(piece + fractions), degree)) for piece in range(degree, -1, -1))


@pytest.mark.parametrize(
    ("degree", "size", "boundary"),
    [(2, (5, 6), "zeros"), (2, (4, 5, 3), "wrap"), (4, (9,), "reflect"), (4, (5, 6), "wrap"), (5, (4, 5, 6), "zeros")],
    ids=str,
)
def test_a_table_of_any_width(degree, size, boundary, monkeypatch):
    monkeypatch.setattr(interpolation, "CUBIC", b_spline_table(degree))
    rng, rank = np.random.default_rng(0), len(size)
    x, cotangent = rng.normal(size=size), rng.normal(size=(2,) * (rank - 1) + (5,))
    positions = rng.uniform(-3, np.add(size, 2), (*cotangent.shape, rank))
    positions[..., 0, :] = np.round(2 * positions[..., 0, :]) / 2  # Where one polynomial piece meets the next.

    def oracle(x, positions):
        axes = np.moveaxis(positions, -1, 0)
        return ndimage.map_coordinates(x, axes, order=degree, mode=SCIPY_MODES[boundary], prefilter=False)

    def ours(x, positions):
        options = {"method": "cubic", "boundary": boundary, "implementation": "xla"}
        return jax_deform.resample(x[..., None], positions, **options)[..., 0]

    y, pullback = jax.vjp(ours, np.float32(x), np.float32(positions))
    dx = [(oracle(pixel.reshape(size), positions) * cotangent).sum() for pixel in np.eye(x.size)]
    slopes = [(oracle(x, positions + step) - oracle(x, positions - step)) / 2e-6 for step in 1e-6 * np.eye(rank)]
    expected = oracle(x, positions), np.reshape(dx, size), np.stack(slopes, -1) * cotangent[..., None]
    assert_close((y, *pullback(np.float32(cotangent))), expected)
