"""Each patch of jax2onnx works, and is still needed. When jax2onnx gets a case right, take that case's patch out."""

import pytest
from support.jax2onnx_faults import CASES, check

from jax_deform.onnx._patches.registry import PATCHES

pytestmark = pytest.mark.oracle


def patch_of(case):
    return case.split("/")[0]


def test_every_patch_has_a_case():
    assert set(map(patch_of, CASES)) == set(PATCHES)


@pytest.mark.parametrize("case", CASES)
def test_a_case_is_right_with_its_patch(case):
    check(case)


@pytest.mark.parametrize("case", CASES)
def test_a_case_fails_without_its_patch(case, monkeypatch):
    """Every other patch stays in place."""
    monkeypatch.setitem(PATCHES, patch_of(case), lambda theirs, *args, **keywords: theirs(*args, **keywords))
    with pytest.raises(Exception):  # noqa: B017 (the converter, the checker, the runtime or the comparison may fail)
        check(case)
