"""`fill_value`, `map_coordinates` and a `vmap` over channels in exported models."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.scipy import ndimage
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


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"])
def test_labels_of_every_dtype_with_a_fill(dtype):
    low, high = (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    arrays = [np.array([[0], [high], [low]], dtype), np.float32([[1], [1], [1]])]
    with jax.enable_x64(dtype.endswith("64")):
        y = Exported(partial(jd.warp, method="nearest", fill_value=1), arrays)(*arrays)
    np.testing.assert_array_equal(y, np.array([[high], [low], [1]], dtype), strict=True)


@pytest.mark.parametrize("mode", ["constant", "nearest", "wrap", "mirror", "reflect"])
def test_map_coordinates_of_a_dynamic_image_at_dynamic_points(mode):
    def arrays(height, width, points):
        rows, columns = 9 * normal(2, points)
        rows[:2] = 3e9, -1e19
        return normal(height, width), rows, columns

    exported = Exported(lambda x, *axes: compat.map_coordinates(x, axes, 1, mode), arrays(5, 6, 7), ["h, w", "q", "q"])
    for image, *axes in [arrays(5, 6, 7), arrays(9, 2, 30)]:
        assert_close(exported(image, *axes), ndimage.map_coordinates(image, axes, 1, mode))


@pytest.mark.parametrize(
    "image",
    [np.bool_([1, 0, 1, 0, 1, 0, 1]), np.int32([2**22, 0, 2**22, 0, 2**22, 0, 2**22]), np.uint8([0, 1] * 320)],
    ids=["bool", "int32", "uint8"],
)
def test_map_coordinates_blends_labels_exactly(image):
    """Whole positions read their pixel. Halves give the mean, rounded away from zero."""
    positions = np.arange(2 * len(image) - 1, dtype=np.float32) / 2
    y = Exported(lambda x, axis: compat.map_coordinates(x, [axis], 1), [image, positions])(image, positions)
    np.testing.assert_array_equal(y[::2], image, strict=True)
    np.testing.assert_array_equal(y[1::2], np.ceil(image[:-1] / 2 + image[1:] / 2).astype(image.dtype))


@pytest.mark.parametrize(("order", "mode"), [(1, "constant"), (0, "mirror")])
def test_map_coordinates_over_channels(order, mode):
    def function(image, rows, columns):
        return jax.vmap(lambda plane: compat.map_coordinates(plane, [rows, columns], order, mode, 2.0), -1, -1)(image)

    arrays = [normal(5, 6, 3), np.round(8 * normal(4, 7)) / 2, np.int32([-9, -1, 0, 3, 5, 6, 20])]
    Exported(function, arrays).check(arrays)
