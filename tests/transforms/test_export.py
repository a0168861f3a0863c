"""`jax.export`: portable by default, and with the kernels only under "native"."""

import re

import jax
import pytest
from jax import export
from support import operators as op
from support.checks import assert_close, both_passes, cpu_only, expectation, result_type
from support.transforms import assert_trains_on_kernels, check_passes

CPU_TARGETS = ("jax_deform_cpu_forward", "jax_deform_cpu_backward")
POOL_TARGETS = ("jax_deform_cpu_pool_forward", "jax_deform_cpu_pool_backward")
ALLOW_KERNELS = [export.DisabledSafetyCheck.custom_call(target) for target in CPU_TARGETS + POOL_TARGETS]
exports_cpu_kernels = cpu_only("exports the CPU kernels")


def round_trip(function, *arguments, vjp_order=0, **options):
    return export.deserialize(export.export(jax.jit(function), **options)(*arguments).serialize(vjp_order))


def passes_of(case, implementation):
    return both_passes(case.function(implementation), case.floats), case.arrays, result_type(case)


def with_symbolic_batch(case, implementation, **options):
    passes, *arguments = passes_of(case, implementation)
    shapes = {name: "n, ..." if name in case.batched else "..." for name in case.arrays}
    return round_trip(passes, *export.symbolic_args_specs(arguments, [shapes, "n, ..."]), **options)


def check_batch_sizes(exported, build, *sizes):
    for size in sizes:
        cotangent, expected = expectation(build((size,)))
        assert_close(exported.call(build((size,)).arrays, cotangent), expected)


@op.each(*op.DISTINCT)
def test_the_default_exports_for_tpu_with_a_symbolic_batch(build):
    """Export refuses custom calls unless they are allowed by name."""
    exported = with_symbolic_batch(build(), None, platforms=["tpu"])
    assert "@jax_deform" not in exported.mlir_module()
    assert str(exported.out_avals[0].shape[0]) == "n"


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_one_export_runs_on_any_platform(implementation):
    check_batch_sizes(with_symbolic_batch(op.conv(), implementation, platforms=["tpu", "cuda", "cpu"]), op.conv, 3)


@exports_cpu_kernels
@op.each(*op.DISTINCT)
def test_kernels_with_a_symbolic_batch(build):
    exported = with_symbolic_batch(build(), "native", disabled_checks=ALLOW_KERNELS)
    assert re.search("@jax_deform_cpu_(pool_)?backward", exported.mlir_module())
    check_batch_sizes(exported, build, *([1, 7] if build is op.conv else [3]))


@exports_cpu_kernels
@pytest.mark.subset
def test_an_exported_function_trains_on_the_kernels():
    case = op.conv()
    exported = round_trip(case.function(), case.arrays, vjp_order=1, disabled_checks=ALLOW_KERNELS)
    assert_trains_on_kernels(check_passes(case, exported.call))


def test_kernels_need_permission():
    case = op.conv()
    with pytest.raises(ValueError, match="jax_deform_cpu_forward"):
        round_trip(case.function(), case.arrays, platforms=["cpu"])


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu", "rocm"])
def test_the_default_is_plain_jax_even_where_the_kernels_are_allowed(platform, recwarn):
    exported = round_trip(*passes_of(op.conv(), None), platforms=[platform], disabled_checks=ALLOW_KERNELS)
    assert "@jax_deform" not in exported.mlir_module()
    assert not [warning for warning in recwarn if "jax_deform" in str(warning.message)]


@exports_cpu_kernels
def test_one_jitted_function_is_exported_in_plain_jax_and_run_on_the_kernels():
    case = op.conv()
    function = jax.jit(case.function(None))
    for _ in range(2):  # In either order, neither may take the other's program from a cache.
        assert "@jax_deform_cpu_forward" in function.lower(case.arrays).as_text()
        exported = export.export(function)(case.arrays)
        assert "@jax_deform" not in exported.mlir_module()
    trained = check_passes(case, export.deserialize(exported.serialize(vjp_order=1)).call)
    assert "jax_deform_cpu" not in trained


@pytest.mark.parametrize("platforms", [["tpu"], ["cpu", "tpu"]], ids="-".join)
@op.each(*op.DISTINCT)
def test_native_is_an_error_on_a_platform_without_kernels(build, platforms):
    case = build()
    with pytest.raises(ValueError, match="tpu"):
        round_trip(case.function("native"), case.arrays, platforms=platforms, disabled_checks=ALLOW_KERNELS)


@exports_cpu_kernels
@pytest.mark.parametrize(("size", "queries"), [(1, 7), (2, 2000)], ids=["one_image", "folded_batch"])
def test_a_symbolic_batch_may_stop_sharing_the_image(size, queries):
    """The kernels then sum its gradient in the workspace, which must have room for it."""
    case = op.sample((size,), (256, 256), 64, queries=queries).shared("x", 0)
    passes, *arguments = passes_of(case, "native")
    shapes = {name: "..." if name == "x" else "n, ..." for name in case.arrays}
    types = export.symbolic_args_specs(arguments, [shapes, "n, ..."])
    cotangent, expected = expectation(case)
    exported = round_trip(passes, *types, disabled_checks=ALLOW_KERNELS)
    assert "@jax_deform_cpu_backward" in exported.mlir_module()
    assert_close(exported.call(case.arrays, cotangent), expected)
