"""Carrying the stages' states through one call."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsample._core.branching import select
from jaxsample._core.errors import ParameterError
from jaxsample._core.processor_state import ProcessorState
from jaxsample._kernels.interface import DrawOutputs
from jaxsample._sampler.batch import Batch, columns_of, stages_of
from jaxsample._sampler.rows import Rows
from jaxsample._stages.context import Context


def initial_states(batch: Batch, context: Context) -> ProcessorState | None:
    """The states before the first token, or None if no stage of the batch has one."""
    values = {stage.field: stage.init(context) for _, stage in stages_of(batch) if stage.has_state}
    return ProcessorState(jnp.zeros(len(batch.active), jnp.int32), values) if values else None


def check_fits(given: ProcessorState, expected: ProcessorState | None) -> None:
    """Refuses the state of other processors."""

    def types(state: ProcessorState | None) -> object:
        return jax.tree.structure(state), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)]

    if types(given) != types(expected):
        rule = "is that of other processors, or of histories of another capacity. Keep the batch's structure."
        raise ParameterError("processor_state", ..., rule)


def states_before(rows: Rows) -> ProcessorState | None:
    """Each row's state for this token: a new one at position 0, and later the caller's."""
    given, initial = rows.processor_state, initial_states(rows.batch, rows.context)
    if given is None:
        return initial
    check_fits(given, initial)
    return select(rows.step == 0, initial, given)


def is_out_of_step(rows: Rows, state: ProcessorState) -> jax.Array:
    """The rows whose state has not seen just the tokens before this one."""
    return state.position != rows.step


def states_after(rows: Rows, states: dict[str, Any], drawn: DrawOutputs) -> ProcessorState | None:
    """From the plan's states, those after the draw. A failed row keeps the one that the caller passed."""
    if not states:
        return None
    values = {field: columns_of(rows.batch)[field].data.update(own, drawn) for field, own in states.items()}
    unchanged = rows.processor_state or ProcessorState(jnp.zeros_like(drawn.status), states)
    return select(drawn.status == 0, ProcessorState(rows.step + 1, values), unchanged)
