"""Every operator and layer passes XLA's GPU compiler. Each test puts them all in one program, which is quicker."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import NamedSharding, ShapeDtypeStruct
from layers.catalogue import LAYERS
from support import operators as op
from support.checks import DTYPES
from support.composites import COMPOSITES, POINTS
from support.transforms import assert_no_data_moves, batch_specs

from benchmarks.deviceless import compile_for_gpu, mesh
from jax_deform._backends import cuda
from jax_deform._backends.cuda import handlers

pytestmark = pytest.mark.gpu_compiler
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def training(function):
    """The result and the gradients of every float array, with the result as its own cotangent."""

    def passes(arrays):
        y, pullback = jax.vjp(function, arrays)
        return y, [g for g in jax.tree.leaves(pullback(y)) if g.dtype != jax.dtypes.float0]

    return passes


def compiled_together(functions, arguments, **xla_options):
    """The text of one program that calls each function on the argument of the same name."""

    def program(arguments):
        return {name: jax.named_scope(f"<{name}>")(function)(arguments[name]) for name, function in functions.items()}

    with jax.enable_x64(any(array.dtype == jnp.float64 for array in jax.tree.leaves(arguments))):
        return compile_for_gpu(program, arguments, **xla_options).as_text()


def names_with(text, instruction):
    return set(re.findall(f'{re.escape(instruction)}.*?op_name="[^"]*?<(\\w+)>', text))


def assert_on_kernels(text, names):
    """`reproducible` does not change a forward loop, so XLA may keep only one of the two.

    The plain convolution is XLA's own on a GPU.
    """
    names = set(names) - {"plain", "reproducible_plain"}
    forward, backward = (names_with(text, f'_target="{target}"') for target in (handlers.FORWARD, handlers.BACKWARD))
    assert backward == names
    assert {name.removeprefix("reproducible_") for name in forward} == {n.removeprefix("reproducible_") for n in names}


def operators(batch=(2,), dtype="float32", **options):
    return {name: build(batch).with_options(**options).astype(dtype) for name, build in op.OPERATORS.items()}


def compiled_operators(cases, implementation="native", arguments=None):
    functions = {name: training(case.function(implementation)) for name, case in cases.items()}
    return compiled_together(functions, arguments or {name: case.arrays for name, case in cases.items()})


def both_ways(build):
    """XLA compiles the kernels that the two share only once."""
    return build(reproducible=False) | {f"reproducible_{k}": each for k, each in build(reproducible=True).items()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_splines_points_pyramids_and_affine_grids(dtype):
    functions = {name: training(lambda pair, f=function: f(*pair)) for name, (function, _) in COMPOSITES.items()}
    arguments = {name: (x.astype(jnp.dtype(dtype)), POINTS) for name, (_, x) in COMPOSITES.items()}
    assert_on_kernels(compiled_together(functions, arguments), functions)


@each_dtype
def test_every_operator(dtype):
    cases = both_ways(partial(operators, dtype=dtype))
    assert_on_kernels(compiled_operators(cases), cases)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_every_form_of_the_products(dtype):
    cases = {
        "planes": op.conv((3,), (350,), channels=16, feature_group_count=2),
        "narrow_groups": op.conv(channels=6, feature_group_count=2),
        "depthwise": op.conv(size=(3, 4, 2), features=4, feature_group_count=4),
        "shared": op.conv((2, 3)).shared("x", 0).shared("offset", 1, 2),
    }
    assert_on_kernels(compiled_operators({name: case.astype(dtype) for name, case in cases.items()}), cases)


def test_forward_mode_over_reverse_mode():
    def hessian_product(case):
        return lambda arrays: jax.jvp(training(case.function()), (arrays,), (arrays,))

    cases = {"conv": op.conv(), "attention": op.attention()}
    text = compiled_together(jax.tree.map(hessian_product, cases), {name: case.arrays for name, case in cases.items()})
    assert_on_kernels(text, cases)


@each_dtype
def test_every_layer(dtype):
    def function(layer):
        return training(lambda arrays: layer.apply("linen", *arrays))

    def arguments(layer):
        arrays = layer.abstract_parameters(), *layer.inputs
        return jax.tree.map(lambda array: ShapeDtypeStruct(array.shape, jnp.dtype(dtype)), arrays)

    layers = both_ways(lambda **way: {name: each.but(implementation="native", **way) for name, each in LAYERS.items()})
    # XLA fuses Flax's float64 Dense into a product that it cannot tile. On a card, its autotuner has cuBLAS to turn to.
    options = {"xla_gpu_enable_triton_gemm": False}
    text = compiled_together(jax.tree.map(function, layers), jax.tree.map(arguments, layers), **options)
    assert_on_kernels(text, layers)


@pytest.mark.parametrize(
    ("budget", "dtype", "reproducible"), [(2**30, "bfloat16", False), (8_000, "float32", True), (1, "float16", False)]
)
def test_a_batch_on_four_gpus_is_not_gathered(monkeypatch, budget, dtype, reproducible):
    """Whole, in slabs of images, and in slabs of pixels."""
    monkeypatch.setattr(cuda, "BUDGET_BYTES", budget)
    cases, gpus = operators((12,), dtype, reproducible=reproducible), mesh(4)

    def sharded(case):
        shardings = {name: NamedSharding(gpus, spec) for name, spec in batch_specs(case, "gpu").items()}
        return {name: ShapeDtypeStruct(a.shape, a.dtype, sharding=shardings[name]) for name, a in case.arrays.items()}

    text = compiled_operators(cases, arguments=jax.tree.map(sharded, cases))
    assert ("conv" in names_with(text, " while(")) == (budget < 2**30)
    assert "all-reduce" in text  # The kernels' gradients.
    assert_no_data_moves(text)
    assert_on_kernels(text, cases)


def test_the_plain_jax_path():
    cases = {"conv": op.conv(), "transposed": op.cheapest(op.transposed), "attention": op.attention()}
    assert_on_kernels(compiled_operators(cases, "xla"), ())


def test_a_handler_that_is_not_registered_is_refused():
    """So the programs above could also find theirs."""
    x = ShapeDtypeStruct((4,), jnp.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="jax_deform_cuda_nothing"):
        compile_for_gpu(jax.ffi.ffi_call("jax_deform_cuda_nothing", x), x)
