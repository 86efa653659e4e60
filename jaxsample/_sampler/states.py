"""Carrying the processors' states through one call."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsample._draw.branching import select
from jaxsample._draw.processor_state import ProcessorState
from jaxsample._draw.seam import DrawOutputs
from jaxsample._draw.status import Status, fail
from jaxsample._features.context import Context
from jaxsample._params.errors import ParameterError
from jaxsample._processors.mirostat import MIROSTAT, Mirostat
from jaxsample._processors.user_list import UserProcessors
from jaxsample._processors.user_list_feature import USER_PROCESSORS
from jaxsample._sampler.batch import Batch, column_of
from jaxsample._sampler.rows import Rows


def stateful_features(batch: Batch) -> dict[str, UserProcessors | Mirostat]:
    """The batch's features that have a state, by field."""
    features: dict[str, UserProcessors | Mirostat] = {}
    if (processors := column_of(batch, USER_PROCESSORS)) and processors.data.has_state:
        features[USER_PROCESSORS.field] = processors.data
    if mirostat := column_of(batch, MIROSTAT):
        features[MIROSTAT.field] = mirostat.data
    return features


def initial_states(batch: Batch, context: Context) -> ProcessorState | None:
    """The states before the first token, or None if the batch has no stateful processor."""
    values = {field: data.init(context) for field, data in stateful_features(batch).items()}
    return ProcessorState(jnp.zeros(len(batch.active), jnp.int32), values) if values else None


def check_fits(given: ProcessorState, expected: ProcessorState | None) -> None:
    """Refuses the state of other processors."""

    def types(state: ProcessorState | None) -> object:
        return jax.tree.structure(state), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)]

    if types(given) != types(expected):
        rule = "is that of other processors, or of histories of another capacity. Keep the batch's structure."
        raise ParameterError("processor_state", ..., rule)


def states_before(rows: Rows) -> tuple[ProcessorState | None, jax.Array]:
    """Each row's state for this token, and its status, which is an error if that state is missing."""
    given, features = rows.processor_state, stateful_features(rows.batch)
    if given is not None:
        check_fits(given, jax.eval_shape(lambda: initial_states(rows.batch, rows.context)))
    if not features:
        return None, rows.status
    position = rows.context.position
    if given is None:
        state = initial_states(rows.batch, rows.context)
    else:
        state = select(position == 0, initial_states(rows.batch, rows.context), given)
    assert state is not None
    has_state = _mirostat_or(rows.batch, UserProcessors.rows_with_state)
    assert has_state is not None
    return state, fail(rows.status, has_state & (state.position != position), Status.INVALID_SETTINGS)


def reads_token(batch: Batch) -> bool:
    """Whether some state needs the logprob of each token."""
    processors = column_of(batch, USER_PROCESSORS)
    return processors is not None and processors.data.reads_token


def rows_that_read_surprise(batch: Batch) -> jax.Array | None:
    """The rows whose state needs the exact surprise of each token, or None if there can be none."""
    return _mirostat_or(batch, UserProcessors.rows_with_mirostat)


def _mirostat_or(batch: Batch, choose: Callable[[UserProcessors], jax.Array | None]) -> jax.Array | None:
    """The rows that set the `mirostat` field, and those that are chosen for their own processors."""
    processors, mirostat = column_of(batch, USER_PROCESSORS), column_of(batch, MIROSTAT)
    chosen = None if processors is None else choose(processors.data)
    if mirostat is None:
        return chosen
    return mirostat.used if chosen is None else mirostat.used | chosen


def states_after(rows: Rows, state: ProcessorState | None, drawn: DrawOutputs) -> ProcessorState | None:
    """The states after the draw. A row that failed keeps the one that the caller passed."""
    if state is None:
        return None
    values = dict(state.values)
    for field, data in stateful_features(rows.batch).items():
        if isinstance(data, UserProcessors):
            values[field] = data.update(values[field], drawn)
        else:
            assert drawn.surprise is not None
            values[field] = data.update(values[field], drawn.surprise)
    advanced = ProcessorState(rows.context.position + 1, values)
    return select(drawn.status == 0, advanced, rows.processor_state or state)
