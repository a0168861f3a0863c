"""Without x64, an integer that needs more than 32 bits is refused, and never cut to its low bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_deform
from jax_deform import compat

WIDE = 2**32 + 5
# Each reads the two pixels of a (2, 1) image, and keeps their dtype.
READERS = {
    "resample": lambda x: jax_deform.resample(x, [[0], [1]], method="nearest"),
    "warp": lambda x: jax_deform.warp(x, [[0]], method="nearest"),
    "map_coordinates": lambda x: compat.map_coordinates(x, [np.float32([[0], [1]]), 0.0], 0),
    "map_coordinates_by_jax": lambda x: compat.map_coordinates(x, [np.int32([[0], [1]]), 0], 0),
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


class Foreign:
    """An array of another library, such as a PyTorch tensor."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


SPELLINGS = {
    "int64": lambda value: np.array([[1], [value]], np.int64),
    "list": lambda value: [[1], [value]],
    "list_of_arrays": lambda value: [np.int64([1]), np.int64([value])],
    "list_with_a_jax_array": lambda value: [jnp.int32([1]), [value]],
    "foreign": lambda value: Foreign([[1], [value]]),
}


@each_reader
@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_labels_that_fit_work_and_the_others_are_refused(read, spell):
    assert read(spell(-(2**31))).tolist() == [[1], [-(2**31)]]
    for value in (WIDE, 2**31, -(2**31) - 1):
        with pytest.raises(ValueError, match=f"^(x|input) holds {value:,}, but without x64 JAX keeps it as int32"):
            read(spell(value))


@each_reader
def test_unsigned_labels_may_use_all_32_bits(read):
    assert read(np.uint64([[1], [2**32 - 256]])).tolist() == [[1], [2**32 - 256]]
    with pytest.raises(ValueError, match="keeps it as uint32"):
        read(np.uint64([[1], [2**32]]))


@each_reader
@pytest.mark.parametrize("labels", [np.int64([[1], [WIDE]]), np.uint64([[1], [WIDE]]), [[1], [WIDE]]], ids=repr)
def test_the_advice_works(read, labels):
    with pytest.raises(ValueError, match=r'jax.config.update\("jax_enable_x64", True\) first, or pass floats'):
        read(labels)
    assert read(np.array(labels, float)).tolist() == [[1], [np.float32(WIDE)]]
    jax.config.update("jax_enable_x64", True)
    try:
        assert read(labels).tolist() == [[1], [WIDE]]
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda wide: jax_deform.warp(wide, [[0]])),
        ("x", lambda wide: jax_deform.splat(wide, [[0]])),
        ("positions", lambda wide: jax_deform.resample(np.ones((9, 1)), wide)),
        ("coordinates", lambda wide: compat.map_coordinates(np.ones(9), wide, 1)),
        ("offset", lambda wide: jax_deform.deform_conv(np.ones((9, 1)), wide[None, None], np.ones((1, 1, 1)))),
        (r"boxes\[0\]", lambda wide: compat.roi_align(np.ones((1, 1, 9, 9)), [wide.repeat(4, 1)], 1)),
    ],
)
def test_integers_that_become_floats_are_not_cut_first(name, call):
    with pytest.raises(ValueError, match=f"^{name} holds {WIDE:,}"):
        call(np.int64([[WIDE]]))
