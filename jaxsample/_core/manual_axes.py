"""Keeping the types that a caller's `shard_map` checks: over which mesh axes each value may vary."""

from collections.abc import Set
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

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


def retype(tree: T, axes: frozenset[str], num_copies: int = 1) -> T:
    """Declares that every leaf varies over just `axes`, at the border of code that does not track that.

    Unlike that of `vary`, its gradient is not summed over any devices. Where `num_copies` devices have each
    worked out what is now declared to be one value, they share its gradient.
    """

    def declare(leaf: jax.Array) -> jax.Array:
        if varying_axes(leaf) == axes and num_copies == 1:
            return leaf
        return _retype_p.bind(leaf, axes=axes, divisors=(1, num_copies))

    return jax.tree.map(declare, tree)


def _divided(x: jax.Array, *, axes: frozenset[str], divisors: tuple[int, int]) -> jax.Array:
    """The first divisor is the value's, and the second its gradient's."""
    return x if divisors[0] == 1 else x / divisors[0]


def _retyped(x: Any, *, axes: frozenset[str], divisors: tuple[int, int]) -> Any:
    return x.update(manual_axis_type=x.manual_axis_type.update(varying=axes))


def _transposed(
    cotangent: jax.Array, x: Any, *, axes: frozenset[str], divisors: tuple[int, int]
) -> list[Any]:
    return [_retype_p.bind(cotangent, axes=x.aval.manual_axis_type.varying, divisors=divisors[::-1])]


_retype_p = Primitive("retype")
_retype_p.def_impl(_divided)
_retype_p.def_abstract_eval(_retyped)
mlir.register_lowering(_retype_p, mlir.lower_fun(_divided, multiple_results=False))
batching.defvectorized(_retype_p)
ad.deflinear2(_retype_p, _transposed)
