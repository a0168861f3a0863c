"""A `jit` sharded over the batch moves no data between devices, and any other sharding is at least right."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import operators as op
from support.checks import assert_close, both_passes, cpu_only, result_type, run, temporary_bytes
from support.derivatives import TOLERANCE, directional, jvp, second_order, tangents_for
from support.transforms import (
    assert_no_data_moves,
    assert_trains_on_kernels,
    batch_specs,
    check_sharded,
    compile_and_compare,
    each_axis_type,
    kernel_calls,
    looped,
    make_mesh,
    needs_four_devices,
    placed,
    scanned,
    stacked,
    summed_unless_mapped,
    weighted_passes,
)

pytestmark = needs_four_devices


@each_axis_type
@op.each()
def test_sharded_batch(build, axis_type):
    case = build((8,))
    hlo = check_sharded(case, case.function(), make_mesh(axis_type, a=4), batch_specs(case)).as_text()
    assert_trains_on_kernels(hlo)
    assert_no_data_moves(hlo)


@each_axis_type
@op.each("transposed", "sample", "splat", "correlate", "adaptive", "equi")
def test_sharded_batch_in_xla(build, axis_type):
    case = op.cheapest(build, (8,))
    compiled = check_sharded(case, case.function("xla"), make_mesh(axis_type, a=4), batch_specs(case))
    assert_no_data_moves(compiled.as_text())


FOUR, SQUARE = {"a": 4}, {"a": 2, "b": 2}
LAYOUTS = {  # The mesh, the call, and the mesh axes of its batch axes.
    "shared_offset": (FOUR, op.conv((8,)).shared("offset", 0), ["a"]),
    "shared_image": (FOUR, op.conv((8,)).shared("x", 0), ["a"]),
    "shared_transposed": (FOUR, op.transposed((8,)).shared("x", 0).shared("mask", 0), ["a"]),
    "one_axis_of_two": (SQUARE, op.conv((8,)), ["b"]),
    "both_axes": (SQUARE, op.conv((8,)), [("a", "b")]),
    "two_batch_axes": (SQUARE, op.conv((4, 4)), ["a", "b"]),
    "six_on_four": (SQUARE, op.conv((6,)), ["a"]),
}


@pytest.mark.subset
@each_axis_type
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_batch_layouts(layout, axis_type):
    sizes, case, axes = LAYOUTS[layout]
    hlo = check_sharded(case, case.function(), make_mesh(axis_type, **sizes), batch_specs(case, *axes)).as_text()
    assert_trains_on_kernels(hlo)
    assert_no_data_moves(hlo)


@each_axis_type
def test_an_ensemble_of_kernels_on_a_second_mesh_axis(axis_type):
    elements, arrays, axes = stacked(functools.partial(op.conv, (4,)), ("kernel",), count=2)
    case, (cotangent, expected), mesh = elements[0], looped(elements), make_mesh(axis_type, **SQUARE)
    arguments = placed(arrays, mesh, batch_specs(case) | {"kernel": P("b")}), cotangent
    with jax.set_mesh(mesh):
        passes = weighted_passes(jax.vmap(case.function(), (axes,)), case.floats)
        assert_no_data_moves(compile_and_compare(passes, arguments, summed_unless_mapped(expected, axes)).as_text())


@each_axis_type
@op.each("conv", "transposed", "attention", "psroi_pool", "gated_depth")
def test_only_the_image_is_sharded(build, axis_type):
    case = build((8,))
    specs = dict.fromkeys(case.arrays, P()) | {case.image: P("a")}
    hlo = check_sharded(case, case.function(), make_mesh(axis_type, **FOUR), specs).as_text()
    if axis_type == AxisType.Auto:  # On an explicit mesh, a replicated array's gradient must be replicated too.
        assert_no_data_moves(hlo)


@each_axis_type
@op.each(*op.DISTINCT)
def test_sharded_space_channels_and_kernel(build, axis_type):
    """The mesh divides the first and the last of each example's axes of even size."""
    case = build()

    def spec(name, array):
        even = [axis for axis in range(name in case.batched, array.ndim) if array.shape[axis] % 2 == 0]
        return P(*({even[0]: "a", even[-1]: "b"}.get(axis) for axis in range(array.ndim)))

    specs = {name: spec(name, array) for name, array in case.arrays.items()}
    check_sharded(case, case.function(), make_mesh(axis_type, **SQUARE), specs)


@each_axis_type
def test_sharded_batch_and_channels(axis_type, implementation):
    case = op.cheapest(op.conv)
    specs = batch_specs(case) | {"x": P("a", None, "b"), "kernel": P(None, None, "b"), "bias": P("b")}
    check_sharded(case, case.function(implementation), make_mesh(axis_type, **SQUARE), specs)


@cpu_only("reads the CPU kernels' calls")
@each_axis_type
def test_each_device_gets_its_part_and_one_kernel_without_a_current_mesh(axis_type):
    case, mesh = op.conv((8,)), make_mesh(axis_type, **FOUR)
    arrays = placed(case.arrays, mesh, batch_specs(case))
    hlo = compile_and_compare(case.function(), (arrays,), case.analytic()[0]).as_text()
    ((inputs, _),) = kernel_calls(hlo, "forward")
    assert inputs == [array.size // (4 if name in case.batched else 1) for name, array in case.arrays.items()]
    assert case.function()(arrays).sharding.is_equivalent_to(NamedSharding(mesh, P("a")), 4)


@each_axis_type
@pytest.mark.parametrize("transform", ["grad_of_vmap", "vmap_of_grad", "scan", "jvp", "grad_of_grad"])
def test_transformations_of_a_sharded_batch(transform, axis_type):
    case, mesh = op.conv((8,), (5,)), make_mesh(axis_type, **FOUR)
    function, specs, tangents = case.function(), batch_specs(case), tangents_for(case)
    axes = {name: 0 if name in case.batched else None for name in case.arrays}
    arrays, moving = placed(case.arrays, mesh, specs), placed(tangents, mesh, specs)

    def like_y(cotangent):
        return jax.device_put(cotangent, NamedSharding(mesh, P("a")))

    with jax.set_mesh(mesh):
        if transform == "vmap_of_grad":
            cotangent, expected = looped([case.example(index) for index in range(8)])
            passes = jax.vmap(both_passes(function, case.floats), (axes, 0))
            compiled = compile_and_compare(passes, (arrays, like_y(cotangent)), expected)
        elif transform == "jvp":
            compiled = compile_and_compare(jvp(function), (arrays, moving), directional(case, tangents), TOLERANCE)
        elif transform == "grad_of_grad":
            derivative, (*_, cotangent), expected = second_order(case, function)
            compiled = compile_and_compare(derivative, (arrays, moving, like_y(cotangent)), expected, TOLERANCE)
        else:
            wrapped = scanned(jax.checkpoint(function)) if transform == "scan" else jax.vmap(function, (axes,))
            compiled = check_sharded(case, wrapped, mesh, specs)
    assert_no_data_moves(compiled.as_text())


def test_transformations_of_differently_sharded_operands_on_an_explicit_mesh():
    mesh, (elements, arrays, axes) = make_mesh(AxisType.Explicit, **FOUR), stacked(op.conv, ("x",), count=4)
    case, (cotangent, expected) = elements[0], looped(elements)
    specs = dict.fromkeys(arrays, P()) | {"x": P("a")}
    wide = op.conv((4,), (5,))
    derivative, (primals, tangents, weights), hessian_product = second_order(wide, wide.function())
    with jax.set_mesh(mesh):
        passes = jax.vmap(both_passes(case.function(), case.floats), (axes, 0))
        compile_and_compare(passes, (placed(arrays, mesh, specs), jax.device_put(cotangent, P("a"))), expected)
        arguments = placed(primals, mesh, specs), placed(tangents, mesh, specs), jax.device_put(weights, P("a"))
        compile_and_compare(derivative, arguments, hessian_product, TOLERANCE)


@pytest.mark.parametrize("size", [0, 6, 7])
def test_a_batch_that_does_not_divide_over_the_devices(size):
    """The results are right, but the compiler moves data to get them."""
    case, mesh = op.conv((size,)), make_mesh(**FOUR)
    shardings = {name: NamedSharding(mesh, P("a") if name in case.batched else P()) for name in case.arrays}
    cotangent = jnp.ones_like(result_type(case))
    passes = both_passes(lambda arrays: case.function()(lax.with_sharding_constraint(arrays, shardings)), case.floats)
    assert_close(jax.jit(passes)(case.arrays, cotangent), run(case, cotangent=cotangent))


@pytest.mark.parametrize(
    ("build", "implementation"),
    [(op.conv, "native"), (op.conv, "xla"), (op.transposed, "native"), (op.roi_align, "native")],
)
def test_temporary_memory_per_device_falls_with_the_device_count(build, implementation):
    """The kernels' workspace is bounded, so it is the activations that shrink."""
    case = build((16,), (32, 32), 32)
    function = case.function(implementation)
    gradient = jax.jit(jax.grad(lambda scale, arrays: jnp.sin(function(arrays | {"x": scale * arrays["x"]})).sum()))

    def needed(devices):
        arrays = placed(case.arrays, make_mesh(a=devices), batch_specs(case))
        return temporary_bytes(gradient.lower(1.0, arrays).compile())

    one, two, four = map(needed, (1, 2, 4))
    assert one > two > four


def test_inputs_on_another_device():
    case, device = op.conv(), jax.devices()[1]
    y = case.function()(jax.device_put(case.arrays, device))
    assert y.devices() == {device}
    assert_close(y, case.analytic()[0])
