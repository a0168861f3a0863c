"""`deform_conv(x, None, kernel)`: the plain convolution, which the CPU kernels run without coordinates."""

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_close, assert_equal, both_passes, check, cpu_only, forward, quick_jit, run
from support.operators import plain

import jax_deform

WANTED = ("x", "kernel", "bias")


def with_zero_offsets(case, groups=1):
    *window, _, _ = case.arrays["kernel"].shape
    shape = (1,) * (case.arrays["x"].ndim - 1) + (groups, np.prod(window), len(window))
    return case.replace(offset=np.zeros(shape, np.float32))


CASES = {
    "predictor": plain((3,), (19, 21), 70, features=27),
    "many_outputs": plain((1,), (5, 6), 300, features=101, window=2),
    "many_taps": plain((1,), (9, 8), 3, window=(15, 14), features=9),
    "strided": plain(size=(9, 8), strides=(2, 3), kernel_dilation=(2, 2), padding=((-1, 3), (2, 1))),
    "pointwise_strided": plain(size=(11,), window=1, strides=3),
    "volume": plain(size=(4, 6, 5), window=(3, 2, 3), strides=(1, 2, 1), boundary=("zeros", "wrap", "wrap")),
    "edge": plain(padding=3, boundary=("edge", "wrap")),
    "mirrors": plain(size=(3, 2), padding=((7, -1), (-1, 5)), boundary=("reflect", "symmetric")),
    "cropped_past_the_image": plain(size=(3,), window=2, padding=((-4, 5),), boundary="wrap"),
    "no_output": plain(size=(2, 5), padding="VALID"),
    "groups": plain(channels=24, features=34, feature_group_count=2),
    "narrow_groups": plain(channels=32, features=16, feature_group_count=16),
    "depthwise": plain((2,), (23, 24), 139, features=139, feature_group_count=139),
    "half": plain((2,), (9, 13), 70, features=18, strides=(2, 1)).astype("bfloat16"),
    "half_products": plain((2,), (9, 13), 70, features=18, strides=(2, 1), precision="default").astype("bfloat16"),
    "half_depthwise": plain(channels=20, features=20, feature_group_count=20).astype("float16"),
    "double": plain(channels=9, features=11).astype("float64"),
}


@pytest.mark.parametrize("name", CASES)
def test_result_and_gradients(name, implementation):
    check(CASES[name], implementation)


@cpu_only("elsewhere it is XLA's convolution")
@pytest.mark.parametrize("name", CASES)
def test_it_has_the_bits_of_zero_offsets(name):
    assert forward(CASES[name]).tobytes() == forward(with_zero_offsets(CASES[name])).tobytes()


def test_only_the_cpu_has_kernels_for_it():
    def program(implementation, platform):
        traced = jax.jit(plain().function(implementation)).trace(plain().arrays)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    for implementation, platform in (("xla", "cpu"), (None, "tpu")):
        assert "stablehlo.convolution" in program(implementation, platform)
        assert "custom_call" not in program(implementation, platform)


def test_a_mask_is_refused_with_advice_that_works():
    case = op.conv()
    x, kernel, mask = (case.arrays[name] for name in ("x", "kernel", "mask"))
    with pytest.raises(ValueError, match=r"mask must be None when offset is None.*zeros\(\(\*mask.shape, 2\)\)"):
        jax_deform.deform_conv(x, None, kernel, mask=mask)
    check(case.replace(offset=np.zeros((*mask.shape, 2), np.float32)))


def test_millions_of_padded_pixels_add_to_an_edge(implementation):
    case = plain((1,), (2,), 1, window=1, features=1, padding=((0, 3_000_000),), boundary="edge")
    case = case.replace(kernel=np.ones((1, 1, 1), np.float32))
    _, gradients = run(case, implementation, np.full((1, 3_000_002, 1), 0.1, np.float32), wanted=("x",))
    assert_close(gradients["x"].ravel(), np.array([0.1, 300_000.1]))


@cpu_only("only the CPU kernels promise the same bits in any batch")
@pytest.mark.parametrize("other", [0.0, np.nan], ids=["finite", "nan"])
@op.cases(
    predictor=with_zero_offsets(CASES["predictor"]),
    narrow_groups=with_zero_offsets(CASES["narrow_groups"]),
    offset_groups=with_zero_offsets(plain(size=(9, 11), channels=64, features=20), groups=8),
    offset_groups_at_an_edge=with_zero_offsets(plain(size=(3, 4, 5), channels=6, boundary="edge"), groups=2),
    transposed=with_zero_offsets(op.transposed(channels=20).replace(mask=None), groups=2),
)
def test_an_image_keeps_its_bits_beside_images_that_have_offsets(case, other):
    offset = np.concatenate([case.arrays["offset"], case.arrays["offset"] + 0.5])
    pair = case.replace(x=np.stack([case.arrays["x"][0], case.arrays["x"][1] + np.float32(other)]), offset=offset)
    assert forward(pair)[0].tobytes() == forward(case.replace(x=case.arrays["x"][:1]))[0].tobytes()


def test_a_missing_pixel_reaches_only_its_windows_and_its_group(implementation):
    case = plain(channels=16, feature_group_count=2)
    case.arrays["x"][1, 0, 3, 0] = np.nan
    expected = np.zeros((2, 4, 5, 6), bool)
    expected[1, :2, 2:, :3] = True
    assert_equal(np.isnan(forward(case, implementation)), expected)


def test_a_kernel_for_each_column_of_images(implementation):
    cases = [plain(seed=seed, channels=9) for seed in range(3)]
    axes = {"x": 1, "kernel": 0, "bias": 0}
    arrays = {k: np.stack([c.arrays[k] for c in cases], axes[k]) for k in WANTED}
    cotangent = np.random.default_rng(0).normal(size=(3, 2, 4, 5, 6)).astype(np.float32)
    y, gradients = quick_jit(both_passes(jax.vmap(cases[0].function(implementation), (axes,)), WANTED))(
        arrays, cotangent
    )
    for i, case in enumerate(cases):
        expected, pullback = case.analytic()
        assert_close(y[i], expected)
        for name in WANTED:
            assert_close(np.take(np.asarray(gradients[name]), i, axes[name]), pullback(cotangent[i])[name])


@pytest.mark.parametrize("features", [1, 2])
def test_sums_of_millions_of_equal_terms(features):
    pixels = 3_000_001
    case = plain((1,), (1,), 1, window=1, features=features).replace(x=np.ones((1, pixels, 1), np.float32))
    _, gradients = run(case, cotangent=np.full((1, pixels, features), 0.1, np.float32), wanted=("kernel", "bias"))
    assert_close(gradients, {"kernel": np.full((1, 1, features), pixels / 10), "bias": np.full(features, pixels / 10)})
