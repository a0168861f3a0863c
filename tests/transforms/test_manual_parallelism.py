"""`shard_map` and `pmap`, where a replicated kernel's gradient must be summed over the devices."""

import functools

import jax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import operators as op
from support.checks import assert_close, both_passes, expectation
from support.derivatives import TOLERANCE, second_order
from support.transforms import (
    assert_no_data_moves,
    assert_trains_on_kernels,
    batch_specs,
    check_passes,
    check_sharded,
    compile_and_compare,
    each_axis_type,
    looped,
    make_mesh,
    needs_four_devices,
    scanned,
    stacked,
    summed_unless_mapped,
)

pytestmark = needs_four_devices


def over_batch(case, function, mesh=None, **options):
    mesh = mesh or make_mesh(a=4)
    return jax.shard_map(function, mesh=mesh, in_specs=(batch_specs(case),), out_specs=P("a"), **options)


@op.each()
def test_shard_map(build):
    case = build((8,))
    assert_trains_on_kernels(check_passes(case, over_batch(case, case.function())))


@op.each("conv", "transposed")
def test_shard_map_in_xla(build):
    case = op.cheapest(build, (4,))
    check_passes(case, over_batch(case, case.function("xla")))


@pytest.mark.parametrize("check_vma", [pytest.param(True, marks=pytest.mark.subset), False], ids=["vma", "no_vma"])
@pytest.mark.parametrize("place", ["plain", "scan_inside", "scan_outside", "vmap_inside"])
def test_shard_map_with_a_replicated_offset(place, check_vma):
    case = op.conv((8,)).shared("offset", 0)
    function, shard = case.function(), functools.partial(over_batch, case, check_vma=check_vma)

    def mapped(arrays):
        return jax.vmap(lambda x, mask: function(arrays | {"x": x[None], "mask": mask[None]})[0])(
            arrays["x"], arrays["mask"]
        )

    placed = {
        "plain": shard(function),
        "scan_inside": shard(scanned(function)),
        "scan_outside": scanned(shard(function)),
        "vmap_inside": shard(mapped),
    }
    assert_trains_on_kernels(check_passes(case, placed[place]))


@op.each("conv", "transposed", "roi_align")
def test_gradients_inside_shard_map(build):
    case = build((8,))
    specs, (cotangent, expected) = batch_specs(case), expectation(case)
    passes = jax.shard_map(
        both_passes(case.function(), case.floats),
        mesh=make_mesh(a=4),
        in_specs=(specs, P("a")),
        out_specs=(P("a"), {name: specs[name] for name in case.floats}),
    )
    compile_and_compare(passes, (case.arrays, cotangent), expected)


@op.each("conv", "transposed", "sample")
def test_second_order_through_shard_map(build):
    case = build((4,), (5,))
    compile_and_compare(*second_order(case, over_batch(case, case.function())), TOLERANCE)


@each_axis_type
def test_shard_map_over_part_of_a_mesh(axis_type):
    case, mesh = op.conv((8,)), make_mesh(axis_type, a=2, b=2)
    function = over_batch(case, case.function(), mesh, axis_names={"a"})
    hlo = check_sharded(case, function, mesh, batch_specs(case, ("a", "b"))).as_text()
    if axis_type == AxisType.Auto:  # With explicit axes, shard_map itself gathers on JAX 0.10, whatever it maps.
        assert_no_data_moves(hlo)


@pytest.mark.parametrize("mapped", [("x", "offset", "mask"), ("offset",)], ids="-".join)
def test_vmap_with_a_mesh_axis_over_shard_map(mapped):
    elements, arrays, axes = stacked(functools.partial(op.conv, (4,)), mapped, count=4)
    case, (cotangent, expected) = elements[0], looped(elements)
    function = jax.vmap(over_batch(case, case.function(), make_mesh(a=2, b=2)), (axes,), spmd_axis_name="b")
    compile_and_compare(both_passes(function, case.floats), (arrays, cotangent), summed_unless_mapped(expected, axes))


@op.each(*op.DISTINCT)
def test_pmap(build):
    elements, arrays, axes = stacked(build, build().batched, count=4)
    case, (cotangent, expected) = elements[0], looped(elements)
    assert_close(jax.pmap(both_passes(case.function(), case.floats), in_axes=(axes, 0))(arrays, cotangent), expected)
