"""The portable implementation of the draw, in XLA's own operations. It alone serves a sharded vocabulary."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.edits import EditedLogits
from jaxsample._draw.noise import ordinary_noise
from jaxsample._draw.seam import DrawInputs, DrawOutputs, Randomness
from jaxsample._draw.shard import Shard
from jaxsample._draw.status import Status, check_top, fail
from jaxsample._draw.watermark_noise import WatermarkNoise
from jaxsample._draw.xla import gumbel_max, inverse_cdf
from jaxsample._draw.xla.edits import apply_edits
from jaxsample._draw.xla.lockstep import when
from jaxsample._draw.xla.methods import apply_methods, surprise
from jaxsample._draw.xla.ranking import rank_tokens
from jaxsample._draw.xla.row import Row, Survey
from jaxsample._draw.xla.stats import measure
from jaxsample._draw.xla.truncation import Truncation


def draw(inputs: DrawInputs, shard: Shard | None = None) -> DrawOutputs:
    """Surveys the batch's blocks in one pass, and then runs `_draw_row` on all rows in lockstep."""
    logits, status = inputs.logits, inputs.status
    shard = shard or Shard(inputs.vocab_size, logits.values.shape[1])
    raw = edited = Survey.of(logits.values, shard)
    if logits.mask is not None or logits.edits:
        status = fail(status, raw.first.logit == jnp.inf, Status.INVALID_LOGITS)  # A mask must not hide NaN.
        edited = Survey.of(apply_edits(logits, shard), shard)
    if not logits.edits:
        raw = edited
    elif logits.mask is not None and inputs.ranking is not None and not inputs.ranking.processed:
        raw = Survey.of(apply_edits(EditedLogits(logits.values, logits.mask), shard), shard)
    status = check_top(status, edited.first.logit)

    def draw_row(index: jax.Array, own: Any, own_raw: Survey, own_edited: Survey) -> DrawOutputs:
        is_healthy = own.status == np.int32(Status.OK)
        row = Row(edited.logits, index, own_edited, shard, is_healthy)
        return _draw_row(own, row, Row(raw.logits, index, own_raw, shard, is_healthy))

    per_row = dataclasses.replace(inputs, logits=None, status=status)  # type: ignore[arg-type]
    return jax.vmap(draw_row)(jnp.arange(len(status), dtype=jnp.int32), per_row, raw, edited)


def _draw_row(inputs: DrawInputs, row: Row, raw: Row) -> DrawOutputs:
    """One row's outputs, from its inputs, its edited logits and those that are only masked."""
    row, filters = apply_methods(row, inputs.filters)
    truncation = Truncation(filters, row.first)
    token = _choose(row, truncation, inputs.randomness)
    if inputs.forced is not None:
        token = jnp.where(inputs.forced >= 0, inputs.forced, token)
    outputs = DrawOutputs(jnp.where(row.active, token, 0), inputs.status)
    if inputs.filters.is_dynamic:
        outputs = dataclasses.replace(outputs, temperature=filters.temperature)
    if inputs.wants_surprise is not None:
        is_wanted = inputs.wants_surprise & filters.is_random
        bits = when(row, is_wanted, lambda row: surprise(row, truncation, token), jnp.float32(0))
        outputs = dataclasses.replace(outputs, surprise=bits)

    query = inputs.ranking
    kept = None
    if inputs.with_kept:
        kept = truncation.kept(row)
        outputs = dataclasses.replace(outputs, kept=row.shard.unalign(kept.logit > -jnp.inf) & row.active)
    if inputs.with_stats:
        outputs = dataclasses.replace(outputs, stats=measure(row, truncation, token, inputs.max_kept))
    if query is not None:

        def rank(row: Row) -> Any:
            if not query.processed:
                return rank_tokens(raw.only_if(row.active), token, query, jnp.float32(1))
            cut = row.with_logits((truncation.kept(row) if kept is None else kept).logit)
            return rank_tokens(cut, token, query, filters.temperature)

        with jax.named_scope("logprobs"):
            ranking = when(row, query.count >= 0, rank, query.nothing())
        outputs = dataclasses.replace(outputs, ranking=ranking)
    return outputs


def _choose(row: Row, truncation: Truncation, randomness: Randomness) -> jax.Array:
    if randomness.uniform is not None:
        return inverse_cdf.invert(row, truncation, randomness.uniform)
    if (noise := ordinary_noise(randomness)) is None:
        return row.first.id
    if randomness.is_marked is None or randomness.watermark_words is None:
        return gumbel_max.winner(row, truncation, noise)
    marked = WatermarkNoise.of_words(randomness.watermark_words)
    token = gumbel_max.winner(row.only_if(~randomness.is_marked), truncation, noise)
    return when(row, randomness.is_marked, lambda row: gumbel_max.winner(row, truncation, marked), token)
