"""Launches, copies and memory, as XLA's GPU compiler lays them out for layers of real sizes."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct

import jax_deform
from benchmarks.cases import LAYERS, Conv
from benchmarks.compiled import DTYPES, figures, main, temporary_bytes, training_step
from benchmarks.deviceless import compile_for_gpu, mesh, steps
from benchmarks.large import LARGE

pytestmark = pytest.mark.gpu_compiler

BY_NAME = {case.name: case for case in LAYERS}
LAUNCHES = {"atomic": 11, "sorted": 20}
GIGABYTE = 10**9


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", LAYERS, ids=BY_NAME)
def test_a_published_layer_runs_whole_and_is_hardly_copied(case, dtype):
    step = figures(training_step(case, case.gpu_batch, dtype))
    assert step.calls == 2
    assert step.launches <= LAUNCHES[step.path]
    assert step.bytes_copied <= 0.1 * step.bytes_moved
    assert step.temporary_bytes <= GIGABYTE


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_training_step_holds_its_columns_once(gpus):
    """On two GPUs the columns are gathered again, since XLA's partitioner would not let them overwrite anything."""
    case, devices = BY_NAME["resnet-c3"], mesh(gpus)
    divided, whole = (jax.NamedSharding(devices, spec) for spec in (jax.P("gpu"), jax.P()))
    inputs = [
        ShapeDtypeStruct((len(a) or 4 * gpus, *a.shape[1:]), a.dtype, sharding=whole if len(a) else divided)
        for a in case.inputs(0)
    ]
    gradients = jax.grad(lambda inputs: (case(*inputs, implementation="native") ** 2).sum())
    columns = 4 * 100 * 168 * 9 * 128 * 4
    assert columns <= temporary_bytes(compile_for_gpu(gradients, inputs)) <= 1.3 * columns


def test_the_largest_layer_runs_whole_when_reproducible():
    step = figures(training_step(BY_NAME["resnet-c3"], 8, "float32", reproducible=True))
    assert step.path == "sorted"
    assert step.launches <= LAUNCHES["sorted"]
    assert step.temporary_bytes <= GIGABYTE


@pytest.mark.parametrize(
    ("name", "batch", "dtype", "reproducible"),
    [
        ("resnet-c3", 9, "float32", False),  # Whole, with pixels that XLA would pad to split a product.
        ("resnext-c4", 9, "float32", False),
        ("resnet-c5", 77, "bfloat16", False),  # A slab and a remainder.
        ("centernet", 1000, "float16", False),
        ("edvr", 320, "float32", True),
    ],
)
def test_memory_is_bounded_at_any_batch(name, batch, dtype, reproducible):
    assert temporary_bytes(training_step(BY_NAME[name], batch, dtype, reproducible)) <= GIGABYTE


@pytest.mark.parametrize(("batch", "reproducible"), [(1, False), (8, False), (8, True)])
def test_images_that_are_cut_into_rows_hold_one_gradient_in_float32(batch, reproducible):
    """That of one has 531 MB."""
    case = Conv("", 0, 0, (1080, 1920), 64, 64)
    assert temporary_bytes(training_step(case, batch, "bfloat16", reproducible)) <= GIGABYTE


def test_adaptive_pooling_does_not_hold_a_second_gradient_of_the_batch():
    """That would have 2.2 GB."""
    x, boxes = ShapeDtypeStruct((32, 200, 336, 256), jnp.float32), ShapeDtypeStruct((32, 16, 4), jnp.float32)
    gradient = jax.grad(lambda x, boxes: jax_deform.deform_roi_align(x, boxes, output_size=7, sampling_ratio=0).sum())
    assert temporary_bytes(compile_for_gpu(gradient, x, boxes)) <= GIGABYTE


@pytest.mark.parametrize("case", LARGE, ids=lambda case: case.name)
def test_the_xla_path_does_not_hold_the_samples_of_a_large_image(case):
    plan = case.plan(compile_for_gpu)
    assert plan.temporary_bytes <= 256e6 + 3 * plan.own_bytes


def test_a_program_in_slabs_is_not_counted_as_whole():
    with pytest.raises(ValueError, match="cut into slabs"):
        figures(training_step(BY_NAME["edvr"], 320, "bfloat16"))


def test_steps_are_read_with_their_bytes():
    a, b = ShapeDtypeStruct((1000, 3), jnp.bfloat16), ShapeDtypeStruct((1000, 3), jnp.int32)
    program = steps(compile_for_gpu(lambda a, b: (a.astype(jnp.float32) + b.astype(jnp.float32)).ravel(), a, b))
    assert [step.bytes for step in program] == [3000 * (2 + 4 + 4)]


def test_the_command_prints_a_row_for_each_case(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["compiled", "--cases", "Aggregation", "--dtypes", "float32"])
    main()
    name, batch, path, launches, moved, *_ = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    # For each pixel, x, offset and weights are read twice and their gradients written; y and its cotangent move once.
    numbers = 64 * 56 * 56 * (3 * (128 + 72 + 36) + 2 * 128)
    assert (name, batch, path, launches, moved) == ("aggregation", "64", "atomic", "6", f"{4 * numbers / 1e6:,.0f}")
