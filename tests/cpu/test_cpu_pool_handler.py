"""The pooling handler checks its buffers and attributes again, and stays within them whatever the grid holds."""

import jax
import numpy as np
import pytest
from support.checks import assert_close, cpu_only

from jax_deform._core.geometry import Geometry
from jax_deform._core.regions import Pooling

pytestmark = [cpu_only("calls a CPU handler"), pytest.mark.subset]

ABSENT = np.zeros(0, np.uint8)
BUFFERS = {
    "x": np.arange(24, dtype=np.float32).reshape(12, 2),
    "offset": np.zeros((1, 1, 1, 1, 2), np.float32),
    "mask": ABSENT,
    "grid": np.float32([[[2, 2, 2, 2, 0, 0, 1]]]),
    "cotangent": ABSENT,
    "earlier": ABSENT,
    "y": np.zeros((1, 1, 2), np.float32),
    "dx": ABSENT,
    "doffset": ABSENT,
    "dmask": ABSENT,
    "workspace": np.zeros(4096, np.uint8),
}
POOLING = Pooling(box_bins=(1, 1), samples=(2, 2), adaptive=False, margin=1, mean_of_kept=False, planes=2)
ATTRIBUTES = Geometry.points([(2, 3)], 1, (1,)).attributes() | POOLING.attributes()


def call(**changes):
    buffers = [changes.get(name, array) for name, array in BUFFERS.items()]
    attributes = {name: np.array(changes.get(name, value), np.int64) for name, value in ATTRIBUTES.items()}
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in buffers[6:]]
    return np.asarray(jax.ffi.ffi_call("jax_deform_cpu_pool_forward", types)(*buffers[:6], **attributes)[0])


def test_a_consistent_call():
    assert_close(call().ravel(), BUFFERS["x"][[6, 7, 9, 10]].mean(0))


@pytest.mark.parametrize("value", [np.nan, np.inf, -1, 0, 1e-30, 3e9, -3e38])
@pytest.mark.parametrize("field", range(7))
def test_any_grid_reads_only_the_image(field, value):
    grid = BUFFERS["grid"].copy()
    grid[..., field] = value
    y = call(grid=grid)
    assert np.isnan(y).all() if field < 6 and not np.isfinite(value) else ((y >= 0) & (y < 24)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"planes": [3]}, "x must be a batch"),
        ({"planes": [0]}, "planes must be"),
        ({"channels_first": [1]}, "x must have at least 3 axes"),
        ({"channels_first": [1], "x": np.zeros((2, 2, 2, 3), np.float32), "box_bins": [2, 1]}, "needs whole boxes"),
        ({"samples": [2]}, "samples must be 2 numbers"),
        ({"box_bins": [1, 0]}, "box_bins must be 2 numbers"),
        ({"grid": np.zeros((1, 1, 4), np.float32)}, "grid must be a batch"),
        ({"grid": ABSENT}, "offset and grid must both be"),
        ({"offset": np.zeros((1, 1, 3, 1, 2), np.float32)}, "groups must divide"),
        ({"mask": np.zeros((1, 1, 1, 1), np.float16)}, "mask must be float32"),
        ({"y": np.zeros((1, 1, 2), np.float16)}, "y must have the dtype of x"),
        ({"y": ABSENT}, "either y from x, or gradients"),
        ({"workspace": np.zeros(8, np.uint8)}, "workspace needs"),
    ],
)
def test_an_inconsistent_call_is_an_error(changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call(**changes)
