"""Released names and signatures are permanent. public_api.txt may only gain lines and optional arguments.

To write the file again: python tests/project/test_public_api.py
"""

import contextlib
import dataclasses
import doctest
import enum
import functools
import inspect
import io
import re
from pathlib import Path

import pytest

import jaxsample as js
from jaxsample import demo, plot
from jaxsample._cli import flags

PINNED = Path(__file__).with_name("public_api.txt")


def exports():
    for module in (js, js.processors, js.reference, demo, plot):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def signature(function):
    """Without annotations, which print differently between versions, and without private fields."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if not p.name.startswith("_")]))


def members(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in cls)
        return
    if name.startswith("jaxsample.processors."):  # Their promise is their fields and the call.
        yield f"{name}.__call__{signature(cls.__call__)}"
        yield from [f"{name}.of{signature(cls.of)}"] if hasattr(cls, "of") else []
        return
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for member in sorted(set(dir(cls)) - fields - set(dir(ValueError)) - set(dir(tuple))):
        if not member.startswith("_"):
            value = getattr(cls, member)
            is_property = isinstance(value, functools.cached_property) or not callable(value)
            yield f"{name}.{member}{'' if is_property else signature(value)}"


def surface():
    for name, value in exports():
        is_enum = inspect.isclass(value) and issubclass(value, enum.Enum)
        yield name + (signature(value) if callable(value) and not is_enum and value is not js.Model else "")
        if inspect.isclass(value):
            yield from members(name, value)
    with contextlib.redirect_stdout(io.StringIO()) as usage, contextlib.suppress(SystemExit):
        flags.parse(["--help"])
    yield from sorted(set(re.findall(r"(?<=[ \[])--?[a-z][a-z-]*", usage.getvalue().split("\n\n")[0])))


def test_names_and_signatures_are_as_pinned():
    assert list(surface()) == PINNED.read_text("utf-8").splitlines()


def test_every_export_has_a_docstring_of_its_own():
    generated = {name for name, value in exports() if (value.__doc__ or "").startswith(f"{value.__name__}(")}
    assert [name for name, value in exports() if not value.__doc__ or name in generated] == []


@pytest.mark.parametrize("cls", [js.SamplingParams, js.Tokens])
def test_the_examples_of_methods_run(cls):
    """doctest passes over these classes' methods, since pickles know the classes by their public names."""
    examples = doctest.DocTestFinder().find(cls, module=False, globs=dict(vars(js)))
    results = [doctest.DocTestRunner().run(example) for example in examples if "." in example.name]
    assert sum(result.attempted for result in results) and not any(result.failed for result in results)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), "utf-8")
