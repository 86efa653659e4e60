"""Skipping work that no row needs."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.manual_axes import vary_like

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def any_row(wanted: jax.Array) -> jax.Array:
    """`wanted.any()`, taken over the axes of every enclosing `vmap` too, so that a branch stays a branch."""
    return wanted.any()


any_row.def_vmap(lambda _count, _is_batched, wanted: (any_row(wanted), False))


def if_any(wanted: jax.Array, f: Callable[[], T], otherwise: T, like: Any = ()) -> T:
    """`f()` if some row wants it, or else `otherwise`. `f` must be right for the other rows too.

    Inside a caller's `shard_map`, the result varies as `wanted` and `like` do.
    """
    like = wanted, like
    return lax.cond(any_row(wanted), lambda: vary_like(f(), like), lambda: vary_like(otherwise, like))


def if_any_or_on_gpu(wanted: jax.Array, f: Callable[[], T], otherwise: T, like: Any = ()) -> T:
    """`if_any` for light work. A GPU always does it, since its branches make the host wait."""
    on_gpu = lax.platform_dependent(cuda=lambda: jnp.bool_(True), default=lambda: jnp.bool_(False))
    return if_any(wanted | on_gpu, f, otherwise, like)


def if_any_with_effect(wanted: jax.Array, f: Callable[[], T], otherwise: T) -> T:
    """`if_any` for work with a side effect, as a loop of one trip or none. `vmap` allows none in a `cond`."""
    start = any_row(wanted), vary_like(otherwise, wanted)
    return lax.while_loop(lambda loop: loop[0], lambda loop: (~loop[0], vary_like(f(), wanted)), start)[1]


def select(condition: jax.Array, a: T, b: T) -> T:
    """`jnp.where` over two pytrees. The condition is a scalar, or has the leading axes of each leaf."""

    def where(x: jax.Array, y: jax.Array) -> jax.Array:
        rank = jnp.ndim(condition)
        if 0 < rank < jnp.ndim(x):
            return jnp.where(jnp.expand_dims(condition, range(rank, jnp.ndim(x))), x, y)
        return jnp.where(condition, x, y)

    return jax.tree.map(where, a, b)


def take(tree: T, index: Any) -> T:
    """Indexes the first axis of every leaf. The index is in range."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).at[index].get(wrap_negative_indices=False), tree)
