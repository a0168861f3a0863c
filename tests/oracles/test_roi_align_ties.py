"""Integer boxes, where a last digit decides how many samples a bin has, and whether one on the margin is dropped."""

import numpy as np
import pytest
import torch
import torchvision

import jax_deform
from jax_deform import compat

pytestmark = pytest.mark.oracle

IMAGE = np.random.default_rng(0).normal(size=(1, 16, 5, 7)).astype(np.float32)
STRIDES = (1, 3, 10, 12, 14, 16)


def integer_boxes(stride, low, high, count=1500):
    """(count, 5), between these pixels of the map. Half of the boxes are a whole number of its pixels wide and high."""
    rng = np.random.default_rng(stride)
    corners = np.sort(rng.integers(low * stride, high * stride, (count, 2, 2)), 1)
    corners[::2, 1] -= (corners[::2, 1] - corners[::2, 0]) % stride
    return np.insert(corners.reshape(count, 4), 0, 0, axis=1).astype(np.float32)


def assert_as_in_torchvision(y, image, boxes, *arguments):
    expected = torchvision.ops.roi_align(torch.tensor(image), torch.tensor(boxes), *arguments).numpy()
    differs = ~np.isclose(y, expected, rtol=0, atol=5e-5).all((1, 2, 3))
    assert not differs.any(), boxes[differs]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("ratio", "bins"), [(-1, (1, 3)), (3, (7, 1))])
def test_integer_boxes_in_and_around_the_map(ratio, bins, aligned, implementation):
    for stride in STRIDES:
        arguments = integer_boxes(stride, -8, 15), bins, 1 / stride, ratio, aligned
        assert_as_in_torchvision(compat.roi_align(IMAGE, *arguments, implementation=implementation), IMAGE, *arguments)


@pytest.mark.parametrize("aligned", [False, True])
def test_deform_roi_align_counts_its_samples_alike(aligned):
    boxes, options = integer_boxes(14, 0, 4), {"output_size": 2, "spatial_scale": 1 / 14, "sampling_ratio": -1}
    y = jax_deform.deform_roi_align(IMAGE[0].transpose(1, 2, 0), boxes[:, 1:], **options, aligned=aligned)
    assert_as_in_torchvision(np.moveaxis(y, -1, 1), IMAGE, boxes, *options.values(), aligned)
