"""A few real cases of `make gpu-check`: on the host twin, or on the GPU if there is one."""

import sys

import numpy as np
import pytest
from support.checks import on_cpu

from benchmarks.device_time import covered
from benchmarks.gpu_check import against_cpu, comparison, times
from benchmarks.gpu_check.settings import Settings
from jax_deform._backends import cuda

SETTINGS = Settings(rehearsal=on_cpu())


def test_a_fault_in_the_cuda_kernels_is_found_and_named(monkeypatch):
    def faulty_gradients(*arguments, sound=cuda.gather_gradients):
        gradients = sound(*arguments)
        return gradients._replace(mask=gradients.mask * 1.001)

    monkeypatch.setattr(cuda, "gather_gradients", faulty_gradients)
    with pytest.raises(AssertionError, match=r"by more than 1.0e-05: dmask by 1.0e-03$"):
        against_cpu.cases(SETTINGS)["aggregate 2-D float32 width-3"]({})


def test_a_nan_is_a_mismatch():
    with pytest.raises(AssertionError, match="y by nan"):
        comparison.compare([np.array([1, np.nan])], [np.ones(2)], 1.0, {})


def test_a_missing_peer_is_left_out_and_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "benchmarks.torch_peers", raising=False)
    monkeypatch.delattr("benchmarks.torch_peers", raising=False)
    details = {}
    times.cases(SETTINGS)["bfloat16 centernet"](details)
    assert list(details["times"]) == ["jax_deform", "lax.conv"]
    assert [note.split(":")[0] for note in details["notes"]] == ["torchvision is left out"]
    ours = details["times"]["jax_deform"]
    assert len(ours["both_kernels_us"]) > len(ours["forward_kernels_us"]) > 0
    assert list(details["errors"]) == ["y", "dx", "doffset", "dmask", "dkernel"]


def test_overlapping_work_counts_once():
    assert covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5
