"""The ids, logits and ranks that logprobs are made of."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.branching import select
from jaxsample._draw.seam import Ranking, RankingQuery
from jaxsample._draw.xla.lockstep import repeat, when
from jaxsample._draw.xla.row import Row
from jaxsample._draw.xla.truncation import HEAD, rank
from jaxsample._tokens import PAD


class _Columns(NamedTuple):
    ids: jax.Array
    logits: jax.Array
    ranks: jax.Array


def _spare(count: int) -> _Columns:
    return _Columns(
        jnp.full(count, PAD, jnp.int32), jnp.full(count, -jnp.inf, jnp.float32), jnp.zeros(count, jnp.int32)
    )


def rank_tokens(row: Row, token_id: jax.Array, query: RankingQuery, temperature: jax.Array) -> Ranking:
    """The chosen token's column, and then a row's listed ids if it has any, or else its first tokens."""
    columns, count = _spare(query.num_columns - 1), query.count
    # A pin may have capacity for every logprob, which takes a sort. A row that asks for few does without.
    if few := min(query.max_count, HEAD):
        columns = when(row, count > 0, lambda row: _first(row, count, few, columns), columns, likely=True)
    if query.max_count > few:
        columns = when(row, count > few, lambda row: _first(row, count, query.max_count, columns), columns)
    if query.listed is not None:
        columns = _listed(row, query.listed, columns)

    chosen = row.find(token_id)
    known_rank = jnp.where(columns.ids == token_id, columns.ranks, 0).max(initial=0)
    own_rank = when(row, known_rank == 0, lambda row: rank(row, chosen) + 1, known_rank)
    own = _Columns(token_id, chosen.logit, own_rank)
    columns = jax.tree.map(lambda one, others: jnp.concatenate([one[None], others]), own, columns)

    top, log_total = row.first.logit, jnp.float32(0)
    if query.normalize:
        log_total = jnp.log(row.shard.sum(jnp.exp((row.read_all().logit - top) / temperature).sum()))
    return Ranking(columns.ids, columns.logits, columns.ranks, top, log_total)


def _first(row: Row, count: jax.Array, width: int, columns: _Columns) -> _Columns:
    head, ranks = row.head(width), jnp.arange(1, width + 1, dtype=jnp.int32)
    first = select(
        (ranks <= count) & (head.logit > -np.inf), _Columns(head.id, head.logit, ranks), _spare(width)
    )
    return jax.tree.map(lambda old, new: old.at[:width].set(new), columns, first)


def _listed(row: Row, ids: jax.Array, columns: _Columns) -> _Columns:
    """Each rank takes a pass over the row, so only as many are made as the row has ids."""

    def rank_next(row: Row, state: tuple[jax.Array, _Columns]) -> tuple[jax.Array, _Columns]:
        place, columns = state
        token = row.find(ids[place])
        column = _Columns(token.id, token.logit, rank(row, token) + 1)
        return place + 1, jax.tree.map(lambda old, new: old.at[place].set(new), columns, column)

    count = (ids != PAD).sum(dtype=jnp.int32)
    return repeat(row, lambda state: state[0] < count, rank_next, (jnp.int32(0), columns))[1]
