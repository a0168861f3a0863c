"""Gives each public layer, and its methods, an "Args:" section that covers the whole signature.

A layer inherits most of its arguments, so their descriptions are gathered here for `help` and the reference. This
library's options are described in `options`, and all other arguments in `argument_texts`.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from jax_deform._layers import argument_texts, options

_SECTION = re.compile(r"\n*^Args:\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+): .*(?:\n    .*)*", re.MULTILINE)
_LATER_SECTION = re.compile(r"(?=\n\n(?:Returns|Examples):\n)|\Z")


def complete_docstrings(layers: Iterable[type[Any]], framework_texts: str = "") -> None:
    """Each layer names its `Family` in `_family`. `framework_texts` replace or add to the common texts."""
    for layer in layers:
        family: argument_texts.Family = layer._family
        own = [_arguments(base.__doc__) for base in reversed(layer.__mro__) if base.__module__ == options.__name__]
        texts = [argument_texts.CONSTRUCTORS, framework_texts, *own, family.constructor]
        layer.__doc__ = _completed(layer.__doc__, layer.__init__, texts)
        if "\nExamples:\n" not in layer.__doc__:
            layer.__doc__ += f"\n\nExamples:\n    See `jax_deform.nnx.{family.example}`."
        for method in (getattr(layer, name) for name in ("__call__", "offsets", "locations") if hasattr(layer, name)):
            method.__doc__ = _completed(method.__doc__, method, [argument_texts.CALLS, family.call])


def _arguments(docstring: str | None) -> str:
    section = _SECTION.search(inspect.cleandoc(docstring or ""))
    return textwrap.dedent(section[1]) if section else ""


def _completed(docstring: str | None, function: Callable[..., Any], texts: list[str]) -> str:
    """`docstring` with an entry for each argument of `function`, from the last of `texts` that has one."""
    entries = {entry[1]: entry[0] for text in texts for entry in _ENTRY.finditer(text)}
    section = "\n".join(entries[name] for name in inspect.signature(function).parameters if name in entries)
    rest = _SECTION.sub("\n", inspect.cleandoc(docstring or "")).rstrip()
    return _LATER_SECTION.sub(lambda _: "\n\nArgs:\n" + textwrap.indent(section, "    "), rest, count=1)
