"""What the kernel reports beside the token: the parts of logprobs, and of a draw's statistics.

It writes sums, and only the columns that are in use. `call.py` takes logarithms and fills the other columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._draw.arithmetic import multiply
from jaxsample._draw.pallas.row import (
    END,
    FLOAT_MAX,
    FLOAT_SUM,
    INF,
    INT_MIN,
    INT_SUM,
    NO_ID,
    ONE,
    ZERO,
    Head,
    Ref,
    Row,
    Token,
    View,
)
from jaxsample._draw.pallas.truncation import Truncation
from jaxsample._draw.seam import RankingQuery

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


class StatsParts(NamedTuple):
    """Sums over the kept tokens of `2**-depth` and of `depth * 2**-depth`, and the chosen token's depth."""

    total: Ref
    total_depth: Ref
    depth: Ref
    num_kept: Ref
    kept_ids: Ref | None


def write_ranking(out: RankingParts, query: RankingQuery, kept: Truncation, token_id: jax.Array) -> None:
    """Ranks the tokens that `kept` keeps, at its temperature. The others are at -inf."""
    row = kept.row

    def processed(tokens: Token) -> Token:
        return Token(jnp.where(kept.keeps(tokens), tokens.logit, -INF), tokens.id)

    out.top[...] = kept.first.logit
    if query.normalize:
        (out.total[...],) = row.reduce(
            kept.view, lambda tokens: (jnp.exp2(-_depth(kept, tokens)),), FLOAT_SUM
        )

    def write(column: jax.Array, token: Token, rank: jax.Array) -> None:
        out.ids[column], out.logits[column], out.ranks[column] = token.id, token.logit, rank

    head = row.gather(jnp.maximum(query.count, _LIKELY_BLOCKS))
    num_first = _list_first(row, head, query.count, kept.keeps, lambda rank, token: write(rank, token, rank))

    def listed(column: jax.Array) -> jax.Array:
        """The id for a column, or -1 if it is past the list."""
        if query.listed is None:
            return jnp.where(column == 0, token_id, np.int32(-1))
        (size,) = query.listed.shape
        own = query.listed[jnp.clip(column - ONE, ZERO, np.int32(size - 1))]
        return jnp.where(column == 0, token_id, jnp.where(column <= size, own, np.int32(-1)))

    def rank_listed(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        column, listed_id = state
        token = processed(Token(row.logit_of(listed_id), listed_id))
        view = row.view(head, token.is_before(head.horizon) & (token.logit > -INF))
        (before,) = row.reduce(view, lambda tokens: (_count(processed(tokens).is_before(token)),), INT_SUM)
        write(column, token, before + ONE)
        return column + ONE, listed(column + ONE)

    num_listed, _ = lax.while_loop(lambda state: state[1] >= 0, rank_listed, (ZERO, token_id))
    out.num_filled[...] = num_first + num_listed


def write_stats(out: StatsParts, kept: Truncation, token_id: jax.Array) -> None:
    """Measures the distribution of the tokens that `kept` keeps."""
    row = kept.row

    def terms(tokens: Token) -> tuple[jax.Array, ...]:
        depth = _depth(kept, tokens)
        weight = jnp.exp2(-depth)
        return weight, jnp.where(weight > 0, multiply(weight, depth), weight), _count(kept.keeps(tokens))

    total, total_depth, num_kept = row.reduce(kept.view, terms, FLOAT_SUM, FLOAT_SUM, INT_SUM)
    out.total[...], out.total_depth[...], out.num_kept[...] = total, total_depth, num_kept
    out.depth[...] = _depth(kept, Token(row.logit_of(token_id), token_id))
    if (kept_ids := out.kept_ids) is not None:

        def write(rank: jax.Array, token: Token) -> None:
            kept_ids[rank - ONE] = token.id

        count = jnp.minimum(num_kept, np.int32(kept_ids.shape[0]))
        _list_first(row, row.gather(count), count, kept.keeps, write)


def _list_first(
    row: Row,
    head: Head,
    count: jax.Array,
    keeps: Callable[[Token], jax.Array],
    write: Callable[[jax.Array, Token], None],
) -> jax.Array:
    """Writes up to `count` first tokens, with their ranks from 1, and says how many `keeps` let through."""
    view = View(True, ZERO, head.size)

    def after(last: Token) -> Token:
        def logits(tokens: Token) -> jax.Array:
            return jnp.where(last.is_before(tokens), tokens.logit, -INF)

        (logit,) = row.reduce(view, lambda tokens: (logits(tokens),), FLOAT_MAX)
        (token_id,) = row.reduce(
            view, lambda tokens: (jnp.where(logits(tokens) == logit, tokens.id, NO_ID),), INT_MIN
        )
        return Token(logit, token_id)

    def write_next(state: tuple[jax.Array, Token]) -> tuple[jax.Array, Token]:
        written, last = state
        token = after(last)
        is_kept = keeps(token)
        lax.cond(is_kept, lambda: write(written + ONE, token), lambda: None)
        return written + _count(is_kept), Token(jnp.where(is_kept, token.logit, END.logit), token.id)

    def wants_more(state: tuple[jax.Array, Token]) -> jax.Array:
        return (state[0] < count) & (state[1].logit > -INF)

    return lax.while_loop(wants_more, write_next, (ZERO, Token(INF, ZERO)))[0]


def _depth(kept: Truncation, tokens: Token) -> jax.Array:
    """Depths as reports have them: unlike the draw, they do not take a tiny gap for 0."""
    return jnp.where(kept.keeps(tokens), multiply(kept.first.logit - tokens.logit, kept.filters.scale), INF)


def _count(condition: jax.Array) -> jax.Array:
    return condition.astype(np.int32)
