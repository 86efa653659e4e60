"""Refusing a processor whose closure or globals have changed since it was traced.

A compiled program keeps the values that its trace saw, so such a processor would run with stale ones. Closing
over a table or a tokenizer that stays as it is does no harm, so that cannot be refused beforehand.
"""

import array
import collections
import contextlib
import dis
import enum
import functools
import inspect
import marshal
import sys
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxsample._stages.custom.held import (
    METHODS,
    Parts,
    is_known,
    is_library_value,
    module_of,
    package_of,
    parts_of,
    static_parts,
)

# For each function or class, the digests of the variables that its first trace saw.
_TRACED_WITH: weakref.WeakKeyDictionary[Any, dict[str, Hashable]] = weakref.WeakKeyDictionary()
# JAX remembers the 32-bit copy that it made of a 64-bit array, even for another function. So those arrays'
# digests are also noted by their addresses.
_CONVERTED: dict[int, Hashable] = {}

_MAPPINGS = (dict, types.MappingProxyType, collections.ChainMap, collections.UserDict)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque, collections.UserList, *_MAPPINGS)
# Code calls these without naming them.
_IMPLICIT_METHODS = ("__getitem__", "__iter__", "__len__", "__contains__", "__bool__", "__array__")
_MOST_ITEMS = 64  # A longer container of plain data is digested whole, which is far quicker.
_RECORD = object()  # Stands for the digest of a variable that tracing itself changes, such as a counter.


class _Variable(NamedTuple):
    value: Any
    digest: Hashable


@contextlib.contextmanager
def noting_variables(processor: object) -> Iterator[None]:
    """Goes around a trace of a processor."""
    roots = _roots(part for _, part in static_parts(processor))
    before = _variables(roots)
    yield
    for root, after in _variables(roots).items():
        noted, old = _TRACED_WITH.setdefault(root, {}), before.get(root, {})
        for name, (value, digest) in after.items():
            noted.setdefault(name, digest)
            if name not in old or old[name].digest != digest:
                noted[_container_of(name)] = _RECORD
            elif _is_converted(value) and id(value) not in _CONVERTED:
                _CONVERTED[id(value)] = digest
                weakref.finalize(value, _CONVERTED.pop, id(value), None)


def changed_variable(parts: Iterable[object]) -> str | None:
    """The name of a variable that a processor's static parts read, and that has changed since its trace."""
    for root, now in _variables(_roots(parts)).items():
        noted = _TRACED_WITH.get(root, {})
        for name, (value, digest) in now.items():
            is_same = noted.get(name, digest) == digest == _CONVERTED.get(id(value), digest)
            if not is_same and noted.get(_container_of(name)) is not _RECORD:
                return name.rpartition(":")[2]
    return None


def _container_of(name: str) -> str:
    return name.partition("[")[0]


def _is_converted(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iufc" and value.itemsize >= 8


def _roots(parts: Iterable[object]) -> list[Any]:
    """The user's functions and classes among them."""
    definitions = dict.fromkeys(part for part in parts if inspect.isfunction(part) or inspect.isclass(part))
    return [definition for definition in definitions if not is_known(definition)]


def _variables(roots: list[Any]) -> dict[Any, dict[str, _Variable]]:
    """For each function or class, each variable that its code can reach."""
    reader, num_names = _Reader({package_of(root) for root in roots}), 0
    while num_names != len(reader.names):  # A function that is found late may name more attributes.
        num_names = len(reader.names)
        found = {root: dict(reader.walk(root.__name__, root, set())) for root in roots}
    if any(name.endswith("callback") for name in reader.names):  # It runs at each step, and sees changes.
        return {}
    return {
        root: {name: _Variable(value, reader.digest(value)) for name, value in own.items()}
        for root, own in found.items()
    }


class _Reader:
    """Follows the user's own code. Of an object, it reads only the attributes that this code names."""

    def __init__(self, packages: set[str]) -> None:
        self.packages, self.names = packages, {*METHODS, *_IMPLICIT_METHODS}
        self._data: dict[int, tuple[Any, Hashable]] = {}

    def walk(self, path: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
        yield path, value
        if id(value) not in seen and self._digest_of_data(value) is None:
            seen.add(id(value))
            for name, part in self._parts(value).items():
                yield from self.walk(path + name, part, seen)

    def digest(self, value: Any) -> Hashable:
        """What tells a value from a later one, beside its parts. It keeps nothing alive."""
        if (digest := self._digest_of_data(value)) is not None:
            return digest
        if isinstance(value, _CONTAINERS):
            return len(value), hash(tuple(value)) if isinstance(value, _MAPPINGS) else 0
        if inspect.isfunction(value):
            return value.__code__
        if isinstance(value, jax.Array | np.ndarray | jax.stages.Wrapped):
            return id(value), weakref.ref(value)  # An address alone may be used again.
        if isinstance(value, np.ufunc | np.dtype | range | slice | type | enum.Enum):
            return repr(value)
        if is_library_value(value) and not callable(value):
            return type(value).__qualname__, hash(value)
        return type(value).__qualname__, str(getattr(value, "__name__", "")) if callable(value) else ""

    def _digest_of_data(self, value: Any) -> Hashable:
        """Of numbers, text, writable arrays and long containers of these. None for anything else."""
        if id(value) not in self._data:
            digest: Hashable = None
            if isinstance(value, np.ndarray | np.generic) and (not value.shape or parts_of(value) != {}):
                digest = value.shape, value.dtype, hash(value.tobytes())
            elif isinstance(value, int | float | complex | str | bytes | bytearray | array.array) or (
                isinstance(value, _CONTAINERS) and len(value) > _MOST_ITEMS
            ):
                with contextlib.suppress(ValueError):
                    digest = hash(marshal.dumps(cast(Any, value), 2))  # It refuses what is not plain.
            self._data[id(value)] = value, digest
        return self._data[id(value)][1]

    def _is_own(self, definition: Any) -> bool:
        is_installed = "-packages" in str(getattr(sys.modules.get(module_of(definition)), "__file__", ""))
        return not is_known(definition) and (not is_installed or package_of(definition) in self.packages)

    def _parts(self, value: Any) -> Parts:
        if isinstance(value, _MAPPINGS):
            return {f"[{key!r}]": item for key, item in list(value.items())}
        if isinstance(value, _CONTAINERS):
            return {f"[{index}]": item for index, item in enumerate(list(value))}
        if isinstance(value, property | functools.cached_property):
            return {"": value.fget if isinstance(value, property) else value.func}
        if isinstance(value, staticmethod | classmethod):
            return {"": value.__func__}
        if inspect.isfunction(value) and self._is_own(value):
            parts = (parts_of(value) or {}) | self._read_by(value)
            return parts | {f".{name}": part for name, part in vars(value).items() if name in self.names}
        if inspect.isclass(value) or inspect.ismodule(value):
            return self._attributes(value) if self._is_own(value) else {}
        if callable(value) and not self._is_own(type(value)):
            return (parts_of(value) or {}) | _weights(value)
        if isinstance(value, jax.Array | np.ndarray):
            return {}
        return self._attributes(value) | (_weights(value) if callable(value) else {})

    def _attributes(self, value: Any) -> Parts:
        parts = {}
        for name in sorted(self.names):
            with contextlib.suppress(AttributeError):
                part = inspect.getattr_static(value, name)  # It runs no property.
                parts[f".{name}"] = getattr(value, name) if inspect.ismemberdescriptor(part) else part
        return parts

    def _read_by(self, function: types.FunctionType) -> Parts:
        global_names, attributes = _names_in(function.__code__)
        self.names |= attributes
        scope = function.__globals__
        parts = {f":{name}": scope[name] for name in global_names if name in scope}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                parts[f":{name}"] = cell.cell_contents
        return parts


def _weights(model: object) -> Parts:
    """The leaves of a callable pytree, which a library's code may read."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(model) if path}


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that some code reads, and all the names in it, with those of its inner functions."""
    global_names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    names = set(code.co_names)
    if "getattr" in names:
        names |= {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    for inner, inner_names in map(_names_in, filter(inspect.iscode, code.co_consts)):
        global_names += inner
        names |= inner_names
    return tuple(global_names), frozenset(names)
