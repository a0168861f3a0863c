"""What is particular to EquiConv."""

import numpy as np
import pytest
from support import loops
from support import operators as op
from support.checks import assert_close, assert_equal, forward

import jax_deform


def test_where_two_taps_land():
    positions = jax_deform.sampling_positions(jax_deform.equi_offsets((8, 16), 3), 3, (8, 16))
    taps = np.asarray(positions)[2, 8, 0].reshape(3, 3, 2)
    np.testing.assert_allclose([taps[0, 0], taps[2, 1]], [[1.3396, 5.8381], [3.0671, 8]], atol=5e-5)


@pytest.mark.parametrize(
    ("shape", "window", "strides"), [((8, 16), 3, 1), ((7, 13), (2, 4), (2, 3)), ((6, 12), (5, 1), 2), ((1, 3), 1, 1)]
)
def test_offsets_follow_the_formula(shape, window, strides):
    assert_close(
        jax_deform.equi_offsets(shape, window, strides=strides), loops.equi_offsets(shape, window, strides), 1e-7
    )


def test_it_is_deform_conv_with_those_offsets():
    case = op.equi(strides=2)
    offset = jax_deform.equi_offsets((4, 8), 3, strides=2)[None]
    options = {"strides": 2, "boundary": ("edge", "wrap"), "precision": "highest"}
    assert_equal(forward(case), jax_deform.deform_conv(**case.arrays, offset=offset, **options))


@pytest.mark.parametrize("stride", [1, 2])
def test_rolling_the_panorama_rolls_the_result(stride, implementation):
    case = op.equi(size=(6, 12), strides=stride)
    y = forward(case, implementation)
    for steps in (1, 3, -2):
        rolled = case.replace(x=np.roll(case.arrays["x"], steps * stride, axis=2))
        assert_close(forward(rolled, implementation), np.roll(y, steps, axis=2), 1e-6)


@pytest.mark.parametrize(
    ("shape", "message"), [((8, 6), "less than half"), (16, "input_shape"), ((8, 16, 3), "input_shape")]
)
def test_offsets_check_their_arguments(shape, message):
    with pytest.raises(ValueError, match=message):
        jax_deform.equi_offsets(shape, 3)
