"""The classic rule for drafts that come with probabilities: accept, or draw from what the draft lacks.

It works in ordinary floats. It keeps the target's distribution, but not a seed's tokens.
"""

import jax
import jax.numpy as jnp

from jaxsample._draw import race
from jaxsample._draw.arithmetic import widen
from jaxsample._draw.filters import Filters
from jaxsample._draw.keys import Tag, derive, step_key, uniform
from jaxsample._draw.noise import BlockNoise
from jaxsample._draw.row import Row
from jaxsample._draw.truncation import Truncation
from jaxsample._processors.watermark import Watermark
from jaxsample._sampler.job import Job
from jaxsample._sampler.pipeline import draw_token


def _draft_probs(job: Job) -> jax.Array:
    assert job.draft_probs is not None
    shard = job.context.shard
    return jnp.where(shard.owns(shard.ids(len(job.draft_probs))), widen(job.draft_probs), 0)


def _uses_the_rule(job: Job) -> jax.Array:
    """Greedy rows have no distribution to keep, and a watermark is in the tokens of plain decoding."""
    assert job.draft is not None
    return job.settings.is_random & (job.draft >= 0) & ~jnp.asarray(job.uses(Watermark))


def has_bad_probs(job: Job) -> jax.Array:
    probs = _draft_probs(job)
    is_bad = ~((probs >= 0) & (probs <= 1))
    return _uses_the_rule(job) & (job.context.shard.sum(is_bad.sum(dtype=jnp.int32)) > 0)


def accept_or_resample(job: Job, row: Row, truncation: Truncation) -> jax.Array:
    """The draft if it is accepted, or else its replacement."""
    streams, draft = job.streams, job.draft
    if streams is None or draft is None:
        return draw_token(job, row, truncation)
    key = step_key(*streams, job.context.position)

    def decide(row: Row) -> jax.Array:
        shard, tokens = row.shard, truncation.kept(row)
        weights = jnp.exp((tokens.logit - truncation.first.logit) / job.settings.temperature)
        p, q = weights / shard.sum(weights.sum()), _draft_probs(job)
        p_draft, q_draft = (shard.sum(jnp.where(tokens.id == draft, x, 0).sum()) for x in (p, q))

        def resample(row: Row) -> jax.Array:
            lack = jnp.maximum(p - q, 0)
            row = row.with_logits(jnp.log(jnp.where(shard.sum(lack.sum()) > 0, lack, p)))
            plain = Truncation(Filters.of(shard.vocab_size, jnp.float32(1)), row.first)
            return race.winner(row, plain, BlockNoise(derive(key, Tag.RECOVER)))

        # A draft that its own distribution rules out has no claim. So zeros are a safe "unknown".
        is_rejected = (p_draft <= uniform(key, Tag.ACCEPT) * q_draft) | (q_draft == 0)
        return row.when(is_rejected, resample, draft)

    uses_the_rule = _uses_the_rule(job)
    return row.when(uses_the_rule, decide, draw_token(job, row.only_if(~uses_the_rule), truncation))
