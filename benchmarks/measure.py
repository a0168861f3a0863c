"""Checks a case's contenders against each other, and then times them in turn."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_deform
from benchmarks import torch_peers
from benchmarks.cases import LAYERS, Aggregation, Attention, Case, Conv, Panorama
from benchmarks.comparisons import Comparison
from benchmarks.contender import Contender, from_jax, from_layer
from benchmarks.device_time import device_seconds

OURS, XLA, PLAIN, ONNX = "jax_deform", '"xla"', "lax.conv", "onnxruntime"
TORCHVISION, GRID_SAMPLE, DEFORM_CONV = "torchvision", "grid_sample", "deform_conv"
LAYER, ONEDNN, ONEDNN_LAYER, BFLOAT16 = "whole layer", "oneDNN", "oneDNN twice", "bfloat16"
PREDICTOR, ONEDNN_PREDICTOR, NCNN = "predictor", "oneDNN's", "ncnn"
MARK = "the mark"
TENFOLD, ZERO, WIDE, COLLAPSED, REPRODUCIBLE = "10× batch", "offsets 0", "offsets 8·normal", "collapsed", "reproducible"

TURN_SECONDS = 0.1  # On the CPU, quick calls are repeated for this long.
SLOW_SECONDS = 1.0  # Beside a call this long, what the contender before left running does not matter.


@dataclasses.dataclass
class Figures:
    forward_ms: float | None
    both_ms: float | None
    temporary_mb: float | None


def _predictors(case: Conv, batch: int) -> tuple[Contender, Contender]:
    """A layer's predictor alone, and oneDNN's convolution of the same shape."""
    inputs = case.inputs(batch)
    cotangent = np.random.default_rng(1).standard_normal((batch, *case.shape, case.features), np.float32)
    ours = from_jax(case.as_predictor, [inputs[0], 2 * inputs[3]], cotangent, "float32", comparable=False)
    return ours, torch_peers.onednn(case, inputs, cotangent, "float32", whole_layer=False)


def _contenders(case: Case, batch: int, dtype: str) -> dict[str, Contender]:
    def prepared(inputs: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
        """Rounded to the dtype, so that every contender gets the same numbers, and with a cotangent."""
        cotangent = np.random.default_rng(1).standard_normal(jax.eval_shape(case, *inputs).shape, np.float32)
        return [array.astype(jnp.dtype(dtype)).astype(np.float32) for array in inputs], cotangent

    def variant(inputs: list[np.ndarray], function: Callable = case) -> Contender:
        return from_jax(function, *prepared(inputs), dtype, comparable=False)

    inputs, cotangent = prepared(case.inputs(batch))
    # Those whose ratios are near 1 come first, so that the slow peers' turns do not fall between theirs.
    found = {OURS: from_jax(partial(case, implementation="native"), inputs, cotangent, dtype)}
    on_cpu = jax.default_backend() == "cpu"
    if not on_cpu:
        found[REPRODUCIBLE] = from_jax(partial(case, reproducible=True), inputs, cotangent, dtype)
    if isinstance(case, Conv) and case in LAYERS:
        if on_cpu and dtype == "float32":
            found[ONEDNN] = torch_peers.onednn(case, inputs, cotangent, dtype, whole_layer=False)
            found[ONEDNN_LAYER] = torch_peers.onednn(case, inputs, cotangent, dtype, whole_layer=True)
            if case.size == 3:
                found[PREDICTOR], found[ONEDNN_PREDICTOR] = _predictors(case.predictor, batch)
        found[LAYER] = from_layer(case.layer(), inputs[0], cotangent, dtype)
        if dtype == "float32":
            found[BFLOAT16] = from_jax(case, inputs, cotangent, "bfloat16", comparable=False)
        found[ZERO], found[WIDE] = variant(case.inputs(batch, 0.0)), variant(case.inputs(batch, 8.0))
        taps = jax_deform.sampling_positions(np.zeros_like(inputs[1]), case.size, case.shape)
        found[COLLAPSED] = variant([inputs[0], 3.5 - np.asarray(taps), *inputs[2:]])
        found[TENFOLD] = variant(case.inputs(10 * batch))
        found[PLAIN] = from_jax(case.plain, [inputs[0], inputs[3]], cotangent, dtype, comparable=False)
        if on_cpu and dtype == "float32":
            from benchmarks import ncnn_peer, onnx_peer  # A machine that times its GPU needs neither.

            found[ONNX] = onnx_peer.deform_conv(case, inputs)
            if ncnn_peer.supports(case):
                found[NCNN] = ncnn_peer.deform_conv(case, inputs)
        found[TORCHVISION] = torch_peers.deform_conv2d(case, inputs, cotangent, dtype)
    elif isinstance(case, Aggregation):
        found[GRID_SAMPLE] = torch_peers.aggregation(case, inputs, cotangent, dtype)
    elif isinstance(case, Attention):
        found[GRID_SAMPLE] = torch_peers.attention(case, inputs, cotangent, dtype)
    elif isinstance(case, Panorama):
        found[DEFORM_CONV] = from_jax(case.layer, case.layer.inputs(batch), cotangent, dtype, comparable=False)
    found[XLA] = from_jax(partial(case, implementation="xla"), inputs, cotangent, dtype)
    return found


def _check(title: str, contenders: dict[str, Contender], dtype: str) -> None:
    """Compares by quantiles: a sample that rounds across a pixel's edge has an unrelated offset gradient."""
    exact = dtype == "float32" and jax.default_backend() == "cpu"
    if contenders[OURS].results is None:
        return
    found = {name: contender.results() for name, contender in contenders.items() if contender.results}
    for name, arrays in found.items():
        for number, (theirs, ours) in enumerate(zip(arrays, found[OURS], strict=False)):
            errors = np.abs(theirs - ours) / np.sqrt(np.mean(ours**2))
            # The peers' half-precision coordinates are coarse, so then only the typical error can be small.
            error, tolerance = (np.quantile(errors, 0.999), 1e-3) if exact else (np.median(errors), 0.1)
            if not (error < tolerance and np.isfinite(errors).all()):
                raise SystemExit(f"{title}: output {number} of {name} differs from {OURS}'s by {error:.1e}")


def _time_turn(call: Callable[[], Any], wait: Callable[[Any], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        wait(call())
    return (time.perf_counter() - start) / calls


def _turn(call: Callable[[], Any], wait: Callable[[Any], Any]) -> Callable[[], float]:
    """Warms a call up. The result measures its seconds: the device's on a GPU, and otherwise the clock's."""
    wait(call())  # This one may compile.
    if jax.default_backend() == "gpu":
        return partial(device_seconds, call, wait)
    seconds = _time_turn(call, wait, 1)

    def turn() -> float:
        if seconds < SLOW_SECONDS:
            wait(call())  # The contender before may still be freeing its memory, or spinning its threads.
        return _time_turn(call, wait, max(1, round(TURN_SECONDS / seconds)))

    return turn


def measure(case: Case | Comparison, dtype: str, rounds: int) -> dict[str, Figures]:
    """The least time of `rounds`, in each of which every contender has one turn. Comparisons have their own dtypes."""
    if isinstance(case, Comparison):
        contenders, dtype = dict(zip((OURS, MARK), case.contenders(), strict=True)), "float32"
    else:
        contenders = _contenders(case, case.gpu_batch if jax.default_backend() == "gpu" else case.cpu_batch, dtype)
    _check(case.name, contenders, dtype)
    turns = {}
    for name, contender in contenders.items():
        for kind, call in (("forward", contender.forward), ("both", contender.both)):
            if call is not None:
                turns[name, kind] = _turn(call, contender.wait)
    times: dict[tuple[str, str], list[float]] = {key: [] for key in turns}
    for _ in range(rounds):
        for key in sorted(turns, key=lambda key: key[1]):
            times[key].append(1e3 * turns[key]())
    return {
        name: Figures(
            min(times[name, "forward"]) if contender.forward else None,
            min(times[name, "both"]) if contender.both else None,
            contender.temporary_bytes() / 1e6 if contender.temporary_bytes else None,
        )
        for name, contender in contenders.items()
    }
