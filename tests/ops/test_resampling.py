"""What is particular to `resample`, `warp` and attention's variants."""

import numpy as np
import pytest
from support import operators as op
from support.case import Case
from support.checks import assert_close, assert_equal, forward

import jax_deform


@pytest.mark.parametrize(("boundary", "expected"), [("reflect", [20, 30]), ("symmetric", [10, 40])])
def test_mirrors(boundary, expected, implementation):
    y = jax_deform.resample([[10], [20], [40]], [[-1], [2.5]], boundary=boundary, implementation=implementation)
    assert_equal(y[:, 0], np.array(expected))


@pytest.mark.parametrize("boundary", op.BOUNDARIES)
@pytest.mark.parametrize("method", ["linear", "nearest", "cubic"])
def test_whole_positions_read_what_numpy_pads_with_and_nothing_beside_it(method, boundary):
    x = np.float32([[1, np.nan, 3, np.inf, 5]])[..., None]
    expected = np.pad(x, [(3, 3), (12, 12), (0, 0)], "constant" if boundary == "zeros" else boundary)
    positions = np.moveaxis(np.indices(expected.shape[:2]), 0, -1) - [3, 12]
    assert_equal(jax_deform.resample(x, positions, method=method, boundary=boundary), expected)


def test_cubic_at_whole_positions_ignores_its_neighbours_in_xla():
    x = np.float32([[1], [np.nan], [3], [np.inf], [5]])
    assert_equal(jax_deform.warp(x, [[0]], method="cubic", implementation="xla"), x)


def test_halves_go_to_the_even_pixel_before_the_boundary_applies():
    x = np.arange(1.0, 5)[:, None]
    positions = np.array([[-1.5], [-0.5], [0.5], [1.5], [2.5], [3.5], [4.5]])
    y = jax_deform.resample(x, positions, method="nearest", boundary="symmetric")
    assert_equal(y[:, 0], np.array([2, 1, 1, 3, 3, 4, 4]))


@pytest.mark.parametrize(
    ("flow", "pixels"),
    [(0.5, [0, 2, 2, 4]), (-1.5, [-2, 0, 0, 2]), (0.5 - 2**-25, [0, 1, 2, 3]), (0.5 + 2**-24, [1, 2, 3, 4])],
)
def test_nearest_warping_rounds_the_exact_sum(flow, pixels):
    x = np.arange(8.0)[:, None]
    assert_equal(jax_deform.warp(x, [[flow]], method="nearest", boundary="wrap")[:4], x[pixels])


@pytest.mark.parametrize(("method", "between"), [("linear", 0.25), ("cubic", 0.15625)])
def test_warping_loses_no_precision_to_the_pixel(method, between, implementation):
    x = np.resize(np.float32([0, 1]), (4100, 1))
    case = Case("warp", {"x": x, "flow": np.float32([[0.25]])}, {"method": method, "boundary": "wrap"}, 0)
    assert_equal(forward(case.astype("bfloat16"), implementation), np.resize([between, 1 - between], x.shape))


def test_attention_reads_the_centre_of_a_volume(implementation):
    y = jax_deform.multi_scale_deform_attention(
        np.arange(8).reshape(8, 1, 1),
        [(2, 2, 2)],
        np.full((1, 1, 1, 1, 3), 0.5),
        np.ones((1, 1, 1, 1)),
        implementation=implementation,
    )
    assert_equal(y, np.array([[3.5]]))


@pytest.mark.parametrize("size", [(4, 5), (3, 4, 2)], ids=str)
def test_the_error_for_a_list_of_points_names_the_function_that_takes_it(size):
    case = op.sample(size=size, groups=1, points=1).replace(weights=None)
    x, points = case.arrays["x"], case.arrays["positions"][:, :, 0, 0]
    with pytest.raises(ValueError, match=r"positions must have shape.*use sample_points"):
        jax_deform.resample(x, points)
    assert_close(jax_deform.sample_points(x, points), case.analytic()[0])
