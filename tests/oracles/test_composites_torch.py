"""Pooling from a pyramid against torchvision's `MultiScaleRoIAlign`, and `affine_grid` against PyTorch's."""

import jax
import numpy as np
import pytest
import torch
import torchvision
from support.checks import assert_close, random_like

import jax_deform
from jax_deform import compat

pytestmark = pytest.mark.oracle


@pytest.mark.parametrize("ratio", [2, 0])
def test_multi_scale_roi_align(ratio, implementation):
    rng, strides = np.random.default_rng(0), np.array([4, 8, 16, 32])
    maps = [rng.normal(size=(2, 512 // stride, 640 // stride, 3)) for stride in strides]
    low, sides = rng.uniform(-20, 400, (2, 40, 2)), np.exp(rng.uniform(2, 6.8, (2, 40, 1)) + rng.random((2, 40, 2)))
    low[:, :4], sides[:, :4] = 8, [[224, 224], [112, 448], [112, 112], [0, 50]]
    boxes = np.concatenate([low, low + sides], -1)
    features = {str(i): torch.tensor(np.moveaxis(x, -1, 1), requires_grad=True) for i, x in enumerate(maps)}
    pool = torchvision.ops.MultiScaleRoIAlign(list(features), 3, ratio)
    expected = pool(features, list(torch.tensor(boxes)), [(512, 640)] * 2).permute(0, 2, 3, 1).reshape(2, 40, 3, 3, 3)
    cotangent = random_like(expected.detach().numpy())
    expected.backward(torch.tensor(cotangent))
    options = {"output_size": 3, "sampling_ratio": ratio, "aligned": False, "implementation": implementation}
    with jax.enable_x64():
        y, pullback = jax.vjp(
            lambda x: jax_deform.deform_roi_align(x, boxes, spatial_scale=1 / strides, **options), maps
        )
        gradients = [x.grad.permute(0, 2, 3, 1).numpy() for x in features.values()]
        assert_close((y, *pullback(cotangent)), (expected.detach().numpy(), gradients), 1e-11)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (1, 1, 1, 7), (2, 1, 3, 2, 4)], ids=str)
def test_affine_grid(size, align_corners):
    theta = torch.randn(size[0], len(size) - 2, len(size) - 1, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.affine_grid(theta.requires_grad_(), size, align_corners)
    cotangent = random_like(expected.detach().numpy())
    expected.backward(torch.tensor(cotangent))
    y, pullback = jax.vjp(
        lambda theta: compat.affine_grid(theta, torch.Size(size), align_corners), theta.detach().numpy()
    )
    assert_close((y, *pullback(cotangent)), (expected.detach().numpy(), theta.grad.numpy()))
