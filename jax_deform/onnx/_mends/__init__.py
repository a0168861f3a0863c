"""Mends of jax2onnx itself, where it would refuse our layers or write a wrong model for them.

They apply to every model that the process exports. Each has a test that fails once jax2onnx no longer needs it.
"""

from jax_deform.onnx._mends import arithmetic, constants, platforms, precision, shapes, windows  # noqa: F401
