"""Upper bounds on the CPU kernels' speed-up on many cores, from real task times on one: python -m benchmarks.many_cores

An observed thread pool makes the kernels divide their work as for many threads, but run and time every task on one.
Each task is then dealt to the core that would be free first. That ignores shared memory, waiting and XLA's own work.
"""

import argparse
import heapq
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from tqdm import tqdm

import jax_deform
from benchmarks.cases import FAMILY, LAYERS, Attention, Conv, noise
from benchmarks.contender import Contender, from_jax, from_layer
from benchmarks.tables import hardware, table
from jax_deform._backends import cpu

CORES = (16, 64)
_CASES = {case.name: case for case in (*LAYERS, *FAMILY)}


def _function(function: Callable[..., jax.Array], *inputs: np.ndarray) -> Callable[[], Contender]:
    cotangent = noise(*jax.eval_shape(function, *inputs).shape)
    return lambda: from_jax(lambda *arrays: function(*arrays), inputs, cotangent, "float32")


def _layer(name: str, batch: int) -> Callable[[], Contender]:
    case = _CASES[name]
    assert isinstance(case, Conv)
    x, cotangent = (noise(batch, *case.shape, width) for width in (case.channels, case.features))
    return lambda: from_layer(case.layer(), x, cotangent, "float32")


def _attention() -> Callable[[], Contender]:
    """Queries look anywhere, which gives the threads the least help in dividing the image."""
    case = Attention("", 0, 0)
    value, locations, weights = case.inputs(1)
    return _function(case, value, noise(*locations.shape) % 1, weights)


def _roi_align() -> Callable[[], Contender]:
    corners = np.random.default_rng(0).uniform(0, 140, (1, 512, 1, 2)) + np.array([[0, 0], [40, 40]])
    boxes = corners.reshape(1, 512, 4).astype(np.float32)
    return _function(lambda x: jax_deform.deform_roi_align(x, boxes, output_size=7), noise(1, 200, 336, 256))


# Each gives a function that compiles the case anew, since a workspace has room for the cores that it was compiled for.
CASES: dict[str, Callable[[], Callable[[], Contender]]] = {
    "resnet-c3 layer, batch 4": lambda: _layer("resnet-c3", 4),
    "resnet-c5 layer, batch 4": lambda: _layer("resnet-c5", 4),
    "centernet layer, batch 4": lambda: _layer("centernet", 4),
    "edvr layer, batch 8": lambda: _layer("edvr", 8),
    "aggregation, batch 16": lambda: _function(_CASES["aggregation"], *_CASES["aggregation"].inputs(16)),
    "attention, batch 1": _attention,
    "warp, 160×160×160×3": lambda: _function(jax_deform.warp, *[noise(160, 160, 160, 3)] * 2),
    "warp, 8×512×512×3": lambda: _function(jax_deform.warp, noise(8, 512, 512, 3), noise(8, 512, 512, 2)),
    "RoIAlign, 512 boxes": _roi_align,
}


def finish_time(seconds: Sequence[float], threads: int) -> float:
    """Of one round, whose tasks start in order."""
    free_at = [0.0] * threads
    for task in seconds:
        heapq.heapreplace(free_at, free_at[0] + task)
    return max(free_at)


def observed(call: Callable[[], object], threads: int) -> list[tuple[str, int, float, list[list[float]]]]:
    """For each algorithm that ran: its name, its threads, its seconds, and the seconds of each task of each round."""
    cpu.extension.observe(threads)
    try:
        jax.block_until_ready(call())
    finally:
        teams = cpu.extension.observe(0)
    return teams


def simulated_seconds(runs: Sequence[list]) -> float:
    """Every run has the same tasks, so each task, and the work between the rounds, counts with its least time."""
    total = 0.0
    # XLA may run independent calls in either order.
    in_order = (sorted(teams, key=lambda team: (team[0], list(map(len, team[3])))) for teams in runs)
    for repeats in zip(*in_order, strict=True):
        total += min(seconds - sum(map(sum, rounds)) for _, _, seconds, rounds in repeats)
        for tasks in zip(*(rounds for *_, rounds in repeats), strict=True):
            total += finish_time(np.min(tasks, 0).tolist(), repeats[0][1])
    return total


def speedups(compile_case: Callable[[], Contender], rounds: int) -> list[list[float]]:
    """Forward and then forward+backward, on each of `CORES`."""
    calls = {}
    for cores in (1, *CORES):
        jax.clear_caches()
        with mock.patch.object(cpu, "cores", cores):
            contender = compile_case()
        calls[cores, 0], calls[cores, 1] = contender.forward, contender.both
    runs: dict[tuple[int, int], list] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            assert call is not None
            runs[key].append(observed(call, key[0]))
    seconds = {key: simulated_seconds(found) for key, found in runs.items()}
    return [[seconds[1, kind] / seconds[cores, kind] for cores in CORES] for kind in (0, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many_cores", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=7, metavar="N")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    args = parser.parse_args()

    rows = [
        [name, *(" / ".join(f"{value:.1f}" for value in row) for row in speedups(prepare(), args.rounds))]
        for name, prepare in tqdm(CASES.items())
    ]
    parts = [
        "# Many cores, simulated",
        f"Written by `python -m benchmarks.many_cores`: each task's least time in {args.rounds} rounds, on one of"
        f" {hardware()}. [These are upper bounds](../maintainers/benchmarks.md#many-cores), not measurements of a"
        " large machine.",
        f"Speed-up over one core, on {' / '.join(map(str, CORES))} cores:",
        table(["", "Forward", "Forward+backward"], rows),
    ]
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "many-cores.md").write_text(text := "\n\n".join(parts) + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
