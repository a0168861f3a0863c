"""Every public function and layer describes each argument, leads to an example that runs, and is in the reference."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest
from jax.typing import ArrayLike
from matplotlib import pyplot

MODULES = [
    importlib.import_module(f"jax_deform{suffix}") for suffix in ("", ".nnx", ".linen", ".haiku", ".compat", ".plot")
]
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
WITH_EXAMPLES = [name for name, value in PUBLIC.items() if ">>> " in value.__doc__]


def described_signatures(value):
    """Pairs of a docstring and the function whose arguments it describes."""
    if not inspect.isclass(value):
        return [(value.__doc__, value)]
    methods = [getattr(value, name) for name in ("__call__", "offsets", "locations") if hasattr(value, name)]
    return [(value.__doc__, value.__init__), *((method.__doc__, method) for method in methods)]


def descriptions(docstring):
    section = inspect.cleandoc(docstring).split("\n\nArgs:\n")[1].split("\n\n")[0]
    return dict(re.findall(r"^    (\w+): (.+(?:\n        .+)*)", section, re.MULTILINE))


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_described(name):
    for docstring, function in described_signatures(PUBLIC[name]):
        summary, _ = inspect.cleandoc(docstring).split("\n\nArgs:\n")
        assert summary and not summary.startswith(f"{PUBLIC[name].__name__}("), "that is a dataclass's own docstring"
        entries, parameters = descriptions(docstring), inspect.signature(function).parameters
        assert entries.keys() == parameters.keys() - {"self"}
        if not inspect.isclass(PUBLIC[name]):  # A layer's entries are put in order by its signature.
            assert list(entries) == list(parameters)
        for parameter, text in entries.items():
            if parameters[parameter].annotation in (ArrayLike, ArrayLike | None):
                assert re.search(r"`\(|shape", text), f"{parameter} is an array, so give its shape"


@pytest.mark.parametrize("framework", ["nnx", "linen", "haiku"])
@pytest.mark.parametrize(
    ("argument", "words", "layers"),
    [
        ("offset_groups", "groups of output channels", {f"DeformConvTranspose{rank}D" for rank in "123"}),
        ("padding", '"CIRCULAR"', {f"DeformConv{rank}D" for rank in "123"}),
        ("padding", 'Must be "SAME"', {"EquiConv2D"}),
        ("dw_kernel_size", "there is none", {"DCNv4"}),
        ("mask", "where `value` is valid", {"MultiScaleDeformAttention"}),
        ("x", "the feature map", {"DeformPSRoIPool", "DeformRoIAlign"}),
    ],
)
def test_a_description_reaches_just_the_layers_that_it_is_true_of(argument, words, layers, framework):
    assert layers == {
        value.__name__
        for name, value in PUBLIC.items()
        if name.startswith(f"jax_deform.{framework}.")
        for docstring, _ in described_signatures(value)
        if words in descriptions(docstring).get(argument, "")
    }


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in WITH_EXAMPLES])
def test_a_layer_without_an_example_points_to_one_for_the_same_inputs(name):
    target = re.search(r"Examples:\n    See `(.+)`", PUBLIC[name].__doc__)[1]
    assert target in WITH_EXAMPLES

    def inputs(layer):
        return inspect.signature(layer.__call__).parameters.keys() - {"out_sharding", "precision"}

    assert inputs(PUBLIC[target]) == inputs(PUBLIC[name])


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, None)
    assert any(f"{PUBLIC[name].__name__}(" in step.source for step in example.examples), "no example calls it"
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
    pyplot.close("all")


def test_the_reference_lists_every_public_name():
    pages = (Path(__file__).parents[1] / "docs/reference").glob("*.md")
    listed = [name for page in pages for name in re.findall(r"^::: (.+)", page.read_text("utf-8"), re.MULTILINE)]
    assert sorted(listed) == sorted(PUBLIC)
    assert all(module.__doc__ for module in MODULES)
