"""Keeping the types that a caller's `shard_map` checks: over which mesh axes each value may vary."""

from collections.abc import Set
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")


def varying_axes(tree: Any) -> frozenset[str]:
    """The manual axes over which some leaf varies. Empty wherever that is not tracked."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def vary(tree: T, axes: Set[str]) -> T:
    """Marks every leaf as varying over `axes`. No value changes."""

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if axes else tree


def vary_like(tree: T, other: Any) -> T:
    """Gives the branches of a `cond`, or the ends of a loop, one type: that of a pytree's leaves together."""
    return vary(tree, varying_axes(other))
