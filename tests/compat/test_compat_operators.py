"""The operators in other projects' layouts, against NumPy loops written in those layouts."""

from functools import partial

import jax
import numpy as np
import pytest
from layers.formulas import dcn_core, sample
from layers.harness import assert_close, jit, normal

from jax_deform import compat


@pytest.mark.subset
@pytest.mark.parametrize("optional", [True, False], ids=["bias and mask", "neither"])
def test_deform_conv2d(optional):
    stride, padding, dilation = (2, 1), (1, 0), (1, 2)
    x, weight, offset = normal(2, 6, 5, 4), normal(4, 3, 3, 2), normal(2, 3 * 6 * 2, 3, 2)
    bias, mask = (normal(4), normal(2, 3 * 6, 3, 2)) if optional else (None, None)
    expected = np.zeros((2, 4, 3, 2)) + (bias[:, None, None] if optional else 0)
    for b, o, *q, c, i, j in np.ndindex(*expected.shape, *weight.shape[1:]):
        channel = o // 2 * 3 + c
        point = channel // 2 * 6 + i * 2 + j
        position = (
            np.multiply(q, stride) - padding + np.multiply((i, j), dilation) + offset[b, 2 * point : 2 * point + 2, *q]
        )
        value = sample(x[b, channel, ..., None], position).item()
        expected[b, o, *q] += weight[o, c, i, j] * value * (mask[b, point, *q] if optional else 1)
    y = jit(lambda x: compat.deform_conv2d(x, offset, weight, bias, stride, list(padding), np.array(dilation), mask))(x)
    assert_close(y, expected)


def test_deform_conv2d_is_in_full_precision_whatever_the_default():
    convolve = jax.jit(partial(compat.deform_conv2d, implementation="xla"))
    with jax.default_matmul_precision("bfloat16"):
        assert "HIGHEST" in convolve.lower(normal(2, 3, 3), normal(2, 3, 3), normal(2, 2, 1, 1)).as_text()


@pytest.mark.parametrize(
    ("size", "output", "options"),
    [
        pytest.param((3, 3), (5, 6), {"padding": 1}, marks=pytest.mark.subset),
        ((2, 3), (3, 2), {"stride": 2, "padding": 1, "dilation": (1, 2), "offset_scale": 2.0}),
        ((3, 5), (5, 4), {"padding": 1, "offset_scale": 0.5, "remove_center": True}),
    ],
)
def test_dcnv3_and_dcnv4(size, output, options):
    points = size[0] * size[1] - options.get("remove_center", False)
    x, offset, weights = normal(2, 5, 6, 6), normal(2, *output, 3, 2 * points), normal(2, *output, 3, points)
    packed = unpadded = np.concatenate([offset, weights], -1).reshape(2, *output, -1)
    packed = np.pad(packed, [(0, 0)] * 3 + [(0, -packed.shape[-1] % 8)], constant_values=np.nan)

    def both(x):
        v3 = compat.dcnv3(x, offset.reshape(2, *output, -1), weights.reshape(2, *output, -1), size, groups=3, **options)
        return v3, *(compat.dcnv4(x, array, size, groups=3, **options) for array in (packed, unpadded))

    for y in jit(both)(x):
        assert_close(y, dcn_core(x, offset, weights, size, **options))


def test_a_removed_centre_is_not_read():
    x = np.ones((3, 3, 1), np.float32)
    x[1, 1] = np.nan
    aggregate = jit(partial(compat.dcnv3, kernel_size=3, groups=1, remove_center=True))
    assert aggregate(x, np.zeros((1, 1, 16)), np.ones((1, 1, 8)), offset_scale=1.0).item() == 8  # A traced scale.


def test_an_offset_that_overflows_when_scaled_reads_zeros():
    offset = np.array([3e38, -3e38, np.inf, 0], np.float32).reshape(1, 4, 1) * np.ones(2, np.float32)
    packed = np.pad(offset, [(0, 0), (0, 0), (0, 6)], constant_values=1)

    def both(x):
        options = {"kernel_size": 1, "groups": 1, "offset_scale": 2.0}
        return compat.dcnv3(x, offset, np.ones((1, 4, 1)), **options), compat.dcnv4(x, packed, **options)

    for y in jit(both)(np.ones((1, 4, 1), np.float32)):
        np.testing.assert_array_equal(y.ravel(), [0, 0, np.nan, 1])


@pytest.mark.parametrize(
    ("operator", "shapes"),
    [
        (compat.deform_conv2d, [(1, 13, 1), (2, 13, 1), (1, 1, 1, 1)]),
        (partial(compat.dcnv3, kernel_size=1, groups=1), [(1, 13, 1), (1, 13, 2), (1, 13, 1)]),
        (partial(compat.dcnv4, kernel_size=1, groups=1), [(1, 13, 1), (1, 13, 8)]),
    ],
    ids=["deform_conv2d", "dcnv3", "dcnv4"],
)
def test_an_eager_call_compiles_once_for_each_shape(operator, shapes, caplog):
    arrays = jax.device_put([normal(*shape) for shape in shapes])
    with jax.log_compiles():
        for _ in range(2):
            operator(*arrays)
    assert sum(record.getMessage().startswith("Compiling") for record in caplog.records) == 1


_X, _WEIGHT, _OFFSET = np.zeros((2, 4, 5, 5)), np.zeros((6, 4, 3, 3)), np.zeros((2, 18, 3, 3))
_IMAGE = np.zeros((2, 3, 3, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(compat.deform_conv2d, _X[0, 0], _OFFSET, _WEIGHT), r"input must have shape \(\*batch, C, H, W\)"),
        (partial(compat.deform_conv2d, _X, _OFFSET, _WEIGHT[:, :3]), r"weight must have shape .* C = 4"),
        (partial(compat.deform_conv2d, _X, _OFFSET, _WEIGHT[:5, :2]), "groups divides O"),
        (partial(compat.deform_conv2d, _X, _OFFSET[:, 1:], _WEIGHT), "is 18, .* the channels of offset, 17"),
        (partial(compat.deform_conv2d, _X, _OFFSET, _WEIGHT, padding=1), r"offset must .* \(2, G \* K \* 2, 5, 5\)"),
        (partial(compat.deform_conv2d, _X, _OFFSET, _WEIGHT, mask=_OFFSET), r"mask must .* \(2, 9, 3, 3\)"),
        (partial(compat.deform_conv2d, _X, _OFFSET, _WEIGHT, stride=0), "stride must be at least 1"),
        (partial(compat.dcnv3, _IMAGE, np.zeros((2, 1, 1, 18)), 0, 3, groups=2), r"offset must .* \(2, 1, 1, 36\)"),
        (partial(compat.dcnv4, _IMAGE, np.zeros((2, 1, 1, 55)), 3, groups=2), r"offset_mask must .* \(2, 1, 1, 56\)"),
        (partial(compat.dcnv4, _IMAGE, np.zeros((2, 1, 1, 88)), 3, groups=3), "groups is 3, .* channels, 4"),
    ],
)
def test_errors_speak_in_the_callers_layout(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)


def test_the_module_shows_only_its_functions():
    loaders, grids = ["convert_torch_state", "load_torch_state"], ["affine_grid", "grid_sample"]
    public = sorted([*loaders, *grids, "dcnv3", "dcnv4", "deform_conv2d", "map_coordinates", "roi_align"])
    assert dir(compat) == sorted(name for name in vars(compat) if not name.startswith("_")) == public
