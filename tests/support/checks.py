"""Runs a case and compares it with the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.case import DATA, public_function

DTYPES = ("float32", "float64", "bfloat16", "float16")

# Relative to an array's largest element. The half precisions get four roundings; sums add more to the others.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2.0**-9, "bfloat16": 2.0**-6}


def on_cpu():
    return jax.default_backend() == "cpu"


def on_cpu_kernels():
    """Whether "native" means the CPU kernels. It does not on the host twin of the CUDA kernels, which replaces this."""
    return on_cpu()


def cpu_only(reason):
    return pytest.mark.skipif(not on_cpu_kernels(), reason=reason)


def largest(array):
    return np.abs(array).max(initial=0, where=np.isfinite(array))


def assert_close(actual, expected, tolerance=TOLERANCES["float32"], what="", scale=None):
    """Arrays, or trees of them, relative to `scale` or each one's largest element. NaN must be in the same places."""

    def compare(path, actual, expected):
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        limit = tolerance * (largest(expected) if scale is None else scale)
        if actual.shape != expected.shape or not (np.abs(actual - expected) <= limit).all():  # The quick way first.
            message = what + jax.tree_util.keystr(path)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, strict=True, err_msg=message)

    with np.errstate(invalid="ignore"):
        jax.tree.map_with_path(compare, actual, expected)


def assert_equal(actual, expected):
    """Arrays, or trees of them, with the same shapes and exactly the same values."""
    assert_close(actual, expected, tolerance=0)


def both_passes(function, wanted):
    """(arrays, cotangent) -> (result, gradients of the wanted arrays)."""

    def passes(arrays, cotangent):
        y, pullback = jax.vjp(lambda some: function(arrays | some), {name: arrays[name] for name in wanted})
        return y, pullback(cotangent)[0]

    return passes


def quick_jit(function):
    """Halves the time to compile on the CPU. XLA's own passes still run; only LLVM's optimiser does not."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0} if on_cpu() else None)


@functools.lru_cache(maxsize=1024)
def _jitted(operator, implementation, wanted, **options):
    """Compiling is most of the suite's time, so tests that differ only in their data share a program."""
    function = public_function(operator, implementation, **options)
    return quick_jit(both_passes(function, wanted)) if wanted else jax.jit(function)


def _x64_if_needed(case):
    return jax.enable_x64(any(a.dtype == np.float64 for a in case.arrays.values()))


def result_dtype(case):
    with _x64_if_needed(case):
        return jnp.result_type(*(case.arrays[name].dtype for name in DATA if name in case.arrays))


def result_type(case):
    with _x64_if_needed(case):
        return _jitted(case.operator, "native", (), **case.options).eval_shape(case.arrays)


def random_like(array, dtype=None, seed=7):
    return np.random.default_rng(seed).normal(size=array.shape).astype(dtype or array.dtype)


def forward(case, implementation="native"):
    with _x64_if_needed(case):
        return np.asarray(_jitted(case.operator, implementation, (), **case.options)(case.arrays))


def run(case, implementation="native", cotangent=None, wanted=None):
    """The result and the gradients, by default of every float argument and for a random cotangent."""
    cotangent = random_like(result_type(case)) if cotangent is None else cotangent
    with _x64_if_needed(case):
        passes = _jitted(case.operator, implementation, wanted or case.floats, **case.options)
        return jax.device_get(passes(case.arrays, cotangent))


def expectation(case):
    """A random cotangent, and the oracle's result and gradients."""
    y, pullback = case.analytic()
    cotangent = random_like(y, result_dtype(case))
    return cotangent, (y, pullback(cotangent))


def _scales(case, cotangent, y, gradients):
    """What errors are relative to: each array's largest element, by name, or "y" for the result.

    All of an array may be small because its terms cancel: by chance if it has few elements, or because a boundary
    makes the image flat. The same call with other signs, and nothing beyond the image, shows the terms' size.
    """
    samples, rng = [gradients | {"y": y}], np.random.default_rng(0)

    def flipped(array):
        return array * rng.choice([-1, 1], array.shape).astype(array.dtype)

    if any(name != "boxes" and np.sum(np.abs(array) > 1e-12) < 16 for name, array in samples[0].items()):
        if "boundary" in case.options and case.coordinates:
            near = np.nan_to_num(case.arrays[case.coordinates].astype(float)) % 1
            case = case.with_options(boundary="zeros").replace(**{case.coordinates: near})
        for _ in range(4):
            other_y, pullback = case.replace(**{k: flipped(a) for k, a in case.arrays.items() if k in DATA}).analytic()
            samples.append(pullback(flipped(cotangent)) | {"y": other_y})
    scales = {name: max(largest(sample[name]) for sample in samples) for name in samples[0]}
    # Terms that cancel whatever their signs leave only the oracle's own rounding, which says nothing of their size.
    return {name: scales["y"] if 0 < scale < 1e-15 * scales["y"] else scale for name, scale in scales.items()}


def check(case, implementation="native", wanted=None):
    """Compares the result and gradients, and their dtypes, with the oracle's. Returns them."""
    cotangent, (expected_y, expected_gradients) = expectation(case)
    y, gradients = run(case, implementation, cotangent, wanted)
    assert y.dtype == cotangent.dtype
    scales = _scales(case, cotangent, expected_y, expected_gradients)
    assert_close(y, expected_y, TOLERANCES[y.dtype.name], "result", scales["y"])
    for name, gradient in gradients.items():
        expected = expected_gradients[name]
        assert (gradient.shape, gradient.dtype) == (expected.shape, case.arrays[name].dtype)
        specified = np.where(np.isnan(expected), np.nan, gradient.astype(np.float64))
        tolerance = max(TOLERANCES[y.dtype.name], TOLERANCES[gradient.dtype.name])
        assert_close(specified, expected, tolerance, f"gradient of {name}", scales[name])
    return y, gradients


def finite_difference(function, case, tangents, step=1e-6):
    """The central difference along `tangents` of `function(case)`, which returns a tree of arrays, in float64."""
    wide = case.astype("float64")

    def moved(distance):
        return function(wide.replace(**{k: wide.arrays[k] + distance * t.astype(float) for k, t in tangents.items()}))

    return jax.tree.map(lambda ahead, behind: (ahead - behind) / (2 * step), moved(step), moved(-step))


def temporary_bytes(compiled):
    """On each device."""
    return compiled.memory_analysis().temp_size_in_bytes
