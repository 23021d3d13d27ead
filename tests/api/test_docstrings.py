"""Every public name has a docstring that a user can work from, and every example in one prints what it says."""

import doctest
import functools
import importlib.util
import inspect
import re

import numpy as np
import pytest

import anygemm as ag
from anygemm.takeover.switch import Acceleration

PUBLIC = {name: getattr(ag, name) for name in ag.__all__} | {"Acceleration": Acceleration}
if importlib.util.find_spec("torch"):
    import anygemm.torch

    PUBLIC |= {f"torch.{name}": getattr(anygemm.torch, name) for name in anygemm.torch.__all__}
if all(map(importlib.util.find_spec, ("torch", "transformers", "gguf"))):
    import anygemm.transformers

    PUBLIC |= {f"transformers.{name}": getattr(anygemm.transformers, name) for name in anygemm.transformers.__all__}

CLASSES = {name: each for name, each in PUBLIC.items() if inspect.isclass(each)}
# The public methods and properties, except those that a class inherits from another library.
MEMBERS = {
    f"{name}.{attribute}": getattr(cls, attribute)
    for name, cls in CLASSES.items()
    for base in cls.__mro__
    if base.__module__.startswith("anygemm.")
    for attribute, member in vars(base).items()
    if attribute == "__call__" or not attribute.startswith("_")
    if inspect.isroutine(member) or isinstance(member, (property, functools.cached_property))
}
# A method needs all of a function's sections if it takes arguments. `forward` is PyTorch's own interface.
FUNCTIONS = {name: each for name, each in PUBLIC.items() if name not in CLASSES} | {
    name: each
    for name, each in MEMBERS.items()
    if inspect.isfunction(each) and set(inspect.signature(each).parameters) - {"self"} and each.__name__ != "forward"
}
NEVER_RAISE = {"accelerate", "devices"}
EVERYTHING = {"anygemm": ag} | PUBLIC | MEMBERS


def sections(documented):
    """The indented text under each heading of a docstring, such as "Args:"."""
    return dict(re.findall(r"^(\w+):\n((?: .*\n|\n)+)", inspect.cleandoc(documented.__doc__) + "\n", re.MULTILINE))


@pytest.mark.parametrize("name", EVERYTHING)
def test_the_docstring_opens_with_a_sentence(name):
    assert (EVERYTHING[name].__doc__ or "").partition("\n")[0].endswith((".", ":"))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_its_sections(name):
    signature = inspect.signature(FUNCTIONS[name])
    needed = {
        "Args": bool(signature.parameters),
        "Returns": signature.return_annotation is not None,
        "Raises": name not in NEVER_RAISE,
        "Example": True,
    }
    assert list(sections(FUNCTIONS[name])) == [heading for heading, is_needed in needed.items() if is_needed]


@pytest.mark.parametrize("name", [*FUNCTIONS, *(name for name, cls in CLASSES.items() if "Args:" in cls.__doc__)])
def test_args_names_every_parameter_once(name):
    entries = re.findall(r"^    (\S[^:\n]*):", sections(EVERYTHING[name]).get("Args", ""), re.MULTILINE)
    described = [each.lstrip("*") for entry in entries for each in entry.split(", ")]
    assert sorted(described) == sorted(set(inspect.signature(EVERYTHING[name]).parameters) - {"self"})


@pytest.mark.parametrize("name", [*FUNCTIONS, *CLASSES])
def test_a_function_or_class_has_an_example(name):
    assert ">>> " in sections(EVERYTHING[name])["Example"]


@pytest.mark.parametrize("name", [name for name, each in EVERYTHING.items() if ">>> " in (each.__doc__ or "")])
def test_the_example_prints_what_it_says(name):
    text, report = EVERYTHING[name].__doc__, []
    for library in re.findall(r">>> import (torch|gguf)", text):
        pytest.importorskip(library)
    example = doctest.DocTestParser().get_doctest(text, {"np": np, "ag": ag}, name, None, None)
    assert not doctest.DocTestRunner(verbose=False).run(example, out=report.append).failed, "".join(report)
