"""The last step of a call: logprobs, statistics, the processors' states and stops."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsample._draw import implementations
from jaxsample._draw.id_lists import IdLists
from jaxsample._draw.result import Logprobs, Result, logprobs_of
from jaxsample._draw.seam import DrawInputs, DrawOutputs, Randomness, RankingQuery
from jaxsample._features.logprobs import LISTED_LOGPROBS, TOP_LOGPROBS
from jaxsample._features.repetition_detection import REPETITION_DETECTION
from jaxsample._features.stops import STOPS
from jaxsample._params.config import Implementation
from jaxsample._processors.user_list_feature import USER_PROCESSORS
from jaxsample._sampler.batch import Batch, column_of
from jaxsample._sampler.rows import Rows
from jaxsample._sampler.states import states_after
from jaxsample._sampler.transform import Transformed, masked


def ranking_query(batch: Batch) -> RankingQuery | None:
    """What the draw is to find for the batch's logprobs. Raw ones may need a pass of their own instead."""
    query = _query(batch)
    is_raw_row_gone = query and not query.processed and column_of(batch, USER_PROCESSORS)
    return None if is_raw_row_gone else query


def report(rows: Rows, transformed: Transformed, drawn: DrawOutputs) -> Result:
    return Result(
        drawn.tokens,
        drawn.status,
        logprobs=_logprobs(rows, drawn),
        stats=drawn.stats if rows.batch.config.stats else None,
        processor_state=states_after(rows, transformed.processor_state, drawn),
    )


def is_finished(
    batch: Batch,
    prompt: IdLists | None,
    output: IdLists,
    is_wanted: jax.Array,
    implementation: Implementation | None,
) -> jax.Array:
    """Whether each output is over, as far as the device can tell: by anything but a stop string."""
    finished = jnp.zeros_like(is_wanted)
    if stops := column_of(batch, STOPS):
        finished |= stops.data.is_met(output, batch.config.max_model_len - (prompt.length if prompt else 0))
    if repetition := column_of(batch, REPETITION_DETECTION):
        finished |= repetition.data.is_met(output, is_wanted & repetition.used, implementation)
    return finished & is_wanted


def _query(batch: Batch) -> RankingQuery | None:
    top, listed = column_of(batch, TOP_LOGPROBS), column_of(batch, LISTED_LOGPROBS)
    if not top and not listed:
        return None
    count = jnp.full(len(batch.active), -1, jnp.int32)
    if listed:
        count = jnp.where(listed.used, 0, count)
    if top:
        count = jnp.where(top.used, top.data.count, count)
    mode = batch.config.logprobs_mode
    return RankingQuery(
        count,
        jnp.asarray(listed.data) if listed else None,
        max_count=top.data.max_count if top else 0,
        processed=mode.startswith("processed"),
        normalize=mode.endswith("logprobs"),
    )


def _logprobs(rows: Rows, drawn: DrawOutputs) -> Logprobs | None:
    query, ranking = _query(rows.batch), drawn.ranking
    if query is None:
        return None
    if ranking is None:  # The draw saw a copy that users' processors had changed.
        config, greedy = rows.batch.config, jnp.zeros_like(rows.filters.is_random)
        filters = dataclasses.replace(rows.filters, is_random=greedy)
        raw = DrawInputs(
            masked(rows), drawn.status, filters, Randomness(), config.vocab_size, drawn.tokens, query
        )
        ranking = implementations.draw(raw, rows.context.shard, config.implementation).ranking
    assert ranking is not None
    temperature = rows.filters.temperature if drawn.temperature is None else drawn.temperature
    return logprobs_of(ranking, query.normalize, temperature if query.processed else None)
