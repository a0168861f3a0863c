"""Each algorithm is taken where it should be, and no way of dividing a call's work changes a bit."""

from unittest import mock

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import both_passes, check, cpu_only, quick_jit, random_like, result_type, temporary_bytes
from support.cpu_algorithms import observed, planned

import jax_deform
from jax_deform._backends import cpu

pytestmark = cpu_only("these are the CPU kernels' algorithms")

_NARROW = {"batch": (2,), "size": (12, 13), "channels": 64, "groups": 8, "features": 24}


def _plan(case, wanted=None):
    return planned(both_passes(case.function(), wanted or case.floats), case.arrays, result_type(case))


@pytest.mark.parametrize(
    ("case", "forward", "backward"),
    [
        (op.conv(**_NARROW), "tiles", "bands"),
        (op.conv(**_NARROW).astype("bfloat16"), "tiles", "bands"),
        (op.conv(**_NARROW | {"channels": 12, "groups": 1}), "tiles", "bands"),
        (op.conv(**_NARROW | {"groups": 1}), "tiles", "slabs"),  # Too wide to repeat products in bands.
        (op.conv(channels=128, groups=1), "tiles", "slabs"),
        (op.aggregate(channels=14, boundary="wrap"), "tiles", "bands"),
        (op.aggregate(channels=32).shared("offset", 0), "tiles", "slabs"),
        (op.attention(channels=64), "tiles", "bands"),
        (op.warp(size=(3, 4, 5), channels=3).astype("float64"), "tiles", "bands"),
        (op.resample(method="cubic"), "tiles", "bands"),
        (op.roi_align(), "pool", "pool"),
    ],
)
def test_the_algorithm_that_is_planned_is_the_one_that_runs(case, forward, backward):
    plan = _plan(case)
    assert plan["y"][0] == forward
    assert {name for result, (name, _) in plan.items() if result not in ("y", "dbias")} == {backward}
    with observed() as ran:
        check(case)
    assert set(ran) == {name for name, _ in plan.values()}


def test_a_convolution_without_offsets_takes_the_plain_algorithms():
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
def test_a_value_that_is_not_finite_changes_no_plan(name):
    case = op.conv(**_NARROW).replace(bias=None)
    case.arrays[name][1, 5, 5, 0] = np.nan
    with observed() as ran:
        jax.block_until_ready(
            quick_jit(both_passes(case.function(), case.floats))(case.arrays, random_like(result_type(case)))
        )
    assert ran == ["tiles", "bands"]


_DIVISIBLE = {
    "conv": op.conv((4,), (20, 21), 64, features=24, groups=8),
    "half_conv": op.conv((3,), (20, 21), 64, features=24, groups=16, precision="default").astype("bfloat16"),
    "one_volume": op.conv((1,), (14, 15, 16), 12, features=10, groups=1),
    "one_frame": op.conv((1,), (70, 60), 18, features=16, groups=3, boundary="reflect"),
    "long_window": op.sample((1,), (40, 50), 5, groups=1, queries=200, points=300),
    "spline": op.warp((1,), (150, 160), 2, method="bspline4", boundary="symmetric"),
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


@pytest.mark.parametrize(
    ("channels", "groups", "features", "window"), [(128, 2, 256, 3), (64, 2, 32, 7), (64, 1, 64, 3), (16, 1, 16, 3)]
)
@pytest.mark.parametrize("wanted", [("x",), ("x", "kernel")], ids=str)
def test_a_workspace_for_one_image_and_for_very_many_serves_any_number(channels, groups, features, window, wanted):
    """A symbolic batch is planned at those two extremes, although other algorithms may run in between."""
    case = op.conv((1,), (64, 64), channels, features=features, groups=groups, window=window).astype("bfloat16")
    with mock.patch.object(cpu.extension, "plan", wraps=cpu.extension.plan) as plan:
        jax.jit(both_passes(case.function(), wanted)).lower(case.arrays, result_type(case))
    sizes, options, buffers, _ = next(call.args for call in plan.call_args_list if "dx" in call.args[2])

    def least_bytes(images):
        shared = ("kernel", "bias", "dkernel", "dbias")
        batch = {k: (dtype, shape if k in shared else (images, *shape[1:])) for k, (dtype, shape) in buffers.items()}
        return cpu.extension.plan(sizes, options, batch, 1)[0]

    # A workspace of under 8 MB is padded with room for more threads, so only larger ones show what one thread needs.
    assert max(map(least_bytes, range(2, 70))) <= max(least_bytes(1), least_bytes(2**20), 8 << 20)


def test_a_block_of_very_wide_pixels_is_short():
    x, positions = jax.ShapeDtypeStruct((4, 4, 200_000), "bfloat16"), np.zeros((1, 4, 2), np.float32)
    gradient = jax.jit(jax.grad(lambda positions, x: jax_deform.resample(x, positions).sum()))
    assert temporary_bytes(gradient.lower(positions, x).compile()) < 24e6
