"""Each fast pass is taken where it should be, and no way of dividing a call's work changes a bit."""

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import both_passes, check, cpu_only, quick_jit, random_like, result_type, temporary_bytes
from support.cpu_passes import observed, planned

from jax_deform._backends import cpu

pytestmark = cpu_only("these are the CPU kernels' passes")

_NARROW = {"batch": (2,), "size": (12, 13), "channels": 64, "groups": 8, "features": 24}


def _plan(case, wanted=None):
    return planned(both_passes(case.function(), wanted or case.floats), case.arrays, result_type(case))


@pytest.mark.parametrize(
    ("case", "forward", "backward"),
    [
        (op.conv(**_NARROW), "planes", "planes"),
        (op.conv(**_NARROW).astype("bfloat16"), "planes", "planes"),
        (op.conv(**_NARROW | {"groups": 1}), "planes", "general"),  # Too few units for the threads.
        (op.conv(channels=128, groups=1), "general", "general"),
        (op.aggregate(channels=32, boundary="edge"), "planes", "planes"),
        (op.aggregate(channels=32, boundary="wrap"), "general", "general"),
        (op.aggregate(channels=32).shared("offset", 0), "planes", "general"),
        (op.attention(channels=64), "planes", "planes"),
        *((op.warp(size=size, channels=n), "planes", "planes") for size in [(4, 5), (3, 4, 5)] for n in (1, 2, 3, 4)),
        (op.resample(method="cubic"), "general", "general"),
        (op.roi_align(), "pool", "pool"),
    ],
)
def test_the_pass_that_is_planned_is_the_one_that_runs(case, forward, backward):
    plan = _plan(case)
    assert plan["y"][0] == forward
    assert {name for result, (name, _) in plan.items() if result not in ("y", "dbias")} == {backward}
    with observed() as ran:
        check(case)
    assert set(ran) == {name for name, _ in plan.values()}


def test_a_convolution_without_offsets_takes_the_plain_passes():
    case, wanted = op.plain(channels=16), ("x", "kernel", "bias")
    assert {name for name, _ in _plan(case, wanted).values()} == {"plain"}
    with observed() as ran:
        check(case, wanted=wanted)
    assert ran == ["plain"] * 3


@pytest.mark.parametrize(
    ("options", "product"),
    [({"features": 32}, "matrix"), ({"features": 32, "feature_group_count": 32}, "channel")],
)
def test_the_product(options, product):
    plan = _plan(op.conv(channels=32, **options))
    assert plan["y"][1] == plan["dkernel"][1] == product


@pytest.mark.parametrize("name", ["x", "offset", "mask"])
def test_planes_leave_a_value_that_is_not_finite_to_the_general_pass(name):
    case = op.conv(**_NARROW)
    case.arrays[name][1, 5, 5, 0] = np.nan
    with observed() as ran:
        jax.block_until_ready(
            quick_jit(both_passes(case.function(), case.floats))(case.arrays, random_like(result_type(case)))
        )
    assert set(ran) == {"general"}


_DIVISIBLE = {
    "conv": op.conv((4,), (20, 21), 64, features=24, groups=8),
    "half_conv": op.conv((3,), (20, 21), 64, features=24, groups=16, precision="default").astype("bfloat16"),
    "wide": op.conv((2,), (50, 41), 72, features=20, groups=1),
    "depthwise": op.conv((1,), (60, 70), 70, features=70, feature_group_count=70, groups=1),
    "aggregate": op.aggregate((3,), (40, 40), 12, groups=4, boundary=("edge", "zeros")),
    "one_channel_groups": op.aggregate((1,), (70, 80), 2),
    "attention": op.attention((1,), (30, 40), 32, queries=3000, smaller=((12, 13),)),
    "volume": op.warp((1,), (40, 41, 42), 3),
    "wrapped": op.warp((1,), (150, 160), 20, boundary="wrap"),
    "crowded": op.resample((2,), (30, 40), 2, queries=30_000, boundary="edge"),
    "pool": op.roi_align((1,), (40, 30), 8, queries=3000),
    "psroi_pool": op.psroi_pool((2,), (12, 11), 32, queries=150),
}
_DIVISIBLE["crowded"].arrays["positions"][:, ::2] = -5


@pytest.mark.parametrize("case", _DIVISIBLE.values(), ids=_DIVISIBLE)
def test_any_pool_runs_in_any_workspace_with_the_same_bits(case, monkeypatch):
    cotangent, found = random_like(result_type(case)), set()
    for cores in (2, 64):
        monkeypatch.setattr(cpu, "cores", cores)
        jax.clear_caches()
        compiled = quick_jit(both_passes(case.function(), case.floats)).lower(case.arrays, cotangent).compile()
        for threads in (1, 3, 64):
            with observed(threads):
                found.add(tuple(np.asarray(a).tobytes() for a in jax.tree.leaves(compiled(case.arrays, cotangent))))
    assert len(found) == 1


def test_position_sensitive_bins_are_right_when_a_sweep_has_several_tasks():
    check(_DIVISIBLE["psroi_pool"])


@pytest.mark.parametrize(("size", "channels", "groups"), [((25, 42), 512, 1), ((128, 128), 64, 1), ((64, 64), 128, 16)])
def test_a_workspace_grows_by_at_most_4_mb_a_core(size, channels, groups, monkeypatch):
    case = op.conv((1,), size, channels, features=channels, groups=groups)
    types = {
        k: jax.ShapeDtypeStruct((16, *a.shape[1:]) if k in case.batched else a.shape, a.dtype)
        for k, a in case.arrays.items()
    }
    sizes = {}
    for cores in (2, 8, 64):
        monkeypatch.setattr(cpu, "cores", cores)
        jax.clear_caches()
        lowered = quick_jit(both_passes(case.function(), case.floats)).lower(types, types["x"])
        sizes[cores] = temporary_bytes(lowered.compile())
        assert sizes[cores] <= 64e6 + 4e6 * (cores - 2)
    assert sizes[64] > sizes[2]
