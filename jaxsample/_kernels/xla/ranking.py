"""The ids, logits and ranks that logprobs are made of."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsample._core.branching import if_any, select
from jaxsample._core.tokens import PAD
from jaxsample._kernels.interface import Ranking, RankingQuery
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.kept import Kept
from jaxsample._kernels.rules.row import FLOAT_SUM, INT_SUM
from jaxsample._kernels.rules.tokens import Token
from jaxsample._kernels.xla.kept_rows import KeptRows
from jaxsample._kernels.xla.row import ArrayRow
from jaxsample._kernels.xla.table import HEAD
from jaxsample._kernels.xla.whole_rows import until_done


class _Columns(NamedTuple):
    ids: jax.Array
    logits: jax.Array
    ranks: jax.Array


_SPARE = _Columns(PAD, -jnp.inf, 0)  # type: ignore[arg-type]


def rank_tokens(rows: KeptRows, token_ids: jax.Array, query: RankingQuery, is_wanted: jax.Array) -> Ranking:
    """The chosen token's column, and then a row's listed ids if it has any, or else its first tokens."""
    head, width = rows.first_tokens(HEAD), query.num_columns - 1
    others = _first(head, query.count, width)
    if query.max_count > HEAD:  # A pin may have room for every logprob, which takes a sort.
        wants_many = is_wanted & (query.count > HEAD)

        def many() -> _Columns:
            return _first(rows.first_tokens(query.max_count), query.count, width)

        others = if_any(wants_many, many, others, like=rows.table.logits)

    asked = token_ids[:, None]
    if query.listed is not None:
        asked = jnp.concatenate([asked, query.listed], axis=1)
    tokens = rows.find(jnp.where(is_wanted[:, None], asked, PAD))
    is_same = (tokens.id[:, :, None] == head.id[:, None]) & (head.logit[:, None] > -jnp.inf)
    ranks = jnp.where(is_same, jnp.arange(1, HEAD + 1, dtype=jnp.int32)[None, None], 0).max(2)
    ranks = _with_missing_ranks(
        rows, tokens, jnp.where(tokens.id == PAD, PAD, ranks), query.listed is not None
    )
    ranked = jax.tree.map(lambda x: _padded(x, width + 1, PAD), _Columns(tokens.id, tokens.logit, ranks))
    columns = select(ranked.ids != PAD, ranked, jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (1, 0)]), others))

    log_total = jnp.zeros_like(rows.kept.scale)
    if query.normalize:
        log_total = rows.each(is_wanted, _log_total, None, log_total, is_certain=True)
    return select(
        is_wanted,
        Ranking(columns.ids, columns.logits, columns.ranks, rows.kept.first.logit, log_total),
        query.nothing(),
    )


def _padded(x: jax.Array, width: int, value: float) -> jax.Array:
    """`[R, n]` cut or padded to `[R, width]`."""
    return jnp.pad(x[:, :width], [(0, 0), (0, max(width - x.shape[1], 0))], constant_values=value)


def _first(tokens: Token, count: jax.Array, width: int) -> _Columns:
    ids, logits = _padded(tokens.id, width, PAD), _padded(tokens.logit, width, -jnp.inf)
    ranks = jnp.arange(1, width + 1, dtype=jnp.int32)[None]
    return select((ranks <= count[:, None]) & (logits > -jnp.inf), _Columns(ids, logits, ranks), _SPARE)


def _with_missing_ranks(rows: KeptRows, tokens: Token, ranks: jax.Array, is_common: bool) -> jax.Array:
    """The ranks `[R, n]` of some tokens. Each one that is still 0 takes a pass over its row."""

    def rank_next(row: ArrayRow, own: tuple[Kept, Token], ranks: jax.Array) -> jax.Array:
        (kept, asked), place = own, jax.lax.argmax(ranks == 0, 0, jnp.int32)

        def is_before(tokens: Token) -> jax.Array:
            cut = Token(jnp.where(kept.in_prefix(tokens), tokens.logit, -jnp.inf), tokens.id)
            return cut.is_before(Token(asked.logit[place], asked.id[place]))

        (before,) = row.reduce(lambda tokens: (is_before(tokens).astype(jnp.int32),), INT_SUM)
        return jnp.where(jnp.arange(len(ranks), dtype=jnp.int32) == place, before + 1, ranks)

    def is_unfinished(ranks: jax.Array) -> jax.Array:
        return (ranks == 0).any(1)

    return until_done(rows.table, rank_next, (rows.kept, tokens), ranks, is_unfinished, is_common=is_common)


def _log_total(left: Distribution, _: None) -> jax.Array:
    def weights(tokens: Token) -> tuple[jax.Array]:
        scaled = (tokens.logit - left.kept.first.logit) / left.kept.temperature
        return (jnp.where(left.keeps(tokens), jnp.exp(scaled), 0),)

    return jnp.log(*left.row.reduce(weights, FLOAT_SUM))
