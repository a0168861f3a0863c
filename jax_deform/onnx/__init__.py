"""Importing this teaches `jax2onnx.to_onnx` the operators and layers of jax_deform."""

# ruff: noqa: E402 (the converter is looked for first)
from jax_deform.onnx._versions import require_jax2onnx as _require_jax2onnx

_require_jax2onnx()

from jax_deform.onnx import _patches, _plugins  # noqa: F401

__all__: list[str] = []
