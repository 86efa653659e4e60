"""Comparing users' objects, which may hold arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np


def equal(one: Any, other: Any) -> bool:
    """`one == other`, where arrays at any depth are equal if their shapes and values are."""
    if one is other:
        return True
    try:
        return bool(one == other)
    except (TypeError, ValueError):  # Somewhere inside, `==` gave an array and not one bool.
        pass
    if hasattr(one, "shape") or hasattr(other, "shape"):
        try:
            one, other = (value if hasattr(value, "shape") else np.asarray(value) for value in (one, other))
            return one.shape == other.shape and bool((one == other).all())
        except (TypeError, ValueError):  # A tracer has no values yet, and a ragged list no shape.
            return False
    if type(one) is not type(other):
        return False
    parts, other_parts = _parts(one), _parts(other)
    if not parts or parts.keys() != other_parts.keys():
        return False
    return all(equal(part, other_parts[name]) for name, part in parts.items())


def _parts(value: Any) -> Mapping[Any, Any]:
    if dataclasses.is_dataclass(value):
        return {spec.name: getattr(value, spec.name) for spec in dataclasses.fields(value) if spec.compare}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
