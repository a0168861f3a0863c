"""`vmap` gives what a Python loop gives, in one kernel call and without copying what it does not map."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.case import subsets
from support.checks import both_passes, cpu_only, expectation, on_cpu, on_cpu_kernels
from support.transforms import (
    assert_trains_on_kernels,
    check_passes,
    compile_and_compare,
    kernel_calls,
    looped,
    stacked,
    summed_unless_mapped,
)


def argument_subsets(*operators):
    """Every subset, except that the depth forms, which have 127, get those of the arguments that they add."""
    parameters = []
    for name in operators:
        arguments = tuple(op.OPERATORS[name]().arrays)
        chosen = [("x",), *subsets(("depth", "depth_offset")), arguments] if "depth" in name else subsets(arguments)
        parameters += [pytest.param(op.OPERATORS[name], s, id=f"{name}-{'-'.join(s)}") for s in chosen]
    return pytest.mark.parametrize(("build", "mapped"), parameters)


def check_grad_of_vmap(build, mapped, implementation="native"):
    elements, arrays, axes = stacked(build, mapped)
    cotangent, expected = looped(elements)
    passes = both_passes(jax.vmap(elements[0].function(implementation), (axes,)), elements[0].floats)
    return arrays, compile_and_compare(passes, (arrays, cotangent), summed_unless_mapped(expected, axes)).as_text()


def check_vmap_of_grad(build, mapped, implementation="native"):
    elements, arrays, axes = stacked(build, mapped)
    cotangent, expected = looped(elements)
    passes = jax.vmap(both_passes(elements[0].function(implementation), elements[0].floats), (axes, 0))
    return compile_and_compare(passes, (arrays, cotangent), expected).as_text()


@argument_subsets(*op.DISTINCT, "roi_align")
def test_grad_of_vmap(build, mapped):
    arrays, hlo = check_grad_of_vmap(build, mapped)
    assert_trains_on_kernels(hlo)
    if not on_cpu_kernels():
        return
    assert "while(" not in hlo
    if "depth" not in arrays:  # Depth is read by calls of its own.
        assert len(kernel_calls(hlo, "forward")) == 1
        assert len(kernel_calls(hlo, "backward")) == 1 + (build in (op.transposed, op.splat, op.correlate))
    if build in (op.conv, op.sample, op.aggregate, op.attention):  # These hand their arguments to the kernels.
        sizes = [array.size for array in arrays.values()]
        ((forward_inputs, _),), ((inputs, gradients),) = kernel_calls(hlo, "forward"), kernel_calls(hlo, "backward")
        assert forward_inputs == gradients == sizes
        assert set(inputs[:-1]) <= set(sizes)


@argument_subsets("equi")
def test_vmap_of_grad(build, mapped):
    hlo = check_vmap_of_grad(build, mapped)
    assert_trains_on_kernels(hlo)
    assert "while(" not in hlo or not on_cpu()


@op.each()
def test_per_example_gradients(build):
    """Of the kernel too. The mapped function has no batch axes."""
    assert_trains_on_kernels(check_vmap_of_grad(functools.partial(build, ()), build().batched))


@pytest.mark.parametrize(
    ("check", "mapped"), [(check_grad_of_vmap, ("offset", "kernel")), (check_vmap_of_grad, ("x",))]
)
@op.each("conv", "transposed")
def test_vmap_in_xla(build, mapped, check):
    check(functools.partial(build, size=(5,)), mapped, "xla")


@pytest.mark.subset
@pytest.mark.parametrize("absent", [("mask",), ("bias",), ("mask", "bias")], ids="-".join)
@op.each("conv", "transposed")
def test_optional_operands(build, absent):
    check_vmap_of_grad(lambda seed: build(seed=seed).replace(**dict.fromkeys(absent)), ("x", "kernel"))


@pytest.mark.parametrize(
    ("outer", "inner"),
    [(("x",), ("offset",)), (("kernel",), ("x", "mask")), (("x", "offset"), ("kernel", "bias")), (("kernel",),) * 2],
    ids=str,
)
@op.each("conv", "transposed")
def test_gradients_between_two_vmaps(build, outer, inner):
    def element(row, seed):
        seeds = {name: 10 * row * (name in outer) + seed * (name in inner) for name in outer + inner}
        return build().replace(**{name: build(seed=seeds[name]).arrays[name] for name in seeds})

    rows = []
    for row in range(2):
        elements, arrays, inner_axes = stacked(functools.partial(element, row), inner, count=4)
        cotangent, expected = looped(elements)
        rows.append(({name: arrays[name] for name in outer}, cotangent, summed_unless_mapped(expected, inner_axes)))
    mapped, cotangents, expected = jax.tree.map(lambda *parts: np.stack(parts), *rows)
    passes = both_passes(jax.vmap(build().function(), (inner_axes,)), build().floats)
    function = jax.vmap(lambda some, cotangent: passes(arrays | some, cotangent))
    assert_trains_on_kernels(compile_and_compare(function, (mapped, cotangents), expected).as_text())


@op.each(*op.DISTINCT)
def test_nested_vmaps_over_other_axes_are_batch_axes(build):
    case = build((3, 2))
    axes = {name: axis if name in case.batched else None for name, axis in zip(case.arrays, [-1, 1] * 4, strict=False)}
    inner = jax.vmap(case.function(), ({name: 0 if name in case.batched else None for name in case.arrays},))

    def function(arrays):
        moved = {k: a if axes[k] is None else jnp.moveaxis(a, 0, axes[k]) for k, a in arrays.items()}
        return jnp.moveaxis(jax.vmap(inner, (axes,), out_axes=2)(moved), 2, 0)

    check_passes(case, function)


def test_a_vmap_that_does_not_reach_the_operator():
    case, scales = op.conv(), np.float32([1, 2, 3])
    cotangent, (_, gradients) = expectation(case)
    passes = both_passes(case.function(), ("kernel",))
    function = jax.vmap(lambda arrays, scale: scale * passes(arrays, cotangent)[1]["kernel"], (None, 0))
    compile_and_compare(function, (case.arrays, scales), np.multiply.outer(scales, gradients["kernel"]))


@cpu_only("reads the CPU kernels' calls")
@op.each("conv", "sample", "aggregate", "attention")
def test_broadcast_operands_reach_the_kernels_uncopied(build):
    case = build((2, 3))
    case = case.shared(case.image, 1).shared(case.coordinates, 0).shared(case.weights, 0, 1, 2)
    hlo = check_passes(case, case.function())
    ((inputs, _),), ((_, gradients),) = kernel_calls(hlo, "forward"), kernel_calls(hlo, "backward")
    assert inputs == gradients == [array.size for array in case.arrays.values()]
