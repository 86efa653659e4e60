"""A model with a cache that has a row for each of a pool's slots."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.pytrees import jit_by_class
from jaxsample._core.tokens import PAD
from jaxsample._generation.calling import call_model, has_place_for_each_position, new_cache
from jaxsample._generation.model import Cache, Model

Saved = dict[int, jax.Array]
"""Some leaves of a cache, by their place."""


class CachedModel:
    """Row `i` of the cache belongs to slot `i`."""

    def __init__(self, model: Model, rows: int, length: int, *, reads_drafts: bool) -> None:
        self.model, self.cache = model, new_cache(model, rows, length)
        self._is_rewritable = has_place_for_each_position(model, rows, length) if reads_drafts else []

    def insert(self, row: Cache, slot: int) -> None:
        """Gives a slot a one-row cache."""
        self.cache = _insert(self.cache, row, np.int32(slot))

    def read(self, tokens: np.ndarray, positions: np.ndarray) -> jax.Array:
        """Reads tokens `[B, T]`, padded with -1. The logits are `[B, T, V]`, or `[B, V]` if `T` is 1."""
        logits, self.cache = _forward(self.model, self.cache, tokens.clip(0), positions)
        return logits

    def save(self) -> Saved:
        """Copies of the leaves from which a later write would not remove a rejected draft."""
        leaves = jax.tree.leaves(self.cache)
        return {i: jnp.copy(leaf) for i, leaf in enumerate(leaves) if not self._is_rewritable[i]}

    def restore(self, saved: Saved) -> None:
        """Forgets what it has read since `save`."""
        leaves, tree = jax.tree.flatten(self.cache)
        self.cache = jax.tree.unflatten(tree, [saved.get(i, leaf) for i, leaf in enumerate(leaves)])


def read_next(
    model: Model, carry: tuple[Cache, jax.Array], tokens: jax.Array, is_running: jax.Array
) -> tuple[tuple[Cache, jax.Array], jax.Array]:
    """A model as the `forward` of `decode`. The carry is the cache, and the position of each row's token."""
    cache, positions = carry
    logits, cache = call_model(model, cache, tokens[:, None], jnp.where(is_running, positions, PAD)[:, None])
    return (cache, positions + 1), logits[:, 0]


# The model and the sampler compile apart, so that a change of either's shapes spares the other.
@jit_by_class(donate_argnums=[1])
def _forward(model: Model, cache: Cache, tokens: Any, positions: Any) -> tuple[jax.Array, Cache]:
    logits, cache = call_model(model, cache, tokens, positions)
    return logits[:, 0] if tokens.shape[1] == 1 else logits, cache


@jit_by_class(donate_argnums=[0])
def _insert(cache: Cache, row: Cache, slot: np.int32) -> Cache:
    return jax.tree.map(lambda rows, one: jax.lax.dynamic_update_slice_in_dim(rows, one, slot, 0), cache, row)
