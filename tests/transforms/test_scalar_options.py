"""A number that varies by call is an operand: it compiles nothing new, and no transfer guard stops it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import ndimage
from jax.sharding import NamedSharding, PartitionSpec
from support import operators as op
from support.checks import assert_close
from support.transforms import make_mesh, needs_four_devices

import jax_deform
from jax_deform import compat


def of_case(case, option):
    return lambda arrays, value: case.with_options(**{option: value}).function()(arrays), case.arrays


def ones(*shapes, dtype=np.float32):
    return [np.ones(shape, dtype) for shape in shapes]


# Each is a function of (arrays, the number), and its arrays.
CALLS = {
    "warp": of_case(op.warp(), "fill_value"),
    "resample": of_case(op.resample(), "fill_value"),
    "psroi_pool": of_case(op.psroi_pool(), "offset_scale"),
    "roi_align": of_case(op.roi_align(), "spatial_scale"),
    "depth": of_case(op.depth(), "alpha"),
    "labels": (
        lambda arrays, value: jax_deform.warp(*arrays, method="nearest", fill_value=value),
        ones((3, 1), (3, 1), dtype=np.uint8),
    ),
    "map_coordinates": (
        lambda arrays, value: compat.map_coordinates(*arrays, 1, cval=value),
        [np.ones((3, 3), np.float32), np.float32([[0.5, 2.5], [-0.25, 9]])],
    ),
    "compat_roi_align": (lambda arrays, value: compat.roi_align(*arrays, 1, value), ones((2, 1, 4, 4), (1, 5))),
    "dcnv4": (
        lambda arrays, value: compat.dcnv4(*arrays, 3, groups=1, offset_scale=value),
        ones((1, 3, 3, 1), (1, 1, 1, 27)),
    ),
}


@pytest.mark.parametrize(("call", "arrays"), CALLS.values(), ids=CALLS)
def test_another_value_needs_no_new_program_and_no_implicit_transfer(call, arrays, caplog):
    arrays, values = jax.device_put(arrays), [3.0, 4, np.float32(5), np.array(6.0), jnp.float32(7)]
    call(arrays, 2.0)
    with jax.log_compiles(), jax.transfer_guard("disallow"):
        results = [call(arrays, value) for value in values]
    assert not caplog.records
    traced = jax.jit(call)
    assert_close(results, [traced(arrays, float(value)) for value in values])


def test_a_mean_or_a_non_finite_fill_shares_that_program(caplog):
    x, flow = np.ones((1, 1), np.float32), np.ones((1, 1), np.float32)
    fills = [jnp.mean(x + 1), x.mean(), np.inf, float("nan"), np.float32("nan")]
    jax_deform.warp(x, flow, fill_value=-1)
    with jax.log_compiles():
        results = [jax_deform.warp(x, flow, fill_value=fill) for fill in fills]
    assert not caplog.records
    np.testing.assert_array_equal(np.ravel(results), [2, 1, np.inf, np.nan, np.nan])


@pytest.mark.parametrize("dtype", [np.float32, np.int32, jnp.bfloat16])
def test_map_coordinates_under_the_guard_is_the_function_of_jax(dtype):
    image, rows, columns = jax.device_put((np.ones((3, 3), dtype), np.float32([0.5, 9]), np.float32([1, 1])))
    with jax.transfer_guard("disallow"):
        ours, theirs = (
            f(image, [rows, columns], 1, cval=5.0) for f in (compat.map_coordinates, ndimage.map_coordinates)
        )
    assert ours.tolist() == theirs.tolist() == [1, 5]


@needs_four_devices
def test_the_guard_lets_a_fill_reach_every_device():
    sharding = NamedSharding(make_mesh(jax.sharding.AxisType.Auto, a=4), PartitionSpec("a"))
    x, flow = jax.device_put(ones((4, 1, 1), (4, 1, 1)), sharding)
    with jax.transfer_guard("disallow"):
        y = jax_deform.warp(x, flow, fill_value=3)
    assert y.tolist() == [[[3]]] * 4


def test_the_guard_still_reports_an_array_on_the_host():
    x, flow = jnp.ones((3, 1)), np.ones((3, 1), np.float32)
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed host-to-device transfer"):
        jax_deform.warp(x, flow, fill_value=3)
