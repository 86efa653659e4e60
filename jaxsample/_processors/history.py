"""A row's tokens so far, read where they lie."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._draw.manual_axes import vary_like
from jaxsample._tokens import PAD, Tokens

T = TypeVar("T")


class _Part(NamedTuple):
    table: jax.Array
    row: jax.Array
    length: jax.Array


@dataclasses.dataclass(frozen=True)
class History:
    """Rows of token buffers, end to end. Nothing is copied, so a buffer's capacity costs no time."""

    parts: tuple[_Part, ...]
    tokens_per_trip: int

    @classmethod
    def of(cls, tokens: Tokens, row: jax.Array, tokens_per_trip: int) -> Self:
        """One row of a batch `[B, capacity]`."""
        length = jnp.clip(tokens.length[row], 0, tokens.ids.shape[1]).astype(jnp.int32)
        return cls((_Part(tokens.ids, row, length),) if tokens.ids.size else (), tokens_per_trip)

    def __add__(self, other: "History") -> "History":
        return History(self.parts + other.parts, self.tokens_per_trip)

    def followed_by(self, ids: jax.Array, count: jax.Array) -> "History":
        """This history, and then the first `count` of some ids `[n]`."""
        return (
            History((*self.parts, _Part(ids[None], jnp.int32(0), count)), self.tokens_per_trip)
            if ids.size
            else self
        )

    @property
    def length(self) -> jax.Array:
        return sum((part.length for part in self.parts), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return sum(part.table.shape[1] for part in self.parts)

    def at(self, places: jax.Array) -> jax.Array:
        """The ids at some places; -1 before the start and past the end."""
        ids = jnp.full_like(places, PAD)
        for table, row, length in self.parts:
            found = table.at[row, places].get(mode="clip", wrap_negative_indices=False).astype(jnp.int32)
            ids = jnp.where((places >= 0) & (places < length), found, ids)
            places = places - length
        return ids

    def tokens(self) -> Tokens:
        return Tokens(self.at(jnp.arange(self.capacity, dtype=jnp.int32)), self.length)

    def fold(self, f: Callable[[T, jax.Array], T], state: T) -> T:
        """Calls `state = f(state, places)` on runs of places that cover the history once."""
        places = jnp.arange(min(self.capacity, self.tokens_per_trip), dtype=jnp.int32)
        if len(places) == self.capacity:
            return f(state, places)
        trips = (self.length + len(places) - 1) // len(places)
        state = vary_like(state, self.parts)
        return lax.fori_loop(
            jnp.int32(0), trips, lambda trip, state: f(state, trip * len(places) + places), state
        )

    def last_start(self, pattern: jax.Array, before: jax.Array) -> jax.Array:
        """The last place under `before` at which a whole copy of `pattern` begins, or -1."""

        def search(last: jax.Array, places: jax.Array) -> jax.Array:
            windows = self.at(places[None] + jnp.arange(len(pattern), dtype=jnp.int32)[:, None])
            found = (windows == pattern[:, None]).all(0) & (places < before)
            return jnp.maximum(last, jnp.where(found, places, -1).max(initial=-1))

        return self.fold(search, vary_like(jnp.int32(-1), pattern))
