"""With "nearest", `resample` and `warp` keep an integer or boolean image's dtype and exact values."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import operators as op
from support.transforms import assert_no_data_moves, each_axis_type, make_mesh, needs_four_devices

import jax_deform
from jax_deform import compat


def labels(shape, dtype=np.int32):
    """Random over the dtype's whole range, with both of its ends."""
    if dtype is np.bool_:
        return np.random.default_rng(0).random(shape) < 0.5
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x.flat[:2] = limits.min, limits.max
    return x


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def one_to_the_right(x, **options):
    return jax_deform.warp(x, np.full((1,) * x.ndim, 0.75), method="nearest", boundary="wrap", **options)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_every_dtype_is_exact(dtype, implementation):
    x = labels((2, 40, 3), dtype)
    with jax.enable_x64(x.itemsize == 8):
        assert_same(one_to_the_right(x, implementation=implementation), np.roll(x, -1, 1))


def test_a_list_of_labels():
    assert_same(
        one_to_the_right(np.int32([[997], [16777217], [500000003]]))[:, 0], np.int32([16777217, 500000003, 997])
    )
    assert_same(jax_deform.resample([[997], [16777217]], [[1]], method="nearest"), np.int32([[16777217]]))


@pytest.mark.parametrize("boundary", op.BOUNDARIES)
def test_every_boundary_reads_what_numpy_pads_with_and_a_non_finite_position_reads_zero(boundary, implementation):
    x = labels((3, 4, 2))
    expected = np.pad(x, [(7, 7), (9, 9), (0, 0)], "constant" if boundary == "zeros" else boundary)
    positions = np.moveaxis(np.indices(expected.shape[:2]), 0, -1) - [7.3, 8.6]
    positions[8, 9:12, 1], expected[8, 9:12] = (np.nan, np.inf, -np.inf), 0
    y = jax_deform.resample(x, positions, method="nearest", boundary=boundary, implementation=implementation)
    assert_same(y, expected)


def test_everything_else_converts_to_float():
    x = np.int32([[1], [2]])
    for method in ("linear", "cubic"):
        assert_same(jax_deform.warp(x, [[0]], method=method), np.float32(x))
    y = compat.grid_sample(x[None, None], np.ones((1, 1, 1, 2)), "nearest", align_corners=True)
    assert_same(y, np.float32([[[[2]]]]))


def test_under_vmap_scan_and_derivatives(implementation):
    x = labels((3, 5, 2))
    mapped = jax.vmap(lambda x: one_to_the_right(x, implementation=implementation), 2, 2)
    y, _ = jax.lax.scan(lambda x, _: (mapped(x), None), x, length=2)
    assert_same(y, np.roll(x, -2, 0))

    def loss(flow):
        y = jax_deform.warp(x, flow, method="nearest", implementation=implementation)
        return (flow * (y > 0)).sum(), y

    gradient, y = jax.jit(jax.grad(loss, has_aux=True))(np.full(x.shape, 0.25, np.float32))
    assert_same(y, x)
    assert_same(gradient, np.float32(x > 0))


@needs_four_devices
@each_axis_type
def test_a_sharded_batch(axis_type):
    x, mesh = labels((4, 5, 2)), make_mesh(axis_type, a=4)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("a")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(one_to_the_right).lower(sharded).compile()
        assert_same(compiled(sharded), np.roll(x, -1, 1))
    assert_no_data_moves(compiled.as_text())


def test_symbolic_sizes():
    x, image = labels((2, 5, 2)), jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, w, 2"), np.int32)
    program = jax.export.export(jax.jit(lambda x: one_to_the_right(x, implementation="xla")))(image)
    assert_same(program.call(x), np.roll(x, -1, 1))
