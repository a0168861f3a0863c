"""Tells a user why the CUDA kernels did not load, and how to get them."""

import importlib


def explain(error: ImportError) -> str:
    cause = f"this build has no CUDA kernels{_because()}" if isinstance(error, ModuleNotFoundError) else error
    return (
        f"{cause}. To build them, run `JAX_DEFORM_CUDA=PYPI pip install .` in a clone of jax_deform;"
        " that needs no CUDA toolkit"
    )


def _because() -> str:
    """csrc/CMakeLists.txt installs the module that has the reason. A build that was never installed lacks it."""
    try:
        reason = importlib.import_module("jax_deform._build").WHY_NO_CUDA
    except ModuleNotFoundError:
        return ""
    return f", because {reason}" if reason else ""
