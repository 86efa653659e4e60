"""The second step of a call: the masks and the processors."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import widen
from jaxsample._draw.edits import EditedLogits
from jaxsample._draw.filters import Filters
from jaxsample._draw.masks import pack_ids
from jaxsample._draw.processor_state import ProcessorState
from jaxsample._draw.shard import Shard
from jaxsample._draw.status import Status, fail
from jaxsample._draw.xla.edits import apply_edits
from jaxsample._features.context import Context
from jaxsample._processors.user_list import UserProcessors
from jaxsample._processors.user_list_feature import USER_PROCESSORS
from jaxsample._sampler.batch import column_of
from jaxsample._sampler.features import STAGES
from jaxsample._sampler.methods import filters_at_this_step
from jaxsample._sampler.randomness import step_keys
from jaxsample._sampler.rows import Rows
from jaxsample._sampler.states import states_before


class Transformed(NamedTuple):
    """The logits to draw from, each row's status so far, the states before the draw, and all the filters."""

    logits: EditedLogits
    status: jax.Array
    processor_state: ProcessorState | None
    filters: Filters


def transform(rows: Rows) -> Transformed:
    """Runs the stages in order. Built-in ones only add to a list of edits; users' own need a copy."""
    state, status = states_before(rows)
    filters = filters_at_this_step(rows, state)
    if filters.methods is not None:
        status = fail(status, ~filters.is_valid, Status.INVALID_SETTINGS)
    result = Transformed(masked(rows), status, state, filters)
    for feature in STAGES:
        if column := column_of(rows.batch, feature):
            context = rows.context.only_if(column.used & (result.status == 0))
            if feature is USER_PROCESSORS:
                result = _run_user_processors(column.data, result, rows, context)
            else:
                edits = result.logits.edits + column.data.edits(context)
                result = result._replace(logits=dataclasses.replace(result.logits, edits=edits))
    return result


def masked(rows: Rows) -> EditedLogits:
    """The logits under the grammar's mask and the config's, which is what "raw" logprobs describe."""
    config, mask = rows.batch.config, rows.grammar_mask
    if config.masked_token_ids:
        allowed = ~pack_ids(config.masked_token_ids, config.vocab_size)[None]
        mask = jnp.tile(allowed, (len(rows.logits), 1)) if mask is None else mask[:, : allowed.size] & allowed
    return EditedLogits(rows.logits, mask)


def _run_user_processors(
    processors: UserProcessors, before: Transformed, rows: Rows, context: Context
) -> Transformed:
    shard, state = context.shard, before.processor_state
    # Neither a mask nor a processor may hide that the model's logits were unusable.
    is_invalid = (~(widen(rows.logits) < jnp.inf) & shard.owns(shard.column_ids())[None]).any(1)
    status = fail(before.status, shard.max(is_invalid.astype(np.int32)) > 0, Status.INVALID_LOGITS)

    whole = Shard(shard.vocab_size, shard.vocab_size, replica_axes=shard.axes + shard.replica_axes)
    key = step_keys(rows) if processors.takes_key else None
    context = dataclasses.replace(context.only_if(status == 0), shard=whole, given_key=key)
    logits = shard.whole(apply_edits(before.logits, shard))
    states = None if state is None else state.values.get(USER_PROCESSORS.field)
    logits, states = processors.apply(logits, states, context)
    if state is not None and processors.has_state:
        state = dataclasses.replace(state, values=state.values | {USER_PROCESSORS.field: states})
    return Transformed(EditedLogits(shard.part(logits)), status, state, before.filters)
