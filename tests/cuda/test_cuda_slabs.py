"""The loop over slabs, under budgets small enough to cut small cases."""

import jax
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import operators as op
from support.checks import assert_close, both_passes, check, expectation, run

from jax_deform._backends import cuda, slabs
from jax_deform._core.call import Call, ConvOperands, GatherOperands, Gradients
from jax_deform._core.geometry import Geometry

pytestmark = pytest.mark.usefixtures("cuda_kernels")


@pytest.fixture
def set_budget(monkeypatch):
    jax.clear_caches()
    yield lambda budget: monkeypatch.setattr(cuda, "BUDGET_BYTES", budget)
    jax.clear_caches()


def lowered(case):
    return jax.jit(both_passes(case.function(), case.floats)).lower(case.arrays, expectation(case)[0])


CUT = {
    "images": (op.conv((7,), (3, 4), window=2), (3, 3, 4)),
    "rows": (op.conv((2,), (13, 3), window=2, strides=(2, 1), boundary="edge").shared("mask", 1), (1, 3, 3)),
    "rows_in_half_precision": (op.conv((3,), (9, 3), window=2).astype("bfloat16", offset="float32"), (1, 3, 3)),
    "rows_of_a_shared_image": (op.conv((3,), (9,), window=2).shared("x", 0).astype("float16"), (1, 4)),
    "parts_of_rows": (op.conv((1,), (2, 2, 7), window=(1, 2, 2), reproducible=True).shared("offset", 2), (1, 1, 1, 3)),
    "crossed_batch_axes": (op.conv((2, 3), (3,), channels=8, feature_group_count=2).shared("x", 1), (1, 2, 3)),
    "rows_of_crossed_batch_axes": (op.conv((2, 3), (4,)).shared("x", 1).shared("mask", 0), (1, 1, 2)),
    "transposed": (op.transposed((2,), (5, 4), strides=(1, 2)).shared("offset", 0), (1, 2, 2)),
    "queries": (op.attention(queries=11, reproducible=True).shared("weights", 1), (1, 1, 4)),
}


@pytest.mark.parametrize(("case", "slab"), CUT.values(), ids=CUT)
def test_slabs_give_the_whole_result(set_budget, monkeypatch, case, slab):
    set_budget(1)
    monkeypatch.setattr(slabs, "_largest_slab", lambda work, *_: work.resized(slab[: len(work.images + work.rows)]))
    assert "stablehlo.while" in lowered(case).as_text()
    check(case)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_image_is_copied_once_however_many_slabs_it_has(in_place):
    x, cotangent = np.ones((3, 40, 2), np.float32), np.ones((3, 40, 1), np.float32)
    call, wanted = Call(Geometry.window((40,), 1)), Gradients(x=ShapeDtypeStruct(x.shape, x.dtype))

    def of_slab(call, operands, cotangent, wanted, slab):
        dx = operands.x * cotangent.sum()
        return Gradients(x=slabs.DxSoFar(slab.dx_so_far.value + dx) if in_place else dx)

    def gradient(operands):
        return slabs.gradients(of_slab, call, operands, cotangent, wanted, slabs.Cost(per_pixel=1000), 4_000).x

    def copies(jaxpr):
        """How often one image is sliced out of the batch."""
        count = 0
        for equation in jaxpr.eqns:
            if equation.primitive.name == "scan":
                count += equation.params["length"] * copies(equation.params["jaxpr"].jaxpr)
            elif equation.primitive.name == "dynamic_slice":
                count += equation.invars[0].aval.shape == x.shape
        return count

    operands = GatherOperands(x, np.zeros((1, 1, 1, 1, 1), np.float32))
    assert copies(jax.make_jaxpr(gradient)(operands).jaxpr) == len(x)
    assert_close(gradient(operands), 40 * x)


def test_no_loop_when_everything_fits():
    assert "stablehlo.while" not in lowered(op.conv(reproducible=True)).as_text()


def test_totals_are_float32(set_budget):
    set_budget(1)
    case = op.conv((1,), (1000,), channels=1, features=1, groups=1, window=1)
    ones = {name: np.ones_like(array) for name, array in case.arrays.items()}
    case = case.replace(**ones | {"offset": -np.arange(1000.0).reshape(1, 1000, 1, 1, 1)})
    case = case.astype("bfloat16", offset="float32")
    _, gradients = run(case, cotangent=case.arrays["x"])
    assert [gradients[name].ravel()[0] for name in ("x", "kernel", "bias")] == [1000] * 3


@pytest.mark.parametrize(("images", "pixels"), [(20_000, 1), (1, 20_000), (200, 100)])
def test_a_sum_over_many_slabs_stays_right(images, pixels):
    """Added one by one in float32, these terms would be 1e-4 off. An infinite one must not become NaN."""
    terms = np.float32([0.1, 1 / 3, np.inf])
    shared = {"mask": (1, 1, 1, 3), "kernel": (1, 1, 1, 3), "bias": (1, 3)}

    def of_slab(call, operands, cotangent, wanted, slab):
        return Gradients(**{name: cotangent.sum((0, 1)).reshape(shape) for name, shape in shared.items()})

    @jax.jit
    def totals(cotangent):
        operands = ConvOperands(cotangent, np.zeros((1, 1, 1, 1, 1)), *map(np.zeros, shared.values()))
        wanted = Gradients(**{name: ShapeDtypeStruct(shape, np.float32) for name, shape in shared.items()})
        call = Call(Geometry.window((pixels,), 1))
        return slabs.gradients(of_slab, call, operands, cotangent, wanted, slabs.Cost(per_pixel=1000), 1)

    for total in jax.tree.leaves(totals(np.tile(terms, (images, pixels, 1)))):
        np.testing.assert_allclose(total.ravel(), images * pixels * terms.astype(np.float64), rtol=2e-7)


@op.cases(
    plain=op.conv((3,), (350,)),
    planes=op.conv((2, 2), (140,), channels=8, feature_group_count=2),
    shared_image=op.conv((2,), (520,), feature_group_count=2).shared("x", 0).shared("offset", 0).shared("mask", 0),
)
def test_a_kernel_gradient_that_is_summed_in_parts(case):
    check(case, wanted=("kernel",))


def test_each_example_may_have_its_own_kernel(set_budget):
    set_budget(6_000)
    cases = [op.conv((3,), (3, 4), window=2, seed=seed) for seed in range(2)]
    cotangents, expected = zip(*map(expectation, cases), strict=True)

    def stack(trees):
        return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)

    passes = jax.jit(jax.vmap(both_passes(cases[0].function(), cases[0].floats)))
    assert_close(passes(stack([case.arrays for case in cases]), stack(cotangents)), stack(expected))


def test_without_a_cost_for_each_pixel_slabs_are_images():
    sizes = []

    def of_slab(call, operands, cotangent, wanted, slab):
        sizes.append(len(operands.x))
        return Gradients(x=2 * operands.x, bias=operands.x.sum((0, 1))[None])

    x, ones = np.arange(7 * 6, dtype=np.float32).reshape(7, 3, 2), np.ones((1, 1, 1, 1, 1), np.float32)
    operands = ConvOperands(x, ones, None, ones[0], np.ones((1, 2), np.float32))
    wanted = Gradients(x=ShapeDtypeStruct(x.shape, x.dtype), bias=ShapeDtypeStruct((1, 2), x.dtype))
    call = Call(Geometry.window((3,), 1))
    totals = slabs.gradients(of_slab, call, operands, ones[0, 0], wanted, slabs.Cost(per_image=1000), 3_500)
    assert sizes == [3, 1]
    assert_close(totals, Gradients(x=2 * x, bias=x.sum((0, 1))[None]))


@pytest.mark.parametrize(
    ("budget", "reproducible", "axis"),
    [(2**28, False, "batch"), (30_000, True, "batch"), (2_000, False, "batch"), (2**28, True, None)],
    ids=["whole", "images", "rows", "both_shards_on_each_device"],
)
@pytest.mark.devices(2)
def test_a_sharded_batch_is_not_gathered(set_budget, budget, reproducible, axis):
    set_budget(budget)
    case = op.conv((6,), (3, 4), channels=8, window=2, feature_group_count=2, reproducible=reproducible)
    cotangent, expected = expectation(case)
    mesh = Mesh(jax.devices()[:2], ("batch",))
    divided, replicated = NamedSharding(mesh, PartitionSpec(axis)), NamedSharding(mesh, PartitionSpec())
    arrays = {k: jax.device_put(a, divided if k in case.batched else replicated) for k, a in case.arrays.items()}
    arguments = arrays, jax.device_put(cotangent, divided)
    compiled = jax.jit(both_passes(case.function(), case.floats)).lower(*arguments).compile()
    assert not any(name in compiled.as_text() for name in ("all-gather", "all-to-all", "collective-permute"))
    assert_close(compiled(*arguments), expected)
