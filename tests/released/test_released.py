"""The checkpoints of every release still load, and give the results that they gave then."""

import dataclasses
import functools
import re
from pathlib import Path

import jax
import pytest
from flax import traverse_util
from layers.harness import assert_close
from released import record
from released.cases import CASES

import jax_deform.linen
import jax_deform.nnx
from jax_deform._layers import options

_RELEASES = re.findall(r"^## (\d[\w.]*)", (Path(__file__).parents[2] / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
_ALL_CASES = [case for cases in CASES.values() for case in cases.values()]


@functools.cache
def _checkpoints(version):
    return record.read(record.FOLDER / f"{version}.npz")


def _layout(tree):
    return {path: (leaf.shape, leaf.dtype) for path, leaf in traverse_util.flatten_dict(tree).items()}


@pytest.mark.parametrize(
    ("version", "name"),
    [
        pytest.param(version, name, marks=[pytest.mark.subset] * (name in ("2d", "v3")))
        for version in _RELEASES
        for name in CASES[version]
    ],
)
def test_a_checkpoint_loads_whole_and_gives_the_same_results(version, name):
    case, stored = CASES[version][name], _checkpoints(version)[name]
    for framework, (init, _) in case.models().items():
        assert _layout(jax.eval_shape(init, stored["inputs"])) == _layout(stored[framework]), framework
    assert all(result.std() > 0.02 for result in stored["results"].values())
    with jax.default_matmul_precision("highest"):
        jax.tree.map(assert_close, record.results(case, stored), stored["results"])


def test_each_release_in_the_changelog_has_a_file_with_just_its_cases():
    assert {path.stem for path in record.FOLDER.iterdir()} == set(_RELEASES) == CASES.keys() - {"unreleased"}
    for version in _RELEASES:
        assert _checkpoints(version).keys() == CASES[version].keys(), version


@pytest.mark.parametrize("name", jax_deform.linen.__all__)
def test_every_layer_and_option_has_a_case(name):
    """Layers that inherit an option from the same class share its maths, so one case serves them all."""
    assert name in {case.layer for case in _ALL_CASES}
    for declaring in getattr(jax_deform.nnx, name).__mro__:
        if declaring.__module__ == options.__name__ and declaring is not options.CommonOptions:
            declared = {field.name for field in dataclasses.fields(declaring)} & declaring.__annotations__.keys()
            cases = [case for case in _ALL_CASES if issubclass(getattr(jax_deform.nnx, case.layer), declaring)]
            assert declared <= {option for case in cases for option in case.options}


def test_the_recorder_refuses_to_rewrite_a_file(tmp_path):
    path = tmp_path / "0.1.0.npz"
    path.write_bytes(b"stored")
    with pytest.raises(FileExistsError, match="never rewritten"):
        record.write(path, CASES["0.1.0"])
    assert path.read_bytes() == b"stored"
