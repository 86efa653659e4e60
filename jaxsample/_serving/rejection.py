"""The classic rule for drafts that come with probabilities: accept, or draw from what the draft lacks.

It works in ordinary floats. It keeps the target's distribution, but not a seed's tokens.
"""

import jax
import jax.numpy as jnp

from jaxsample._draw import implementations
from jaxsample._draw.arithmetic import widen
from jaxsample._draw.edits import EditedLogits
from jaxsample._draw.filters import Filters
from jaxsample._draw.keys import Tag, derive, uniform
from jaxsample._draw.seam import DrawInputs, Randomness
from jaxsample._draw.status import Status, fail
from jaxsample._features.watermark import WATERMARK
from jaxsample._sampler.batch import column_of, seeds_of
from jaxsample._sampler.pipeline import distribution_of
from jaxsample._sampler.randomness import step_keys
from jaxsample._sampler.rows import Rows
from jaxsample._sampler.transform import Transformed
from jaxsample._tokens import PAD


def has_bad_probs(rows: Rows) -> jax.Array:
    probs = _draft_probs(rows)
    is_bad = ~((probs >= 0) & (probs <= 1))
    return _uses_the_rule(rows) & (rows.context.shard.sum(is_bad.sum(1, dtype=jnp.int32)) > 0)


def accept_or_resample(rows: Rows, transformed: Transformed) -> jax.Array:
    """Each draft if it is accepted, or else its replacement; -1 for a row that is to draw as usual."""
    shard, draft = rows.context.shard, rows.draft
    assert draft is not None
    if seeds_of(rows.batch) is None:
        return jnp.full_like(draft, PAD)

    def total(values: jax.Array) -> jax.Array:
        return shard.sum(values.sum(1, keepdims=True))

    logits, kept, status, temperature = distribution_of(rows, transformed)
    logits = jnp.where(kept, logits, -jnp.inf)
    weights = jnp.exp((logits - shard.max(logits.max(1, keepdims=True))) / temperature[:, None])
    p, q, key = weights / total(weights), _draft_probs(rows), step_keys(rows)
    p_draft, q_draft = (
        total(jnp.where(shard.column_ids()[None] == draft[:, None], x, 0))[:, 0] for x in (p, q)
    )
    # A draft that its own distribution rules out has no claim. So zeros are a safe "unknown".
    is_rejected = (p_draft <= uniform(key, Tag.ACCEPT) * q_draft) | (q_draft == 0)

    lack, uses_the_rule = jnp.maximum(p - q, 0), _uses_the_rule(rows)
    inputs = DrawInputs(
        EditedLogits(jnp.log(jnp.where(total(lack) > 0, lack, p))),
        fail(status, ~(uses_the_rule & is_rejected), Status.INACTIVE),
        Filters.of(shard.vocab_size, jnp.ones(len(draft), jnp.float32)),
        Randomness(key=derive(key, Tag.RECOVER)),
        shard.vocab_size,
    )
    replacement = implementations.draw(inputs, shard, rows.context.implementation).tokens
    return jnp.where(uses_the_rule, jnp.where(is_rejected, replacement, draft), PAD)


def _draft_probs(rows: Rows) -> jax.Array:
    assert rows.draft_probs is not None
    shard = rows.context.shard
    return jnp.where(shard.owns(shard.column_ids())[None], widen(rows.draft_probs), 0)


def _uses_the_rule(rows: Rows) -> jax.Array:
    """Greedy rows have no distribution to keep, and a watermark is in the tokens of plain decoding."""
    assert rows.draft is not None
    uses_the_rule, watermark = rows.filters.is_random & (rows.draft >= 0), column_of(rows.batch, WATERMARK)
    return uses_the_rule & ~watermark.used if watermark else uses_the_rule
