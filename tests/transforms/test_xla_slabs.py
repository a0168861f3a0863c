"""The loop that bounds the memory of implementation="xla", under a budget small enough to cut small cases."""

import jax
import pytest
from jax.sharding import AxisType
from support import operators as op
from support.checks import both_passes, check, expectation
from support.transforms import assert_no_data_moves, batch_specs, check_sharded, make_mesh, needs_four_devices

from jax_deform._backends import xla


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(xla, "BUDGET_BYTES", 100)
    yield
    jax.clear_caches()


@op.cases(
    conv=op.conv((3, 2), (5,)).shared("x", 1).shared("offset", 0),
    transposed=op.transposed((5,), (3, 2)).shared("mask", 0),
    half=op.sample((5,), (6,)).astype("bfloat16").shared("x", 0),
)
def test_slabs_of_images_give_the_whole_result(case):
    lowered = jax.jit(both_passes(case.function("xla"), case.floats)).lower(case.arrays, expectation(case)[0])
    assert "stablehlo.while" in lowered.as_text()
    check(case, "xla")


@needs_four_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_loop_leaves_a_sharded_batch_where_it_is(axis_type):
    case = op.conv((8,), (6,))
    hlo = check_sharded(case, case.function("xla"), make_mesh(axis_type, a=4), batch_specs(case, "a")).as_text()
    assert "while(" in hlo
    assert_no_data_moves(hlo)
