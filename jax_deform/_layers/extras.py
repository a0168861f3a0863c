"""The error for a layer module whose framework is not installed."""

import importlib


def require_framework(module: str, *, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The framework is there, but broken: its own error says more.
        raise ModuleNotFoundError(
            f"this module needs {module}, which comes with the extra jax_deform[{extra}]: "
            f'run pip install ".[{extra}]" in a clone of jax_deform',
            name=error.name,
        ) from error
