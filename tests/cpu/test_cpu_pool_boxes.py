"""The CPU's pass for `compat.roi_align`, which reads and writes channels first. tests/compat has its other tests."""

import jax
import numpy as np
import pytest
from support.analytic import indexed_roi_align
from support.checks import assert_close, assert_equal, cpu_only, quick_jit, temporary_bytes
from support.cpu_algorithms import observed

import jax_deform
from jax_deform import compat

pytestmark = cpu_only("this is a pass of the CPU kernels")


def _passes(images, boxes, cotangent, **options):
    y, pullback = jax.vjp(lambda images: compat.roi_align(images, boxes, cotangent.shape[2:], **options), images)
    return y, *pullback(cotangent)


def _case(shape, count, bins):
    """Boxes that reach past every border, with sizes that float32 holds exactly. The last image has none."""
    rng, (images, channels, height, width) = np.random.default_rng(0), shape
    corners = np.round(4 * np.sort(rng.uniform(-0.1, 1.1, (count, 2, 2)), 1) * (width, height)) / 4
    boxes = np.column_stack([rng.integers(max(images - 1, 1), size=count), corners.reshape(count, 4)])
    pixels, cotangent = (rng.standard_normal(size, np.float32) for size in (shape, (count, channels, *bins)))
    return pixels, boxes.astype(np.float32), cotangent


@pytest.mark.parametrize(
    ("shape", "bins", "name"),
    [
        ((2, 256, 50, 84), (7, 7), "pool_boxes"),
        ((1, 16, 200, 336), (14, 14), "pool_boxes"),
        ((1, 3, 50, 84), (7, 7), "pool"),
        ((1, 16, 400, 400), (7, 7), "pool"),
        ((1, 16, 50, 84), (2, 64), "pool"),
    ],
)
def test_which_pass_runs(shape, bins, name):
    with observed() as ran:
        jax.block_until_ready(quick_jit(_passes)(*_case(shape, 3, bins)))
    assert ran == [name, name]


@pytest.mark.subset
@pytest.mark.parametrize(
    ("shape", "count", "bins"),
    [((3, 147, 19, 23), 12, (3, 4)), ((2, 16, 2, 700), 5, (1, 1)), ((1, 33, 3, 4), 12, (17, 19))],
    ids=["several blocks", "long bins", "banked sums"],
)
def test_any_pool_gives_the_same_bits_and_the_right_values(shape, count, bins):
    arguments, run = _case(shape, count, bins), quick_jit(_passes)
    found = [jax.block_until_ready(run(*arguments))]  # On real threads.
    for threads in (1, 3, 64):
        with observed(threads):
            found.append(jax.block_until_ready(run(*arguments)))
    assert_equal(found[1:], found[:-1])
    assert_close(found[0], indexed_roi_align(*arguments))


def test_the_result_has_the_bits_of_channels_last():
    images, boxes, _ = _case((1, 40, 19, 23), 30, (3, 4))
    options = {"output_size": (3, 4), "sampling_ratio": 0, "aligned": True}
    y = jax_deform.deform_roi_align(images[0].transpose(1, 2, 0), boxes[:, 1:], **options)
    assert_equal(compat.roi_align(images, boxes, **options), y.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("side", [1, 300])
def test_boxes_that_pad_a_list(side):
    images, boxes = np.zeros((1, 16, side, side), np.float32), np.zeros((5000, 5), np.float32)
    cotangent = np.full((len(boxes), 16, 7, 7), 0.1, np.float32)
    _, dx = quick_jit(lambda *arrays: _passes(*arrays, sampling_ratio=2, aligned=True))(images, boxes, cotangent)
    np.testing.assert_allclose(dx[0, :, 0, 0], 0.1 * 49 * len(boxes), rtol=1e-3)


def test_more_images_take_no_more_temporary_memory():
    def memory(count):
        shapes = (count, 32, 50, 84), (8, 5), (8, 32, 7, 7)
        return temporary_bytes(jax.jit(_passes).lower(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes)).compile())

    assert memory(640) == memory(64)
