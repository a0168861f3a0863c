"""Integer boxes at scales that floats round, where a last digit decides how many samples a bin has."""

import numpy as np
import pytest
import torch
import torchvision

import jax_deform
from jax_deform import compat

pytestmark = pytest.mark.oracle

IMAGE = np.random.default_rng(0).normal(size=(1, 16, 16, 20)).astype(np.float32)
STRIDES = (3, 10, 12, 14, 16)


def integer_boxes(stride, count=1500):
    """(count, 5). Half of the boxes are a whole number of the map's pixels wide and high."""
    rng = np.random.default_rng(stride)
    corners = np.sort(rng.integers(0, np.array([19, 15]) * stride, (count, 2, 2)), 1)
    corners[::2, 1] -= (corners[::2, 1] - corners[::2, 0]) % stride
    return np.insert(corners.reshape(count, 4), 0, 0, axis=1).astype(np.float32)


def assert_as_in_torchvision(y, image, boxes, *arguments):
    expected = torchvision.ops.roi_align(torch.tensor(image), torch.tensor(boxes), *arguments).numpy()
    differs = ~np.isclose(y, expected, rtol=0, atol=5e-5).all((1, 2, 3))
    assert not differs.any(), boxes[differs]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 2])
def test_integer_boxes(ratio, aligned, implementation):
    for stride in STRIDES:
        arguments = integer_boxes(stride), (1, 7), 1 / stride, ratio, aligned
        assert_as_in_torchvision(compat.roi_align(IMAGE, *arguments, implementation=implementation), IMAGE, *arguments)


@pytest.mark.parametrize("aligned", [False, True])
def test_deform_roi_align_counts_its_samples_alike(aligned):
    boxes, options = integer_boxes(14), {"output_size": 2, "spatial_scale": 1 / 14, "sampling_ratio": -1}
    y = jax_deform.deform_roi_align(IMAGE[0].transpose(1, 2, 0), boxes[:, 1:], **options, aligned=aligned)
    assert_as_in_torchvision(np.moveaxis(y, -1, 1), IMAGE, boxes, *options.values(), aligned)
