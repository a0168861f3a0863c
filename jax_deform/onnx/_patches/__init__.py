"""Patches of jax2onnx itself, where it would refuse our layers or write a wrong or slow model for them.

They apply to every model that the process exports. Each has a test that fails without it.
"""

from jax_deform.onnx._patches import constants, integers, precision, selection, shapes, windows  # noqa: F401
