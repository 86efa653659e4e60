"""Finding the ids that would extend a repeat, as `Repeats` defines them, in a few passes over the list.

Everything here reads a list backward, from its last id. A repeat is then a copy of the first ids at some
shift, and the id that would extend it lies just before that shift.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import multiply
from jaxsample._core.manual_axes import vary_like
from jaxsample._core.tokens import PAD
from jaxsample._kernels.edits import Edit, Operation, Repeats

_MAX_PENALTY = np.float32(2.0**100)


def find_repeats(edit: Edit) -> tuple[jax.Array, jax.Array]:
    """Each place's id if it extends a repeat, or else -1, and by how much that repeat exceeds the shortest.

    Both are int32 `[R, capacity]`.
    """
    repeats = edit.repeats
    assert repeats is not None
    size = jnp.where(edit.used, jnp.minimum(edit.ids.length, repeats.window), 0)[:, None]
    places = jnp.arange(edit.ids.capacity + 1, dtype=jnp.int32)[None]
    ids = edit.ids.at(edit.ids.length[:, None] - 1 - places)

    is_breaker = _is_in_mask(ids, repeats.breaker_mask)
    ends_a_breaker = is_breaker | _ends_a_sequence(ids, size, repeats)
    longest = jnp.minimum(jnp.where(ends_a_breaker, places, size).min(1, keepdims=True), size)
    shortest = repeats.shortest[:, None]
    if edit.operation == Operation.BAN_REPEATS:  # A longer repeat makes no difference.
        longest = jnp.minimum(longest, shortest)
    excess = _copy_lengths(ids, size, longest)[:, 1:] - shortest
    is_spared = is_breaker | _is_listed(ids, repeats.spared_ids)
    counts = (excess >= 0) & (~is_spared & (places < size))[:, :-1]
    return jnp.where(counts, ids[:, :-1], PAD), excess


def repeat_penalty(amounts: jax.Array, exponent: jax.Array) -> jax.Array:
    """`amounts[:, 0] * amounts[:, 1] ** exponent`, by squaring, for exponents `[R, n]` of up to `n`."""
    penalty, base = jnp.minimum(amounts[:, :1], _MAX_PENALTY), amounts[:, 1:]
    for bit in range(exponent.shape[1].bit_length()):
        product = jnp.minimum(multiply(penalty, base), _MAX_PENALTY)
        penalty = jnp.where((exponent >> bit) & 1 == 1, product, penalty)
        base = jnp.minimum(multiply(base, base), _MAX_PENALTY)
    return penalty


class _Search(NamedTuple):
    """The open shifts are all those that match at least `known` ids. The others' `lengths` are final."""

    lengths: jax.Array
    is_open: jax.Array
    known: jax.Array


def _copy_lengths(ids: jax.Array, size: jax.Array, longest: jax.Array) -> jax.Array:
    """For each shift, how far the first `size` ids from there are a copy of the first ones, up to `longest`.

    A pass compares every place with the start, as seen from the nearest open shift. Comparing can run on
    from one open shift into the next only if they are as far apart as the first two, `p`. So it finds how
    far each open shift follows the first `p` ids, repeated. Shift 0 does so up to some point, and a shift
    that stops sooner is settled. The others stay open, with at least `p` more ids known.

    A loop is settled as soon as `p` is its period. `known` grows at least as the Fibonacci numbers do,
    so no list takes more than a logarithmic number.
    """
    places = jnp.arange(ids.shape[1], dtype=jnp.int32)[None]

    def read(at: jax.Array) -> jax.Array:
        return jnp.take_along_axis(ids, at, axis=1, mode="clip", wrap_negative_indices=False)

    def is_unfinished(search: _Search) -> jax.Array:
        return (search.is_open[:, 1:] & (search.known < longest)).any()

    def compare(search: _Search) -> _Search:
        lengths, is_open, known = search
        nearest = lax.cummax(jnp.where(is_open, places, 0), axis=1)
        ahead = places + known
        stops = (ahead >= size) | (read(ahead) != read(ahead - nearest))
        follows = lax.cummin(jnp.where(stops, ahead, 2 * ids.shape[1]), axis=1, reverse=True) - places
        known = follows[:, :1]
        lengths = jnp.where(is_open, jnp.minimum(follows, known), lengths)
        return _Search(lengths, is_open & (follows >= known), known)

    is_open = (ids == ids[:, :1]) & (places < size)
    start = vary_like(_Search(is_open.astype(jnp.int32), is_open, jnp.ones_like(size)), (ids, longest))
    return jnp.minimum(lax.while_loop(is_unfinished, compare, start).lengths, longest)


def _is_in_mask(ids: jax.Array, mask: jax.Array | None) -> jax.Array:
    if mask is None:
        return jnp.zeros(ids.shape, bool)
    words = jnp.take_along_axis(mask, ids >> 5, 1, mode="fill", fill_value=0, wrap_negative_indices=False)
    return (words >> (ids & 31).astype(jnp.uint32)) & 1 == 1


def _is_listed(ids: jax.Array, listed: jax.Array | None) -> jax.Array:
    """Which of each row's ids are in its list. It takes a pass for each id, and none for the padding."""
    nowhere = jnp.zeros(ids.shape, bool)
    if listed is None:
        return nowhere

    def advance(index: jax.Array, found: jax.Array) -> jax.Array:
        return found | (ids == lax.dynamic_index_in_dim(listed, index, axis=1))

    trips = jnp.where(listed >= 0, jnp.arange(1, listed.shape[1] + 1, dtype=jnp.int32)[None], 0).max()
    return lax.fori_loop(vary_like(jnp.int32(0), trips), trips, advance, vary_like(nowhere, (ids, listed)))


def _ends_a_sequence(ids: jax.Array, size: jax.Array, repeats: Repeats) -> jax.Array:
    """Which places hold the last id of a whole breaker sequence. It takes a pass for each of their ids."""
    wanted, remaining, nowhere = repeats.breaker_ids, repeats.breaker_remaining, jnp.zeros(ids.shape, bool)
    if wanted is None or remaining is None:
        return nowhere
    is_read = jnp.arange(ids.shape[1], dtype=jnp.int32)[None] < size

    def advance(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        may_follow, found = state  # The places at which the sequence's earlier ids come just before.
        token, left = (lax.dynamic_index_in_dim(x, index, axis=1) for x in (wanted, remaining))
        matches = may_follow & is_read & (ids == token)
        return (left == 0) | jnp.pad(matches[:, 1:], [(0, 0), (0, 1)]), found | (matches & (left == 0))

    trips = ((remaining >= 0) & (size > 0)).sum(1, dtype=jnp.int32).max()
    start = vary_like((~nowhere, nowhere), (ids, size, repeats))
    return lax.fori_loop(vary_like(jnp.int32(0), trips), trips, advance, start)[1]
