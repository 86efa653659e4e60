"""What a processor holds. All but a pytree's leaves is a part of the program, and must be frozen."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any

import flax.core
import jax
import numpy as np
import pydantic

from jaxsample._params.frozen import FrozenDict, FrozenList
from jaxsample._params.validated import Validated

# Each part goes by the text that reaches it from its holder, such as ".args[0]".
Parts = dict[str, Any]

METHODS = ("__call__", "init", "apply", "update")

_ARRAY_PACKAGES = {"jax", "jaxlib", "numpy", "ml_dtypes"}
_KNOWN_PACKAGES = {*sys.stdlib_module_names, *_ARRAY_PACKAGES, "flax", "jaxsample"}
_ATOMS = (types.NoneType, types.EllipsisType, int, float, str, bytes, enum.Enum, types.ModuleType, jax.Array)
_SHARDINGS = (jax.P, jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.sharding.Sharding)
_COLLECTIONS = (tuple, frozenset, slice, FrozenList, FrozenDict, flax.core.FrozenDict)
_HOLDERS = (*_COLLECTIONS, functools.partial, types.MethodType)


def module_of(definition: Any) -> str:
    """The name of the module of a class or a function, or of a module itself."""
    if inspect.isfunction(definition):
        return definition.__globals__.get("__name__", "")
    return definition.__name__ if inspect.ismodule(definition) else str(definition.__module__)


def package_of(definition: Any) -> str:
    return module_of(definition).partition(".")[0]


def is_known(definition: Any) -> bool:
    """Whether it is Python's own, ours, or of a library that we build on."""
    return package_of(definition) in _KNOWN_PACKAGES


def is_pytree(value: object) -> bool:
    return not jax.tree_util.all_leaves([value])


def parts_of(value: Any) -> Parts | None:
    """What a frozen value holds, or None if the value itself can change."""
    if isinstance(value, _ATOMS + _SHARDINGS) or type(value) is object:
        return {}
    if isinstance(value, np.ndarray):
        if value.flags.writeable or value.dtype.hasobject:
            return None
        return {".base": value.base} if isinstance(value.base, np.ndarray) else {}
    if isinstance(value, FrozenDict | flax.core.FrozenDict):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, tuple | frozenset | FrozenList):
        return {f"[{index}]": item for index, item in enumerate(value)} | _attributes(value)
    if isinstance(value, slice):
        return {".start": value.start, ".stop": value.stop, ".step": value.step}
    if is_record(value):
        return _parts_of_record(value)
    if callable(value):
        return _parts_of_callable(value)
    return {} if is_library_value(value) else None


def is_record(value: object) -> bool:
    is_attrs = hasattr(type(value), "__attrs_attrs__")
    return is_attrs or dataclasses.is_dataclass(type(value)) or isinstance(value, pydantic.BaseModel)


def _parts_of_record(value: Any) -> Parts | None:
    if hasattr(value, "__attrs_attrs__"):
        fields = {f".{spec.name}": getattr(value, spec.name, None) for spec in value.__attrs_attrs__}
        return fields | _attributes(value) if "frozen" in type(value).__setattr__.__name__ else None
    if isinstance(value, pydantic.BaseModel):
        others = {**(value.__pydantic_private__ or {}), **(value.__pydantic_extra__ or {})}
        parts = _attributes(value) | {f".{name}": item for name, item in others.items()}
        return parts if value.model_config.get("frozen") else None
    specs = dataclasses.fields(value)
    fields = {f".{spec.name}": getattr(value, spec.name, None) for spec in specs}
    linen = sys.modules.get("flax.linen")
    if isinstance(value, Validated) or (linen and isinstance(value, linen.Module)):
        return fields  # They are frozen by other means, and their other attributes are caches.
    return fields | _attributes(value) if value.__dataclass_params__.frozen else None


def _parts_of_callable(value: Any) -> Parts | None:
    if isinstance(value, functools.partial):
        arguments = {f".args[{index}]": item for index, item in enumerate(value.args)}
        keywords = {f".keywords[{name!r}]": value.keywords[name] for name in sorted(value.keywords)}
        return {".func": value.func} | arguments | keywords
    if inspect.ismethod(value):
        return {".__self__": value.__self__, ".__func__": value.__func__}
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return {".__self__": value.__self__}
    if inspect.isclass(value):
        methods = {} if is_known(value) else {f".{name}": getattr(value, name, None) for name in METHODS}
        return {name: method for name, method in methods.items() if inspect.isfunction(method)}
    wrapped = {".__wrapped__": value.__wrapped__} if hasattr(value, "__wrapped__") else {}
    if inspect.isfunction(value):
        if is_known(value):
            return wrapped
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return wrapped | {f".__defaults__[{index}]": item for index, item in enumerate(defaults)}
    is_function = package_of(type(value)) in {*_ARRAY_PACKAGES, "operator"}
    return wrapped if is_function or (wrapped and is_known(type(value))) else None


def _attributes(instance: Any) -> Parts:
    """Its class, and what it has set. A cached property follows from the rest."""
    return {".__class__": type(instance)} | {
        f".{name}": item
        for name, item in getattr(instance, "__dict__", {}).items()
        if not isinstance(getattr(type(instance), name, None), functools.cached_property)
    }


def is_library_value(value: object) -> bool:
    """Whether it is one of the likes of a dtype, a path or a date, which are hashed by their values."""
    if not is_known(type(value)) or type(value).__hash__ is object.__hash__:
        return False
    try:
        hash(value)
    except (TypeError, ValueError):  # A writable memoryview raises the second.
        return False
    return True


def _static_parts_of_node(node: Any, structure: Any) -> Parts:
    """What one node of a pytree holds beside its children."""
    if isinstance(node, jax.tree_util.Partial):
        return {".func": node.func}
    if isinstance(node, dict | list | tuple | flax.core.FrozenDict):
        return {".__class__": type(node)}
    specs = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    declared = {
        f".{spec.name}": getattr(node, spec.name, None)
        for spec in specs
        if spec.metadata.get("static") or not spec.metadata.get("pytree_node", True)
    }
    # NNX and Equinox make their nodes with a metaclass, and keep notes of their own in the static data.
    maker = package_of(type(type(node)))
    has_notes = maker not in sys.stdlib_module_names

    def items(data: object) -> Iterator[object]:
        if type(data) is tuple:
            yield from (item for part in data for item in items(part))
        elif not (has_notes and (specs or package_of(type(data)) == maker)) and not inspect.isclass(data):
            yield data

    undeclared = (
        item for item in items(structure.node_data()[1]) if id(item) not in map(id, declared.values())
    )
    others = {f".<static {index}>": item for index, item in enumerate(undeclared)}
    return {".__class__": type(node)} | declared | others


def static_parts(tree: Any) -> Iterator[tuple[str, Any]]:
    """All that a pytree holds at any depth, but for its nodes and its leaves, each with its path."""
    if is_pytree(tree) and tree is not None:
        children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda child: child is not tree)
        for name, part in _static_parts_of_node(tree, structure).items():
            yield from walk(part, name)
        for keys, child in children:
            yield from ((jax.tree_util.keystr(keys) + path, part) for path, part in static_parts(child))


def walk(value: Any, path: str = "", holders: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """A value and what it holds at any depth, each with its path. A mutable one is not looked into."""
    if id(value) not in holders:
        yield path, value
        for name, part in (parts_of(value) or {}).items():
            yield from walk(part, path + name, (*holders, id(value)))


def identity(value: Any) -> tuple[Any, ...]:
    """What a frozen value is compared by. Those with one identity trace to one program."""

    def own(part: Any) -> Hashable:
        if isinstance(part, np.ndarray):
            return part.shape, part.dtype, hashlib.sha256(part.tobytes()).digest()
        if isinstance(part, float | np.generic):  # NaN is equal to itself here, and -0.0 is not 0.0.
            return np.asarray(part).tobytes()
        if isinstance(part, jax.Array) or parts_of(part) is None:
            return id(part)
        is_only_its_parts = isinstance(part, _HOLDERS) or is_record(part)
        return None if is_only_its_parts else part

    return tuple((path, type(part), own(part)) for path, part in walk(value))
