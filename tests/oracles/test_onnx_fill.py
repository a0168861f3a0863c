"""`fill_value`, `map_coordinates` and a `vmap` over channels in exported models."""

from functools import partial

import jax
import numpy as np
import pytest
from support.checks import assert_close
from support.onnx_export import Exported, normal

import jax_deform as jd
import jax_deform.onnx
from jax_deform import compat

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize(
    ("function", "axes"),
    [
        (partial(jd.warp, fill_value=3), []),
        (partial(jd.warp, fill_value=np.nan), ["b, h, w"] * 2),
        (partial(jd.resample, fill_value=-np.inf, boundary=("wrap", "zeros")), []),
        (partial(jd.resample, fill_value=3, method="cubic"), ["b, h, w", "b, rows, columns"]),
        (lambda x, flow: jd.warp(x, flow, fill_value=x[0, 0, 0, 0], method="nearest"), []),
    ],
    ids=["finite", "nan", "inf", "cubic", "traced"],
)
def test_a_fill(function, axes):
    x, moves = normal(2, 5, 6, 3), 2 * normal(2, 5, 6, 2)
    moves[0, 0], moves[0, 1, :4, 1] = 0, (1e9, -1e19, 3e38, 1)
    assert_close(Exported(function, [x, moves], axes)(x, moves), function(x, moves), 1e-4)


def test_labels_with_a_fill():
    arrays = [np.int32([[997], [16777217], [-5]]), np.float32([[1], [0], [1]])]
    y = Exported(partial(jd.warp, method="nearest", fill_value=2**31 - 1), arrays)(*arrays)
    np.testing.assert_array_equal(y, np.int32([[16777217], [16777217], [2**31 - 1]]), strict=True)


@pytest.mark.parametrize(("order", "mode"), [(1, "constant"), (0, "mirror")])
def test_map_coordinates_over_channels(order, mode):
    def function(image, rows, columns):
        return jax.vmap(lambda plane: compat.map_coordinates(plane, [rows, columns], order, mode, 2.0), -1, -1)(image)

    arrays = [normal(5, 6, 3), np.round(8 * normal(4, 7)) / 2, np.int32([-9, -1, 0, 3, 5, 6, 20])]
    Exported(function, arrays).check(arrays)
