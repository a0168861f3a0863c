"""`compat.affine_grid`'s arguments. tests/oracles compares its values with PyTorch's."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.checks import assert_close

from jax_deform import compat

IDENTITY = np.eye(2, 3)[None]


@pytest.mark.parametrize("align_corners", [False, True])
def test_a_half_precision_identity_reads_every_pixel_of_a_long_row(align_corners):
    image = np.float32(np.arange(1000) % 2).reshape(1, 1, 1, -1)
    grid = compat.affine_grid(IDENTITY.astype(jnp.bfloat16), list(image.shape), align_corners)
    assert_close(compat.grid_sample(image, grid, align_corners=align_corners), image, 1e-3)


def test_an_empty_batch():
    assert compat.affine_grid(IDENTITY[:0], (0, 3, 4, 5)).shape == (0, 4, 5, 2)


@pytest.mark.parametrize(
    ("size", "words"),
    [
        ((4, 5), "size must be"),
        ((2, 1, 4, 5), r"\(2, 2, 3\)"),
        ((1, 1, 3, 4, 5), r"\(1, 3, 4\)"),
        ((1, 1, 0, 5), "least 1"),
    ],
)
def test_bad_sizes(size, words):
    with pytest.raises(ValueError, match=words):
        compat.affine_grid(IDENTITY, size)
