"""Forward mode and higher orders, against finite differences of the oracle."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.case import subsets
from support.checks import assert_close, both_passes, expectation, on_cpu_kernels, random_like, temporary_bytes
from support.derivatives import SECOND_ORDER, TOLERANCE, directional, jvp, second_order, tangents_for
from support.transforms import assert_trains_on_kernels, compile_and_compare, scanned

import jax_deform

SMALL = {"batch": (1,), "size": (4,), "channels": 2, "features": 2, "groups": 1, "window": 2}


@pytest.mark.subset
@op.each()
def test_jvp_of_both_passes(build):
    """Forward mode and forward over reverse, in one program."""
    case = op.cheapest(build, (1,))
    tangents, (cotangent, _) = tangents_for(case), expectation(case)
    passes = both_passes(case.function(), case.floats)
    expected = directional(case, tangents, cotangent)
    function = jvp(lambda arrays: passes(arrays, cotangent))
    compiled = compile_and_compare(function, (case.arrays, tangents), expected, TOLERANCE)
    if build is not op.plain or on_cpu_kernels():  # Elsewhere a plain convolution is XLA's.
        assert_trains_on_kernels(compiled.as_text())


@op.each("transposed", "sample", "cubic", "splat", "correlate", "roi_align", "gated_depth")
def test_grad_of_grad(build):
    case = op.cheapest(build, (1,))
    function, arguments, expected = second_order(case, case.function())
    assert_trains_on_kernels(compile_and_compare(function, arguments, expected, TOLERANCE).as_text())


@op.each("cubic", "correlate", "psroi_pool", "adaptive")
def test_second_order_in_xla(build):
    case = op.cheapest(build, (1,))
    compile_and_compare(*second_order(case, case.function("xla"), "jvp_of_grad"), TOLERANCE)


def test_every_order_of_a_cubic():
    """On (0, 1, 0, 0) between its middle pixels, it is 1.25 t³ - 2.25 t² + 1."""

    def sample(t):
        return jax_deform.resample([[0], [1], [0], [0]], (1 + t).reshape(1, 1), method="cubic")[0, 0]

    functions = list(
        itertools.accumulate([jax.grad, jax.jacfwd, jax.grad, jax.grad], lambda f, d: d(f), initial=sample)
    )
    assert_close(
        jax.jit(lambda t: jnp.stack([f(t) for f in functions]))(0.5), np.array([0.59375, -1.3125, -0.75, 7.5, 0])
    )


@op.each("conv", "transposed", "sample", "cubic", "splat", "correlate", "attention", "psroi_pool")
def test_linear_transpose(build, implementation):
    case = op.cheapest(build, (1,)).replace(bias=None)
    cotangent, (_, gradients) = expectation(case)
    names = [name for name in (case.image, "kernel", "query", case.weights) if name in case.arrays]

    def transposed(arrays, name):
        return jax.linear_transpose(lambda a: case.function(implementation)(arrays | {name: a}), arrays[name])(
            cotangent
        )[0]

    compile_and_compare(
        lambda arrays: [transposed(arrays, n) for n in names], (case.arrays,), [gradients[n] for n in names]
    )


@pytest.mark.parametrize("name", ["x", "mask", "kernel"])
@pytest.mark.parametrize("of_gradient", [False, True], ids=["jvp", "jvp_of_grad"])
def test_linear_transpose_of_a_derivative(of_gradient, name):
    """A derivative along the offsets is still linear in each factor."""
    case = op.conv(**SMALL).replace(bias=None)
    tangents, (cotangent, _) = tangents_for(case, ["offset"]), expectation(case)
    other = "kernel" if name == "x" else "x"
    passes, seed = both_passes(case.function(), [other]), random_like(case.arrays[other])
    function = (lambda arrays: passes(arrays, cotangent)[1][other]) if of_gradient else case.function()

    def transposed(arrays):
        transpose = jax.linear_transpose(lambda a: jvp(function)(arrays | {name: a}, tangents), arrays[name])
        return transpose(seed if of_gradient else cotangent)[0]

    expected = directional(case.replace(**{other: seed}) if of_gradient else case, tangents, cotangent)[1][name]
    compile_and_compare(transposed, (case.arrays,), expected, TOLERANCE)


@pytest.mark.parametrize("name", ["x", "kernel"])
def test_vmap_of_jvp_shares_an_unmapped_tangent(name):
    case = op.conv((3,), (4,), 64, features=64, groups=1).shared("x", 0)
    single = case.example(0)
    tangents = tangents_for(single, [name])
    function = jax.vmap(jvp(single.function()), ({k: 0 if k == "offset" else None for k in case.arrays}, None))
    expected = directional(case.replace(mask=case.arrays["mask"][:1]), tangents)
    compile_and_compare(function, (single.arrays | {"offset": case.arrays["offset"]}, tangents), expected, TOLERANCE)

    def temporaries(size):
        offsets = jax.ShapeDtypeStruct((size, *single.arrays["offset"].shape), jnp.float32)
        return temporary_bytes(jax.jit(function).lower(single.arrays | {"offset": offsets}, tangents).compile())

    assert temporaries(200_000) - temporaries(100_000) < 100_000 * tangents[name].nbytes / 4


@pytest.mark.parametrize("names", [("offset",), ("x", "kernel")], ids="-".join)
def test_what_is_not_linear_has_no_transpose(names):
    case = op.conv(**SMALL)
    transposed = jax.linear_transpose(
        lambda some: case.function()(case.arrays | some), {n: case.arrays[n] for n in names}
    )
    with pytest.raises(ValueError, match=f"no transpose in {' and '.join(names)}"):
        transposed(expectation(case)[0])


@pytest.mark.parametrize(
    ("order", "implementation", "in_scan"),
    [
        *((order, "native", True) for order in SECOND_ORDER),
        ("grad_of_grad", "native", False),
        ("grad_of_grad", "xla", False),
    ],
)
def test_second_order(order, implementation, in_scan):
    case = op.conv(**SMALL | {"batch": (2,)}).shared("offset", 0)
    function = case.function(implementation)
    compile_and_compare(
        *second_order(case, scanned(jax.checkpoint(function)) if in_scan else function, order), TOLERANCE
    )


@pytest.mark.parametrize("moving", subsets(("x", "offset", "kernel")) + subsets(("mask", "bias")), ids="-".join)
def test_jvp_of_some_arguments(moving):
    case = op.conv(**SMALL)
    tangents = tangents_for(case, moving)
    compile_and_compare(jvp(case.function()), (case.arrays, tangents), directional(case, tangents), TOLERANCE)


@pytest.mark.subset
def test_eager_jvp_and_linearize():
    case = op.conv(**SMALL)
    tangents = tangents_for(case)
    expected = directional(case, tangents)
    assert_close(jvp(case.function())(case.arrays, tangents), expected, TOLERANCE)
    assert_close(jax.linearize(case.function(), case.arrays)[1](tangents), expected, TOLERANCE)


def test_jvp_through_cond():
    case = op.conv(**SMALL)
    function, tangents = case.function(), tangents_for(case)
    branched = jvp(lambda arrays: jax.lax.cond(arrays["x"].sum() < 1e9, function, lambda a: 2 * function(a), arrays))
    compile_and_compare(branched, (case.arrays, tangents), directional(case, tangents), TOLERANCE)


def test_boxes_have_no_tangent():
    case = op.roi_align()
    assert not jax.jit(jvp(case.function()))(case.arrays, tangents_for(case, ["boxes"])).any()


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@op.each("conv", "transposed")
def test_jacobians(build, jacobian):
    case = build(**SMALL)
    y, pullback = case.analytic()
    rows = [pullback(row.reshape(y.shape)) for row in np.eye(y.size)]
    expected = jax.tree.map(lambda *parts: np.reshape(parts, y.shape + parts[0].shape), *rows)
    compile_and_compare(jacobian(case.function()), (case.arrays,), expected)


def test_hessian():
    case = op.conv(**SMALL)
    tangents, (cotangent, _) = tangents_for(case), expectation(case)
    hessian = jax.jit(jax.hessian(lambda arrays: (case.function()(arrays) * cotangent).sum()))(case.arrays)
    product = {
        row: sum(np.tensordot(block, tangents[name], tangents[name].ndim) for name, block in blocks.items())
        for row, blocks in hessian.items()
    }
    assert_close(product, directional(case, tangents, cotangent)[1], TOLERANCE)


def test_jvp_of_jvp_and_third_order():
    """The result is linear in each of x, mask and kernel, so a mixed derivative substitutes the tangents for them."""
    case = op.conv(**SMALL).replace(bias=None)
    function, tangents = case.function(), tangents_for(case)
    cotangent = random_like(case.analytic()[0], jnp.float32)

    def twice(arrays):
        return jvp(lambda a: jvp(function)(a, {"x": tangents["x"]}))(arrays, {"mask": tangents["mask"]})

    y, pullback = case.replace(x=tangents["x"], mask=tangents["mask"]).analytic()
    expected = y, {name: pullback(cotangent)[name] for name in ("kernel", "offset")}
    compile_and_compare(both_passes(twice, ("kernel", "offset")), (case.arrays, cotangent), expected)
