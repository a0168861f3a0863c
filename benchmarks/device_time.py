"""The time that a GPU spends on a call. A wall clock would show the dispatch instead, for calls under about 0.1 ms."""

import collections
import math
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax

CALLS = 10  # Device time is steady, and reading a long trace is slow.


class Event(NamedTuple):
    """A kernel, a copy or a fill. The times are in seconds."""

    name: str
    start: float
    end: float


class Profile(NamedTuple):
    """Of one call."""

    seconds: float
    kernels: dict[str, float]  # The seconds of all the events of each name, in the order of their first starts.


def device_seconds(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    return profile(call, wait).seconds


def profile(call: Callable[[], Any], wait: Callable[[Any], Any]) -> Profile:
    def run() -> None:
        for _ in range(CALLS):
            result = call()
        wait(result)

    # Only one profiler can attach to a process. PyTorch's is preferred, since it sees both libraries' kernels.
    events = _events_from_torch(run) if _torch_has_the_gpu() else _events_from_jax(run)
    if not events:
        raise RuntimeError("The profiler saw no work on the device. It needs CUPTI, and no other profiler attached.")
    kernels: dict[str, float] = collections.defaultdict(float)
    for event in sorted(events, key=lambda event: event.start):
        kernels[event.name] += (event.end - event.start) / CALLS
    return Profile(covered((event.start, event.end) for event in events) / CALLS, dict(kernels))


def _torch_has_the_gpu() -> bool:
    if jax.default_backend() != "gpu":
        return False
    try:
        import torch
    except (ImportError, OSError):
        return False
    return torch.cuda.is_available()


def _events_from_torch(run: Callable[[], None]) -> list[Event]:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        run()
    return [
        Event(event.name, 1e-6 * event.time_range.start, 1e-6 * event.time_range.end)
        for event in trace.events() or ()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]


def _events_from_jax(run: Callable[[], None]) -> list[Event]:
    """Those on a GPU's streams. With no GPU, as in a rehearsal, the operations of XLA's CPU programs."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        (path,) = Path(folder).rglob("*.xplane.pb")
        trace = jax.profiler.ProfileData.from_file(str(path))
    lines = [line for plane in trace.planes for line in plane.lines]
    if jax.default_backend() == "gpu":
        events = [event for line in lines if line.name.startswith("Stream #") for event in line.events]
    else:
        events = [event for line in lines for event in line.events if "hlo_op" in dict(event.stats)]
    return [Event(event.name, 1e-9 * event.start_ns, 1e-9 * event.end_ns) for event in events]


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The length of their union, so that work which overlaps on two streams counts once."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
