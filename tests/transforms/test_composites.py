"""Splines, lists of points, pyramids and affine grids under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.checks import assert_close, quick_jit
from support.composites import BOXES, IMAGES, POINTS, each_composite
from support.transforms import assert_no_data_moves, each_axis_type, make_mesh, needs_four_devices

import jax_deform


def passes(function):
    return jax.value_and_grad(lambda x, points: (function(x, points) ** 2).sum(), (0, 1))


@each_composite()
def test_second_derivatives_match_finite_differences(function, x, implementation):
    gradient = passes(functools.partial(function, implementation=implementation))
    with jax.enable_x64():
        at, along = (np.float64(x[:1]), np.float64(POINTS[:1])), (np.float64(x[1:2]), np.float64(POINTS[1:2]))
        with_tangent = quick_jit(lambda at: jax.jvp(gradient, at, along))
        after, before = (with_tangent(jax.tree.map(lambda a, d, s=s: a + s * d, at, along))[0] for s in (1e-7, -1e-7))
        assert_close(with_tangent(at)[1], jax.tree.map(lambda a, b: (a - b) / 2e-7, after, before), 1e-5)


@pytest.mark.subset
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (-1, 0)], ids=str)
@each_composite("spline", "splat_points", "pyramid")
def test_vmap_with_strict_promotion(function, x, axes):
    pairs = [(x, x[::-1]), (POINTS, POINTS[::-1])]
    mapped = [pair[0] if axis is None else np.stack(pair, axis) for pair, axis in zip(pairs, axes, strict=True)]
    second = [pair[axis is not None] for pair, axis in zip(pairs, axes, strict=True)]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = quick_jit(jax.vmap(passes(function), axes))(*mapped)
    assert_close(jax.tree.map(lambda array: array[1], found), quick_jit(passes(function))(*second))


@needs_four_devices
@each_axis_type
@each_composite()
def test_a_sharded_batch_stays_sharded(function, x, axis_type):
    mesh = make_mesh(axis_type, a=4)
    arrays = jax.device_put((x, POINTS), NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        compiled = quick_jit(passes(function)).lower(*arrays).compile()
    assert_close(compiled(*arrays), quick_jit(passes(function))(x, POINTS))
    assert_no_data_moves(compiled.as_text())


@needs_four_devices
@pytest.mark.parametrize("sharded", ["boxes", "level"])
def test_a_pyramid_on_an_explicit_mesh_with_one_sharded_argument(sharded):
    def pool(arrays):
        return jax_deform.deform_roi_align([IMAGES, -IMAGES], **arrays, output_size=1, spatial_scale=(0.1, 0.2))

    arrays = {"boxes": BOXES, "offset": POINTS[:, :, None, None], "level": np.eye(4, 3, dtype=int)}
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, a=4)):
        y = quick_jit(pool)(arrays | {sharded: jax.device_put(arrays[sharded], P("a"))})
    assert_close(y, pool(arrays))


@needs_four_devices
@each_composite("spline", "splat_points", "pyramid")
def test_shard_map(function, x):
    manual = jax.shard_map(function, mesh=make_mesh(a=4), in_specs=P("a"), out_specs=P("a"))
    assert_close(quick_jit(passes(manual))(x, POINTS), quick_jit(passes(function))(x, POINTS))


@each_composite()
def test_export_with_symbolic_sizes(function, x):
    shapes = export.symbolic_args_specs((x, POINTS), ("b, 2 + h, 2 + w, _" if x.ndim == 4 else "b, _, _", "b, _, _"))
    assert_close(export.export(jax.jit(function))(*shapes).call(x, POINTS), function(x, POINTS))


@each_composite("spline", "splat_points", "pyramid")
def test_finite_arguments_make_no_nan_without_jit(function, x):
    with jax.debug_nans(), jax.disable_jit():
        assert jnp.isfinite(function(x[:1], POINTS[:1])).all()
