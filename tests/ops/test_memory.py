"""Temporary memory is bounded, whatever the batch, and shared operands are not copied."""

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import both_passes, on_cpu, temporary_bytes

from benchmarks.large import LARGE
from jax_deform._backends import cpu

BOUND = 64 * 2**20 if on_cpu() else 10**9


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    """The CPU kernels may take 4 MB more for each further core."""
    monkeypatch.setattr(cpu, "cores", 2)


def passes_need(case, batch, shared=(), implementation="native"):
    """The temporary bytes of both passes, if the single image of `case` became `batch`. Nothing is allocated."""
    grown = set(case.batched) - set(shared)
    types = {
        k: jax.ShapeDtypeStruct((batch, *a.shape[1:]) if k in grown else a.shape, a.dtype)
        for k, a in case.arrays.items()
    }
    function = case.function(implementation)
    return temporary_bytes(
        jax.jit(both_passes(function, case.floats)).lower(types, jax.eval_shape(function, types)).compile()
    )


LAYERS = {
    "conv": (op.conv, {"size": (64, 64), "channels": 64, "features": 64, "groups": 8}),
    "wide": (op.conv, {"size": (25, 42), "channels": 512, "features": 512, "groups": 1}),
    "depthwise": (op.conv, {"size": (56, 56), "channels": 256, "features": 256, "feature_group_count": 256}),
    "volume": (op.conv, {"size": (16, 16, 16), "channels": 32, "features": 32, "groups": 1}),
    "transposed": (op.transposed, {"size": (64, 64), "channels": 64, "features": 64, "strides": 2}),
    "aggregate": (op.aggregate, {"size": (56, 56), "channels": 128, "groups": 4}),
    "sample": (op.sample, {"size": (64, 64), "channels": 64, "queries": 5000, "groups": 8}),
    "attention": (op.attention, {"size": (50, 84), "channels": 256, "queries": 5000, "groups": 8}),
    "equi": (op.equi, {"size": (64, 128), "channels": 64, "features": 64}),
}


PREPARING = ("transposed", "attention")


def layer_case(layer):
    """The transposed convolution adds its bias outside the kernel, to a result of its own, so it has none here."""
    build, arguments = LAYERS[layer]
    case = build((1,), **arguments)
    return case.replace(bias=None) if layer == "transposed" else case


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer not in PREPARING])
def test_temporary_memory_does_not_grow_with_the_batch(layer):
    case = layer_case(layer)
    assert max(passes_need(case, batch) for batch in (1, 400)) <= BOUND


@pytest.mark.parametrize("layer", PREPARING)
def test_operators_that_prepare_their_coordinates_keep_no_more_than_those(layer):
    """They hold the prepared coordinates and weights, their gradients and a flag for each, but never the samples."""
    case = layer_case(layer)
    prepared = case.arrays[case.coordinates].nbytes + case.arrays[case.weights].nbytes
    assert passes_need(case, 400) <= BOUND + 400 * 2.25 * prepared


@pytest.mark.parametrize("layer", ["conv", "transposed", "aggregate", "sample", "attention"])
def test_operands_shared_by_the_batch_are_not_copied(layer):
    case = layer_case(layer)
    assert passes_need(case, 4000, shared=(case.coordinates, case.weights)) <= BOUND


@pytest.mark.parametrize("layer", ["conv", "aggregate"])
def test_the_xla_path_does_not_hold_the_whole_batch(layer):
    case = layer_case(layer)
    assert passes_need(case, 400, implementation="xla") <= 2**30


@pytest.mark.parametrize("case", LARGE, ids=lambda case: case.name)
def test_the_xla_path_does_not_hold_the_samples_of_a_large_image(case):
    plan = case.plan()
    assert plan.temporary_bytes <= 256e6 + 3 * plan.own_bytes


def test_one_large_image_needs_no_more():
    case = op.conv((1,), (1, 1), 128, features=128, groups=16)
    large = {k: np.broadcast_to(case.arrays[k], (1, 1080, 1920, *case.arrays[k].shape[3:])) for k in case.batched}
    assert passes_need(case.replace(**large), 1) <= BOUND
