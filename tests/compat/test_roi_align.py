"""`compat.roi_align` against the float64 formula, box by box. `tests/oracles` compares it with torchvision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from layers.harness import normal, two_devices
from support.analytic import indexed_roi_align as expected
from support.checks import DTYPES, TOLERANCES, assert_close, assert_equal, cpu_only, quick_jit, temporary_bytes

from jax_deform import compat

BINS = (2, 3)
CHANNELS = 19  # Enough for the CPU to read channels first, and not whole vectors.
IMAGES = normal(3, CHANNELS, 6, 7)
BOXES = np.float32([[2, 0.5, 1, 6, 4.25], [0, -1.25, 2, 3, 7], [2, 3, 0.25, 3.5, 5], [1, 1, 1, 4, 3]])
COTANGENT = normal(4, CHANNELS, *BINS)
both_samplings = pytest.mark.parametrize("ratio", [-1, 2])


@functools.cache
def passes(implementation=None, ratio=-1):
    def run(images, boxes, cotangent):
        pool = functools.partial(compat.roi_align, sampling_ratio=ratio, implementation=implementation)
        y, pullback = jax.vjp(lambda images: pool(images, boxes, BINS), images)
        return y, *pullback(cotangent)

    return quick_jit(run)


@pytest.mark.subset
@both_samplings
@pytest.mark.parametrize("channels", [5, CHANNELS])
def test_each_box_reads_the_image_that_its_traced_index_names(implementation, ratio, channels):
    arguments = IMAGES[:, :channels], BOXES, COTANGENT[:, :channels]
    assert_close(passes(implementation, ratio)(*arguments), expected(*arguments, ratio))


@both_samplings
@pytest.mark.parametrize(
    "box",
    [[index, 1, 1, 4, 3] for index in (3, -1, 3e9, np.nan, np.inf)] + [[1, np.nan, 1, 4, 3], [1, 1, 1, 4, np.inf]],
    ids=str,
)
def test_a_bad_box_gives_nan_and_leaves_the_others_and_the_gradient_alone(implementation, ratio, box):
    boxes = np.float32([*BOXES[:3], box])
    y, gradient = passes(implementation, ratio)(IMAGES, boxes, COTANGENT)
    expected_y, expected_gradient = expected(IMAGES, boxes, COTANGENT, ratio)
    assert np.isnan(y[3]).all()
    assert_close((y, gradient), (expected_y, expected_gradient))


@both_samplings
def test_far_boxes_and_fractional_indices(implementation, ratio):
    boxes = np.float32([[1.9, 1, 1, 4, 3], [-0.5, 1, 1, 4, 3], [1, 1e30, 1e30, 1e30, 1e30], [2, -3e9, 1, -3e9, 3]])
    assert_close(passes(implementation, ratio)(IMAGES, boxes, COTANGENT), expected(IMAGES, boxes, COTANGENT, ratio))


@both_samplings
def test_a_box_on_the_border_reads_no_neighbouring_image(implementation, ratio):
    images, boxes = IMAGES.copy(), np.float32([[1, -2, -2, 9, 9], [1, 0, 4, 7, 7], [1, 0, -1, 7, 1], [1, 1, 1, 4, 3]])
    images[[0, 2]] = np.nan
    assert_close(passes(implementation, ratio)(images, boxes, COTANGENT), expected(images, boxes, COTANGENT, ratio))


def test_each_corner_is_scaled_before_they_are_subtracted(implementation):
    """In float32, 21 / 14 - 7 / 14 is just over 1, so the bin has two samples across. With one it would be 1."""
    image, boxes = np.resize(np.float32([0, 1]), (1, 1, 1, 16)), np.float32([[0, 7, 0, 21, 7]])

    def pool(image):
        return compat.roi_align(image, boxes, 1, 1 / 14, implementation=implementation).sum()

    assert_close([pool(image), jax.jit(pool)(image)], [0.75, 0.75])


@pytest.mark.parametrize("reach", [3, 2**22])
def test_one_bin_keeps_its_samples_on_both_margins_however_far_it_reaches(implementation, reach):
    """The samples are the whole pixels, of which -1 and 4 lie on the margins and read the ends of the row."""
    image, boxes = np.float32([[[[1, 2, 4, 8]]]]), np.float32([[0, -reach, 0, reach + 3, 1]])
    y = compat.roi_align(image, boxes, 1, aligned=True, implementation=implementation)
    assert_close(y.item(), (1 + 15 + 8) / (2 * reach + 3))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_result_has_the_dtype_of_the_input(implementation, dtype):
    with jax.enable_x64(dtype == "float64"):
        images, cotangent = IMAGES.astype(jnp.dtype(dtype)), COTANGENT.astype(jnp.dtype(dtype))
        y, gradient = passes(implementation, 2)(images, BOXES, cotangent)
    assert y.dtype == gradient.dtype == dtype
    assert_close((y, gradient), expected(images, BOXES, cotangent, 2), TOLERANCES[dtype])


def test_boxes_may_be_a_list_for_each_image_or_written_out():
    first, none, last = BOXES[1:2, 1:], np.zeros((0, 4)), BOXES[[0, 2], 1:]
    y, _ = expected(IMAGES, BOXES[[1, 0, 2]], COTANGENT[:3])
    for boxes in ([first, none, last], (first.tolist(), [], last.tolist()), BOXES[[1, 0, 2]].tolist()):
        assert_close(compat.roi_align(IMAGES, boxes, BINS), y)
    assert_close(jax.jit(lambda boxes: compat.roi_align(IMAGES, boxes, BINS))([first, none, last]), y)


def test_a_list_of_half_precision_boxes_reaches_every_image():
    images = np.arange(258.0).reshape(-1, 1, 1, 1)  # bfloat16 has no 257.
    boxes = [jnp.zeros((0, 4), jnp.bfloat16)] * 257 + [jnp.zeros((1, 4), jnp.bfloat16)]
    assert compat.roi_align(images, boxes, 1).item() == 257


def test_no_boxes_and_no_images(implementation):
    assert_equal(passes(implementation)(IMAGES, BOXES[:0], COTANGENT[:0]), (COTANGENT[:0], np.zeros_like(IMAGES)))
    assert compat.roi_align(IMAGES[:0], [], BINS, implementation=implementation).shape == (0, CHANNELS, *BINS)
    assert_equal(passes(implementation, 2)(IMAGES[:0], BOXES, COTANGENT), (COTANGENT * np.nan, IMAGES[:0]))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap_with_a_gradient_for_each_element(implementation, in_axes):
    images = np.stack([IMAGES, IMAGES if in_axes[0] is None else IMAGES[::-1]])
    boxes = np.stack([BOXES, BOXES if in_axes[1] is None else BOXES[::-1]])
    arguments = (array[0] if axis is None else array for array, axis in zip((images, boxes), in_axes, strict=True))
    run = passes(implementation, 2).__wrapped__
    actual = quick_jit(jax.vmap(lambda *arrays: run(*arrays, COTANGENT), in_axes))(*arguments)
    each = [expected(*arrays, COTANGENT, 2) for arrays in zip(images, boxes, strict=True)]
    assert_close(actual, tuple(map(np.stack, zip(*each, strict=True))))


def test_forward_mode_and_second_derivatives_with_a_traced_scale(implementation):
    def loss(images, scale, boxes=BOXES):
        return (compat.roi_align(images, boxes, BINS, scale, 2, implementation=implementation) * COTANGENT).sum()

    @quick_jit
    def derivatives(scale):
        mixed = jax.jacfwd(jax.grad(loss), 1)(IMAGES, scale)
        return jax.jacfwd(loss, 1)(IMAGES, scale), mixed, jax.grad(loss, 2)(IMAGES, scale, BOXES)

    ahead, behind = (expected(IMAGES, BOXES, COTANGENT, 2, 0.77 + step) for step in (1e-6, -1e-6))
    slope, mixed = ((a - b) / 2e-6 for a, b in zip(ahead, behind, strict=True))
    assert_close(derivatives(0.77), ((slope * COTANGENT).sum(), mixed, np.zeros_like(BOXES)))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_a_box_reads_an_image_on_another_device(axis_type):
    mesh, images = two_devices().update(axis_types=(axis_type,)), normal(4, CHANNELS, 6, 7)
    with jax.set_mesh(mesh):
        sharded = jax.device_put((images, BOXES), NamedSharding(mesh, PartitionSpec("m")))
        assert_close(passes(None, 2)(*sharded, COTANGENT), expected(images, BOXES, COTANGENT, 2))


def test_in_shard_map_the_gradient_of_shared_images_is_summed(implementation):
    pool = functools.partial(compat.roi_align, output_size=BINS, sampling_ratio=2, implementation=implementation)
    split, mesh = PartitionSpec("m"), two_devices().update(axis_types=(jax.sharding.AxisType.Auto,))
    pool = jax.shard_map(pool, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)
    gradient = jax.jit(jax.grad(lambda images: (pool(images, BOXES) * COTANGENT).sum()))(IMAGES)
    assert_close(gradient, expected(IMAGES, BOXES, COTANGENT, 2)[1])


@both_samplings
def test_export_with_any_number_of_images_and_boxes(ratio):
    pool = jax.jit(lambda images, boxes: compat.roi_align(images, boxes, BINS, 1.0, ratio, implementation="xla"))
    types = jax.export.symbolic_args_specs((IMAGES, BOXES), ("n, _, h, w", "r, 5"))
    program = jax.export.export(pool)(*types)
    assert_close(program.call(IMAGES[:2], BOXES), expected(IMAGES[:2], BOXES, COTANGENT, ratio)[0])


@cpu_only("other back ends pool through `gather`, which has an error of its own")
@pytest.mark.parametrize("shapes", [("n, _, _, _", "_, _"), ("_, _, _, _", "r, _"), ("_, _, h, w", "_, _")], ids=str)
def test_the_native_kernels_refuse_a_symbolic_size_and_name_the_way_out(shapes):
    with pytest.raises(ValueError, match="pass implementation=None"):
        jax.export.export(jax.jit(lambda *arrays: compat.roi_align(*arrays, BINS, implementation="native")))(
            *jax.export.symbolic_args_specs((IMAGES, BOXES), shapes)
        )


@cpu_only("it reads the memory that XLA plans for the CPU")
def test_more_images_cost_at_most_their_copy_with_channels_last(implementation):
    def memory(count):
        types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((count, 16, 8, 8), (512, 5)))
        pool = jax.jit(lambda *arrays: compat.roi_align(*arrays, 7, 1.0, 2, implementation=implementation))
        return temporary_bytes(pool.lower(*types).compile())

    assert memory(64) <= memory(2) + 2 * 64 * 16 * 8 * 8 * 4


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": IMAGES[0]}, ValueError, r"input must have shape \(N, C, H, W\)"),
        ({"boxes": BOXES[:, 1:]}, ValueError, r"boxes must have shape \(R, 5\).* got \(4, 4\)"),
        ({"boxes": BOXES[None, :, 1:]}, ValueError, r"boxes must have shape \(R, 5\)"),
        ({"boxes": [BOXES[:, 1:], BOXES]}, ValueError, r"boxes\[1\] must have shape \(L, 4\)"),
        ({"boxes": None}, TypeError, "boxes must be an array"),
        ({"output_size": (2, 0)}, ValueError, "output_size must be at least 1"),
        ({"sampling_ratio": 1.5}, TypeError, "sampling_ratio must be a static integer"),
        ({"spatial_scale": np.inf}, ValueError, "spatial_scale must be finite"),
        ({"aligned": 1}, TypeError, "aligned must be True or False"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        compat.roi_align(**{"input": IMAGES, "boxes": BOXES, "output_size": BINS} | changes)


@pytest.mark.parametrize(("shape", "what"), [((2**24 + 1, 1, 1, 1), "images"), ((2**11, 1, 2**10, 2**10), "pixels")])
def test_too_large_an_input_is_refused_while_tracing(shape, what):
    with pytest.raises(ValueError, match=f"the number of {what} .* past the limit"):
        jax.eval_shape(lambda images: compat.roi_align(images, BOXES, 1), jax.ShapeDtypeStruct(shape, np.float32))
