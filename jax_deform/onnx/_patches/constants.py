"""Patches jax2onnx's record of which variables of a JAX program are constants."""

from collections.abc import Callable
from typing import Any

from jax2onnx.converter.ir_constants import ConstantFolder

from jax_deform.onnx._patches.registry import replaces


@replaces(ConstantFolder, "register_const")
@replaces(ConstantFolder, "install_producers")
def stale_constants(theirs: Callable[..., Any], folder: Any, variable_or_program: Any, *others: Any) -> Any:
    """jax2onnx knows a variable by its `id`, so a new variable at a freed one's address would get that one's value."""
    vars(folder).setdefault("jax_deform_kept_alive", []).append(variable_or_program)
    return theirs(folder, variable_or_program, *others)
