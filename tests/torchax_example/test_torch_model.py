"""`examples/torch_model.py` against PyTorch itself, with small random models."""

import jax
import numpy as np
import pytest
import torch
import torchvision
import transformers
from support.checks import assert_close, largest, quick_jit, random_like

pytestmark = pytest.mark.torchax


@pytest.fixture(scope="module")
def example(load_example):
    return load_example("torch_model")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small_detector():
    """With a timm ResNet as its backbone, like the published one."""
    backbone = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[3, 4])
    sizes = {"d_model": 64, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 5, "num_feature_levels": 3}
    config = transformers.DeformableDetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=2, **sizes)
    model = transformers.DeformableDetrForObjectDetection(config).eval()
    with torch.no_grad():  # Its predictors start at zero, where samples lie on pixels and slopes jump.
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model


def compare(example, model, inputs, names, calls):
    """The outputs `names`, and every trainable weight's gradient. `calls` is how often the forward pass is ours."""
    outputs = model(*inputs)
    cotangents = {name: random_like(outputs[name].detach().numpy()) for name in names}
    sum((outputs[name] * torch.tensor(cotangents[name])).sum() for name in names).backward()
    expected = {name: weight.grad.numpy() for name, weight in model.named_parameters() if weight.requires_grad}

    apply, trainable, frozen = example.to_jax(model)

    def loss(trainable, frozen, inputs):
        results = apply(trainable, frozen, *inputs)
        return sum((results[name] * cotangents[name]).sum() for name in names), {name: results[name] for name in names}

    arguments = trainable, frozen, [tensor.numpy() for tensor in inputs]
    lowered = quick_jit(jax.grad(loss, has_aux=True)).lower(*arguments)
    assert all(call in lowered.as_text() for call in calls)
    gradients, results = lowered.compile()(*arguments)
    assert_close(results, {name: outputs[name].detach().numpy() for name in names}, 1e-4)
    # A gradient that cancels, such as that of a key's bias, holds only rounding errors.
    floor = 1e-3 * max(map(largest, expected.values()))
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert_close(gradients[name], gradient, 1e-3, name, max(largest(gradient), floor))


def test_deformable_detr_on_a_padded_batch(example):
    mask = torch.ones(2, 64, 96, dtype=torch.int32)
    mask[1, :, 64:] = 0
    inputs = torch.randn(2, 3, 64, 96), mask
    compare(example, small_detector(), inputs, ("logits", "pred_boxes"), ["multi_scale_deform_attention"])


class EveryOperator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.masked = torchvision.ops.DeformConv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2)
        self.bare = torchvision.ops.DeformConv2d(6, 3, 1, bias=False)
        shapes = {"offset": (2, 24, 5, 6), "mask": (2, 12, 5, 6), "shift": (2, 2, 5, 6), "grid": (2, 4, 5, 2)}
        self.free = torch.nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})

    def forward(self, x, boxes):
        x = self.bare(self.masked(x, self.free["offset"], self.free["mask"]), self.free["shift"])
        return {
            "sampled": torch.nn.functional.grid_sample(x, self.free["grid"], padding_mode="border", align_corners=True),
            "pooled": torchvision.ops.roi_align(x, boxes, (2, 3), 0.5, aligned=True),
        }


def test_grid_sample_and_torchvisions_operators(example):
    inputs = torch.randn(2, 4, 9, 8), torch.tensor([[1, 0.5, 1, 9, 8], [0, 2, 3, 11.5, 7]])
    compare(example, EveryOperator(), inputs, ("sampled", "pooled"), ["deform_conv2d", "grid_sample", "pool_forward"])


def test_a_saved_model_runs_by_name_and_trains(example, tmp_path):
    small_detector().save_pretrained(tmp_path)
    transformers.DeformableDetrImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    difference, losses = example.main(str(tmp_path))
    assert difference < 1e-4
    assert (np.diff(losses) < 0).all()
