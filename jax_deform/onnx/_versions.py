"""Refuses a jax2onnx whose inner workings are not those that the plugins and patches were written for."""

import contextlib
import importlib.metadata

from packaging.specifiers import SpecifierSet

from jax_deform._layers.extras import require_framework

SUPPORTED = ">=0.20,<0.21"  # As in the extra `onnx`.


def require_jax2onnx() -> None:
    """The version comes first, because one that is not supported may fail as it is imported."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        installed = importlib.metadata.version("jax2onnx")
        if not SpecifierSet(SUPPORTED).contains(installed, prereleases=True):
            raise ImportError(
                f"jax_deform.onnx needs jax2onnx{SUPPORTED}, but {installed} is installed:"
                f' run pip install "jax2onnx{SUPPORTED}"'
            )
    require_framework("jax2onnx", extra="onnx")
