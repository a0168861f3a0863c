"""JAX's global options: strict promotion, 64-bit mode, NaN checking and the persistent compilation cache."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.case import DATA
from support.checks import assert_close, both_passes, check, expectation, result_type
from support.processes import run_script
from support.transforms import check_passes

import jax_deform


@pytest.mark.parametrize(
    ("implementation", "x64", "data", "others"),
    [("native", False, "bfloat16", "float32"), ("xla", True, "float32", "float16")],
)
@op.each()
def test_strict_promotion(build, x64, data, others, implementation):
    """Promotion is checked while tracing, which for every back end means while lowering."""
    case = build().astype(others, **dict.fromkeys(DATA, data) | {"bias": "float16", "kernel": "float16"})
    expected = result_type(case)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64(x64):
        lowered = jax.jit(both_passes(case.function(implementation), case.floats)).lower(case.arrays, expected)
    y, gradients = lowered.out_info
    assert y.dtype == expected.dtype
    assert all(gradient.dtype == case.arrays[name].dtype for name, gradient in gradients.items())
    assert "xf64>" not in lowered.as_text(), "an array, unlike a Python scalar, must not become float64"


def test_strict_promotion_on_an_image_that_plain_jax_cuts_into_slabs():
    x, flow = (jax.ShapeDtypeStruct((1, 512, 512, width), jnp.float32) for width in (4, 2))
    gradient = jax.jit(jax.grad(lambda x, flow: jax_deform.warp(x, flow, implementation="xla").sum()))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64():
        assert "stablehlo.while" in gradient.lower(x, flow).as_text()


def test_strict_promotion_in_the_plain_functions():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        offset = jax_deform.equi_offsets((4, 8), 3).astype(jnp.bfloat16)
        assert jax_deform.sampling_positions(offset[None], 3, (4, 8)).shape == (1, 4, 8, 1, 9, 2)


@op.each("conv", "psroi_pool", "gated_depth")
def test_float32_is_right_in_64_bit_mode(build):
    case = build()
    with jax.enable_x64():
        check_passes(case, case.function())


@op.each()
def test_float64_arrays_become_float32_outside_64_bit_mode(build):
    case = build().astype("float64")
    assert jax.eval_shape(case.function(), case.arrays).dtype == np.float32
    with jax.enable_x64():
        assert jax.eval_shape(case.function(), case.arrays).dtype == np.float64


@op.each("conv", "transposed", "attention")
def test_finite_arguments_pass_the_nan_checker(build):
    case = build()
    cotangent, expected = expectation(case)
    with jax.debug_nans(True), jax.debug_infs(True):
        assert_close(both_passes(case.function(), case.floats)(case.arrays, cotangent), expected)


def test_a_second_process_finds_every_program_in_the_persistent_cache(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (run_script(__file__, PYTHONHASHSEED=seed, **cache) for seed in "12")
    assert first["misses"] >= 3
    assert second == {"hits": first["misses"] + first["hits"], "misses": 0}


if __name__ == "__main__":
    seen = []
    jax.monitoring.register_event_listener(lambda event, **_: seen.append(event))
    for builder in (op.conv, op.transposed, op.attention):  # Between them, every kind of kernel call.
        check(builder())
    print(json.dumps({kind: seen.count(f"/jax/compilation_cache/cache_{kind}") for kind in ("hits", "misses")}))
