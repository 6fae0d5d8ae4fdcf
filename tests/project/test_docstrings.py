"""Each public docstring stands alone, its examples run, and overloads match their function."""

import ast
import inspect
import re

import pytest

import torchops
from tests.project.test_docs import run_examples

OPS = {name: getattr(torchops, name) for name in torchops.ops.__all__}
MODULES = {f"nn.{name}": getattr(torchops.nn, name) for name in torchops.nn.__all__}
FORWARDS = {f"{name}.forward": module.forward for name, module in MODULES.items()}
SEGMENTS = {
    f"Segments.{name}": getattr(torchops.Segments, name)
    for name in vars(torchops.Segments)
    if not name.startswith("_")
}
DOCUMENTED = {**OPS, **MODULES, **FORWARDS, "Segments": torchops.Segments, **SEGMENTS}


def documented_arguments(documented):
    """Return the text of each entry under ``Args:``, by the argument's name."""
    section = re.search(
        r"^Args:\n(.*?)(\n\n|\Z)", inspect.cleandoc(documented.__doc__), re.M | re.S
    )
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", section[1] if section else "", re.M)
    return {name: " ".join(text.split()) for name, text in entries}


@pytest.mark.parametrize("name", [name for name in DOCUMENTED if callable(DOCUMENTED[name])])
def test_every_argument_its_default_and_the_result_are_documented(name):
    documented = DOCUMENTED[name]
    parameters = dict(inspect.signature(documented).parameters)
    parameters.pop("self", None)
    entries = documented_arguments(documented)
    assert list(entries) == list(parameters)
    for argument, parameter in parameters.items():
        default = parameter.default
        if default is not parameter.empty:
            assert "default" in entries[argument].lower(), argument
        stated = re.search(r"(?:Default:|The default is) `*(\S+?)`*\.$", entries[argument])
        if stated:
            assert default == eval(stated[1], {"inf": float("inf")}), argument
    assert inspect.isclass(documented) or "Returns:" in documented.__doc__


@pytest.mark.parametrize("name", [*DOCUMENTED, "torchops"])
def test_there_is_an_example_and_it_runs(name):
    text = DOCUMENTED.get(name, torchops).__doc__
    assert re.search(r"Example:\n +>>> ", text)
    run_examples(text, name)


@pytest.mark.parametrize("name", MODULES)
def test_a_constructor_repeats_the_arguments_of_its_class(name):
    assert documented_arguments(MODULES[name].__init__) == documented_arguments(MODULES[name])


@pytest.mark.parametrize("name", [name for name in MODULES if name.endswith("Pool")])
def test_a_pool_module_offers_exactly_the_arguments_of_its_function(name):
    module = MODULES[name]
    offered = {*inspect.signature(module).parameters, *inspect.signature(module.forward).parameters}
    function = OPS[f"global_{name.removeprefix('nn.Global').removesuffix('Pool').lower()}_pool"]
    assert offered - {"self"} == set(inspect.signature(function).parameters)


@pytest.mark.parametrize(
    "name", [name for name, op in OPS.items() if "return_" in str(inspect.signature(op))]
)
def test_overloads_differ_from_their_function_only_in_its_flags(name):
    tree = ast.parse(inspect.getsource(inspect.getmodule(OPS[name])))
    signatures = [
        re.sub(r"(return_\w+):[^,]*", r"\1", ast.unparse(node.args))
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and node.name == name
    ]
    assert len(signatures) > 1 and len(set(signatures)) == 1
