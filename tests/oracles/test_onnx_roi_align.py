"""`compat.roi_align` in onnxruntime, where each box must still read its own image."""

from functools import partial

import jax
import numpy as np
import pytest
from support.checks import assert_close
from support.onnx_export import Exported, normal

import jax_deform.onnx  # noqa: F401
from jax_deform import compat

pytestmark = pytest.mark.oracle

BOXES = np.float32([[2, 0.5, 1, 6, 4.25], [0, -9, 2, 3, 17], [3, 1, 1, 4, 3], [1.5, 3, 3, 3, 3], [-1, 1, 1, 4, 3]])


@pytest.mark.parametrize("axes", [(), ("n, _, h, w", "r")], ids=["static", "dynamic"])
@pytest.mark.parametrize("ratio", [-1, 2])
def test_boxes_read_their_images_and_those_out_of_range_give_nan(ratio, axes):
    pool = partial(compat.roi_align, output_size=(2, 3), sampling_ratio=ratio)
    cases = [(normal(3, 2, 6, 7), BOXES), (normal(1, 2, 5, 9), BOXES[:2])]
    exported = Exported(pool, cases[0], axes)
    for arrays in cases if axes else cases[:1]:
        assert_close(exported(*arrays), pool(*arrays))


def test_a_list_of_boxes_under_vmap():
    pool = jax.vmap(lambda x, first, second: compat.roi_align(x, [first, second], 2))
    boxes = np.stack([BOXES[:, 1:], BOXES[::-1, 1:]])
    arrays = normal(2, 2, 3, 6, 7), boxes[:, :2], boxes[:, 2:]
    Exported(pool, arrays).check(arrays)


@pytest.mark.parametrize("ratio", [-1, 2])
@pytest.mark.parametrize("huge", [1e6, np.inf])
def test_no_value_crosses_between_images(huge, ratio):
    boxes = np.float32([[image, 0.5, 0.5, 3, 3] for image in range(6)])
    exported = Exported(partial(compat.roi_align, output_size=1, sampling_ratio=ratio), [normal(6, 1, 4, 4), boxes])
    for image in range(6):
        x = np.full((6, 1, 4, 4), huge, np.float32)
        x[image] = 1
        np.testing.assert_allclose(exported(x, boxes)[image], 1, atol=1e-5)
