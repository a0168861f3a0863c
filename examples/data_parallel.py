"""Trains a deformable layer with its batch sharded over every device of every process.

Run it alone, or once on each host with --coordinator, --processes and that host's --process-id. The losses do not
depend on the number of processes. The layer learns to shift generated images sideways.
"""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_deform.nnx import DeformConv2D

BATCH_SIZE, SIZE, CHANNELS = 32, 16, 4


def make_batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    """Waves, and the same waves 2.5 pixels further on, which is beyond the reach of a plain 3×3 kernel."""
    random = np.random.default_rng(step)
    down, across, phase = random.uniform(-1, 1, (3, BATCH_SIZE, 1, 1, CHANNELS)).astype(np.float32)
    rows, columns = np.indices((SIZE, SIZE), np.float32)[..., None]
    angles = down * rows + across * columns + np.pi * phase
    return np.sin(angles), np.sin(angles + 2.5 * across)


@nnx.jit
def train_step(layer: DeformConv2D, optimizer: nnx.Optimizer, x: jax.Array, target: jax.Array) -> jax.Array:
    """Written as for one device: the compiler divides it, and sums the gradients."""
    loss, gradients = nnx.value_and_grad(lambda layer: jnp.mean((layer(x) - target) ** 2))(layer)
    optimizer.update(layer, gradients)
    return loss


def train(steps: int) -> list[float]:
    if BATCH_SIZE % jax.device_count():
        raise ValueError(f"a batch of {BATCH_SIZE} cannot be divided among {jax.device_count()} devices")
    mesh = Mesh(jax.devices(), ("batch",))
    replicated, by_batch = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))

    # Every process starts from the same seed, so their copies of the weights agree.
    layer = DeformConv2D(CHANNELS, CHANNELS, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, optax.sgd(0.3, momentum=0.5), wrt=nnx.Param)
    nnx.update((layer, optimizer), jax.device_put(nnx.state((layer, optimizer)), replicated))

    def shard(array: np.ndarray) -> jax.Array:
        """Each process supplies only its own devices' rows; a real loader would read no others."""
        return jax.make_array_from_callback(array.shape, by_batch, lambda rows: array[rows])

    return [float(train_step(layer, optimizer, *map(shard, make_batch(step)))) for step in range(steps)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", metavar="ADDRESS:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int, help="from 0")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args(arguments)
    given = [value is not None for value in (options.coordinator, options.processes, options.process_id)]
    if any(given) and not all(given):
        parser.error("--coordinator, --processes and --process-id go together")
    if all(given):
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
            initialization_timeout=120,
        )
    print(f"Process {jax.process_index()} has {jax.local_device_count()} of {jax.device_count()} devices")
    for step, loss in enumerate(train(options.steps)):
        print(f"step {step}: loss {loss:.7f}")


if __name__ == "__main__":
    main()
