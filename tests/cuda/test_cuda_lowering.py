"""The programs that the CUDA lowering writes. Nothing here runs them."""

import re

import jax
import numpy as np
import pytest
from support import operators as op
from support.checks import both_passes, result_type
from twin import library

from jax_deform._backends.cuda import handlers

TARGETS = (handlers.FORWARD, handlers.BACKWARD)


def exported(case, wanted=None):
    """The text of both passes, for the platform "cuda"."""
    passes = jax.jit(both_passes(case.function(), wanted or case.floats))
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
    with library.cuda_lowering("cuda"):
        export = jax.export.export(passes, platforms=["cuda"], disabled_checks=unchecked)
        return export(case.arrays, result_type(case)).mlir_module()


def calls(text):
    """How many go to the forward handler, and how many to the backward one."""
    return tuple(len(re.findall(f'(custom_call @|custom_call_target="){target}', text)) for target in TARGETS)


@pytest.mark.parametrize(
    ("case", "wanted", "expected"),
    [
        (op.conv(), None, (1, 1)),
        (op.conv(), ("x", "kernel"), (1, 1)),
        (op.conv(), ("offset",), (1, 1)),
        (op.conv(), ("kernel",), (2, 0)),
        (op.conv(), ("bias",), (1, 0)),
        (op.attention(), None, (1, 1)),
    ],
    ids=["conv", "x_and_kernel", "offset", "kernel", "bias", "attention"],
)
def test_only_the_calls_that_are_needed(case, wanted, expected):
    assert calls(exported(case, wanted)) == expected


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_all_three_products_have_the_precision(precision):
    products = re.findall(r"stablehlo.dot_general.*", exported(op.conv(precision=precision)))
    assert ["HIGHEST" in product for product in products] == [precision == "highest"] * 3


def test_the_module_lists_the_targets():
    module = pytest.importorskip("jax_deform._cuda", reason="this build has no CUDA kernels")
    assert set(module.handlers()) == set(TARGETS)


def compiled(case, wanted=None):
    """Of a case whose arrays may be too large to exist."""
    types = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in case.arrays.items()}
    passes = jax.jit(both_passes(case.function(), wanted or case.floats))
    return passes.lower(types, result_type(case.replace(**types))).compile()


def enlarged(case, batch, size):
    return case.replace(
        **{k: np.broadcast_to(case.arrays[k], batch + size + case.arrays[k].shape[3:]) for k in case.batched}
    )


def test_columns_are_not_kept_between_the_passes(cuda_kernels):
    assert calls(compiled(op.conv(), ("kernel",)).as_text()) == (2, 0)


def test_the_rounds_of_adaptive_pooling_are_not_rounded():
    """These groups are wide enough for the sorted pass, which can write a gradient of x in half precision."""
    text = exported(op.roi_align(channels=64, sampling_ratio=0).astype("bfloat16"), ("x",))
    assert re.findall(f"@{handlers.BACKWARD}.*-> \\(tensor<\\w+x(\\w+)>", text) == ["f32"]


def test_too_many_cells_to_sort_are_refused_before_running(cuda_kernels):
    case = op.aggregate((1,), (1, 1), channels=4, groups=4, window=1, reproducible=True)
    with pytest.raises(ValueError, match="reproducible=True, the offset groups times the cells"):
        compiled(enlarged(case, (1,), (2**15, 2**15)))
