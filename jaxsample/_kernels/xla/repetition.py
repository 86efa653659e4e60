"""The search of `repetition_detection`, as an XLA loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.branching import select
from jaxsample._core.id_lists import IdLists
from jaxsample._core.manual_axes import vary_like

_TILE = 32  # The bits of a uint32.


class _Search(NamedTuple):
    """Each row tries a tile of pattern sizes at a time, from `first_size`, and compares back from the end.

    Bit `i` of `has_failed` is set once the size `first_size + i` is ruled out.
    """

    first_size: jax.Array
    num_compared: jax.Array
    has_failed: jax.Array

    @property
    def least_size(self) -> jax.Array:
        """The least size that is not ruled out."""
        lowest_run = self.has_failed & ~(self.has_failed + 1)
        return self.first_size + lax.population_count(lowest_run).astype(jnp.int32)


def ends_in_copies(ids: IdLists, min_size: jax.Array, max_size: jax.Array, copies: jax.Array) -> jax.Array:
    """Whether each list ends with `copies` of one pattern, whose size is in a range. All are `[R]`.

    `min_size` is at least 1, and the copies of a pattern of `max_size` fit in the list.
    """

    def start_at(size: jax.Array) -> _Search:
        too_large = ~jnp.uint32(0) << (max_size - size + 1).clip(0, _TILE).astype(jnp.uint32)
        return _Search(size, jnp.zeros_like(size), too_large)

    def is_searching(search: _Search) -> jax.Array:
        return (search.least_size <= max_size) & (search.num_compared < search.least_size * (copies - 1))

    def compare(search: _Search) -> _Search:
        tile = jnp.arange(_TILE, dtype=jnp.int32)[None]
        sizes, back = search.first_size[:, None] + tile, search.num_compared[:, None] + tile
        spans = sizes * (copies[:, None] - 1)
        places = (ids.length[:, None] - 1 - back)[:, None]
        differs = (ids.at(places) != ids.at(places - sizes[..., None])) & (back[:, None] < spans[..., None])
        bits = differs.astype(jnp.uint32) << tile[..., None].astype(jnp.uint32)
        has_failed = search.has_failed | lax.reduce_or(bits, (1, 2))
        further = _Search(search.first_size, search.num_compared + _TILE, has_failed)
        next_tile = start_at(search.first_size + _TILE)
        return select(is_searching(search), select(~has_failed == 0, next_tile, further), search)

    start = vary_like(start_at(jnp.minimum(min_size, max_size + 1)), (max_size, ids))  # No sum overflows.
    return lax.while_loop(lambda search: is_searching(search).any(), compare, start).least_size <= max_size
