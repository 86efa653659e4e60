"""The statistics of the distribution that a row was drawn from, in ordinary floats."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.filters import Filters
from jaxsample._draw.seam import Stats
from jaxsample._draw.xla.row import Row, Token
from jaxsample._tokens import PAD


@jax.named_scope("logprobs")
def measure(row: Row, kept: Token, filters: Filters, token: jax.Array, max_kept: int | None) -> Stats:
    """The statistics of a row, given its tokens with -inf for those that the filters cut."""
    shard, zero = row.shard, np.float32(0)
    is_kept = (kept.logit > -jnp.inf) & (filters.is_random | (kept.id == row.first.id))
    scaled = jnp.where(is_kept, (kept.logit - row.first.logit) / filters.temperature, -jnp.inf)
    weights = jnp.exp(scaled)
    total = shard.sum(weights.sum())
    mean = shard.sum(jnp.where(weights > 0, weights * scaled, zero).sum()) / total
    chosen = shard.max(jnp.where(kept.id == token, scaled, -jnp.inf).max())
    num_kept = jnp.where(row.active, shard.sum(is_kept.sum(dtype=jnp.int32)), 0)
    logprob = jnp.where(row.active, chosen - jnp.log(total), zero)
    entropy = jnp.where(row.active, jnp.log(total) - mean, zero)
    if max_kept is None:
        return Stats(logprob, entropy, num_kept)
    ids = row.head(min(max_kept, shard.vocab_size)).id
    ids = jnp.pad(ids, (0, max_kept - len(ids)))
    return Stats(logprob, entropy, num_kept, jnp.where(jnp.arange(max_kept) < num_kept, ids, PAD))
