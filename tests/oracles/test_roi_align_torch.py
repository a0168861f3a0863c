"""`compat.roi_align` against torchvision's, in float64, in results and gradients."""

import jax
import numpy as np
import pytest
import torch
import torchvision
from support.checks import assert_close, random_like

from jax_deform import compat

pytestmark = pytest.mark.oracle

EMPTY, THIN = [[3, 3, 3, 3], [2, 5, 9, 5]], [[1, 2, 1.01, 9], [0.3, 4, 12, 4.2]]
INVERTED, OVERSIZED = [[8, 7, 2, 1], [8, 1, 2, 7]], [[-40, -30, 50, 60], [-300, 2, 9, 500]]
IMAGES = np.random.default_rng(0).normal(size=(3, 17, 11, 13))  # Channels enough for the CPU's pass by boxes.


def compare(boxes, *arguments, implementation=None):
    images = torch.tensor(IMAGES, requires_grad=True)
    expected = torchvision.ops.roi_align(images, jax.tree.map(torch.tensor, boxes), *arguments)
    cotangent = random_like(expected.detach().numpy())
    expected.backward(torch.tensor(cotangent))
    with jax.enable_x64():
        y, pullback = jax.vjp(lambda x: compat.roi_align(x, boxes, *arguments, implementation=implementation), IMAGES)
        assert_close((y, *pullback(cotangent)), (expected.detach().numpy(), images.grad.numpy()), 1e-11)


def ordinary_boxes(count):
    rng = np.random.default_rng(count)
    start = rng.uniform(-3, 12, (count, 2))
    return np.concatenate([start, start + rng.uniform(0, 12, (count, 2))], 1)


@pytest.mark.parametrize(("scale", "ratio", "aligned"), [(1, -1, False), (0.5, 0, True), (0.3, 2, False), (1, 3, True)])
def test_empty_thin_inverted_and_oversized_boxes(scale, ratio, aligned, implementation):
    # torchvision raises on a negative number of samples, which one inverted axis gives.
    inverted = INVERTED[:1] if aligned and ratio < 1 else INVERTED
    corners = np.concatenate([EMPTY, THIN, inverted, OVERSIZED, ordinary_boxes(12)])
    boxes = np.insert(corners, 0, np.arange(len(corners)) % len(IMAGES), axis=1)
    compare(boxes, (3, 2), scale, ratio, aligned, implementation=implementation)


@pytest.mark.parametrize("counts", [(4, 0, 3), (2,), (0, 0, 0)], ids=str)
def test_a_list_of_boxes_with_the_defaults(counts):
    compare([ordinary_boxes(count) for count in counts], 7)
