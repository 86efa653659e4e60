"""Lists and dicts that compare and print like the built-in ones, but cannot change."""

from collections.abc import Mapping
from typing import Any, NoReturn

_MAX_DEPTH = 128


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("Parameters are immutable. Use clone(field=value) for a changed copy.")


class FrozenList(list):
    """A read-only, hashable list."""

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


class FrozenDict(dict):
    """A read-only, hashable dict."""

    update = setdefault = pop = popitem = clear = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def freeze(value: object, depth: int = 0) -> Any:
    """A read-only copy of nested containers. Arrays become lists; other objects stay as they are."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested over {_MAX_DEPTH} deep")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return FrozenDict({key: freeze(item, depth + 1) for key, item in value.items()})
    if isinstance(value, list | tuple):
        items = [freeze(item, depth + 1) for item in value]
        return FrozenList(items) if isinstance(value, list) else tuple(items)
    return frozenset(value) if isinstance(value, set) else value


def thaw(value: object) -> Any:
    """The inverse of `freeze`: a copy in Python's own lists and dicts."""
    if isinstance(value, FrozenDict):
        return {key: thaw(item) for key, item in value.items()}
    if isinstance(value, FrozenList):
        return [thaw(item) for item in value]
    return tuple(map(thaw, value)) if type(value) is tuple else value
