"""Stores the checkpoints of the installed release, with their results: `cd tests && python -m released.record`."""

from importlib import metadata
from pathlib import Path

import jax
import numpy as np
from flax import traverse_util
from released.cases import CASES

FOLDER = Path(__file__).with_name("checkpoints")
_SEPARATOR = "|"  # Haiku's module names hold slashes.


def results(case, stored):
    """Each framework's result, from the inputs and the states in `stored`."""

    def run(stored):
        return {name: apply(stored[name], stored["inputs"]) for name, (_, apply) in case.models().items()}

    return jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})(stored)


def _checkpoint(case, rng):
    def draw(shape):  # Never zero, and on a coarse grid, which compresses well.
        return np.float32(rng.choice([-1, 1], shape) * rng.integers(1, 32, shape) / 64)

    shapes = {str(index): shape for index, shape in enumerate(case.inputs)} | case.keywords
    inputs = {name: 2 * draw(shape) for name, shape in shapes.items()}
    if "RoI" in case.layer:
        inputs["1"] = np.float32([[[1.2, 0.4, 6.3, 7.1], [-1, 2, 5, 9]]])
    if case.layer == "MultiScaleDeformAttention":
        inputs["2"] = np.abs(inputs["2"])
    stored = {"inputs": inputs}
    for framework, (init, _) in case.models().items():
        stored[framework] = jax.tree.map(lambda leaf: draw(leaf.shape), jax.eval_shape(init, inputs))
    return stored | {"results": results(case, stored)}


def write(path, cases):
    if path.exists():
        raise FileExistsError(f"{path} is a release's record and is never rewritten: give new cases to a new version")
    rng = np.random.default_rng(0)
    stored = {name: _checkpoint(case, rng) for name, case in cases.items()}
    np.savez_compressed(path, **traverse_util.flatten_dict(stored, sep=_SEPARATOR))


def read(path):
    """By the case's name: its inputs, each framework's state, and their results."""
    with np.load(path) as arrays:
        return traverse_util.unflatten_dict(dict(arrays), sep=_SEPARATOR)


if __name__ == "__main__":
    version = metadata.version("jax_deform")
    write(FOLDER / f"{version}.npz", CASES[version])
