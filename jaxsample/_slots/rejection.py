"""The classic rule for drafts that come with probabilities: accept, or draw from what the draft lacks.

It works in ordinary floats. It keeps the target's distribution, but not a seed's tokens.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsample._core.arithmetic import widen
from jaxsample._core.keys import Tag, derive, uniform
from jaxsample._core.status import Status, fail
from jaxsample._core.tokens import PAD
from jaxsample._kernels import implementations
from jaxsample._kernels.cuts import Filters
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.interface import DrawInputs, Randomness
from jaxsample._kernels.queries import kept_set
from jaxsample._kernels.xla.edits import apply_edits
from jaxsample._sampler.batch import column_of, seeds_of
from jaxsample._sampler.randomness import step_keys
from jaxsample._sampler.rows import Rows
from jaxsample._stages.watermark import Watermark


def accept_or_resample(rows: Rows, inputs: DrawInputs) -> DrawInputs:
    """Forces each draft if it is accepted, or else its replacement. The other rows draw as usual."""
    assert rows.draft is not None and rows.draft_probs is not None
    if seeds_of(rows.batch) is None:
        return inputs
    # Greedy rows have no distribution to keep, and a watermark is in the tokens of plain decoding.
    uses_the_rule = inputs.filters.is_random & (rows.draft >= 0)
    if watermark := column_of(rows.batch, Watermark):
        uses_the_rule &= ~watermark.used
    is_id = jnp.arange(rows.draft_probs.shape[1]) < inputs.vocab_size
    q = jnp.where(is_id[None], widen(rows.draft_probs), 0)
    status = fail(inputs.status, uses_the_rule & ~((q >= 0) & (q <= 1)).all(1), Status.INVALID_SETTINGS)
    inputs = dataclasses.replace(inputs, status=status)

    forced = jnp.where(uses_the_rule, _draft_or_replacement(rows, inputs, q, uses_the_rule), PAD)
    if inputs.forced is not None:
        forced = jnp.where(inputs.forced >= 0, inputs.forced, forced)
    return dataclasses.replace(inputs, forced=forced)


def _draft_or_replacement(rows: Rows, inputs: DrawInputs, q: jax.Array, is_wanted: jax.Array) -> jax.Array:
    draft, vocab_size, implementation = rows.draft, inputs.vocab_size, rows.batch.config.implementation
    assert draft is not None
    kept, status, temperature = kept_set(
        inputs.logits, inputs.status, inputs.filters, vocab_size, implementation
    )
    logits = jnp.where(kept, apply_edits(inputs.logits, vocab_size), -jnp.inf)
    weights = jnp.exp((logits - logits.max(1, keepdims=True)) / temperature[:, None])
    p, key = weights / weights.sum(1, keepdims=True), step_keys(rows)
    is_draft = jnp.arange(p.shape[1], dtype=jnp.int32)[None] == draft[:, None]
    p_draft, q_draft = (jnp.where(is_draft, x, 0).sum(1) for x in (p, q))
    # A draft that its own distribution rules out has no claim. So zeros are a safe "unknown".
    is_rejected = (p_draft <= uniform(key, Tag.ACCEPT) * q_draft) | (q_draft == 0)

    lack = jnp.maximum(p - q, 0)
    residual = DrawInputs(
        EditedLogits(jnp.log(jnp.where(lack.sum(1, keepdims=True) > 0, lack, p))),
        fail(status, ~(is_wanted & is_rejected), Status.INACTIVE),
        Filters.of(jnp.ones(len(draft), jnp.float32)),
        Randomness(key=derive(key, Tag.RECOVER)),
        vocab_size,
    )
    return jnp.where(is_rejected, implementations.draw(residual, implementation).tokens, draft)
