"""Makes the API reference show the parameter classes as `help()` does.

Their signatures are made at run time, and their fields' annotations are for pydantic and not for readers.
"""

import enum
import inspect

import griffe

from jaxsample._params.validated import Validated


class ParameterClasses(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        if not cls.runtime or not any(base.name == Validated.__name__ for base in cls.mro()):
            return
        real = griffe.dynamic_import(cls.path)
        parameters = [griffe.Parameter("self"), *map(_parameter, inspect.signature(real).parameters.values())]
        cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))
        for field in cls.attributes.values():
            field.annotation = None
        if "clone" in cls.members and not cls["clone"].docstring:  # A stand-in for type checkers.
            cls.del_member("clone")


def _parameter(real: inspect.Parameter) -> griffe.Parameter:
    shown = str if isinstance(real.default, enum.Enum) else repr
    default = None if real.default is real.empty else shown(real.default)
    return griffe.Parameter(real.name, kind=griffe.ParameterKind[real.kind.name.lower()], default=default)
