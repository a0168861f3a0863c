"""Times the eight layers beside a plain convolution and torchvision, and checks them at full size against the CPU."""

import contextlib
import dataclasses
import importlib
import textwrap
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.cases import LAYERS, Conv
from benchmarks.contender import Contender, from_jax
from benchmarks.device_time import CALLS, profile
from benchmarks.gpu_check.comparison import TF32_TOLERANCE, TOLERANCES, Problem, compare, cuda_kernels, results
from benchmarks.gpu_check.records import Record
from benchmarks.gpu_check.settings import Settings
from benchmarks.gpu_check.summary import OURS
from benchmarks.gpu_check.worker import Cases

REHEARSAL_SHAPE = (3, 4)  # The twin would take hours over the real images.


def _wall_seconds(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """For each of some calls that are queued together."""
    start = time.perf_counter()
    for _ in range(CALLS):
        result = call()
    wait(result)
    return (time.perf_counter() - start) / CALLS


def _figures(contender: Contender, details: Record) -> Record:
    figures: Record = {}
    for kind, call in (("forward", contender.forward), ("both", contender.both)):
        assert call
        for _ in range(2):  # The first call may compile, and XLA records its CUDA graph after that.
            contender.wait(call())
        figures[f"{kind}_ms"] = figures[f"{kind}_wall_ms"] = 1e3 * _wall_seconds(call, contender.wait)
        try:
            found = profile(call, contender.wait)
        except RuntimeError as error:
            details["notes"].append(f"Some times are the clock's, and include dispatch. {error}")
            continue
        figures[f"{kind}_ms"] = 1e3 * found.seconds
        figures[f"{kind}_kernels_us"] = {name: 1e6 * seconds for name, seconds in found.kernels.items()}
    return figures


def _torchvision(layer: Conv, problem: Problem, details: Record) -> Contender | None:
    try:
        from benchmarks import torch_peers

        peer = torch_peers.deform_conv2d(layer, problem.inputs, problem.cotangent, problem.dtype)
        assert peer.forward
        peer.wait(peer.forward())
    except Exception as error:  # A build of PyTorch or torchvision without CUDA imports, and fails only when called.
        details["notes"].append(textwrap.shorten(f"torchvision is left out: {error}", 200))
        return None
    return peer


def _time(layer: Conv, dtype: str, rehearsal: bool, details: Record) -> None:
    if rehearsal:
        layer = dataclasses.replace(layer, shape=REHEARSAL_SHAPE, gpu_batch=1)
    problem = Problem.of(partial(layer, implementation="native"), layer.inputs(layer.gpu_batch), dtype)
    expected = problem.on_the_cpu()
    x, _, _, kernel = problem.inputs
    details |= {"times": {}, "notes": []}
    with cuda_kernels(rehearsal):
        ours = problem.compile()
        details["times"][OURS] = _figures(ours, details)
        plain = from_jax(layer.plain, [x, kernel], problem.cotangent, dtype)
        details["times"]["lax.conv"] = _figures(plain, details)
        if peer := _torchvision(layer, problem, details):
            details["times"]["torchvision"] = _figures(peer, details)
        # Last, so that wrong results still leave their times.
        compare(results(ours), expected, TF32_TOLERANCE if dtype == "float32" else TOLERANCES[dtype], details)


def cases(settings: Settings) -> Cases:
    # PyTorch may not import once JAX has loaded other versions of NVIDIA's libraries. Each case reports a failure.
    with contextlib.suppress(Exception):
        importlib.import_module("benchmarks.torch_peers")
    return {
        f"{dtype} {layer.name}": partial(_time, layer, dtype, settings.rehearsal)
        for dtype in ("bfloat16", "float32")
        for layer in LAYERS
        if isinstance(layer, Conv)
    }
