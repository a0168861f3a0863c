"""A `vmap` over the image alone folds into the channels, except where that would be wrong or slower."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import operators as op
from support.checks import assert_close, assert_equal, both_passes, cpu_only, forward
from support.derivatives import TOLERANCE, second_order
from support.transforms import (
    assert_no_data_moves,
    compile_and_compare,
    each_axis_type,
    looped,
    make_mesh,
    needs_four_devices,
    stacked,
    summed_unless_mapped,
)

import jax_deform
from jax_deform import compat

COUNT = 11  # Of mapped images. No other axis has this size.


def folds(function, *arguments, count=COUNT):
    """For each of our primitives in the function, whether the mapped axis is the last of its x."""

    def images(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name.startswith("jax_deform"):
                yield equation.invars[0].aval.shape
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from images(inner)

    return [shape[-1] == count for shape in images(jax.make_jaxpr(function)(*arguments).jaxpr)]


def over_last_axis(build):
    """The cases, their images stacked on a last axis, and a `vmap` over that which leaves the mapped axis first."""
    elements, arrays, axes = stacked(build, ("x",), COUNT)

    def mapped(function, *other_axes):
        def run(arrays, *others):
            last = arrays | {"x": jnp.moveaxis(arrays["x"], 0, -1)}
            return jax.vmap(function, (axes | {"x": -1}, *other_axes))(last, *others)

        return run

    return elements, arrays, axes, mapped


@pytest.mark.parametrize("wanted", [("x", "positions"), ("weights",), ("x",)], ids="-".join)
def test_per_example_gradients_fold_only_if_they_are_the_images_alone(wanted):
    elements, arrays, _, mapped = over_last_axis(op.sample)
    cotangent, (y, gradients) = looped(elements)
    function = mapped(both_passes(elements[0].function(), wanted), 0)
    compile_and_compare(function, (arrays, cotangent), (y, {name: gradients[name] for name in wanted}))
    in_forward_pass, *_, in_backward_pass = folds(function, arrays, cotangent)
    assert in_forward_pass
    assert in_backward_pass == (wanted == ("x",))


@op.native_in_subset
@op.each("sample", "aggregate", "cubic", "warp", "splat")
def test_a_folded_call_and_its_gradients(build, implementation):
    elements, arrays, axes, mapped = over_last_axis(functools.partial(build, size=(5,)))
    cotangent, expected = looped(elements)
    passes = both_passes(mapped(elements[0].function(implementation)), elements[0].floats)
    compile_and_compare(passes, (arrays, cotangent), summed_unless_mapped(expected, axes))
    assert set(folds(passes, arrays, cotangent)) == {True}


@cpu_only("only the CPU kernels promise these bits")
@pytest.mark.parametrize(("channels", "dtype"), [(2, "float32"), (16, "float32"), (6, "bfloat16")])
@op.each("sample", "aggregate", "cubic", "warp", "splat")
def test_forward_results_keep_their_bits(build, channels, dtype):
    elements, arrays, _, mapped = over_last_axis(lambda seed: build(channels=channels, seed=seed).astype(dtype))
    assert_equal(jax.jit(mapped(elements[0].function()))(arrays), np.stack(list(map(forward, elements))))


@cpu_only("XLA's GPU compiler may order a sum by its array's shape")
def test_forward_results_keep_their_bits_in_xla():
    elements, arrays, _, mapped = over_last_axis(op.sample)
    assert_equal(jax.jit(mapped(elements[0].function("xla")))(arrays), np.stack([forward(e, "xla") for e in elements]))


def test_second_derivatives_through_a_folded_call():
    case = op.warp(size=(5,), channels=COUNT)

    def function(arrays):
        return jax.vmap(lambda x: jax_deform.warp(x[..., None], arrays["flow"])[..., 0], -1, -1)(arrays["x"])

    compile_and_compare(*second_order(case, function, "jvp_of_grad"), TOLERANCE)


def test_a_mapped_tangent_of_the_image_folds_and_one_of_the_flow_does_not():
    case = op.warp((), (COUNT,), 1)
    _, pullback = case.analytic()
    rows = [pullback(row[:, None]) for row in np.eye(COUNT)]
    for name, array in case.arrays.items():

        def along(tangent, name=name, array=array):
            return jax.jvp(lambda a: case.function()(case.arrays | {name: a}), (array,), (tangent,))[1]

        basis, function = np.eye(COUNT, dtype=np.float32)[:, None], jax.vmap(along, -1, -1)
        assert folds(function, basis)[-1] == (name == "x")
        assert_close(jax.jit(function)(basis), np.stack([row[name].T for row in rows]))


def test_two_folds_and_a_batch_axis():
    case = op.sample((2,), channels=2 * 3 * COUNT)
    function = jax.vmap(jax.vmap(jax.vmap(jax_deform.deform_sample, (-1, None), -1), (-1, None), -1))
    arguments = case.arrays["x"].reshape(2, 4, 5, 2, 3, COUNT), case.arrays["positions"]
    assert folds(function, *arguments) == [True]
    assert_close(function(*arguments).reshape(2, 7, -1), case.replace(weights=None).analytic()[0])


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def test_mapped_coordinates_do_not_fold():
    assert folds(jax.vmap(jax_deform.warp, -1), shaped(4, 5, 1, COUNT), shaped(4, 5, 2, COUNT)) == [False]


def test_a_leading_axis_folds_only_if_the_samples_repay_the_copy():
    first, last = (jax.vmap(jax_deform.resample, (axis, None)) for axis in (0, -1))
    assert folds(first, shaped(COUNT, 64, 64, 1), shaped(64, 64, 2)) == [True]
    assert folds(first, shaped(COUNT, 64, 64, 1), shaped(4, 4, 2)) == [False]
    assert folds(first, shaped(COUNT, 64, 64, 32), shaped(64, 64, 2)) == [False]
    assert folds(last, shaped(64, 64, 1, COUNT), shaped(4, 4, 2)) == [True]


def test_nothing_folds_past_the_size_limits():
    first, last = (jax.vmap(jax_deform.warp, (axis, None)) for axis in (0, -1))
    assert folds(first, shaped(COUNT, 1024, 1024, 1), shaped(1024, 1024, 2)) == [False]
    assert folds(last, shaped(1024, 1024, 1, COUNT), shaped(1024, 1024, 2)) == [True]
    assert folds(last, shaped(4096, 4096, 1, COUNT), shaped(4096, 4096, 2)) == [False]
    wide = shaped(2, 2**24, COUNT), shaped(1, 1, 1, 1)  # Folded, it would have more channels than the kernels take.
    assert folds(jax.vmap(jax_deform.deform_sample, (-1, None)), *wide) == [False]


def test_an_empty_axis():
    y = jax.vmap(jax_deform.warp, (-1, None))(np.zeros((4, 1, 0), np.float32), np.zeros((4, 1), np.float32))
    assert y.shape == (0, 4, 1)


def test_a_symbolic_axis_does_not_fold():
    elements, arrays, _, mapped = over_last_axis(op.warp)
    function, (count,) = mapped(elements[0].function("xla")), jax.export.symbolic_shape("count")
    types = arrays | {"x": shaped(count, *arrays["x"].shape[1:])}
    assert folds(function, types, count=count) == [False]
    assert_close(jax.export.export(jax.jit(function))(types).call(arrays), looped(elements)[1][0])


@needs_four_devices
@each_axis_type
@pytest.mark.parametrize("axis", [0, -1])
def test_a_sharded_axis_is_not_gathered(axis, axis_type):
    elements, arrays, axes = stacked(functools.partial(op.warp, (), channels=1), ("x",), 8)
    cotangent, expected = looped(elements)
    y, gradients = summed_unless_mapped(expected, axes)
    mesh = make_mesh(axis_type, a=4)

    def moved(array):
        return np.moveaxis(array, 0, axis)

    def sharded(array):
        return jax.device_put(moved(array), NamedSharding(mesh, PartitionSpec(*[None] * (axis % 4), "a")))

    passes = both_passes(jax.vmap(elements[0].function(), (axes | {"x": axis},), axis), ("x", "flow"))
    arguments = arrays | {"x": sharded(arrays["x"])}, sharded(cotangent)
    with jax.set_mesh(mesh):
        compiled = compile_and_compare(passes, arguments, (moved(y), gradients | {"x": moved(gradients["x"])}))
    assert_no_data_moves(compiled.as_text())


@cpu_only("reads the CPU's program")
def test_over_the_last_axis_nothing_is_transposed():
    def function(image, rows, columns):
        return jax.vmap(lambda plane: compat.map_coordinates(plane, [rows, columns], 1), -1, -1)(image)

    arguments = shaped(8, 9, COUNT), shaped(6, 7), shaped(6, 7)
    assert folds(function, *arguments) == [True]
    assert not re.search(r" (transpose|copy)\(", jax.jit(function).lower(*arguments).compile().as_text())
