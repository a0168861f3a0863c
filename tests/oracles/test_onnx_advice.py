"""Where an export is refused with advice, following that advice once gives a right model."""

import importlib.metadata
import re
import tomllib
from functools import partial
from pathlib import Path

import pytest
from flax import nnx
from jax import lax
from jax2onnx import onnx_function
from packaging.requirements import Requirement
from support.onnx_export import DEFORM, EXACT, GRID, ROI, Exported, export, normal

import jax_deform as jd
import jax_deform.onnx
from jax_deform.onnx._versions import require_jax2onnx

pytestmark = pytest.mark.oracle

IMAGE = normal(2, 5, 6, 4)


def conv(x):
    return jd.deform_conv(x, normal(1, 1, 1, 1, 9, 2), normal(3, 3, 4, 4))


def attention(x):
    value = x.reshape(2, 30, 2, 2)
    return jd.multi_scale_deform_attention(value, ((5, 6),), normal(2, 7, 2, 1, 3, 2) / 4 + 0.5, normal(2, 7, 2, 1, 3))


def adaptive_pool(x):
    boxes = normal(2, 3, 4) / 2 + [1, 1, 5, 4]
    return jd.deform_roi_align(x, boxes.astype(x.dtype), output_size=2, sampling_ratio=0)


def with_advised_opset(function, **options):
    with pytest.raises(ValueError, match=r"^pass opset=\d+") as refusal:
        export(function, [IMAGE], **options)
    advised = int(re.match(r"pass opset=(\d+)", str(refusal.value))[1])
    exported = Exported(function, [IMAGE], **options | {"opset": advised})
    exported.check([IMAGE])
    return exported


def every_node(x):
    return attention(conv(x)).sum() + adaptive_pool(x)


@pytest.mark.parametrize(
    ("function", "opset", "nodes"),
    [(conv, 18, DEFORM), (attention, 17, GRID), (attention, 19, GRID), (every_node, 17, DEFORM | GRID | ROI)],
    ids=["conv", "attention-17", "attention-19", "every-node"],
)
def test_an_opset_that_is_too_old(function, opset, nodes):
    assert with_advised_opset(function, opset=opset).sampling_nodes == nodes


def test_roi_align_after_a_node_of_a_later_opset():
    norm = nnx.RMSNorm(4, rngs=nnx.Rngs(0))  # RMSNormalization is a node of opset 23.
    with_advised_opset(lambda x: adaptive_pool(norm(x)), normalization_mode="prefer_native")


def test_roi_align_in_a_loop():
    with_advised_opset(lambda x: lax.fori_loop(0, 2, lambda _, x: x + adaptive_pool(x).mean(), x))


@onnx_function
def pool_as_onnx_function(x):
    return adaptive_pool(x)


def test_roi_align_in_an_onnx_function():
    with_advised_opset(lambda x: pool_as_onnx_function(x))  # jax2onnx replaces the name only while it traces.


@pytest.mark.parametrize("advice", range(3))
def test_a_dynamic_size_that_no_axis_gives(advice):
    arrays, warp = [normal(1, 64, 2), normal(1, 1, 1)], partial(jd.warp, boundary="wrap")
    with pytest.raises(NotImplementedError, match="unless an input has an axis like") as refusal:
        export(warp, arrays, ["_, h*h"])
    axis = re.findall('"(.*?)"', str(refusal.value))[advice]
    Exported(warp, arrays, [f"_, {axis}"]).check(arrays)


def test_a_dynamic_axis_that_is_too_long_for_deform_conv():
    """The manual advises to export such a size as a number."""
    x = normal(1, 2, 8193, 4)
    with pytest.raises(Exception, match="at_most_8192_pixels"):
        Exported(conv, [x], ["_, h, w"])(x)
    exported = Exported(conv, [x], ["_, h"])
    assert exported.sampling_nodes == EXACT
    exported.check([x])


@pytest.mark.parametrize("version", ["0.17.1", "0.21.0"])
def test_a_jax2onnx_that_is_not_supported(version, tmp_path, monkeypatch):
    """The advised versions are those of the extra, and hold the version that runs all these tests."""
    (folder := tmp_path / f"jax2onnx-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: jax2onnx\nVersion: {version}\n")
    with monkeypatch.context() as patched, pytest.raises(ImportError, match=f"but {version} is installed") as refusal:
        patched.syspath_prepend(tmp_path)
        require_jax2onnx()
    advised = Requirement(re.search('pip install "(.*)"', str(refusal.value))[1])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    assert advised in map(Requirement, project["optional-dependencies"]["onnx"])
    assert importlib.metadata.version("jax2onnx") in advised.specifier
    require_jax2onnx()
