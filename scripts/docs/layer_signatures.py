"""A Griffe extension that shows each layer as Python sees it.

Griffe reads source code. A layer's constructor is assembled from its base classes by its framework, and its docstrings
by `jax_deform._layers.docstrings`, so both come from the imported class. Types and defaults keep the source's spelling.
"""

import ast
import importlib
import inspect
from typing import Any

import griffe

import jax_deform

FRAMEWORKS = ("nnx", "linen", "haiku")
LINEN_FIELDS = {"parent": "Module | Scope | None", "name": "str | None"}  # Linen adds these to every module.


def _fields(layer: type) -> dict[str, ast.AnnAssign]:
    """The declaration that holds for each of the layer's fields."""
    bases = [base for base in reversed(layer.__mro__) if base.__module__.startswith("jax_deform.")]
    nodes = [node for base in bases for node in ast.iter_child_nodes(ast.parse(inspect.getsource(base)).body[0])]
    return {ast.unparse(node.target): node for node in nodes if isinstance(node, ast.AnnAssign)}


def _parameter(parameter: inspect.Parameter, field: ast.AnnAssign | None) -> griffe.Parameter:
    annotation = ast.unparse(field.annotation) if field else LINEN_FIELDS.get(parameter.name)
    if annotation and annotation.startswith("InitVar["):
        annotation = annotation.removeprefix("InitVar[").removesuffix("]")
    if parameter.default is parameter.empty:
        default = None
    elif field and field.value:
        default = ast.unparse(field.value)
    else:
        default = "None" if parameter.default is None else "..."
    kind = griffe.ParameterKind[parameter.kind.name.lower()]
    return griffe.Parameter(parameter.name, annotation=annotation, kind=kind, default=default)


class LayerSignatures(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        # Griffe takes a package that extends its `__path__` for a namespace, and skips its `__init__.py`.
        for name in jax_deform.__all__:
            pkg.set_member(name, griffe.Alias(name, f"{getattr(jax_deform, name).__module__}.{name}"))
        for framework in FRAMEWORKS:
            module = importlib.import_module(f"jax_deform.{framework}")
            for name in module.__all__:
                if inspect.isclass(layer := getattr(module, name)):
                    self._describe(pkg[framework][name].final_target, layer)

    def _describe(self, shown: griffe.Class, layer: type) -> None:
        fields, parameters = _fields(layer), inspect.signature(layer.__init__).parameters.values()
        arguments = griffe.Parameters(*(_parameter(parameter, fields.get(parameter.name)) for parameter in parameters))
        shown.set_member("__init__", griffe.Function("__init__", parameters=arguments))
        shown.docstring.value = inspect.getdoc(layer)
        for name in ("__call__", "offsets"):
            if hasattr(layer, name):
                method = shown.all_members[name]
                docstring = griffe.Docstring(inspect.getdoc(getattr(layer, name)), parser="google")
                own = griffe.Function(name, parameters=method.parameters, returns=method.returns, docstring=docstring)
                shown.set_member(name, own)
                docstring.parent = own
