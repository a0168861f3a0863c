"""Matches keypoints across a stereo pair with the published ALIKED network, and scores them against the true disparity.

ALIKED is by Xiaoming Zhao, Xingming Wu, Weihai Chen, Peter C. Y. Chen, Qingsong Xu and Zhengguo Li (arXiv 2304.03608).
Its weights are downloaded from github.com/Shiaoming/ALIKED, under the BSD 3-Clause licence. The pair is "Motorcycle"
from the Middlebury 2014 stereo data sets (Scharstein and others, GCPR 2014), as scikit-image ships it.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch  # Only to read the checkpoint.
from flax import nnx
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from skimage.data import stereo_motorcycle

import jax_deform
from jax_deform import compat
from jax_deform.nnx import DeformConv2D

PUBLISHED = "https://github.com/Shiaoming/ALIKED/raw/main/models/aliked-n16.pth"
TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
COARSEST_STRIDE = 32
RADIUS = 2  # A keypoint has the highest score within this many pixels along each axis.
TEMPERATURE = 0.1  # Of the softmax that places a keypoint between pixels.


class Keypoints(NamedTuple):
    positions: Any  # (K, 2) as (y, x), best first.
    descriptors: Any  # (K, D), of length 1.


class Scores(NamedTuple):
    matches: int
    with_disparity: int
    within_a_pixel: int


def clip_to_a_quarter(offset: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """ALIKED bounds every offset by a quarter of its feature map's longer side."""
    return offset.clip(-max(shape) / 4, max(shape) / 4)


def unit_length(x: jax.Array) -> jax.Array:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def square(side: int) -> np.ndarray:
    """(side, side, 2): each pixel's (y, x)."""
    return np.moveaxis(np.indices((side, side)), 0, -1)


def read_pixels(image: jax.Array, pixels: jax.Array) -> jax.Array:
    return image[pixels[..., 0], pixels[..., 1]]


def enlarged(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Bilinear, with the corner pixels' centres aligned, which `jax.image.resize` does not offer."""
    axes = (jnp.linspace(0, old - 1, new) for old, new in zip(x.shape[:2], shape, strict=True))
    return jax_deform.resample(x, jnp.stack(jnp.meshgrid(*axes, indexing="ij"), -1), boundary="edge")


def plain(inputs: int, features: int, side: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(inputs, features, (side, side), use_bias=False, rngs=rngs)


def deformable(inputs: int, features: int, side: int, rngs: nnx.Rngs) -> DeformConv2D:
    def clip(offset: jax.Array) -> jax.Array:
        return clip_to_a_quarter(offset, offset.shape[-5:-3])

    return DeformConv2D(inputs, features, side, use_bias=False, modulated=False, offset_activation=clip, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, convolution: Any, inputs: int, features: int, rngs: nnx.Rngs, shortcut: bool = True) -> None:
        self.conv1 = convolution(inputs, features, 3, rngs)
        self.bn1 = nnx.BatchNorm(features, use_running_average=True, rngs=rngs)
        self.conv2 = convolution(features, features, 3, rngs)
        self.bn2 = nnx.BatchNorm(features, use_running_average=True, rngs=rngs)
        self.downsample = nnx.Conv(inputs, features, (1, 1), rngs=rngs) if shortcut else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.selu(self.bn1(self.conv1(x)))))
        return nnx.selu(y if self.downsample is None else y + self.downsample(x))


class DescriptorHead(nnx.Module):
    """The patch around a keypoint predicts where to sample, and each sample has its own matrix into the descriptor."""

    def __init__(self, features: int, patch: int, samples: int, rngs: nnx.Rngs) -> None:
        self.patch = patch
        self.offset_conv = nnx.Sequential(
            nnx.Conv(features, 2 * samples, (patch, patch), padding="VALID", rngs=rngs),
            nnx.selu,
            nnx.Conv(2 * samples, 2 * samples, (1, 1), rngs=rngs),
        )
        self.sf_conv = plain(features, features, 1, rngs)
        self.agg_weights = nnx.Param(rngs.uniform((samples, features, features)))

    def __call__(self, features: jax.Array, positions: jax.Array) -> jax.Array:
        shape = features.shape[:2]
        last_corner = np.subtract(shape, self.patch + 1)  # The published network's patches stop a pixel short.
        corners = jnp.clip(positions.astype(int) - self.patch // 2, 0, last_corner)
        predicted = self.offset_conv(read_pixels(features, corners[:, None, None] + square(self.patch)))
        dx, dy = jnp.split(clip_to_a_quarter(predicted[:, 0, 0], shape), 2, axis=-1)
        samples = jax_deform.resample(features, positions[:, None] + jnp.stack([dy, dx], -1))
        return unit_length(jnp.einsum("ksc,scd->kd", nnx.selu(self.sf_conv(samples)), self.agg_weights[...]))


def detect(scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The positions of the `count` highest peaks of a score map, and which rows hold one, as there may be fewer."""
    steps = square(2 * RADIUS + 1).reshape(-1, 2) - RADIUS
    inner = np.subtract(scores.shape, 2 * RADIUS)

    def shifted(step: np.ndarray) -> jax.Array:
        return jax.lax.slice(scores, RADIUS + step, RADIUS + step + inner)

    centre, rivals = shifted(np.zeros(2, int)), jnp.stack([shifted(step) for step in steps if step.any()])
    heights, places = jax.lax.top_k(
        jnp.where(centre > rivals.max(0), centre, -jnp.inf).ravel(), min(count, centre.size)
    )
    peaks = jnp.stack(jnp.unravel_index(places, centre.shape), -1) + RADIUS
    weights = nnx.softmax(read_pixels(scores, peaks[:, None] + steps) / TEMPERATURE)
    return peaks + weights @ steps, jnp.isfinite(heights)


class ALIKED(nnx.Module):
    """For one image. Attributes have the checkpoint's names."""

    def __init__(self, widths: list[int], features: int, patch: int, samples: int, rngs: nnx.Rngs) -> None:
        self.block1 = Block(plain, 3, widths[0], rngs, shortcut=False)
        self.block2 = Block(plain, widths[0], widths[1], rngs)
        self.block3 = Block(deformable, widths[1], widths[2], rngs)
        self.block4 = Block(deformable, widths[2], widths[3], rngs)
        self.conv1, self.conv2, self.conv3, self.conv4 = (plain(width, features // 4, 1, rngs) for width in widths)
        self.score_head = nnx.Sequential(
            plain(features, 8, 1, rngs),
            nnx.selu,
            plain(8, 4, 3, rngs),
            nnx.selu,
            plain(4, 4, 3, rngs),
            nnx.selu,
            plain(4, 1, 3, rngs),
        )
        self.desc_head = DescriptorHead(features, patch, samples, rngs)

    def maps(self, image: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The features (H, W, D) and the scores (H, W) of an RGB image (H, W, 3) in [0, 1]."""
        missing = [-size % COARSEST_STRIDE for size in image.shape[:2]]
        x = padded = jnp.pad(image, [*((n // 2, n - n // 2) for n in missing), (0, 0)], "edge")
        levels = []
        for shrink, block, projection in (
            (1, self.block1, self.conv1),
            (2, self.block2, self.conv2),
            (4, self.block3, self.conv3),
            (4, self.block4, self.conv4),
        ):
            x = block(nnx.avg_pool(x, (shrink, shrink), (shrink, shrink)))
            levels.append(nnx.selu(projection(x)))
        features = jnp.concatenate([levels[0], *(enlarged(level, padded.shape[:2]) for level in levels[1:])], -1)
        unpadded = tuple(slice(n // 2, n // 2 + size) for n, size in zip(missing, image.shape, strict=False))
        return unit_length(features[unpadded]), nnx.sigmoid(self.score_head(features)[..., 0][unpadded])

    def __call__(self, image: jax.Array, count: int) -> tuple[Keypoints, jax.Array]:
        """`count` rows, and which of them hold a keypoint."""
        features, scores = self.maps(image)
        positions, found = detect(scores, count)
        return Keypoints(positions, self.desc_head(features, positions)), found


def from_checkpoint(weights: Mapping[str, Any]) -> ALIKED:
    """The network that a state dict of any of the published sizes describes."""
    if "desc_head.agg_weights" not in weights:
        raise ValueError(
            f"the weights are not ALIKED's: they lack desc_head.agg_weights, and start {list(weights)[:3]}"
        )
    widths = [len(weights[f"block{number}.bn1.weight"]) for number in (1, 2, 3, 4)]
    samples, features, _ = weights["desc_head.agg_weights"].shape
    patch = weights["desc_head.offset_conv.0.weight"].shape[-1]
    model = nnx.eval_shape(lambda: ALIKED(widths, features, patch, samples, nnx.Rngs(0)))
    for path, module in nnx.iter_modules(model):
        if isinstance(module, DeformConv2D):
            compat.load_torch_state(module, weights, prefix=".".join(map(str, path)))

    for (*parents, name), variable in nnx.to_flat_state(nnx.state(model)):
        if isinstance(variable.get_value(), jax.ShapeDtypeStruct):  # Not loaded yet.
            modules = [str(part) for part in parents if part != "layers"]  # PyTorch's Sequential has no such level.
            value = np.asarray(weights[".".join([*modules, TORCH_NAMES.get(str(name), str(name))])])
            variable.set_value(jnp.asarray(value.transpose(2, 3, 1, 0) if name == "kernel" else value))
    return model


_extract = nnx.jit(ALIKED.__call__, static_argnums=2)


def extract(model: ALIKED, image: np.ndarray, count: int) -> Keypoints:
    """Up to `count` keypoints of an RGB image in [0, 1]."""
    keypoints, found = jax.device_get(_extract(model, jnp.asarray(image), count))
    return Keypoints(*(array[found] for array in keypoints))


def match(left: Keypoints, right: Keypoints) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the pairs whose descriptors are each other's nearest."""
    similarity = left.descriptors @ right.descriptors.T
    partner = similarity.argmax(1)
    mutual = similarity.argmax(0)[partner] == np.arange(len(partner))
    return left.positions[mutual], right.positions[partner[mutual]]


def match_errors(left: np.ndarray, right: np.ndarray, disparity: np.ndarray) -> np.ndarray:
    """Each match's distance in pixels from the truth, which is not finite where the truth is unknown.

    The left image's pixel (y, x) shows what the right one has at (y, x - disparity[y, x]).
    """
    dy, dx = (left - right).T
    return np.hypot(dy, dx - disparity[*np.rint(left).astype(int).T])


def draw(images: np.ndarray, left: np.ndarray, right: np.ndarray, errors: np.ndarray, path: Path) -> None:
    """Marks every match in both images, and joins some of them."""
    figure = Figure(figsize=(15, 5.6), layout="constrained")
    ax = figure.subplots()
    ax.imshow(np.concatenate(images, 1))
    ends = np.stack([left[:, ::-1], right[:, ::-1] + (images.shape[2], 0)], 1)
    for label, colour, chosen in (
        ("no true disparity", "white", ~np.isfinite(errors)),
        ("further off", "magenta", np.isfinite(errors) & (errors > 1)),
        ("within a pixel", "lime", errors <= 1),
    ):
        x, y = ends[chosen].reshape(-1, 2).T
        ax.scatter(x, y, s=5, color=colour, label=f"{chosen.sum():,} {label}")
        ax.add_collection(LineCollection(list(ends[chosen][::25]), colors=colour, linewidths=0.5))
    ax.set_axis_off()
    figure.legend(loc="outside lower center", ncols=3, markerscale=3, facecolor="0.8", reverse=True)
    figure.savefig(path)


def main(weights_path: Path | None = None, picture: Path = Path("aliked.png"), count: int = 2000) -> Scores:
    if weights_path is None:
        weights = torch.hub.load_state_dict_from_url(PUBLISHED, map_location="cpu", weights_only=True)
    else:
        weights = torch.load(weights_path, map_location="cpu", weights_only=True)
    model = from_checkpoint(weights)
    *pair, disparity = stereo_motorcycle()
    images = np.stack(pair) / np.float32(255)
    left, right = match(*(extract(model, image, count) for image in images))
    errors = match_errors(left, right, disparity)
    scores = Scores(len(errors), int(np.isfinite(errors).sum()), int((errors <= 1).sum()))
    print(f"{scores.matches:,} mutual nearest matches among each image's {count:,} best keypoints")
    print(f"{scores.with_disparity:,} have a true disparity, and {scores.within_a_pixel:,} of those are within a pixel")
    draw(images, left, right, errors, picture)
    print(f"Saved {picture}")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, metavar="FILE", help="a published .pth file, in place of the download")
    parser.add_argument("--picture", type=Path, default=Path("aliked.png"), metavar="FILE", help="where to draw")
    arguments = parser.parse_args()
    main(arguments.weights, arguments.picture)
