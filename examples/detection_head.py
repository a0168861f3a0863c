"""An R-FCN detection head in Haiku: deformable PS-RoI pooling classifies rough boxes and corrects their corners.

The scenes are generated: a noisy ground with a square, a disc or a cross in each quarter.
"""

from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_deform.haiku import DeformPSRoIPool

SIZE = 48
CLASSES = 3
BINS = 3


class Scenes(NamedTuple):
    images: np.ndarray  # (N, 48, 48, 1)
    proposals: np.ndarray  # (N, 4, 4): each shape's rough box, as (x1, y1, x2, y2)
    boxes: np.ndarray  # The true ones.
    labels: np.ndarray  # (N, 4)


class Scores(NamedTuple):
    accuracy: float
    proposal_overlap: float
    corrected_overlap: float


def draw_scenes(random: np.random.Generator, count: int) -> Scenes:
    centres = SIZE / 4 * np.array([[1, 1], [3, 1], [1, 3], [3, 3]]) + random.uniform(-3, 3, (count, 4, 2))
    radii, labels = random.uniform(5, 8, (count, 4, 1)), random.integers(CLASSES, size=(count, 4))
    x, y = (np.abs(np.arange(SIZE) - centres[..., axis, None]) / radii for axis in (0, 1))
    x, y = x[..., None, :], y[..., None]
    square = np.maximum(x, y) < 1
    shapes = np.choose(labels[..., None, None], [square, np.hypot(x, y) < 1, square & (np.minimum(x, y) < 0.3)])
    images = shapes.any(1) + random.normal(0, 0.1, (count, SIZE, SIZE))
    boxes = np.concatenate([centres - radii, centres + radii], -1)
    return Scenes(images[..., None], boxes + radii * random.uniform(-0.4, 0.4, boxes.shape), boxes, labels)


def sides(boxes: jax.Array) -> jax.Array:
    """(width, height, width, height), the unit of a box's corrections."""
    return jnp.tile(boxes[..., 2:] - boxes[..., :2], 2)


@hk.transform
def detector(images: jax.Array, proposals: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The class logits and the corrected box of each proposal."""
    features = images
    for stride in (2, 1):
        features = jax.nn.relu(hk.Conv2D(16, 3, stride)(features))
    # Each bin of a box reads maps of its own, and the bins then vote.
    maps = hk.Conv2D((CLASSES + 4) * BINS**2, 1)(features)
    pool = DeformPSRoIPool(output_size=BINS, group_size=BINS, spatial_scale=1 / 2, hidden_features=32)
    logits, corrections = jnp.split(pool(maps, proposals).sum((-3, -2)), [CLASSES], -1)
    return logits, proposals + 0.1 * corrections * sides(proposals)


def loss(parameters: hk.Params, scenes: Scenes) -> jax.Array:
    logits, boxes = detector.apply(parameters, None, scenes.images, scenes.proposals)
    misplacement = optax.huber_loss(10 * (boxes - scenes.boxes) / sides(jnp.asarray(scenes.proposals)))
    return optax.softmax_cross_entropy_with_integer_labels(logits, scenes.labels).mean() + misplacement.mean()


def mean_overlap(a: np.ndarray, b: np.ndarray) -> float:
    """Intersection over union."""
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    areas = sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b))
    return float(np.mean(shared / (areas - shared)))


def main(steps: int = 250) -> Scores:
    random = np.random.default_rng(0)
    unseen = draw_scenes(random, 64)
    parameters = jax.jit(detector.init)(jax.random.key(0), unseen.images, unseen.proposals)
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, steps))
    state = optimizer.init(parameters)

    @jax.jit
    def step(parameters: hk.Params, state: optax.OptState, scenes: Scenes) -> tuple[optax.Params, optax.OptState]:
        updates, state = optimizer.update(jax.grad(loss)(parameters, scenes), state)
        return optax.apply_updates(parameters, updates), state

    for _ in range(steps):
        parameters, state = step(parameters, state, draw_scenes(random, 8))

    logits, boxes = jax.device_get(jax.jit(detector.apply)(parameters, None, unseen.images, unseen.proposals))
    accuracy = float(np.mean(logits.argmax(-1) == unseen.labels))
    scores = Scores(accuracy, mean_overlap(unseen.proposals, unseen.boxes), mean_overlap(boxes, unseen.boxes))
    print(f"Accuracy on {unseen.labels.size} unseen shapes: {accuracy:.1%}")
    print(f"Overlap with the true box: {scores.proposal_overlap:.2f} before, {scores.corrected_overlap:.2f} after")
    return scores


if __name__ == "__main__":
    main()
