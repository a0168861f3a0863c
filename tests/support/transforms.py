"""Checks a transformed operator against the oracle, and reads the program that it compiled to."""

import math
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from support.checks import TOLERANCES, assert_close, both_passes, expectation, on_cpu, quick_jit

each_axis_type = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
needs_four_devices = pytest.mark.devices(4)


def make_mesh(axis_type=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(axis_type,) * len(sizes))


def compile_and_compare(function, arguments, expected, tolerance=TOLERANCES["float32"]):
    compiled = quick_jit(function).lower(*arguments).compile()
    assert_close(compiled(*arguments), expected, tolerance)
    return compiled


def check_passes(case, function, wanted=None):
    """`function` must have the value and gradients of the case's operator. Returns the compiled HLO."""
    cotangent, (y, gradients) = expectation(case)
    wanted = wanted or case.floats
    expected = y, {name: gradients[name] for name in wanted}
    return compile_and_compare(both_passes(function, wanted), (case.arrays, cotangent), expected).as_text()


def kernel_calls(hlo, direction):
    """For each call of a CPU kernel, the element counts of its float operands and of its float results."""

    def counts(text):
        return [math.prod(map(int, dims.split(","))) for dims in re.findall(r"f32\[(.+?)]", text)]

    lines = [line for line in hlo.splitlines() if re.search(f'target="jax_deform_cpu_(pool_)?{direction}"', line)]
    return [(counts(line.split("operand_layout")[1]), counts(line.split("custom-call(")[0])) for line in lines]


def assert_trains_on_kernels(hlo):
    assert re.search(r'custom_call_target="jax_deform\w+', hlo)
    assert kernel_calls(hlo, "backward") or not on_cpu()
    # Off the CPU, adaptive pooling shares out its bins with `take_along_axis` and a scatter of integers.
    assert not re.search(r"= b?f\d+\S* (gather|scatter)\((?!.*take_along_axis)", hlo), "the plain-JAX path ran"


def assert_no_data_moves(hlo):
    assert not re.findall("all-gather|all-to-all|collective-permute", hlo)


def scanned(function):
    """The same function, computed twice by a loop that carries its image."""

    def run(arrays):
        name = "x" if "x" in arrays else "value"
        _, results = lax.scan(lambda x, _: (1 * x, function(arrays | {name: x})), arrays[name], length=2)
        return results.mean(0)

    return run


def stacked(build, mapped, count=3):
    """Cases that differ only in the `mapped` arrays; those arrays stacked beside the rest; and `vmap`'s axes."""
    first = build(seed=0)
    elements = [first.replace(**{name: build(seed=seed).arrays[name] for name in mapped}) for seed in range(count)]
    arrays = first.arrays | {name: np.stack([element.arrays[name] for element in elements]) for name in mapped}
    return elements, arrays, {name: 0 if name in mapped else None for name in arrays}


def looped(elements):
    """A cotangent, and the oracle's result and gradients for each case, stacked."""
    results, pullbacks = zip(*(element.analytic() for element in elements), strict=True)
    cotangent = np.random.default_rng(7).normal(size=np.shape(results)).astype(np.float32)
    gradients = [pullback(part) for pullback, part in zip(pullbacks, cotangent, strict=True)]
    return cotangent, (np.stack(results), jax.tree.map(lambda *parts: np.stack(parts), *gradients))


def summed_unless_mapped(expected, axes):
    y, gradients = expected
    return y, {name: gradient if axes[name] == 0 else gradient.sum(0) for name, gradient in gradients.items()}


def batch_specs(case, *axes):
    """Shards the batch axes over these mesh axes, wherever an array is not shared along them."""
    axes = axes or ("a",)

    def spec(name, array):
        sharded = (axis if size > 1 else None for axis, size in zip(axes, array.shape, strict=False))
        return PartitionSpec(*sharded) if name in case.batched else PartitionSpec()

    return {name: spec(name, array) for name, array in case.arrays.items()}


def placed(arrays, mesh, specs):
    return {name: jax.device_put(array, NamedSharding(mesh, specs[name])) for name, array in arrays.items()}


def weighted_passes(function, wanted):
    """`both_passes`, for a cotangent that is not yet sharded like the result."""

    def passes(arrays, cotangent):
        def loss(some):
            y = function(arrays | some)
            return (y * cotangent).sum(), y

        return jax.grad(loss, has_aux=True)({name: arrays[name] for name in wanted})[::-1]

    return passes


def check_sharded(case, function, mesh, specs):
    """`check_passes` on arrays laid out over a mesh. Returns the compiled program."""
    cotangent, expected = expectation(case)
    arguments = placed(case.arrays, mesh, specs), cotangent
    with jax.set_mesh(mesh):
        return compile_and_compare(weighted_passes(function, case.floats), arguments, expected)
