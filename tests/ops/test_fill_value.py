"""`fill_value` is what a pixel outside the image holds, on the axes whose boundary is "zeros"."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import operators as op
from support.checks import assert_close, assert_equal, check, forward, run
from support.derivatives import TOLERANCE, second_order
from support.transforms import (
    assert_no_data_moves,
    batch_specs,
    check_sharded,
    compile_and_compare,
    each_axis_type,
    make_mesh,
    needs_four_devices,
)

import jax_deform


@op.cases(
    linear=op.resample(fill_value=3),
    cubic=op.resample(size=(5,), queries=20, method="cubic", fill_value=-2.5),
    nearest=op.warp(method="nearest", fill_value=3),
    mixed=op.warp(size=(3, 4, 2), boundary=("zeros", "wrap", "zeros"), fill_value=3),
    no_zeros=op.warp(size=(5,), boundary="edge", fill_value=3),
    shared=op.warp(fill_value=3).shared("flow", 0, 1),
    half=op.warp(fill_value=3).astype("bfloat16"),
    whole=op.warp(fill_value=3).replace(flow=np.round(op.warp().arrays["flow"])),
    far=op.warp(fill_value=3).replace(flow=np.resize(np.float32([0.5, 3e9, -1e30, 0.25, 0]), (2, 4, 5, 2))),
)
def test_results_and_gradients(case):
    check(case)


def test_in_xla():
    check(op.warp(size=(5,), fill_value=3), "xla")


@pytest.mark.parametrize("method", ["linear", "nearest", "cubic"])
def test_it_is_the_same_as_padding_the_image(method):
    case = op.resample((), method=method, queries=20)
    padded = np.pad(case.arrays["x"], [(6, 6), (6, 6), (0, 0)], constant_values=7)
    expected = case.replace(x=padded, positions=case.arrays["positions"].astype(float) + 6).by_loops()
    assert_close(forward(case.with_options(fill_value=7)), expected)


@pytest.mark.parametrize(
    ("method", "fill", "marked"),
    [
        ("linear", np.nan, [-1, -0.25, 4.25, 5]),
        ("linear", np.inf, [-1, -0.25, 4.25, 5]),
        ("nearest", -np.inf, [-1, 5]),
        ("cubic", np.nan, [-1, -0.25, 0.5, 3.5, 4.25, 5]),
    ],
)
def test_a_non_finite_fill_marks_just_the_samples_that_weigh_it_and_reaches_no_gradient(method, fill, marked):
    positions = np.float32([-1, -0.25, 0, 0.5, 1.5, 3, 3.5, 4, 4.25, 5])[:, None]
    case = op.resample((), (5,), method=method).replace(positions=positions)
    (y, gradients), (plain_y, plain_gradients) = run(case.with_options(fill_value=fill)), run(case)
    assert_equal(y, np.where(np.isin(positions, marked), fill, plain_y))
    assert_equal(gradients, plain_gradients)


def test_a_traced_fill_has_a_gradient_that_a_non_finite_position_does_not_spoil():
    def total(fill):
        return jnp.nansum(jax_deform.resample(np.ones((3, 2)), [[-0.25], [1], [9], [np.nan]], fill_value=fill))

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(total)))(np.float32([0, 4, np.nan]))
    assert_equal((values, gradients), (np.array([3.5, 13.5, 2]), np.array([2.5, 2.5, 0])))


def test_second_derivatives():
    case = op.warp((1,), (3, 3), 1, fill_value=3)
    compile_and_compare(*second_order(case, case.function()), TOLERANCE)


@needs_four_devices
@each_axis_type
def test_a_sharded_batch(axis_type):
    case = op.resample((4,), fill_value=3)
    assert_no_data_moves(check_sharded(case, case.function(), make_mesh(axis_type, a=4), batch_specs(case)).as_text())


def test_symbolic_sizes():
    case = op.warp(fill_value=3)
    sizes = jax.export.symbolic_shape("b, h, w")
    types = {name: jax.ShapeDtypeStruct((*sizes, a.shape[-1]), a.dtype) for name, a in case.arrays.items()}
    assert_close(jax.export.export(jax.jit(case.function("xla")))(types).call(case.arrays), case.analytic()[0])


@pytest.mark.parametrize(("dtype", "fill"), [(np.uint8, 255), (np.uint32, 2**32 - 1), (np.int32, -1.0), (bool, True)])
@pytest.mark.parametrize("boundary", ["zeros", "edge"])
def test_labels_read_it_exactly_outside_and_at_a_non_finite_position(dtype, fill, boundary):
    labels, positions = np.array([[0], [1]], dtype), [[0], [1], [-1], [np.nan], [np.inf]]
    y = jax_deform.resample(labels, positions, method="nearest", boundary=boundary, fill_value=fill)
    expected = np.array([0, 1, fill if boundary == "zeros" else 0, fill, fill], dtype)
    np.testing.assert_array_equal(np.asarray(y)[:, 0], expected, strict=True)


def test_labels_with_a_traced_fill():
    shifted = jax.jit(lambda fill: jax_deform.warp([[5], [6]], [[1]], method="nearest", fill_value=fill))
    assert shifted(2**24 + 1).tolist() == [[6], [2**24 + 1]]


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [(np.uint8, -1), (np.uint8, 256), (np.int32, 0.5), (np.int32, np.nan), (bool, 2), (np.float16, 1e9)],
)
def test_a_fill_that_the_dtype_cannot_hold_is_refused(dtype, fill):
    with pytest.raises(ValueError, match=f"fill_value is .*{np.dtype(dtype).name}, cannot hold"):
        jax_deform.warp(np.zeros((2, 1), dtype), [[0]], method="nearest", fill_value=fill)


@pytest.mark.parametrize("fill", [None, "0", 1j, [1, 2], np.zeros(1)], ids=repr)
def test_a_fill_must_be_a_real_scalar(fill):
    with pytest.raises(TypeError, match="fill_value must be a real scalar"):
        jax_deform.warp(np.zeros((2, 1)), [[0]], fill_value=fill)


@pytest.mark.parametrize("convert", [np.int64, np.array, jnp.array])
def test_a_concrete_array_is_checked_too_even_inside_jit(convert):
    fill = convert(256)
    with pytest.raises(ValueError, match=r"fill_value is 256, .*uint8, cannot hold"):
        jax.jit(lambda x: jax_deform.resample(x, [[0]], method="nearest", fill_value=fill))(np.zeros((2, 1), np.uint8))


def test_the_range_is_that_of_the_result_and_not_of_the_image():
    assert jax_deform.warp(np.zeros((1, 1), np.uint8), [[1]], fill_value=-0.5).item() == -0.5
    with pytest.raises(ValueError, match="int32, cannot hold"):
        jax_deform.warp(np.zeros((1, 1), np.int64), [[1]], method="nearest", fill_value=2**32)
    with jax.enable_x64():
        y = jax_deform.warp(np.zeros((1, 1), np.uint64), [[1]], method="nearest", fill_value=2**64 - 1)
        assert y.item() == 2**64 - 1
