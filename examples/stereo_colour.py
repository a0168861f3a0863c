"""Colours the grey left view of a real stereo pair from the right view, with plain layers and with a deformable one.

The networks train on other photographs under made-up motion, and never see the pair or a disparity. They are the same
but for the one layer that reads colours from the right view. The deformable layer's offsets find the disparity.

The pair is from the Middlebury 2014 data sets. It and the photographs come with scikit-image.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from skimage import data, transform
from tqdm import trange

import jax_deform
from jax_deform.nnx import DeformConv2D

READERS = ("plain 3×3", "plain 1×21", "warp", "deformable 3×3")
BATCH, HEIGHT, WIDTH = 4, 24, 64  # Of the training crops.
PHOTO_SIDE = 128
FEATURES, GUIDE_FEATURES, VALUE_FEATURES = 16, 8, 8
RADIUS = 5  # The views are matched at up to this many pixels apart, at half resolution.


class Result(NamedTuple):
    image: jax.Array
    psnr: float  # In decibels.
    disparity: jax.Array | None  # Where the reader looked, if it can move.
    disparity_error: float | None  # The median, in pixels.


def stereo_pair() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The left view, the right view and the true disparity, at a third of their size. An unknown disparity is NaN."""

    def shrunk(image: np.ndarray) -> np.ndarray:
        return image[:492, :741].reshape(164, 3, 247, 3, -1).mean((1, 3)).astype(np.float32)

    left, right, disparity = data.stereo_motorcycle()
    disparity = shrunk(np.where(np.isfinite(disparity), disparity, np.nan))[..., 0] / 3
    shift = 11  # Cropping the views on opposite sides centres the disparities on 0.
    return shrunk(left / 255)[:, shift:], shrunk(right / 255)[:, :-shift], disparity[:, shift:] - shift


def photographs() -> jax.Array:
    astronaut = data.astronaut()
    crops = [astronaut, astronaut[212:, :300], astronaut[:300, :300], data.rocket()[100:, 150:500]]
    crops += [data.coffee(), data.chelsea(), data.immunohistochemistry()]
    resized = [transform.resize(crop / 255, (PHOTO_SIDE, PHOTO_SIDE), anti_aliasing=True) for crop in crops]
    return jnp.asarray(np.stack(resized), jnp.float32)


def pixel_grid(height: int, width: int) -> jax.Array:
    return jnp.moveaxis(jnp.indices((height, width), jnp.float32), 0, -1)


def smooth_noise(key: jax.Array, knots: tuple[int, int], method: str) -> jax.Array:
    return jax.image.resize(jax.random.normal(key, (BATCH, *knots, 1)), (BATCH, HEIGHT, WIDTH, 1), method)


def moving_layer(key: jax.Array, photos: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Left and right views of random crops that slide sideways, and the flow from the left view to the right."""
    which, where, slide, bumps, colours = jax.random.split(key, 5)
    images = photos[jax.random.randint(which, (BATCH,), 0, len(photos))]
    corner = jax.random.uniform(where, (BATCH, 1, 1, 2)) * jnp.array([PHOTO_SIDE - HEIGHT, PHOTO_SIDE - WIDTH])
    dx = jax.random.uniform(slide, (BATCH, 1, 1, 1), minval=-9, maxval=9) + smooth_noise(bumps, (2, 3), "linear")
    flow, positions = dx * jnp.array([0.0, 1.0]), corner + pixel_grid(HEIGHT, WIDTH)
    # Shuffled channels keep a network from learning each photograph's colours by heart.
    shuffle = jax.nn.one_hot(jnp.argsort(jax.random.uniform(colours, (BATCH, 3))), 3)[:, None]
    left, right = (
        jax_deform.resample(images, at, boundary="reflect") @ shuffle for at in (positions + flow, positions)
    )
    return left, right, flow


def made_up_pairs(key: jax.Array, photos: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Left and right views in which a foreground and a background move apart."""
    front_key, back_key, outline_key = jax.random.split(key, 3)
    front_left, front_right, front_flow = moving_layer(front_key, photos)
    back_left, back_right, _ = moving_layer(back_key, photos)
    outline = smooth_noise(outline_key, (2, 4), "cubic")
    moved_outline = jax_deform.warp(outline, front_flow, boundary="edge")
    return jnp.where(moved_outline > 0.5, front_left, back_left), jnp.where(outline > 0.5, front_right, back_right)


def grey(image: jax.Array) -> jax.Array:
    return jnp.broadcast_to(image.mean(-1, keepdims=True), image.shape)


def centred(image: jax.Array) -> jax.Array:
    return 4 * image - 2


def joined(*features: jax.Array) -> jax.Array:
    return jnp.concatenate(features, -1)


def activation(x: jax.Array) -> jax.Array:
    return nnx.leaky_relu(x, 0.1)


class Matcher(nnx.Module):
    """Compares two grey views at several shifts, and sums that up as features that say where to look."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        shifts = 2 * RADIUS + 1
        self.describe = nnx.Conv(3, FEATURES, (5, 5), strides=2, rngs=rngs)
        self.context = nnx.Conv(shifts + FEATURES, 24, (3, 3), rngs=rngs)
        self.correction = nnx.Conv(24, shifts, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.summary = nnx.Linear(24, GUIDE_FEATURES - 1, rngs=rngs)

    def __call__(self, left: jax.Array, right: jax.Array) -> jax.Array:
        features = self.describe(centred(jnp.concatenate([left, right])))
        of_left, of_right = jnp.split(features * jax.lax.rsqrt((features**2).sum(-1, keepdims=True) + 1e-2), 2)
        batch, height, width, _ = of_left.shape
        shifts = jnp.arange(-RADIUS, RADIUS + 1.0)
        points = pixel_grid(height, width).reshape(1, -1, 1, 1, 2) + jnp.stack([0 * shifts, shifts], -1)
        scores = jax_deform.deform_correlate(of_right, points, of_left.reshape(batch, -1, FEATURES), boundary="edge")
        scores = nnx.avg_pool(scores.reshape(batch, height, width, -1), (5, 5), padding="SAME")
        scores = 10 * (scores - scores.max(-1, keepdims=True))
        context = activation(self.context(joined(jnp.exp(scores), of_left)))
        likely_shift = jax.nn.softmax(3 * scores + self.correction(context)) @ shifts[:, None]
        guide = joined(likely_shift / 2, self.summary(context))
        return jax.image.resize(guide, (*left.shape[:-1], GUIDE_FEATURES), "linear")


class PlainReader(nnx.Module):
    """Each reader takes the right view's values and the guide. It gives features, and how far right it looked."""

    def __init__(self, window: tuple[int, int], rngs: nnx.Rngs) -> None:
        self.steer = nnx.Conv(GUIDE_FEATURES, 12, (3, 3), rngs=rngs)
        self.conv = nnx.Conv(VALUE_FEATURES + 12, FEATURES, window, rngs=rngs)

    def __call__(self, values: jax.Array, guide: jax.Array) -> tuple[jax.Array, None]:
        return self.conv(joined(values, self.steer(guide))), None


class WarpingReader(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.flow = nnx.Conv(GUIDE_FEATURES, 2, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.conv = nnx.Conv(VALUE_FEATURES, FEATURES, (3, 3), rngs=rngs)

    def __call__(self, values: jax.Array, guide: jax.Array) -> tuple[jax.Array, jax.Array]:
        flow = self.flow(guide)
        return self.conv(jax_deform.warp(values, flow, boundary="edge")), flow[..., 1]


class DeformableReader(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = DeformConv2D(VALUE_FEATURES, FEATURES, 3, guide_features=GUIDE_FEATURES, boundary="edge", rngs=rngs)

    def __call__(self, values: jax.Array, guide: jax.Array) -> tuple[jax.Array, jax.Array]:
        offset, mask = self.conv.offsets(values, guide=guide)
        return self.conv(values, offset=offset, mask=mask), jnp.average(offset[..., 1], (-2, -1), weights=mask)


class Network(nnx.Module):
    def __init__(self, reader: str, rngs: nnx.Rngs) -> None:
        self.matcher = Matcher(rngs)
        self.values = nnx.Conv(3, VALUE_FEATURES - 3, (3, 3), rngs=rngs)
        self.head = nnx.Sequential(
            nnx.Conv(3 + FEATURES + GUIDE_FEATURES, FEATURES, (3, 3), rngs=rngs),
            activation,
            nnx.Conv(FEATURES, FEATURES, (3, 3), rngs=rngs),
            activation,
            nnx.Conv(FEATURES, 3, (3, 3), rngs=rngs),
        )
        self.reader: PlainReader | WarpingReader | DeformableReader
        if reader.startswith("plain"):
            self.reader = PlainReader((3, 3) if reader == "plain 3×3" else (1, 21), rngs)
        else:
            self.reader = WarpingReader(rngs) if reader == "warp" else DeformableReader(rngs)

    def __call__(self, grey_left: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        guide = self.matcher(grey_left, grey(right))
        read, motion = self.reader(joined(centred(right), activation(self.values(centred(right)))), guide)
        return grey_left + self.head(joined(centred(grey_left), read, guide)) / 4, motion


@nnx.jit
def train_step(network: Network, optimizer: nnx.Optimizer, key: jax.Array, photos: jax.Array) -> jax.Array:
    left, right = made_up_pairs(key, photos)

    def loss(network: Network) -> jax.Array:
        return jnp.sqrt((network(grey(left), right)[0] - left) ** 2 + 1e-6).mean()

    value, gradients = nnx.value_and_grad(loss)(network)
    optimizer.update(network, gradients)
    return value


def train(reader: str, photos: jax.Array, steps: int, seed: int) -> Network:
    network = Network(reader, nnx.Rngs(seed))
    rate = optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 16, steps)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b2=0.99))
    optimizer = nnx.Optimizer(network, adam, wrt=nnx.Param)
    for step in (progress := trange(steps, desc=f"{reader:15}")):
        loss = train_step(network, optimizer, jax.random.fold_in(jax.random.key(seed), step), photos)
        progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
    return network


def evaluate(network: Network, left: np.ndarray, right: np.ndarray, true_disparity: np.ndarray) -> Result:
    images, motion = nnx.jit(Network.__call__)(network, grey(jnp.asarray(left[None])), jnp.asarray(right[None]))
    image = images[0].clip(0, 1)
    psnr = float(-10 * jnp.log10(jnp.mean((image - left) ** 2)))
    if motion is None:
        return Result(image, psnr, None, None)
    return Result(image, psnr, -motion[0], float(np.nanmedian(np.abs(motion[0] + true_disparity))))


def save_picture(
    left: np.ndarray, right: np.ndarray, disparity: np.ndarray, results: dict[str, Result], path: Path
) -> None:
    plain, deformable = results["plain 3×3"], results["deformable 3×3"]
    panels = {
        "Given: the left view, in grey": grey(jnp.asarray(left)),
        f"Plain 3×3 layer: {plain.psnr:.1f} dB": plain.image,
        "True disparity, never shown": disparity,
        "Given: the right view": right,
        f"Deformable 3×3 layer: {deformable.psnr:.1f} dB": deformable.image,
        "Its mean offset": deformable.disparity,
    }
    figure = Figure(figsize=(9.6, 5), layout="constrained")
    for ax, (title, image) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        ax.imshow(np.asarray(image), vmin=-9, vmax=9)  # The limits apply only to the disparities.
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=90)


def main(arguments: Sequence[str] | None = None) -> dict[str, Result]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help="for each network")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("stereo_colour.png"), help="where to save the picture")
    options = parser.parse_args(arguments)
    if options.steps < 1 or options.seed < 0:
        parser.error(f"--steps must be positive and --seed not negative, got {options.steps} and {options.seed}")
    if not options.picture.parent.is_dir():
        parser.error(f"the folder of --picture, {options.picture.parent}, does not exist")

    photos, pair = photographs(), stereo_pair()
    results = {reader: evaluate(train(reader, photos, options.steps, options.seed), *pair) for reader in READERS}
    print("\nOn the real pair: the peak signal-to-noise ratio, and the median error of the disparity")
    for reader, result in results.items():
        error = "" if result.disparity_error is None else f"  {result.disparity_error:.2f} pixels"
        print(f"{reader:15} {result.psnr:.1f} dB{error}")
    save_picture(*pair, results, options.picture)
    print(f"Saved {options.picture}")
    return results


if __name__ == "__main__":
    main()
