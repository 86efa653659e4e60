"""The search of `repetition_detection`, as an XLA loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.branching import select
from jaxsample._core.id_lists import IdLists
from jaxsample._core.manual_axes import vary_like

_TILE = 32


class _Search(NamedTuple):
    """Each row tries a tile of pattern sizes at a time, from `first_size`, and compares back from the end."""

    first_size: jax.Array
    num_compared: jax.Array
    has_failed: jax.Array
    is_found: jax.Array


def ends_in_copies(ids: IdLists, min_size: jax.Array, max_size: jax.Array, copies: jax.Array) -> jax.Array:
    """Whether each list ends with `copies` of one pattern, whose size is in a range. All are `[R]`.

    `min_size` is at least 1, and the copies of a pattern of `max_size` fit in the list.
    """
    length, tile = ids.length, jnp.arange(_TILE, dtype=jnp.int32)[None]

    def is_searching(search: _Search) -> jax.Array:
        return (search.first_size <= max_size) & ~search.is_found

    def compare(search: _Search) -> _Search:
        sizes, back = search.first_size[:, None] + tile, search.num_compared[:, None] + tile
        spans = jnp.minimum(sizes, max_size[:, None]) * (copies[:, None] - 1)
        places = (length[:, None] - 1 - back)[:, None]
        differs = ids.at(places) != ids.at(places - sizes[..., None])
        has_failed = search.has_failed | (differs & (back[:, None] < spans[..., None])).any(2)
        has_failed |= sizes > max_size[:, None]
        moves_on, num_compared = has_failed.all(1), search.num_compared + _TILE
        advanced = _Search(
            jnp.where(moves_on, search.first_size + _TILE, search.first_size),
            jnp.where(moves_on, 0, num_compared),
            has_failed & ~moves_on[:, None],
            (~has_failed & (spans <= num_compared[:, None])).any(1),
        )
        return select(is_searching(search), advanced, search)

    nowhere = jnp.zeros((len(length), _TILE), bool)
    start = _Search(min_size, jnp.zeros_like(length), nowhere, nowhere[:, 0])
    start = vary_like(start, (max_size, ids))
    return lax.while_loop(lambda search: is_searching(search).any(), compare, start).is_found
