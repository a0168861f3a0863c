"""Importing this teaches `jax2onnx.to_onnx` the operators and layers of jax_deform."""

# ruff: noqa: E402 (the converter is looked for first)
from jax_deform._layers.extras import require_framework as _require_framework

_require_framework("jax2onnx", extra="onnx")

from jax_deform.onnx import _mends, _plugins  # noqa: F401

__all__: list[str] = []
