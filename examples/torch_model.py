"""Runs and trains a `transformers` detector in JAX through torchax, with its deformable parts on our kernels.

It detects objects in a photograph, compares the result with PyTorch's, and then trains for a few steps. The photograph
is matplotlib's sample portrait of Grace Hopper, from Wikimedia Commons.
"""

import argparse
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torchax
import torchvision  # noqa: F401 (defines torch.ops.torchvision)
from matplotlib.cbook import get_sample_data
from PIL import Image
from torchax import interop
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import jax_deform
from jax_deform import compat

Weights = dict[str, jax.Array]


def deform_conv2d(
    x: jax.Array, weight: jax.Array, offset: jax.Array, mask: jax.Array, bias: jax.Array, *options: Any
) -> jax.Array:
    """With the arguments of `torch.ops.torchvision.deform_conv2d`. The shapes imply its two numbers of groups."""
    stride, padding, dilation, use_mask = options[0:2], options[2:4], options[4:6], options[-1]
    return compat.deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask if use_mask else None)


def roi_align(
    x: jax.Array, boxes: jax.Array, scale: float, height: int, width: int, sampling_ratio: int, aligned: bool
) -> jax.Array:
    """With the arguments of `torch.ops.torchvision.roi_align`."""
    return compat.roi_align(x, boxes, (height, width), scale, sampling_ratio, aligned)


class Attention(torch.nn.Module):
    """Takes the place of `MultiScaleDeformableAttention`, which has no parameters and only samples."""

    def forward(
        self,
        value: torch.Tensor,
        traced_shapes: torch.Tensor,
        shapes: list[tuple[int, int]],
        level_starts: torch.Tensor,
        locations: torch.Tensor,
        weights: torch.Tensor,
        im2col_step: int,
    ) -> torch.Tensor:
        return interop.call_jax(jax_deform.multi_scale_deform_attention, value, shapes, locations, weights)


def use_our_kernels(model: torch.nn.Module) -> None:
    """Afterwards `model` runs only in JAX, if it has deformable attention."""
    for operator, replacement in (
        (torch.nn.functional.grid_sample, compat.grid_sample),
        (torch.ops.torchvision.deform_conv2d, deform_conv2d),
        (torch.ops.torchvision.roi_align, roi_align),
    ):
        torchax.default_env().override_op_definition(operator, interop.torch_view(replacement))
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "MultiScaleDeformableAttention":  # Each model has its own class of this name.
            model.set_submodule(name, Attention())


def to_jax(model: torch.nn.Module) -> tuple[Callable[..., Any], Weights, Weights]:
    """`apply(trainable, frozen, *inputs)`, which is a pure JAX function, and its first two arguments."""
    use_our_kernels(model)
    frozen, forward = torchax.extract_jax(model)
    trainable = {name: frozen.pop(name) for name, weight in model.named_parameters() if weight.requires_grad}

    def apply(trainable: Weights, frozen: Weights, *inputs: Any) -> Any:
        result = forward(trainable | frozen, inputs)
        return dict(result) if isinstance(result, dict) else result  # JAX does not know transformers' output classes.

    return apply, trainable, frozen


def train(
    apply: Callable[..., Any], trainable: Weights, frozen: Weights, images: Any, targets: Weights, steps: int
) -> list[float]:
    """Pulls each query's classes and box towards `targets`, and returns the loss before each step.

    A detector's own loss pairs queries with objects in SciPy, which JAX cannot trace.
    """
    optimizer = optax.adam(1e-5)

    def loss(trainable: Weights, frozen: Weights, images: jax.Array, targets: Weights) -> jax.Array:
        outputs = apply(trainable, frozen, images)
        return jnp.stack([optax.squared_error(outputs[name], target).mean() for name, target in targets.items()]).sum()

    @jax.jit
    def step(trainable: Weights, state: optax.OptState, *others: Any) -> tuple[Any, optax.OptState, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(trainable, *others)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(trainable, updates), state, value

    state, losses = optimizer.init(trainable), []
    for _ in range(steps):
        trainable, state, value = step(trainable, state, frozen, images, targets)
        losses.append(float(value))
    return losses


def print_detections(processor: Any, labels: dict[int, str], outputs: Weights, photograph: Image.Image) -> None:
    tensors = SimpleNamespace(**{name: torch.tensor(np.asarray(array)) for name, array in outputs.items()})
    (found,) = processor.post_process_object_detection(tensors, threshold=0.5, target_sizes=[photograph.size[::-1]])
    for score, label, box in zip(found["scores"], found["labels"], found["boxes"], strict=True):
        print(f"{labels[int(label)]}: {score:.2f} at {box.round().int().tolist()}")


def main(name: str, steps: int = 5) -> tuple[float, list[float]]:
    """Returns the largest difference from PyTorch's logits and boxes, and the losses."""
    model, processor = (
        AutoModelForObjectDetection.from_pretrained(name).eval(),
        AutoImageProcessor.from_pretrained(name),
    )
    photograph = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    images = processor(photograph, return_tensors="pt")["pixel_values"]
    with torch.no_grad():
        in_torch = model(images)

    apply, trainable, frozen = to_jax(model)
    with jax.default_matmul_precision("highest"):  # A GPU's default, TF32, would blur the comparison.
        outputs = jax.jit(apply)(trainable, frozen, images.numpy())
    outputs = {key: outputs[key] for key in ("logits", "pred_boxes")}
    print_detections(processor, model.config.id2label, outputs, photograph)
    difference = max(float(np.abs(array - in_torch[key].numpy()).max()) for key, array in outputs.items())
    print(f"Largest difference from PyTorch's logits and boxes: {difference:.1e}")

    dim = processor(photograph.point(lambda level: level // 4), return_tensors="np")["pixel_values"]
    losses = train(apply, trainable, frozen, dim, outputs, steps)
    print("Loss while it learns to see the same in a dim copy:", *(f"{loss:.3g}" for loss in losses))
    return difference, losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="SenseTime/deformable-detr", help="a name on the Hugging Face Hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=5, help="how many steps to train for")
    arguments = parser.parse_args()
    main(arguments.model, arguments.steps)
