"""Pytrees that are told apart by their classes.

In jax 0.10.2 to 0.12.1, the tree structures of two different registered dataclasses compare equal if their
fields are alike. `jit` may then run one class's code for the other. So wherever a user's pytree is a part of
a cache key, its classes are a part of that key too.
"""

import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, dataclass_transform

import flax.serialization
import flax.struct
import jax
import jax.export

P = ParamSpec("P")
T = TypeVar("T")

Classes = tuple[type | str, ...]


def classes_in(tree: object) -> Classes:
    """The classes of a pytree's nodes, and of the values in their static fields."""
    return tuple(_classes(jax.tree.structure(tree)))


def _classes(value: object) -> Iterator[type | str]:
    parts: Sequence[object] = ()
    if isinstance(value, jax.tree_util.PyTreeDef):
        node = value.node_data()
        if node is not None and node[0] is not type(None):  # JAX may put None in a leaf's place.
            yield node[0]
            parts = [node[1], *value.children()]
    else:
        # Some of Python's own classes cannot be pickled, but their names can.
        yield type(value).__name__ if type(value).__module__ == "builtins" else type(value)
        if isinstance(value, tuple | list):
            parts = value
        elif dataclasses.is_dataclass(type(value)):
            parts = [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]  # type: ignore[arg-type]
    for part in parts:
        yield from _classes(part)


def jit_by_class(
    *, donate_argnums: Sequence[int] = (), static_argnames: Sequence[str] = ()
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit`, for a function whose positional arguments may hold a user's classes."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        def keyed(*args: Any, classes: Classes, **kwargs: Any) -> T:
            return function(*args, **kwargs)

        keyed.__name__ = function.__name__
        jitted = jax.jit(keyed, donate_argnums=donate_argnums, static_argnames=["classes", *static_argnames])

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return jitted(*args, classes=classes_in(args), **kwargs)

        call.jitted = jitted  # type: ignore[attr-defined]
        return call

    return decorate


def serializable(cls: type[T]) -> type[T]:
    """Lets a pytree class be an argument or result of a serialized `jax.export`, under its bare name."""
    name = f"jaxsample.{cls.__name__}"
    if issubclass(cls, tuple):
        return jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    return jax.export.register_pytree_node_serialization(
        cls, serialized_name=name, serialize_auxdata=pickle.dumps, deserialize_auxdata=pickle.loads
    )


def static_field(default: object = dataclasses.MISSING) -> Any:
    """Declares a field of a `pytree_dataclass` that is a part of the program, and not an array."""
    return flax.struct.field(pytree_node=False, default=default)


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def pytree_dataclass(cls: type[T]) -> type[T]:
    """Like `flax.struct.dataclass`, but its structure differs from that of any other class, in any `jit`."""
    cls = dataclasses.dataclass(frozen=True)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    dynamic = [field.name for field in fields if field.metadata.get("pytree_node", True)]
    static = [field.name for field in fields if field.name not in dynamic]

    def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
        children = [getattr(node, name) for name in dynamic]
        nested = tuple(classes_in(child) for child in children if callable(child))
        return children, (tuple(getattr(node, name) for name in static), tuple(filter(None, nested)))

    def flatten_with_keys(node: T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, data = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, dynamic), children, strict=True)), data

    def unflatten(data: tuple[Any, ...], children: Any) -> T:
        return cls(**dict(zip([*dynamic, *static], [*children, *data[0]], strict=True)))

    def to_state(node: T) -> dict[str, Any]:
        return {name: flax.serialization.to_state_dict(getattr(node, name)) for name in dynamic}

    def from_state(node: Any, state: dict[str, Any]) -> T:
        values = {
            name: flax.serialization.from_state_dict(getattr(node, name), state[name]) for name in dynamic
        }
        return dataclasses.replace(node, **values)

    def replace(node: Any, **changes: Any) -> T:
        """A copy with some fields changed."""
        return dataclasses.replace(node, **changes)

    cls.replace = replace  # type: ignore[attr-defined]
    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    flax.serialization.register_serialization_state(cls, to_state, from_state)
    return serializable(cls)
