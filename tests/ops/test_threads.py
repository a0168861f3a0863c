"""The same bits on every run and at any thread count, and no deadlock on XLA's pool.

The pool is sized once in each process, so this file also runs as a script.
"""

import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from support import operators as op
from support.checks import assert_close, assert_equal, cpu_only, forward, run
from support.processes import pool_threads, run_script


def crowded_cases():
    """Enough work for many threads, including every kind of sum that they could race on."""
    conv = op.conv((3,), (31, 37), 48, features=40, groups=3)
    return {
        "conv": conv,
        "shared": conv.shared("x", 0).shared("offset", 1).shared("mask", 0, 2),
        "half": conv.astype("bfloat16"),
        "rounded_samples": conv.astype("bfloat16").with_options(precision="default"),
        "depthwise": op.conv((1,), (40, 40), 32, features=32, feature_group_count=32, groups=1),
        "narrow_groups": op.conv((3,), (31, 37), 64, features=24, groups=8),
        "volume": op.conv((1,), (9, 10, 11), 8, features=16, boundary="edge"),
        "transposed": op.transposed((2,), (40, 44), 24, features=32, strides=2).replace(bias=None),
        "aggregate": op.aggregate((2,), (40, 40), 32),
        "long_sums": op.conv((64,), (24, 24), 1, features=1, groups=1)
        .shared("x", 0)
        .shared("offset", 0, 1, 2)
        .shared("mask", 0, 1, 2),
        "cubic": op.warp((1,), (120, 130), 3, method="cubic"),
        "warp": op.warp((1,), (120, 130), 2),
        "psroi_pool": op.psroi_pool((1,), (20, 30), queries=400),
        "adaptive": op.roi_align((2,), (40, 30), 24, queries=200, sampling_ratio=0).shared("x", 0),
        "attention": op.attention((1,), (20, 30), 64, queries=3000, groups=4),
    }


def digests():
    return {
        name: [hashlib.sha256(array.tobytes()).hexdigest() for array in jax.tree.leaves(run(case))]
        for name, case in crowded_cases().items()
    }


def test_many_calls_in_one_program():
    case = op.conv((), (24, 24), 16, features=16)
    function, images = case.function(), [case.arrays["x"] + i for i in range(64)]
    results = jax.jit(lambda images, others: [function(others | {"x": x}) for x in images])(images, case.arrays)
    assert_close(results, [forward(case.replace(x=x)) for x in images])


def test_calls_from_many_python_threads():
    cases = [op.conv((2,), (24, 24), 16, seed, features=16, reproducible=True) for seed in range(8)]
    expected = [run(case) for case in cases]
    with ThreadPoolExecutor(8) as pool:
        assert_equal(list(pool.map(run, cases * 4)), expected * 4)


@op.each("conv", "transposed", "aggregate")
def test_reproducible_gives_the_same_bits_on_every_run(build):
    case = build((2,), (32, 32), 16, reproducible=True)
    first = run(case)
    for _ in range(5):
        assert_equal(run(case), first)


@pytest.fixture(scope="module")
def own_digests():
    return digests()


@cpu_only("only the CPU kernels run on XLA's thread pool")
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_any_thread_count_gives_the_same_bits(threads, own_digests):
    assert run_script(__file__, PJRT_NPROC=str(threads)) == {"threads": threads, "digests": own_digests}


if __name__ == "__main__":
    test_many_calls_in_one_program()
    test_calls_from_many_python_threads()
    print(json.dumps({"digests": digests(), "threads": pool_threads()}))
