"""Integer coordinates that float32 cannot hold read their own pixel, or are refused."""

import re
from functools import partial

import jax
import numpy as np
import pytest

import jax_deform as jd


def through_a_window(operator, x, moves, *arguments, **options):
    return operator(x, moves[..., None, None, :], *arguments, **options)


# Each reads a 1-D image of one channel at `moves`, (pixels, 1), from pixel 0 or from each output's own pixel.
READERS = {
    "resample": (jd.resample, False),
    "sample": (partial(through_a_window, jd.deform_sample), False),
    "warp": (jd.warp, True),
    "conv": (partial(through_a_window, jd.deform_conv, kernel=np.ones((1, 1, 1), np.float32)), True),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(
    ("boundary", "dtype"), [("wrap", np.int32), ("reflect", np.int32), ("symmetric", np.uint32)], ids=str
)
def test_far_integers_on_an_axis_that_repeats(name, boundary, dtype):
    (read, relative), limits = READERS[name], np.iinfo(dtype)
    x = np.arange(7, dtype=np.float32)[:, None]
    moves = np.array([2**24 + 1, 500_000_003, limits.max, limits.min + 1, limits.min, 3, 12], dtype)[:, None]
    periods = np.pad(x, [(0, 77), (0, 0)], boundary)  # 84 pixels are whole periods of each boundary.
    expected = periods[(moves[:, 0].astype(np.int64) + relative * np.arange(7)) % 84]
    np.testing.assert_array_equal(read(x, moves, boundary=boundary), expected)


def test_only_the_axes_that_repeat_are_folded():
    x, positions = np.arange(15).reshape(3, 5, 1), np.int32([[[2**24 + 1, 2**24 + 1], [-4, -(2**24) - 1]]])
    y = jd.resample(x, positions, method="nearest", boundary=("edge", "wrap"))
    assert y.ravel().tolist() == [12, 3]


@pytest.mark.parametrize("name", READERS)
def test_an_axis_that_float32_cannot_index_is_refused(name):
    def trace(length, dtype):
        jax.eval_shape(READERS[name][0], *(jax.ShapeDtypeStruct((length, 1), own) for own in (np.float32, dtype)))

    with jax.enable_x64(False):
        trace(2**24, np.int32)
        trace(2**24 + 1, np.int16)
        with pytest.raises(ValueError, match=r"16,777,217 pixels.*enable x64"):
            trace(2**24 + 1, np.int32)
    with jax.enable_x64():
        trace(2**24 + 1, np.int32)


def exported(function, batch=()):
    """For a signal of any length, and as many integer moves."""
    shape = (*batch, *jax.export.symbolic_shape("w, 1"))
    return jax.export.export(jax.jit(function))(*(jax.ShapeDtypeStruct(shape, own) for own in (np.float32, np.int32)))


@pytest.mark.parametrize("name", READERS)
def test_an_exported_program_refuses_such_an_axis_when_it_gets_one(name):
    def compile_for(length):
        types = (jax.ShapeDtypeStruct((length, 1), own) for own in (np.float32, np.int32))
        jax.jit(program.call).lower(*types).compile()

    with jax.enable_x64(False):
        program = exported(partial(READERS[name][0], implementation="xla"))
        compile_for(2**24)
        with pytest.raises(ValueError, match="refining shapes") as refusal:
            compile_for(2**24 + 1)
    assert re.search("without x64.* is 16777217, past the limit of 16,777,216", str(refusal.value.__cause__))


def test_an_export_of_integer_positions_takes_vmap_and_grad():
    """The gradient of the samples' sum counts how often each pixel is read."""
    counts = jax.vmap(jax.grad(lambda x, positions: jd.resample(x, positions, implementation="xla").sum()))
    positions = np.int32([[0, 2, 2, 9], [3, 3, 3, 1]])[..., None]
    found = exported(counts, batch=(2,)).call(np.ones((2, 4, 1), np.float32), positions)
    assert found[..., 0].tolist() == [[1, 0, 2, 0], [0, 1, 0, 3]]
