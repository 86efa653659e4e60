"""What the kernel reports beside the token: the parts of logprobs, and of a draw's statistics.

It writes sums, and only the columns that are in use. `call.py` takes logarithms and fills the other columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import multiply
from jaxsample._core.branching import select
from jaxsample._kernels.interface import RankingQuery
from jaxsample._kernels.pallas.cutting import KeptRow
from jaxsample._kernels.pallas.row import Head, Ref, Row
from jaxsample._kernels.rules.row import FLOAT_MAX, FLOAT_SUM, INT_SUM, first_where
from jaxsample._kernels.rules.tokens import INF, ONE, START, ZERO, Token

# The chosen token is usually in so many best blocks, and is then ranked without a pass over the row.
_LIKELY_BLOCKS = np.int32(16)


class RankingParts(NamedTuple):
    """A `Ranking` whose first `num_filled` columns are written, and whose `total` is not yet a logarithm."""

    ids: Ref
    logits: Ref
    ranks: Ref
    num_filled: Ref
    top: Ref
    total: Ref


class MassParts(NamedTuple):
    """Of the given logits: the kept ones' greatest less the greatest of all, and the total below each."""

    gap: Ref
    kept_total: Ref
    total: Ref


class StatsParts(NamedTuple):
    """Sums over the kept tokens of `2**-depth` and of `depth * 2**-depth`, and the chosen token's depth.

    A set that fits has its `kept_ids` written, if those are there, and any other its `kept_mass`.
    """

    total: Ref
    total_depth: Ref
    depth: Ref
    num_kept: Ref
    kept_ids: Ref | None
    kept_mass: MassParts | None


def write_ranking(out: RankingParts, query: RankingQuery, left: KeptRow, token_id: jax.Array) -> None:
    """Ranks the kept tokens, at their temperature. The others are at -inf."""
    row = left.row

    def processed(tokens: Token) -> Token:
        return Token(jnp.where(left.keeps(tokens), tokens.logit, -INF), tokens.id)

    out.top[...] = left.kept.first.logit
    if query.normalize:
        (out.total[...],) = row.reduce(lambda tokens: (jnp.exp2(-_depth(left, tokens)),), FLOAT_SUM)

    def write(column: jax.Array, token: Token, rank: jax.Array) -> None:
        out.ids[column], out.logits[column], out.ranks[column] = token.id, token.logit, rank

    head = left.head(jnp.maximum(query.count, _LIKELY_BLOCKS))
    num_first = _list_first(left, head, query.count, lambda rank, token: write(rank, token, rank))

    def listed(column: jax.Array) -> jax.Array:
        """The id for a column, or -1 if it is past the list."""
        if query.listed is None:
            return jnp.where(column == 0, token_id, np.int32(-1))
        (size,) = query.listed.shape
        own = query.listed[jnp.clip(column - ONE, ZERO, np.int32(size - 1))]
        return jnp.where(column == 0, token_id, jnp.where(column <= size, own, np.int32(-1)))

    def rank_listed(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        column, listed_id = state
        token = processed(row.find(listed_id))
        view = row.view_of(head, token.is_before(head.complete_until) & (token.logit > -INF))
        (before,) = row.over(view).reduce(
            lambda tokens: (_count(processed(tokens).is_before(token)),), INT_SUM
        )
        write(column, token, before + ONE)
        return column + ONE, listed(column + ONE)

    num_listed, _ = lax.while_loop(lambda state: state[1] >= 0, rank_listed, (ZERO, token_id))
    out.num_filled[...] = num_first + num_listed


def write_stats(out: StatsParts, left: KeptRow, token_id: jax.Array) -> jax.Array:
    """Measures the distribution of the kept tokens, and gives their number."""

    def terms(tokens: Token) -> tuple[jax.Array, ...]:
        depth = _depth(left, tokens)
        weight = jnp.exp2(-depth)
        return weight, jnp.where(weight > 0, multiply(weight, depth), weight), left.counts(tokens)

    total, total_depth, num_kept = left.row.reduce(terms, FLOAT_SUM, FLOAT_SUM, INT_SUM)
    out.total[...], out.total_depth[...], out.num_kept[...] = total, total_depth, num_kept
    out.depth[...] = _depth(left, left.row.find(token_id))
    return num_kept


def write_kept_ids(out: Ref | None, left: KeptRow, num_kept: jax.Array) -> None:
    if out is None:
        return

    def write(rank: jax.Array, token: Token) -> None:
        out[rank - ONE] = token.id

    _list_first(left, left.head(num_kept), num_kept, write)


def write_kept_mass(out: MassParts, left: KeptRow, given: Row) -> None:
    """Each sum starts from its own greatest logit, since a mask can leave only very unlikely tokens."""
    Pair = tuple[jax.Array, ...]

    def both(tokens: Token, own: Token) -> Pair:
        return jnp.where(left.keeps(tokens), own.logit, -INF), own.logit

    def raise_tops(tops: Pair, tokens: Token, own: Token) -> Pair:
        return tuple(jnp.maximum(top, FLOAT_MAX(x)) for top, x in zip(tops, both(tokens, own), strict=True))

    def add(totals: Pair, tokens: Token, own: Token) -> Pair:
        return tuple(
            total + FLOAT_SUM(jnp.exp2(multiply(logits - top, left.kept.scale)))
            for total, top, logits in zip(totals, tops, both(tokens, own), strict=True)
        )

    lowest: Pair = (-INF, -INF)
    zeros: Pair = (jnp.float32(0),) * 2
    tops = left.row.fold_beside(given, raise_tops, lowest)
    out.gap[...] = jnp.where(tops[0] > -INF, tops[0] - tops[1], -INF)
    out.kept_total[...], out.total[...] = left.row.fold_beside(given, add, zeros)


def _list_first(
    left: KeptRow, head: Head, count: jax.Array, write: Callable[[jax.Array, Token], None]
) -> jax.Array:
    """Writes up to `count` first kept tokens, with their ranks from 1, and says how many there were.

    It goes on to the whole row only if a cut has taken tokens from the front.
    """

    def write_next(state: tuple[jax.Array, Token, jax.Array]) -> tuple[jax.Array, Token, jax.Array]:
        written, last, is_on_chip = state
        row = left.row.over(left.row.view_of(head, is_on_chip))
        token = first_where(row, lambda tokens: left.keeps(tokens) & last.is_before(tokens))
        is_sure = ~is_on_chip | left.lies_in(head) | token.is_before(head.complete_until)
        is_found = is_sure & (token.logit > -INF)
        row.when(is_found, lambda: write(written + ONE, token), None)
        return written + _count(is_found), select(is_sure, token, last), is_on_chip & is_sure

    def wants_more(state: tuple[jax.Array, Token, jax.Array]) -> jax.Array:
        return (state[0] < count) & (state[1].logit > -INF)

    return lax.while_loop(wants_more, write_next, (ZERO, START, jnp.bool_(True)))[0]


def _depth(left: KeptRow, tokens: Token) -> jax.Array:
    """Depths as reports have them: unlike the draw, they do not take a tiny gap for 0."""
    return jnp.where(left.keeps(tokens), multiply(left.kept.first.logit - tokens.logit, left.kept.scale), INF)


def _count(condition: jax.Array) -> jax.Array:
    return condition.astype(np.int32)
