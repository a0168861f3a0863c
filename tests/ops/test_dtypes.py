"""Result dtypes, mixed precision, accumulation and `precision`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.case import DATA
from support.checks import (
    DTYPES,
    assert_close,
    assert_equal,
    both_passes,
    check,
    expectation,
    forward,
    result_type,
    run,
)
from support.derivatives import directional, jvp, tangents_for
from support.transforms import compile_and_compare

HALVES = ("bfloat16", "float16")


def mixed(case, data, others):
    return case.astype(others, **dict.fromkeys(DATA, data))


@pytest.mark.parametrize("dtype", HALVES)
@op.each()
def test_half_precision(build, dtype):
    check(build().astype(dtype))


@pytest.mark.parametrize("dtype", HALVES)
@op.each("conv", "transposed", "sample")
def test_half_precision_in_xla(build, dtype):
    check(op.cheapest(build).astype(dtype), "xla")


@pytest.mark.subset
@pytest.mark.parametrize(
    ("data", "offset", "weights"),
    [
        ("bfloat16", "float32", "float32"),
        ("float32", "bfloat16", "float16"),
        ("float16", "float64", "bfloat16"),
        ("float64", "float16", "float32"),
        ("float32", "float32", "float64"),
    ],
)
@op.each("conv", "aggregate")
def test_offsets_and_weights_keep_their_own_dtypes(build, data, offset, weights):
    case = build(window=2)
    check(case.astype(data, **{case.coordinates: offset, case.weights: weights}))


@pytest.mark.parametrize(("data", "others"), [("bfloat16", "float32"), ("float32", "bfloat16")])
@op.each("transposed", "splat", "correlate", "attention", "roi_align", "gated_depth")
def test_mixed_precision(build, data, others):
    check(mixed(build(), data, others))


@pytest.mark.parametrize(("data", "others"), [("bfloat16", "float32"), ("float32", "float16")])
def test_mixed_precision_in_xla(data, others):
    check(mixed(op.conv(), data, others), "xla")


@op.each()
def test_only_the_data_decides_the_result_dtype(build):
    for data, others in zip(DTYPES, ["float64", "float16", "float32", "bfloat16"], strict=True):
        assert result_type(mixed(build(), data, others)).dtype == jnp.dtype(data)


@pytest.mark.parametrize(
    ("x", "kernel", "bias", "expected"),
    [
        ("bfloat16", "float32", "bfloat16", "float32"),
        ("bfloat16", "float16", "float16", "float32"),
        ("float16", "float16", "float64", "float64"),
    ],
)
@op.each("conv", "transposed", "equi", "depth")
def test_x_kernel_and_bias_promote(build, x, kernel, bias, expected):
    y, _ = check(build().astype("float32", x=x, kernel=kernel, bias=bias), wanted=("x", "kernel", "bias"))
    assert y.dtype == expected


@op.each()
def test_integers_are_converted_to_float(build):
    case = build()
    case = case.replace(**{name: np.round(2 * array) for name, array in case.arrays.items()})
    integers = case.replace(**{name: array.astype(np.int8) for name, array in case.arrays.items()})
    y = forward(integers)
    assert y.dtype == np.float32
    assert_close(y, case.analytic()[0])


def test_an_integer_image_takes_the_kernels_dtype():
    case = op.conv().astype("bfloat16")
    assert result_type(case.replace(x=np.abs(case.arrays["x"]).astype(np.uint8))).dtype == jnp.bfloat16


def test_a_boolean_mask_selects_taps():
    case = op.conv()
    chosen = case.arrays["mask"] > 0.5
    assert_equal(forward(case.replace(mask=chosen)), forward(case.replace(mask=chosen.astype(np.float32))))


@pytest.mark.parametrize("dtype", [np.complex64, jnp.float8_e4m3fn])
@op.each()
def test_other_dtypes_are_refused(build, dtype):
    case = build()
    for name, array in case.arrays.items():
        with pytest.raises(TypeError, match=f"^{name} .*{np.dtype(dtype).name}"):
            result_type(case.replace(**{name: array.astype(dtype)}))


def filled(case, **values):
    return case.replace(**{name: np.full_like(case.arrays[name], value) for name, value in values.items()})


ONE_CHANNEL = {"channels": 1, "groups": 1}
THOUSAND_TAPS = {"size": (1000,), "window": 1, "features": 1, "boundary": "edge", **ONE_CHANNEL}


@op.native_in_subset
def test_scattered_gradients_accumulate_in_float32(implementation):
    """bfloat16 stops counting at 256."""
    case = filled(op.conv((1,), **THOUSAND_TAPS), x=1, offset=-2000, mask=1, kernel=1).astype("bfloat16")
    case = case.shared("mask", 1)
    _, gradients = run(case, implementation, np.ones((1, 1000, 1), jnp.bfloat16))
    assert [gradients[name].flat[0] for name in ("x", "mask", "kernel", "bias")] == [1000] * 4


def test_the_transposed_convolution_accumulates_in_float32(implementation):
    case = filled(op.transposed((1,), **THOUSAND_TAPS), x=1, offset=-2000, mask=1, kernel=1, bias=0).astype("bfloat16")
    y, gradients = run(case, implementation, np.ones((1, 1000, 1), jnp.bfloat16))
    assert [array.flat[0] for array in (y, gradients["kernel"], gradients["bias"])] == [1000] * 3


@pytest.mark.parametrize(("batch", "queries", "points"), [(1, 1, 1000), (1, 1000, 1), (1000, 1, 1)])
def test_sums_of_samples_accumulate_in_float32(batch, queries, points, implementation):
    case = op.sample((batch,), (2,), queries=queries, points=points, **ONE_CHANNEL).shared("x", 0)
    case = filled(case, x=1, positions=0, weights=1).astype("bfloat16")
    y, gradients = run(case, implementation, np.ones((batch, queries, 1), jnp.bfloat16))
    assert (y.flat[0], gradients["x"].flat[0]) == (points, 1000)


@op.each("conv", "transposed", "attention", "roi_align", "psroi_pool", "depth")
def test_gradients_summed_over_a_batch_accumulate_in_float32(build):
    """Equal terms of one sign, on which a running sum in bfloat16 stalls."""
    single = build((1,)).astype("bfloat16")
    _, pullback = single.analytic()
    cotangent = np.ones(result_type(single).shape, jnp.bfloat16)
    expected = {name: 600 * gradient for name, gradient in pullback(cotangent).items()}
    for repeated in (single.image, single.coordinates):
        case = single.replace(**{repeated: single.arrays[repeated].repeat(600, 0)})
        _, gradients = run(case, cotangent=cotangent.repeat(600, 0))
        assert_close(gradients | {repeated: gradients[repeated].astype(float).sum(0, keepdims=True)}, expected, 2**-6)


@pytest.mark.parametrize("precision", [None, "default", "high", jax.lax.Precision.HIGHEST, ("highest", "default")])
def test_every_precision_is_within_tensor_float(precision, implementation):
    case = op.conv(precision=precision)
    assert_close(forward(case, implementation), case.analytic()[0], 2**-8)


@pytest.mark.parametrize("precision", ["TF32_TF32_F32", jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3])
def test_another_platforms_algorithm_is_accepted_in_every_mode(precision, implementation):
    """As `lax.conv` accepts it."""
    case = op.cheapest(op.conv).with_options(precision=precision)
    tangents, (cotangent, _) = tangents_for(case), expectation(case)
    passes = both_passes(case.function(implementation), case.floats)
    expected = directional(case, tangents, cotangent)
    compile_and_compare(jvp(lambda arrays: passes(arrays, cotangent)), (case.arrays, tangents), expected, 2**-8)


@op.each("conv", "transposed")
def test_precision_reaches_every_matrix_product(build):
    case = build(feature_group_count=2, precision=None)

    def precisions(case):
        passes = jax.jit(both_passes(case.function("xla"), case.floats))
        lines = passes.lower(case.arrays, result_type(case)).as_text().splitlines()
        return {"HIGHEST" in line for line in lines if "dot_general" in line}

    assert precisions(case) == {False}
    assert precisions(case.with_options(precision="highest")) == {True}
    with jax.default_matmul_precision("highest"):
        assert precisions(case) == {True}
        assert precisions(case.with_options(precision="default")) == {False}
