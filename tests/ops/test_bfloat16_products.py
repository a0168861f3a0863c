"""At the default precision, samples of bfloat16 data may be rounded before they are multiplied."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_equal, check, cpu_only, forward, on_cpu_kernels

import jax_deform
from jax_deform._backends import cpu


@pytest.fixture(autouse=True)
def _needs_a_kernel_that_rounds():
    """The CUDA kernels always round, on a GPU and on their host twin. The CPU kernels need an instruction for it."""
    if on_cpu_kernels() and (in_use := cpu.extension.instruction_set) != "avx512_bf16":
        pytest.skip(f"only the avx512_bf16 kernels multiply in bfloat16, and the {in_use} kernels are in use")


def rounding(build=op.conv, **shape):
    return build(**shape, precision="default").astype("bfloat16", offset="float32")


@pytest.mark.subset
@op.cases(
    odd_pixels=rounding(batch=(1,), size=(9, 11), channels=6, features=18),
    wide=rounding(size=(3, 5), channels=270, groups=1, window=2, features=130),
    odd_inputs=rounding(channels=5, groups=1, features=16),
    odd_outputs=rounding(channels=16, features=17),
    grouped=rounding(channels=36, features=48, feature_group_count=3),
    transposed=rounding(op.transposed, channels=16, features=32, strides=2),
)
def test_results_and_gradients(case):
    check(case)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_offset_spoils_only_its_own_pixel(value):
    case = rounding(batch=(1,), size=(5, 5), channels=16, features=16)
    offset = case.arrays["offset"].copy()
    offset[0, 2, 3, 0, 4, 0] = value
    expected = np.array(forward(case))
    expected[0, 2, 3] = np.nan
    assert_equal(forward(case.replace(offset=offset)), expected)


@cpu_only("elsewhere the columns are always bfloat16")
@pytest.mark.parametrize("precision", ["default", "high", "highest"])
def test_only_the_default_precision_rounds(precision):
    """Half the channels are 1, and half are sampled at 1 + 2⁻⁸, which bfloat16 rounds to 1."""
    x = jnp.ones((2, 16), jnp.bfloat16).at[1, :8].add(2**-7)
    kernel = jnp.ones((1, 16, 16), jnp.bfloat16).at[:, 8:].set(-1)
    y = jax_deform.deform_conv(x[None], np.full((1, 2, 1, 1, 1), 0.5, np.float32), kernel, precision=precision)
    np.testing.assert_array_equal(np.asarray(y[0, 0], np.float32), 0 if precision == "default" else 8 * 2**-8)
