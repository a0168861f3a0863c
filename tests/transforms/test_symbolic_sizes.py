"""One export serves images of any size, and any number of boxes or queries."""

import functools

import jax
import numpy as np
import pytest
from jax import export
from support import operators as op
from support.checks import assert_close, assert_equal, both_passes, expectation

import jax_deform
from jax_deform import compat

IMAGE, QUERIES = "b, h, w, ...", "b, q, ..."
HALVED = "b, -floordiv(-h, 2), w, ..."


def exported(function, arrays, shapes):
    types = export.symbolic_args_specs(arrays, {name: shapes.get(name, "...") for name in arrays})
    return export.deserialize(export.export(jax.jit(function))(types).serialize())


def on_pixels(*names):
    return dict.fromkeys(("x", *names), IMAGE)


BOXES = {"x": IMAGE, "boxes": QUERIES, "offset": QUERIES}
CALLS = {
    "conv": (op.conv, {"boundary": ("reflect", "wrap")}, on_pixels("offset", "mask")),
    "plain": (op.plain, {"strides": (2, 1)}, on_pixels()),
    "plain_with_boundaries": (op.plain, {"strides": (2, 1), "boundary": ("reflect", "wrap")}, on_pixels()),
    "plain_cropped": (op.plain, {"padding": ((-1, 4), (3, 0)), "boundary": ("zeros", "edge")}, on_pixels()),
    "aggregate": (op.aggregate, {"padding": 1}, on_pixels("offset", "weights")),
    "depth": (op.depth, {"gated": True}, on_pixels("offset", "mask", "depth", "depth_offset")),
    "sample": (op.sample, {}, {"x": IMAGE, "positions": QUERIES, "weights": QUERIES}),
    "cubic": (op.resample, {"method": "cubic"}, {"x": IMAGE, "positions": QUERIES}),
    "warp": (op.warp, {"method": "nearest", "boundary": "symmetric"}, on_pixels("flow")),
    "splat": (op.splat, {}, on_pixels("flow")),
    "correlate": (op.correlate, {}, {"x": IMAGE, "positions": QUERIES, "query": QUERIES}),
    "psroi_pool": (op.psroi_pool, {}, BOXES),
    "roi_align": (op.roi_align, {}, BOXES),
    "adaptive": (op.OPERATORS["adaptive"], {}, BOXES),
}


@pytest.mark.parametrize("name", CALLS)
def test_operators(name):
    build, options, shapes = CALLS[name]
    case = build(**options)
    other = build((3,), (7, 2), **options, **{"queries": 5} if QUERIES in shapes.values() else {})
    assert_close(exported(case.function(None), case.arrays, shapes).call(other.arrays), other.analytic()[0])


def test_both_passes_of_a_strided_convolution():
    """Its padding depends on whether the height is odd."""
    build = functools.partial(op.conv, strides=(2, 1))

    def passes(arrays):
        return both_passes(build().function("xla"), build().floats)(
            {k: arrays[k] for k in build().arrays}, arrays["dy"]
        )

    shapes = {"x": IMAGE} | dict.fromkeys(("offset", "mask", "dy"), HALVED)
    program = exported(passes, build().arrays | {"dy": expectation(build())[0]}, shapes)
    for size in ((7, 2), (6, 3)):
        cotangent, expected = expectation(build(size=size))
        assert_close(program.call(build(size=size).arrays | {"dy": cotangent}), expected)


def test_a_transposed_convolution_takes_a_symbolic_output_shape():
    def upsample(arrays):
        shape = tuple(2 * size for size in arrays["x"].shape[1:3])
        return op.transposed(strides=2).with_options(output_shape=shape).function("xla")(arrays)

    program = exported(upsample, op.transposed(size=(4, 6), strides=2).arrays, on_pixels("offset", "mask"))
    other = op.transposed(size=(10, 2), strides=2)
    assert_close(program.call(other.arrays), other.analytic()[0])


def test_any_number_of_channels_and_points_on_one_image_size():
    case = op.sample(groups=1)
    points = "_, _, _, p, ..."
    program = exported(case.function(None), case.arrays, {"x": "_, _, _, c", "positions": points, "weights": points})
    other = op.sample(groups=1, channels=3, points=5)
    assert_close(program.call(other.arrays), other.analytic()[0])


def test_attention_takes_any_number_of_queries():
    case, other = op.attention(), op.attention((3,), queries=2)
    program = exported(case.function("xla"), case.arrays, {"value": "b, ...", "locations": QUERIES, "weights": QUERIES})
    assert_close(program.call(other.arrays), other.analytic()[0])


@pytest.mark.parametrize("boundary", ["wrap", "reflect"])
def test_a_periodic_axis_longer_than_float32_can_count(boundary):
    size = 2**24 + 3
    period = size if boundary == "wrap" else 2 * size - 2
    x, positions = np.arange(size, dtype=np.float32) % 1021, np.float32([-1.25 * size, -3, 2**24, 7e9, -1e20, 3e38])
    phases = np.array([int(position) % period for position in positions])
    expected = x[np.where(phases < size, phases, period - phases), None]

    def read(arrays):
        return jax_deform.resample(arrays["x"], positions[:, None], boundary=boundary, implementation="xla")

    arrays = {"x": x[:, None]}
    assert_equal(read(arrays), expected)
    assert_equal(exported(read, arrays, {"x": "w, 1"}).call(arrays), expected)


def test_a_pixel_that_millions_of_queries_read_gets_its_whole_gradient():
    def gradient(arrays):
        return jax.grad(lambda x: 0.1 * jax_deform.resample(x, arrays["positions"], implementation="xla").sum())(
            arrays["x"]
        )

    arrays = {"x": np.ones((2, 1), np.float32), "positions": np.zeros((3 * 2**20, 1), np.float32)}
    found = exported(gradient, arrays, {"x": "w, 1", "positions": "q, 1"}).call(arrays)
    assert_close(found, np.array([[0.3 * 2**20], [0]]))


def test_a_size_past_the_limits_is_refused_when_the_program_gets_it():
    def read(arrays):
        return jax_deform.resample(arrays["x"], [[0.5]], implementation="xla")

    program = jax.jit(exported(read, {"x": np.ones((2, 1), np.float32)}, {"x": "w, 1"}).call)
    with pytest.raises(ValueError, match="refining shapes") as refusal:
        program.lower({"x": jax.ShapeDtypeStruct((2**29 + 1, 1), np.float32)}).compile()
    assert "longest spatial axis of the input is 536870913, past the limit" in str(refusal.value.__cause__)


def test_pytorchs_signatures():
    def function(arrays, implementation="xla"):
        x, flow = arrays["x"], arrays["flow"]
        y = compat.grid_sample(x, flow, padding_mode="reflection", implementation=implementation)
        return compat.deform_conv2d(y, flow.transpose(0, 3, 1, 2), np.ones((2, 2, 1, 1)), implementation=implementation)

    arrays = op.warp(channels=2).arrays
    arrays["x"] = arrays["x"].transpose(0, 3, 1, 2)
    assert_close(exported(function, arrays, {"x": "b, 2, h, w", "flow": IMAGE}).call(arrays), function(arrays, None))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (op.equi().function("xla"), "panorama's height and width must be static"),
        (
            lambda arrays: (
                op.attention()
                .with_options(spatial_shapes=[arrays["x"].shape[1:3]])
                .function("xla")(op.attention().arrays)
            ),
            "spatial_shapes must be a static",
        ),
        (
            lambda arrays: jax_deform.warp(arrays["x"], np.ones((1, 1, 1, 2)), implementation="native"),
            "pass implementation=None",
        ),
    ],
    ids=["panorama", "levels", "native"],
)
def test_what_must_be_static_says_so(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        exported(function, op.equi().arrays, {"x": IMAGE})
