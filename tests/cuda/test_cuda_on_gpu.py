"""What only a GPU can show: ordering among other work, CUDA graphs, several devices, and real atomics.

Without a GPU these tests run on the twin at small sizes, which shows only that they themselves work.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import operators as op
from support.checks import assert_close, assert_equal, both_passes, expectation, on_cpu, random_like, result_type, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda_kernels")]
both_ways = pytest.mark.parametrize("reproducible", [False, True])

CALLS = 8


def trials(reproducible):
    """Both passes as a function, and for different data its arguments and its result."""
    cases = [op.conv(size=(12, 13), channels=16, seed=seed, reproducible=reproducible) for seed in range(CALLS)]
    cotangents, expected = zip(*map(expectation, cases), strict=True)
    arguments = [(case.arrays, cotangent) for case, cotangent in zip(cases, cotangents, strict=True)]
    return both_passes(cases[0].function(), cases[0].floats), arguments, list(expected)


def after_slow_work(tree, identity):
    """`tree`, but only once a large product has run. A kernel on another stream would read it too early."""
    one = (identity @ identity)[0].sum()
    return jax.tree.map(lambda array: array * one, tree)


@both_ways
def test_calls_queued_between_other_work(reproducible):
    passes, arguments, expected = trials(reproducible)
    identity, arguments = jnp.eye(8 if on_cpu() else 4096), jax.device_put(arguments)
    step = jax.jit(lambda each, identity: passes(*after_slow_work(each, identity)))
    assert_close([step(each, identity) for each in arguments], expected)


@both_ways
def test_calls_in_scan(reproducible):
    passes, arguments, expected = trials(reproducible)
    stacked_arguments, stacked_results = (jax.tree.map(lambda *a: np.stack(a), *t) for t in (arguments, expected))
    _, results = lax.scan(lambda _, each: (None, passes(*each)), None, stacked_arguments)
    assert_close(results, stacked_results)


@both_ways
def test_replays_of_a_cuda_graph(reproducible):
    """Recording fails if a handler synchronises or allocates, and a replay skips whatever went to another stream."""
    passes, arguments, expected = trials(reproducible)
    options = {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}
    step = jax.jit(passes, compiler_options=options)
    assert_close([jax.device_get(step(*each)) for each in arguments], expected)


@both_ways
@pytest.mark.devices(2)
def test_a_second_gpu(reproducible):
    passes, arguments, expected = trials(reproducible)
    devices = jax.local_devices()[1::-1] * (CALLS // 2)
    step = jax.jit(passes)
    results = [step(*jax.device_put(each, device)) for each, device in zip(arguments, devices, strict=True)]
    assert [y.device for y, _ in results] == devices
    assert_close(results, expected)


LARGE = {"batch": (4,), "size": (4, 4) if on_cpu() else (64, 64), "channels": 64, "reproducible": True}


@pytest.mark.parametrize("collapsed", [False, True])
@op.each("conv", "transposed", "aggregate")
def test_every_run_gives_the_same_bits(build, collapsed):
    case = build(**LARGE, boundary="edge").shared("mask" if build is not op.aggregate else "weights", 0, 2)
    if collapsed:
        case = case.replace(offset=case.arrays["offset"] - 1000)
    cotangent = random_like(result_type(case))
    first = run(case, cotangent=cotangent)
    for _ in range(CALLS):
        assert_equal(run(case, cotangent=cotangent), first)
