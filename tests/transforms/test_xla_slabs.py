"""The loops that bound the memory of implementation="xla", under budgets small enough to cut small cases."""

import dataclasses

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from support import operators as op
from support.checks import assert_equal, both_passes, check, cpu_only, expectation, forward
from support.transforms import assert_no_data_moves, batch_specs, check_sharded, make_mesh, needs_four_devices

from jax_deform._backends import xla

TUNINGS = {"cpu": xla.FOR_CPU, "accelerator": xla.FOR_ACCELERATORS}


@pytest.fixture
def use_budget(monkeypatch):
    """Runs the named tuning, on whichever platform is here, with a budget in bytes."""

    def use(budget, tuning="cpu"):
        backend = dataclasses.replace(TUNINGS[tuning], forward_bytes=budget, backward_bytes=budget)
        monkeypatch.setattr(xla, "FOR_CPU", backend)
        monkeypatch.setattr(xla, "FOR_ACCELERATORS", backend)

    jax.clear_caches()
    yield use
    jax.clear_caches()


def check_in_a_loop(case):
    lowered = jax.jit(both_passes(case.function("xla"), case.floats)).lower(case.arrays, expectation(case)[0])
    assert "stablehlo.while" in lowered.as_text()
    check(case, "xla")


@op.cases(
    conv=op.conv((3, 2), (5,)).shared("x", 1).shared("offset", 0),
    transposed=op.transposed((5,), (3, 2)).shared("mask", 0),
    half=op.sample((5,), (6,)).astype("bfloat16").shared("x", 0),
)
def test_operands_that_the_slabs_share(case, use_budget):
    use_budget(100)
    check_in_a_loop(case)


@op.cases(
    strided=op.conv((1,), (13, 7), strides=(2, 1), kernel_dilation=(1, 2), boundary=("wrap", "zeros")),
    grouped=op.conv((2,), (7, 5), feature_group_count=2),
    depthwise=op.conv((1,), (3, 5, 3), features=4, feature_group_count=4),
    attention=op.attention((1,), queries=23),
    correlation=op.correlate((1,), queries=47),
    splat=op.splat((1,), (11, 13)),
    cubic_volume=op.warp((1,), (3, 5, 3), method="cubic", boundary="reflect"),
    pooling=op.roi_align((1,)),
)
@pytest.mark.parametrize("tuning", TUNINGS)
def test_one_image_in_slabs_of_unequal_sizes(case, tuning, use_budget):
    use_budget(6000, tuning)
    check_in_a_loop(case)


@cpu_only("a GPU's plain convolution sums in an order of its own")
def test_slabs_keep_the_bits_of_lax_at_zero_offsets(use_budget):
    use_budget(2**20)
    case = op.conv((1,), (48, 64), 32, features=32).replace(mask=None, bias=None)
    case = case.replace(offset=np.zeros_like(case.arrays["offset"]))
    assert "stablehlo.while" in jax.jit(case.function("xla")).lower(case.arrays).as_text()
    layout = ("NHWC", "HWIO", "NHWC")
    plain = lax.conv_general_dilated(case.arrays["x"], case.arrays["kernel"], (1, 1), "SAME", dimension_numbers=layout)
    assert_equal(forward(case, "xla"), np.asarray(plain))


@needs_four_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@op.cases(
    conv=op.conv((8,), (6,)),
    with_spare_pixels=op.sample((4,), (6,), queries=2000),
    large_image=op.sample((4,), (20_000,), queries=2000),
)
def test_the_loop_leaves_a_sharded_batch_where_it_is(case, axis_type, use_budget):
    use_budget(100)
    hlo = check_sharded(case, case.function("xla"), make_mesh(axis_type, a=4), batch_specs(case, "a")).as_text()
    assert "while(" in hlo
    assert_no_data_moves(hlo)
