"""One zero offset for all windows, and no mask: the call that the CPU kernels run without coordinates."""

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_close, assert_equal, both_passes, check, cpu_only, forward, quick_jit, run

WANTED = ("x", "kernel", "bias")


def at_rest(case):
    offset = case.arrays["offset"]
    return case.replace(offset=np.zeros((1,) * (offset.ndim - 3) + offset.shape[-3:], np.float32), mask=None)


def plain(*arguments, **options):
    return at_rest(op.conv(*arguments, groups=1, **options))


CASES = {
    "predictor": plain((3,), (19, 21), 70, features=27),
    "many_outputs": plain((1,), (5, 6), 300, features=101, window=2),
    "many_taps": plain((1,), (9, 8), 3, window=(15, 14), features=9),
    "strided": plain(size=(9, 8), strides=(2, 3), kernel_dilation=(2, 2), padding=((-1, 3), (2, 1))),
    "pointwise_strided": plain(size=(11,), window=1, strides=3),
    "volume": plain(size=(4, 6, 5), window=(3, 2, 3), strides=(1, 2, 1), boundary=("zeros", "wrap", "wrap")),
    "edge": plain(padding=3, boundary=("edge", "wrap")),
    "groups": plain(channels=24, features=34, feature_group_count=2),
    "narrow_groups": plain(channels=32, features=16, feature_group_count=16),
    "depthwise": plain((2,), (23, 24), 139, features=139, feature_group_count=139),
    "half": plain((2,), (9, 13), 70, features=18, strides=(2, 1)).astype("bfloat16"),
    "half_products": plain((2,), (9, 13), 70, features=18, strides=(2, 1), precision="default").astype("bfloat16"),
    "half_depthwise": plain(channels=20, features=20, feature_group_count=20).astype("float16"),
    "double": plain(channels=9, features=11).astype("float64"),
}


@pytest.mark.parametrize("name", CASES)
def test_result_and_gradients(name):
    check(CASES[name], wanted=WANTED)


def test_the_offset_still_gets_its_gradient():
    check(plain())


def test_one_nonzero_offset_is_noticed():
    case = plain()
    case.arrays["offset"].flat[-1] = 0.25
    check(case, wanted=WANTED)


@cpu_only("only the CPU kernels promise the same bits in any batch")
@pytest.mark.parametrize("other", [0.0, np.nan], ids=["finite", "nan"])
@op.cases(
    predictor=CASES["predictor"],
    narrow_groups=CASES["narrow_groups"],
    offset_groups=at_rest(op.conv(size=(9, 11), channels=64, features=20, groups=8)),
    offset_groups_at_an_edge=at_rest(op.conv(size=(3, 4, 5), channels=6, boundary="edge")),
    transposed=at_rest(op.transposed(channels=20)),
)
def test_an_image_keeps_its_bits_beside_images_that_have_offsets(case, other):
    offset = np.concatenate([case.arrays["offset"], case.arrays["offset"] + 0.5])
    pair = case.replace(x=np.stack([case.arrays["x"][0], case.arrays["x"][1] + np.float32(other)]), offset=offset)
    assert forward(pair)[0].tobytes() == forward(case.replace(x=case.arrays["x"][:1]))[0].tobytes()


def test_a_missing_pixel_reaches_only_its_windows_and_its_group():
    case = plain(channels=16, feature_group_count=2)
    case.arrays["x"][1, 0, 3, 0] = np.nan
    expected = np.zeros((2, 4, 5, 6), bool)
    expected[1, :2, 2:, :3] = True
    assert_equal(np.isnan(forward(case)), expected)


def test_a_kernel_for_each_column_of_images():
    cases = [plain(seed=seed, channels=9) for seed in range(3)]
    axes = {"x": 1, "offset": None, "kernel": 0, "bias": 0}
    arrays = {k: np.stack([c.arrays[k] for c in cases], axes[k]) for k in WANTED} | {
        "offset": cases[0].arrays["offset"]
    }
    cotangent = np.random.default_rng(0).normal(size=(3, 2, 4, 5, 6)).astype(np.float32)
    y, gradients = quick_jit(both_passes(jax.vmap(cases[0].function(), (axes,)), WANTED))(arrays, cotangent)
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
