"""One device's way from logits to tokens: transform, draw and report."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw import implementations
from jaxsample._draw.result import Result
from jaxsample._draw.seam import DrawInputs, Randomness
from jaxsample._draw.status import Status
from jaxsample._draw.xla.edits import apply_edits
from jaxsample._features.trace_replay import TRACE_REPLAY
from jaxsample._sampler.batch import column_of
from jaxsample._sampler.methods import temperature_with_gradient
from jaxsample._sampler.randomness import randomness_of
from jaxsample._sampler.report import ranking_query, report
from jaxsample._sampler.rows import Rows
from jaxsample._sampler.states import reads_token, rows_that_read_surprise
from jaxsample._sampler.transform import Transformed, transform

# Chooses the tokens `[R]` of some rows in place of the draw, and gives -1 for the others.
Rule = Callable[[Rows, Transformed], jax.Array]


def sample_rows(rows: Rows, rule: Rule | None = None) -> Result:
    config = rows.batch.config
    transformed = transform(rows)
    inputs = DrawInputs(
        transformed.logits,
        transformed.status,
        transformed.filters,
        randomness_of(rows),
        config.vocab_size,
        forced=_forced_tokens(rows, transformed, rule),
        ranking=ranking_query(rows.batch),
        with_stats=config.stats or reads_token(rows.batch),
        max_kept=config.max_kept,
        wants_surprise=rows_that_read_surprise(rows.batch),
    )
    drawn = implementations.draw(inputs, rows.context.shard, config.implementation)
    return report(rows, transformed, drawn)


class Distribution(NamedTuple):
    """The logits `[R, W]` before the temperature, which are kept, and each row's status and temperature."""

    logits: jax.Array
    kept: jax.Array
    status: jax.Array
    temperature: jax.Array


def distribution_of(rows: Rows, transformed: Transformed) -> Distribution:
    config, shard = rows.batch.config, rows.context.shard
    inputs = DrawInputs(
        transformed.logits,
        transformed.status,
        transformed.filters,
        Randomness(),
        config.vocab_size,
        with_kept=True,
    )
    drawn = implementations.draw(inputs, shard, config.implementation)
    assert drawn.kept is not None
    temperature = rows.filters.temperature if drawn.temperature is None else drawn.temperature
    return Distribution(apply_edits(transformed.logits, shard), drawn.kept, drawn.status, temperature)


def process_rows(rows: Rows) -> jax.Array:
    logits, kept, status, temperature = distribution_of(rows, transform(rows))
    temperature = temperature_with_gradient(rows, logits, status, temperature)[:, None]
    # The inner `where` keeps -inf from making the temperature's gradient NaN.
    scaled = jnp.where(kept, jnp.where(kept, logits, np.float32(0)) / temperature, -jnp.inf)
    status = status[:, None]
    unread = jnp.where((status == Status.INACTIVE.value) & ~jnp.isnan(logits), logits, -jnp.inf)
    has_no_token = (status == Status.INACTIVE.value) | (status == Status.ALL_MASKED.value)
    return jnp.where(status == 0, scaled, jnp.where(has_no_token, unread, jnp.nan))


def _forced_tokens(rows: Rows, transformed: Transformed, rule: Rule | None) -> jax.Array | None:
    forced = None if rule is None else rule(rows, transformed)
    if trace := column_of(rows.batch, TRACE_REPLAY):
        replayed = trace.data.next_token(rows.context)
        forced = replayed if forced is None else jnp.where(replayed >= 0, replayed, forced)
    return forced
