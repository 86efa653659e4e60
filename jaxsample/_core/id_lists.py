"""A list of token ids for each row, read where it lies."""

from typing import NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.manual_axes import vary_like
from jaxsample._core.tokens import PAD, Tokens, to_int32

_RUN = 256


class Segment(NamedTuple):
    """For each row `r`, the ids `table[index[r], : length[r]]`.

    Attributes:
        table: int32 `[S, capacity]`, with a capacity of at least 1.
        index: int32 `[R]`, in `[0, S)`.
        length: int32 `[R]`, in `[0, capacity]`.
    """

    table: jax.Array
    index: jax.Array  # type: ignore[assignment]
    length: jax.Array


@flax.struct.dataclass
class IdLists:
    """Each row's segments, end to end, such as its prompt, its output and its drafts.

    Joining copies nothing, so a kernel pays for a history's length and not for its buffer's capacity. A list
    may hold padding, which is any id outside the vocabulary.
    """

    segments: tuple[Segment, ...]

    @classmethod
    def of(cls, ids: jax.Array, length: jax.Array | None = None) -> Self:
        """From ids `[R, n]`: all of each row, or its first `length` `[R]`."""
        rows, capacity = ids.shape
        length = jnp.full(rows, capacity, jnp.int32) if length is None else length
        return cls.of_tokens(Tokens(ids, length), jnp.arange(rows, dtype=jnp.int32))

    @classmethod
    def of_tokens(cls, tokens: Tokens, index: jax.Array) -> Self:
        """Some rows `[R]` of token buffers `[S, capacity]`."""
        table, capacity = to_int32(tokens.ids), tokens.ids.shape[1]
        length = to_int32(tokens.length.at[index].get(mode="clip")).clip(0, capacity)
        return cls(
            (Segment(table if capacity else jnp.full((len(table), 1), PAD, jnp.int32), index, length),)
        )

    def __add__(self, other: "IdLists") -> "IdLists":
        return IdLists(self.segments + other.segments)

    @property
    def length(self) -> jax.Array:
        """int32 `[R]`."""
        first, *others = self.segments
        return sum((segment.length for segment in others), first.length)

    @property
    def capacity(self) -> int:
        return sum(segment.table.shape[1] for segment in self.segments)

    def at(self, places: jax.Array) -> jax.Array:
        """The ids at some places `[R, ...]`, or `[1, ...]` for the same in each row. -1 outside a list."""
        ids = jnp.int32(PAD)
        for table, *per_row in self.segments:
            index, length = (x.reshape(-1, *[1] * (places.ndim - 1)) for x in per_row)
            found = table.at[index, places].get(mode="clip", wrap_negative_indices=False)
            ids = jnp.where((places >= 0) & (places < length), found, ids)
            places = places - length
        return ids

    def last(self, count: int) -> jax.Array:
        """The last ids, `[R, count]`, padded on the left with -1."""
        return self.at(self.length[:, None] + jnp.arange(-count, 0, dtype=jnp.int32)[None])

    def last_start(self, pattern: jax.Array, before: jax.Array) -> jax.Array:
        """The last place under `before` `[R]` at which a copy of `pattern` `[R or 1, n]` begins, or -1."""

        def search(places: jax.Array) -> jax.Array:
            windows = self.at(
                places[None, None] + jnp.arange(pattern.shape[1], dtype=jnp.int32)[None, :, None]
            )
            found = (windows == pattern[:, :, None]).all(1) & (places[None] < before[:, None])
            return jnp.where(found, places[None], -1).max(1)

        def at_once() -> jax.Array:
            return search(jnp.arange(self.capacity, dtype=jnp.int32))

        def in_runs() -> jax.Array:  # So that a CPU pays for the lists' length, and not for their capacity.
            run = jnp.arange(_RUN, dtype=jnp.int32)
            return lax.fori_loop(
                jnp.int32(0),
                (self.length.max() + _RUN - 1) // _RUN,
                lambda trip, last: jnp.maximum(last, search(trip * _RUN + run)),
                vary_like(jnp.full_like(before, -1), (self, pattern)),
            )

        return at_once() if self.capacity <= _RUN else lax.platform_dependent(cpu=in_runs, default=at_once)

    def scattered(self, window: jax.Array | None = None) -> jax.Array:
        """The ids, or the last `window` `[R]`, in `[R, capacity]` with gaps of -1. Quicker than `tokens`."""
        parts, start = [], None if window is None else self.length - window
        for table, index, length in self.segments:
            places = jnp.arange(table.shape[1], dtype=jnp.int32)[None]
            is_listed = places < length[:, None]
            if start is not None:
                is_listed, start = is_listed & (places >= start[:, None]), start - length
            parts.append(jnp.where(is_listed, table.at[index].get(mode="clip"), PAD))
        return jnp.concatenate(parts, axis=1)

    def tokens(self) -> Tokens:
        """The lists as one buffer, `[R, capacity]`."""
        if len(self.segments) == 1:
            return Tokens(self.scattered(), self.length)
        return Tokens(self.at(jnp.arange(self.capacity, dtype=jnp.int32)[None]), self.length)
