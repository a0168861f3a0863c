"""What the operators accept, and how they refuse the rest: at trace time, naming the argument."""

import inspect
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_close

import jax_deform


def trace(case):
    """Nothing runs, so any array may be just a shape."""
    return jax.eval_shape(case.function(), case.arrays)


def shaped(case, **shapes):
    return case.replace(**{name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()})


def program(case, implementation="native"):
    return jax.jit(case.function(implementation)).lower(case.arrays).as_text()


@op.each("conv", "attention", "roi_align")
def test_arrays_may_be_nested_lists(build):
    case = build()
    y = case.function()({name: array.tolist() for name, array in case.arrays.items()})
    assert_close(y, case.analytic()[0])


@pytest.mark.parametrize(
    ("build", "usual", "other"),
    [
        (op.conv, {"strides": 2}, {"strides": [2, np.int64(2)]}),
        (op.conv, {"kernel_dilation": (1, 2)}, {"kernel_dilation": np.array([1, 2])}),
        (op.conv, {"padding": "SAME_LOWER", "window": 2}, {"padding": "Same_lower"}),
        (op.conv, {"padding": "VALID"}, {"padding": "valid"}),
        (op.conv, {"padding": "VALID"}, {"padding": np.int32(0)}),
        (op.conv, {"padding": ((1, 1), (0, 2))}, {"padding": [1, [0, 2]]}),
        (op.conv, {"padding": ((1, 1), (0, 2))}, {"padding": np.array([[1, 1], [0, 2]])}),
        (op.conv, {"boundary": "edge"}, {"boundary": ["EDGE", "Edge"]}),
        (op.conv, {"feature_group_count": 2}, {"feature_group_count": np.int64(2), "reproducible": np.False_}),
        (op.conv, {}, {"precision": "HIGHEST"}),
        (op.transposed, {}, {"output_shape": [4, 5]}),
        (op.transposed, {"size": (6,)}, {"output_shape": 6}),
        (op.aggregate, {}, {"kernel_size": [3, 3]}),
        (op.attention, {}, {"spatial_shapes": [[4, 5], [3, 2]]}),
        (op.attention, {}, {"spatial_shapes": np.array([[4, 5], [3, 2]])}),
        (op.roi_align, {"output_size": 2, "spatial_scale": 1.0}, {"output_size": [2, 2], "spatial_scale": 1}),
        (op.roi_align, {"sampling_ratio": 0}, {"sampling_ratio": -1}),
        (op.resample, {"method": "cubic"}, {"method": "Bicubic"}),
        (op.warp, {}, {"method": "bilinear"}),
        (op.warp, {"size": (2, 3, 2)}, {"method": "trilinear"}),
        (op.attention, {"points_per_level": (2, 2)}, {"points_per_level": 2}),
        (op.attention, {"points_per_level": (1, 2)}, {"points_per_level": np.array([1, 2])}),
        (op.psroi_pool, {}, {"offset_scale": np.float64(0.125), "group_size": np.int8(2)}),
        (op.depth, {"alpha": 2.0}, {"alpha": np.array(2)}),
    ],
)
def test_other_spellings_give_the_same_program(build, usual, other):
    case = build(**usual)
    assert program(case.with_options(**other)) == program(case)


def test_spatial_shapes_may_be_a_concrete_jax_array():
    case = op.attention()
    assert program(case.with_options(spatial_shapes=jnp.array([[4, 5], [3, 2]]))) == program(case)


@op.each()
def test_implementation_chooses_between_kernels_and_plain_jax(build):
    case = build()
    assert "custom_call @jax_deform" in program(case, "native")
    assert program(case, None) == program(case, "Native") == program(case, "native")
    assert "custom_call" not in program(case, "xla")
    with pytest.raises(ValueError, match=r"implementation must be one of .*'cuda'"):
        program(case, "cuda")
    with pytest.raises(TypeError, match="reproducible"):
        program(case.with_options(reproducible="yes"))


@op.each()
def test_a_forgotten_or_extra_axis_is_an_error(build):
    """With one image and one group, so that the remaining sizes would still broadcast."""
    case = build((1,), **({"groups": 1} if build in map(op.OPERATORS.get, op.WITH_GROUPS) else {}))
    gives_the_rank = "kernel" if build is op.plain else None
    for name in set(case.arrays) - {case.image, gives_the_rank}:
        shape = case.arrays[name].shape
        for wrong in [(1, *shape), *(shape[:axis] + shape[axis + 1 :] for axis in range(len(shape)))]:
            with pytest.raises(ValueError, match="must"):
                trace(shaped(case, **{name: wrong}))


@pytest.mark.parametrize("name", ["offset", "mask"])
@pytest.mark.parametrize("forgotten", [0, 3], ids=["batch", "G"])
def test_a_forgotten_axis_is_an_error_where_the_sizes_would_fit_another_meaning(name, forgotten):
    case = op.conv((1,), (32, 32), 64, groups=1)
    with pytest.raises(ValueError, match=rf"^{name} must have shape .*\(1, 32, 32, (G|1), 9"):
        trace(case.replace(**{name: case.arrays[name].squeeze(forgotten)}))


@op.each(*op.WITH_COORDINATES)
def test_batches_must_match(build):
    case = build((3,))
    for name in case.batched:
        with pytest.raises(ValueError, match=r"must have shape \(\*batch"):
            trace(shaped(case, **{name: (2, *case.arrays[name].shape[1:])}))


@op.each()
def test_an_image_must_have_pixels_and_channels(build):
    case = build()
    shape = case.arrays[case.image].shape
    for wrong in [shape[-2:], (2, 0, *shape[2:]), (*shape[:-1], 0)]:
        with pytest.raises(ValueError, match=f"^{case.image} must have shape"):
            trace(shaped(case, **{case.image: wrong}))


BAD_SHAPES = [
    (op.conv, {"x": (2, 4, 4, 5)}, r"x must .*channels last.*C = 4.*got \(2, 4, 4, 5\)"),
    (op.conv, {"offset": (2, 36, 4, 5)}, r"offset must .*\(2, 4, 5, G, 9, 2\), got \(2, 36, 4, 5\)"),
    (op.conv, {"offset": (2, 4, 5, 36)}, r"offset must .*\(2, 4, 5, G, 9, 2\)"),
    (op.conv, {"offset": (2, 4, 5, 2, 8, 2)}, r"offset must .*\(2, 4, 5, G, 9, 2\)"),
    (op.conv, {"offset": (2, 4, 5, 2, 1, 2)}, "offset must"),
    (op.conv, {"offset": (2, 4, 5, 2, 9, 1)}, "offset must"),
    (op.conv, {"offset": (2, 5, 4, 2, 9, 2)}, "offset must"),
    (op.conv, {"offset": (2, 4, 5, 3, 9, 2)}, "G, .* is 3, .*divisor of the channels, 4"),
    (op.conv, {"offset": (2, 4, 5, 0, 9, 2)}, "G, .* is 0"),
    (op.conv, {"mask": (2, 4, 5, 1, 9)}, r"mask must .*\(2, 4, 5, 2, 9\)"),
    (op.conv, {"kernel": (6, 4, 3, 3)}, "x must .*kernel of shape"),
    (op.conv, {"kernel": (4, 6)}, "kernel must"),
    (op.conv, {"kernel": (3, 3, 3, 3, 4, 6)}, "kernel must"),
    (op.conv, {"kernel": (3, 0, 4, 6)}, "kernel must"),
    (op.conv, {"bias": (1,)}, r"bias must have shape \(6,\).*got \(1,\)"),
    (op.transposed, {"bias": (6,)}, r"bias must have shape \(4,\)"),
    (op.transposed, {"x": (2, 4, 5, 4)}, "x must .*C = 6"),
    (op.transposed, {"x": (2, 5, 5, 6)}, r"output_shape \(4, 5\) does not fit"),
    (op.sample, {"positions": (2, 7, 2, 3, 4)}, "positions must end in"),
    (op.sample, {"positions": (2, 7, 3, 3, 2)}, "G, .* is 3"),
    (op.sample, {"positions": (2, 7, 2, 0, 2)}, "positions must hold at least one point"),
    (op.sample, {"weights": (2, 7, 2, 1)}, "weights must"),
    (op.aggregate, {"weights": (2, 4, 5, 2, 4)}, r"weights must .*\(2, 4, 5, 2, 9\)"),
    (op.resample, {"positions": (2, 6, 2)}, r"positions must .*\(2, Ho, Wo, 2\)"),
    (op.warp, {"flow": (2, 2, 4, 5)}, "flow must end in"),
    (op.warp, {"flow": (2, 5, 4, 2)}, r"flow must .*\(2, 4, 5, 2\)"),
    (op.attention, {"value": (2, 25, 2, 2)}, r"value must have shape \(\*batch, 26, M, D\)"),
    (op.attention, {"locations": (2, 7, 2, 3, 3, 2)}, "locations must"),
    (op.attention, {"locations": (2, 7, 2, 2, 3, 4)}, "locations must"),
    (op.attention, {"weights": (2, 7, 2, 6)}, "weights must"),
    (op.psroi_pool, {"x": (2, 4, 5, 6)}, "group_size is 4"),
    (op.psroi_pool, {"offset": (2, 3, 2, 2, 3, 2)}, "classes .* is 3"),
    (op.psroi_pool, {"offset": (2, 3, 0, 2, 2, 2)}, "offset must"),
    (op.psroi_pool, {"offset": (2, 4, 2, 2, 2, 2)}, "offset must"),
    (op.roi_align, {"boxes": (2, 3, 5)}, "boxes must"),
    (op.roi_align, {"offset": (2, 3, 4, 2, 2)}, "offset must"),
    (op.equi, {"x": (2, 4, 6, 4)}, "less than half the panorama's width"),
    (op.equi, {"kernel": (3, 4, 6)}, "kernel must have 2 spatial axes"),
    (op.depth, {"depth": (2, 4, 5, 3)}, "depth must"),
    (op.depth, {"depth": (2, 1, 5, 1)}, "depth must"),
    (op.depth, {"depth_offset": (2, 4, 5, 2, 9, 2)}, "depth_offset must"),
]


@pytest.mark.parametrize(("build", "shapes", "message"), BAD_SHAPES)
def test_bad_shapes(build, shapes, message):
    with pytest.raises(ValueError, match=message):
        trace(shaped(build(), **shapes))


BAD_OPTIONS = {
    "strides": [0, -1, 1.0, True, (1, 1, 1), (1,), None, "1"],
    "kernel_dilation": [0, (1, 0), 1.5],
    "padding": ["REFLECT", "CIRCULAR", 0.5, (1, 1, 1), ((1, 1, 1), 1), -3, None, ("SAME", "SAME")],
    "boundary": ["mirror", ("edge",), 0, None, ("edge", None)],
    "feature_group_count": [0, 4, 2.0],
    "precision": ["best", 3.5],
    "kernel_size": [0, (3, 3, 3), 3.0],
    "output_shape": [4, (2, 4, 5, 4), (4, 0), (8, 10), None],
    "spatial_shapes": [(), (4, 5), ((4, 5, 1), (3, 2)), ((4, 5), (0, 2)), ((4.0, 5), (3, 2)), None],
    "output_size": [0, (2, 2, 2), 2.5],
    "group_size": [0, 3, (2, 2)],
    "samples_per_bin": [0, 1.5],
    "sampling_ratio": [-2, 1.5],
    "aligned": [1, None],
    "method": ["lanczos", None],
    "points_per_level": [0, (3,), (3, 0), 1.5, (3, 4)],
    "spatial_scale": [np.nan, "1", (1, 1), None, 1j],
    "offset_scale": [np.inf, None],
    "alpha": [np.nan, "1", np.ones(2)],
    "gated": [1, None],
}


@op.each()
def test_bad_options(build):
    case = build()
    accepted = inspect.signature(getattr(jax_deform, case.operator)).parameters
    for name in BAD_OPTIONS.keys() & accepted:
        for value in BAD_OPTIONS[name]:
            with pytest.raises((ValueError, TypeError), match=name):
                trace(case.with_options(**{name: value}))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("border", "edge"),
        ("Replicate", "edge"),
        ("circular", "wrap"),
        ("mirror", "reflect"),
        ("reflection", "symmetric"),
    ],
)
def test_another_librarys_boundary_is_translated(theirs, ours):
    with pytest.raises(ValueError, match=f"got '{theirs}'.*'{ours}'"):
        trace(op.warp(boundary=theirs))


@pytest.mark.parametrize(
    ("build", "name"), [(op.aggregate, "kernel_size"), (op.attention, "spatial_shapes"), (op.roi_align, "output_size")]
)
def test_traced_sizes_are_refused(build, name):
    case = build()
    with pytest.raises(TypeError, match=f"{name} must be .*static"):
        jax.eval_shape(lambda value: trace(case.with_options(**{name: value})), case.options[name])


@op.each()
def test_required_arrays_must_be_arrays(build):
    case = build()
    for name in set(case.arrays) - {"mask", "bias", "depth_offset"}:
        with pytest.raises(TypeError, match=f"^{name} must be an array"):
            jax.eval_shape(lambda arrays, name=name: case.function()(arrays | {name: "text"}), case.arrays)


@pytest.mark.parametrize("name", ["x", "boxes"])
def test_a_list_of_arrays_of_different_shapes(name):
    case = op.roi_align()
    first, second = case.arrays[name]
    with pytest.raises(TypeError, match=rf"^{name} must be one array, got a list of arrays of different shapes, \[\("):
        case.function()(case.arrays | {name: [first, second[1:]]})


def test_a_call_that_does_not_fit_the_signature_names_the_operator():
    with pytest.raises(TypeError, match=r"^resample\(\).* positional"):
        jax_deform.resample([[1]], [[0]], "cubic")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((4, 5, 1, 8, 2)), 3, (4, 5)), "offset must have shape"),
        ((np.zeros((4, 5, 18)), 3, (4, 5)), "offset must end in"),
        ((np.zeros((4, 5, 1, 9, 2)), 3, (1, 4, 5, 3)), "input_shape must hold 2"),
    ],
)
def test_sampling_positions_checks_its_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        jax_deform.sampling_positions(*arguments)


SHARED_WINDOW = {"offset": (1, 1, 1, 1, 9, 2), "mask": (1, 1, 1, 1, 9)}


@op.cases(
    long_axis=shaped(op.conv(), x=(1, 1, 2**29 + 1, 4), **SHARED_WINDOW),
    many_pixels=shaped(op.conv(), x=(1, 2**16, 2**15, 4), **SHARED_WINDOW),
    many_outputs=shaped(op.conv(), **SHARED_WINDOW).with_options(padding=2**15),
    stride=op.conv().with_options(strides=2**31),
    dilation=op.conv().with_options(kernel_dilation=2**29),
    padding=op.conv().with_options(padding=((2**40, -(2**40)), 1)),
    column=shaped(op.conv(), x=(1, 4, 5, 2**24), kernel=(3, 3, 2**24, 6)),
    transposed=op.transposed().with_options(output_shape=(2**16, 2**16), strides=2**14),
    aggregate=shaped(op.aggregate(), x=(2, 4, 5, 2**24)),
    queries=shaped(op.sample(), positions=(2, 2**31, 2, 3, 2)).replace(weights=None),
    points=shaped(op.sample(), positions=(2, 7, 2, 2**26, 2)).replace(weights=None),
    levels=op.attention(smaller=((1, 1),) * 64),
    images=shaped(op.conv(), x=(2**31 + 1, 4, 5, 4), **SHARED_WINDOW),
    runs=shaped(op.sample(), x=(2, 1) * 9 + (4, 5, 4), positions=(2,) * 18 + (1, 1, 1, 2)).replace(weights=None),
    roi_align=shaped(op.roi_align(), x=(2, 2**16, 2**15, 1)),
    psroi_pool=shaped(op.psroi_pool(), x=(2, 2**16, 2**15, 16)),
    panorama=shaped(op.equi(), x=(1, 4, 2**29 + 1, 4)),
    depth=shaped(op.depth(), x=(2, 2**16, 2**15, 4)),
    warp=shaped(op.warp(), x=(2, 2**16, 2**15, 4), flow=(2, 1, 1, 2)),
    resample=shaped(op.resample(), positions=(2, 2**16, 2**15, 2)),
    roi_align_bins=op.roi_align().replace(offset=None).with_options(output_size=50000),
    roi_align_samples=op.roi_align(sampling_ratio=2**20),
    psroi_pool_bins=op.psroi_pool(output_size=50000),
    psroi_pool_boxes=shaped(op.psroi_pool(output_size=7), boxes=(2, 2**26, 4)).replace(offset=None),
    transposed_taps=shaped(op.transposed(size=(5,)), kernel=(2**28, 4, 6), offset=(1, 1, 1, 2**28, 1)).replace(
        mask=None
    ),
)
def test_sizes_past_the_limits_are_refused(case):
    """Before any table of that size is made."""
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="past the limit of"):
            trace(case)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@op.each("psroi_pool", "roi_align")
def test_an_eager_call_is_refused_before_it_runs(build):
    case = build().replace(offset=None).with_options(output_size=50000)
    with pytest.raises(ValueError, match="past the limit of"):
        case.function()(case.arrays)


def test_sizes_at_the_limits_are_accepted():
    assert trace(shaped(op.conv(), x=(3, 3, 2**29 - 2, 4), **SHARED_WINDOW)).shape == (3, 3, 2**29 - 2, 6)
    assert trace(op.attention(smaller=((1, 1),) * 63)).shape == (2, 7, 4)
