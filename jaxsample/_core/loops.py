"""Loops that work on any mesh, and inside a caller's `shard_map`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.manual_axes import vary

T = TypeVar("T")


def repeat(condition: Callable[[T], jax.Array], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, whose state first takes the sharding that the body gives it, as its type must."""

    def settled(leaf: jax.Array, like: jax.core.ShapedArray) -> jax.Array:
        if like.sharding is not None and like.sharding.mesh.explicit_axes:
            leaf = jax.sharding.reshard(leaf, like.sharding)
        return vary(leaf, like.manual_axis_type.varying)

    def types(tree: T) -> list[jax.core.AbstractValue]:
        return [jax.typeof(leaf) for leaf in jax.tree.leaves(tree)]

    while True:
        before = types(state)
        after = jax.make_jaxpr(body)(state).out_avals
        leaves, tree = jax.tree.flatten(state)
        state = jax.tree.unflatten(tree, map(settled, leaves, after))
        if types(state) == before:
            return lax.while_loop(condition, body, state)


def max_over_devices(x: jax.Array) -> jax.Array:
    """The greatest value in a caller's `shard_map`. A model's collectives need all devices to loop alike."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return lax.pmax(vary(x.astype(jnp.int32), set(axes)), axes).astype(x.dtype) if axes else x
