"""The statistics of the distribution that a row was drawn from, in ordinary floats."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.branching import select
from jaxsample._draw.seam import Stats
from jaxsample._draw.shard import Shard
from jaxsample._draw.xla.lockstep import when
from jaxsample._draw.xla.row import Row, Token
from jaxsample._draw.xla.truncation import HEAD, Truncation
from jaxsample._tokens import PAD


@jax.named_scope("logprobs")
def measure(row: Row, truncation: Truncation, token: jax.Array, max_kept: int | None) -> Stats:
    """A row's statistics. If it is greedy or has a small top-k, they come from its first tokens alone."""
    filters = truncation.filters

    def of_whole_row(row: Row) -> Stats:
        return _stats_of(truncation.kept(row), truncation, token, row.shard)

    if filters.top_k is None:
        stats = of_whole_row(row)
    else:
        head = row.head(HEAD)
        is_kept = (truncation.kept_in_head(head) & truncation.is_in_min_p(head)) | ~filters.is_random
        kept = Token(jnp.where(is_kept, head.logit, -jnp.inf), head.id)
        stats = _stats_of(kept, truncation, token, Shard(HEAD, HEAD))  # Every shard has the whole head.
        stats = when(row, filters.is_random & ~jnp.asarray(truncation.uses_head), of_whole_row, stats)
    stats = select(row.active, stats, jax.tree.map(jnp.zeros_like, stats))
    if max_kept is None:
        return stats
    ids = row.head(max(HEAD, min(max_kept, row.shard.vocab_size))).id[:max_kept]
    ids = jnp.pad(ids, (0, max_kept - len(ids)))
    return dataclasses.replace(
        stats, kept_ids=jnp.where(jnp.arange(max_kept, dtype=jnp.int32) < stats.num_kept, ids, PAD)
    )


def _stats_of(kept: Token, truncation: Truncation, token: jax.Array, shard: Shard) -> Stats:
    """From a shard's tokens, with -inf for those that the filters cut."""
    filters, first = truncation.filters, truncation.first
    is_kept = (kept.logit > -jnp.inf) & (filters.is_random | (kept.id == first.id))
    scaled = jnp.where(is_kept, (kept.logit - first.logit) / filters.temperature, -jnp.inf)
    weights = jnp.exp(scaled)
    total = shard.sum(weights.sum())
    mean = shard.sum(jnp.where(weights > 0, weights * scaled, np.float32(0)).sum()) / total
    chosen = shard.max(jnp.where(kept.id == token, scaled, -jnp.inf).max())
    return Stats(chosen - jnp.log(total), jnp.log(total) - mean, shard.sum(is_kept.sum(dtype=jnp.int32)))
