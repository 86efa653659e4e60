"""The statistics of the distribution that each row was drawn from, in ordinary floats."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsample._core.branching import if_any, select
from jaxsample._core.result import DOES_NOT_FIT, Stats
from jaxsample._core.tokens import PAD
from jaxsample._kernels.cuts import Cut
from jaxsample._kernels.kept_logmass import kept_logmass
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.kept import Kept
from jaxsample._kernels.rules.row import FLOAT_SUM, INT_SUM
from jaxsample._kernels.rules.tokens import Token
from jaxsample._kernels.xla.kept_rows import KeptRows
from jaxsample._kernels.xla.row import ArrayRow
from jaxsample._kernels.xla.table import HEAD, Table
from jaxsample._kernels.xla.whole_rows import for_rows


def measure(rows: KeptRows, token_ids: jax.Array, is_healthy: jax.Array, is_random: jax.Array) -> Stats:
    """The statistics but for the kept ids."""
    is_missed = is_healthy & (token_ids != rows.kept.first.id)
    zeros = jnp.zeros_like(rows.kept.scale)
    greedy = Stats(jnp.where(is_missed, -jnp.inf, zeros), zeros, is_healthy.astype(jnp.int32))
    return rows.each(is_random, _stats_of, rows.find(token_ids[:, None]).logit[:, 0], greedy)


def with_kept_ids(stats: Stats, rows: KeptRows, given: Table, max_kept: int) -> Stats:
    """Adds the kept ids or, where they do not fit, their mass in the `given` logits."""
    fits, count = stats.num_kept <= max_kept, min(max_kept, given.vocab_size)

    def first_ids(count: int) -> jax.Array:
        ids = rows.first_tokens(max(count, HEAD)).id[:, :count]
        return jnp.pad(ids, [(0, 0), (0, max_kept - count)])

    ids = first_ids(min(count, HEAD))
    if count > HEAD:
        ids = if_any(fits & (stats.num_kept > HEAD), lambda: first_ids(count), ids, like=given.logits)
    ids = jnp.where(jnp.arange(max_kept, dtype=jnp.int32)[None] < stats.num_kept[:, None], ids, PAD)

    def logmass(row: ArrayRow, own: tuple[jax.Array, tuple[Cut, ...], Kept]) -> jax.Array:
        index, cuts, kept = own
        is_kept = Distribution(row, cuts, kept).keeps(row.tokens)
        return kept_logmass(given.row(index).tokens.logit.ravel(), is_kept.ravel(), kept.temperature)

    own, zeros = (given.index, rows.cuts, rows.kept), jnp.zeros_like(stats.logprob)
    return dataclasses.replace(
        stats,
        kept_ids=select(fits, ids, jnp.full_like(ids, DOES_NOT_FIT)),
        kept_logmass=for_rows(rows.table, ~fits, logmass, own, zeros, is_common=rows.are_often_wide),
    )


def _stats_of(left: Distribution, chosen_logit: jax.Array) -> Stats:
    def scaled(logits: jax.Array) -> jax.Array:
        return (logits - left.kept.first.logit) / left.kept.temperature

    def terms(tokens: Token) -> tuple[jax.Array, ...]:
        weights = jnp.where(left.keeps(tokens), jnp.exp(scaled(tokens.logit)), 0)
        return weights, jnp.where(weights > 0, weights * scaled(tokens.logit), 0), left.counts(tokens)

    total, weighted, count = left.row.reduce(terms, FLOAT_SUM, FLOAT_SUM, INT_SUM)
    return Stats(scaled(chosen_logit) - jnp.log(total), jnp.log(total) - weighted / total, count)
