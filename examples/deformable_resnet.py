"""Turns a pretrained ResNet-18 into a deformable one with the same logits, then trains its offsets for a few steps.

The weights are timm/resnet18.a1_in1k (Apache-2.0), downloaded from the Hugging Face Hub. The photograph is
matplotlib's sample portrait of Grace Hopper, from Wikimedia Commons.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from matplotlib.cbook import get_sample_data
from matplotlib.image import imread
from safetensors.numpy import load_file

from jax_deform.nnx import make_deformable, predictor_filter

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
TIMM_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


class Block(nnx.Module):
    def __init__(self, inputs: int, features: int, rngs: nnx.Rngs) -> None:
        stride = features // inputs
        self.conv1 = nnx.Conv(inputs, features, (3, 3), stride, padding=1, use_bias=False, rngs=rngs)
        self.bn1 = nnx.BatchNorm(features, rngs=rngs)
        self.conv2 = nnx.Conv(features, features, (3, 3), padding=1, use_bias=False, rngs=rngs)
        self.bn2 = nnx.BatchNorm(features, rngs=rngs)
        self.downsample: nnx.List = nnx.List()
        if stride > 1:
            self.downsample.append(nnx.Conv(inputs, features, (1, 1), stride, use_bias=False, rngs=rngs))
            self.downsample.append(nnx.BatchNorm(features, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def stage(inputs: int, features: int) -> nnx.List:
            return nnx.List([Block(width, features, rngs) for width in (inputs, features)])

        self.conv1 = nnx.Conv(3, 64, (7, 7), 2, padding=3, use_bias=False, rngs=rngs)
        self.bn1 = nnx.BatchNorm(64, rngs=rngs)
        self.layer1 = stage(64, 64)
        self.layer2 = stage(64, 128)
        self.layer3 = stage(128, 256)
        self.layer4 = stage(256, 512)
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(images)))
        x = nnx.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def plain_resnet(weights: Mapping[str, np.ndarray]) -> ResNet18:
    """The plain network, filled from timm's state dict."""

    def load(path: tuple, _: nnx.Variable) -> jax.Array:
        value = weights[".".join([*map(str, path[:-1]), TIMM_NAMES[path[-1]]])]
        return jnp.asarray(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T)

    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    nnx.update(model, nnx.map_state(load, nnx.state(model)))
    model.eval()
    return model


def is_late_3x3(path: tuple, conv: nnx.Conv) -> bool:
    return path[0] in ("layer2", "layer3", "layer4") and conv.kernel_size == (3, 3)


def portrait(zoom: float = 1) -> jax.Array:
    """(1, 224, 224, 3), normalised as the network expects. A `zoom` below 1 shrinks it onto a grey ground."""
    square = imread(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))[:512] / 255
    scale, margin = jnp.full(2, zoom * 224 / 512), jnp.full(2, (1 - zoom) * 224 / 2)
    image = jax.image.scale_and_translate((square - MEAN) / DEVIATION, (224, 224, 3), (0, 1), scale, margin, "cubic")
    return image[None]


@nnx.jit
def classify(model: ResNet18, images: jax.Array) -> jax.Array:
    return model(images)


def train_predictors(model: ResNet18, images: jax.Array, labels: jax.Array, steps: int) -> list[float]:
    """Trains only the new parameters, and returns the loss before each step."""
    predictors = predictor_filter(model)
    optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=predictors)

    def loss(model: ResNet18) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    @nnx.jit
    def step(model: ResNet18, optimizer: nnx.Optimizer) -> jax.Array:
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, predictors))(model)
        optimizer.update(model, gradients)
        return value

    return [float(step(model, optimizer)) for _ in range(steps)]


def write_onnx(model: ResNet18, path: Path) -> None:
    """For any number of images. It needs the extra `onnx`."""
    import jax_deform.onnx  # noqa: F401, I001 (first, because its error names the extra)
    from jax2onnx import to_onnx

    path.write_bytes(to_onnx(model, [("batch", 224, 224, 3)], input_names=["images"]).SerializeToString())


def main(onnx_path: Path | None = None) -> tuple[jax.Array, jax.Array, list[float]]:
    """Returns the plain logits, the deformable ones before training, and the losses."""
    model = plain_resnet(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    with jax.default_matmul_precision("highest"):  # A GPU's default, TF32, would blur the comparison.
        before = classify(model, portrait())
        make_deformable(model, is_late_3x3)
        after = classify(model, portrait())
    print(f"ImageNet class: {before.argmax()} plain, {after.argmax()} deformable")
    print(f"Largest difference between their logits: {jnp.abs(after - before).max():.1e}")

    shrunk = jnp.concatenate([portrait(0.3), portrait(0.5)])
    losses = train_predictors(model, shrunk, jnp.full(len(shrunk), before.argmax()), steps=6)
    print("Loss while the predictors learn that class on shrunk copies:", *(f"{loss:.3f}" for loss in losses))
    if onnx_path is not None:
        write_onnx(model, onnx_path)
    return before, after, losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="write the trained model to this ONNX file")
    main(parser.parse_args().onnx)
