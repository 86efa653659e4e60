"""Finding the shortest prefix that weighs enough, by bisection. Nothing is sorted."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.branching import select
from jaxsample._kernels.rules.exact_sum import only
from jaxsample._kernels.rules.row import INT_MAX, INT_MIN, INT_SUM, Row
from jaxsample._kernels.rules.tokens import ONE, ZERO, Token, constant


class _Search(NamedTuple):
    """It first narrows the bounds to the last token's `key`, and then to its negated id among the ties."""

    low: jax.Array
    high: jax.Array
    key: jax.Array
    is_among_ties: jax.Array


def end_of_prefix(
    row: Row,
    key_of: Callable[[Token], jax.Array],
    bounds: tuple[jax.Array, jax.Array],
    weight_of: Callable[[Token], Any],
    is_enough: Callable[[Any], jax.Array],
    is_wanted: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The key and the id of the place just after the prefix. If nothing is enough, all tokens are before it.

    After each probe, the bound that moves goes on to the nearest value that a token has. So the number of
    probes depends on the tokens, and not on the width of the bounds.

    Args:
        row: The tokens.
        key_of: An int32 for each token. They are ordered by falling key, and then by rising id.
        bounds: The least and the greatest key that the last token can have.
        weight_of: A count or a `Weight` for each token.
        is_enough: Whether a sum of those is enough. A sum of 0 is not.
        is_wanted: If it is False, the search makes no probe, and its result means nothing.
    """
    key_of = row.remember(key_of)

    def probe(halvings: int, search: _Search) -> _Search:
        low, high, key, is_among_ties = search
        middles = _middles(low, high, halvings)

        def terms(tokens: Token) -> tuple[Any, ...]:
            keys, weights = key_of(tokens), weight_of(tokens)
            place = jnp.where(keys >= key, jnp.where(keys == key, -tokens.id, ONE), INT_MAX.identity)
            values = jnp.where(is_among_ties, place, keys)
            return tuple(term for middle in middles for term in _sides(values, middle, weights))

        sums = row.reduce(terms, *[INT_MIN, INT_MAX, INT_SUM] * len(middles))
        for above, below, weight in zip(sums[::3], sums[1::3], sums[2::3], strict=True):
            low, high = select(is_enough(weight), (above, high), (low, jnp.minimum(high, below)))
        among_ties = _Search(constant(-int(row.vocab_size)), ZERO, low, constant(True))
        return select((low >= high) & ~is_among_ties, among_ties, _Search(low, high, key, is_among_ties))

    def is_unfinished(search: _Search) -> jax.Array:
        return ~search.is_among_ties | (search.low < search.high)

    finished = _Search(ONE, ONE, ONE, constant(True))
    start = select(is_wanted, _Search(*bounds, ZERO, constant(False)), finished)
    search = row.bisect(lambda n: lax.while_loop(is_unfinished, functools.partial(probe, n), start))
    return search.key, ONE - search.low


def _middles(low: jax.Array, high: jax.Array, halvings: int) -> list[jax.Array]:
    """In rising order, the points at which so many halvings divide a range."""
    if not halvings:
        return []
    middle = (low & high) + ((low ^ high) >> 1)
    return [*_middles(low, middle, halvings - 1), middle, *_middles(middle, high, halvings - 1)]


def _sides(values: jax.Array, middle: jax.Array, weights: Any) -> tuple[Any, ...]:
    """The values above a point, the others, and the weights of the former."""
    is_above = values > middle
    above = jnp.where(is_above, values, INT_MIN.identity)
    return above, jnp.where(~is_above, values, INT_MAX.identity), only(is_above, weights)
