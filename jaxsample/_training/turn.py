"""The sampler's side of one call of `rollout`: what it does at each step, and why each row has ended."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsample._core.branching import select
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.result import Result
from jaxsample._core.status import Status, fail
from jaxsample._core.tokens import PAD, Tokens
from jaxsample._sampler.arguments import RequestTable, StepArrays
from jaxsample._sampler.batch import Batch, column_of, text_rules_of, with_columns
from jaxsample._sampler.text_rules import TextRules
from jaxsample._slots.decode import padded_outside
from jaxsample._slots.verify import advance
from jaxsample._stages.grammar import Grammar
from jaxsample._stages.rollout import ForRollout
from jaxsample._stages.stops import Stops
from jaxsample._training.host_grammars import HostGrammars
from jaxsample._training.servable import TextSupport
from jaxsample._training.stop_matcher import Matches, StopMatcher


class TurnState(NamedTuple):
    """What changes from step to step. `met_stop_string` is bool `[B]`."""

    output: Tokens
    processor_state: ProcessorState | None
    matches: Matches | None
    met_stop_string: jax.Array


class Turn:
    """A batch that generates after some prompts. It lives within one trace.

    Args:
        batch: The requests.
        support: For their stop strings and grammars.
        prompts: All that each row has read and written so far.
        earlier_steps: int32 `[B]`: how many of those tokens it has drawn.
        longest: The most tokens in a prompt and its output together.
    """

    def __init__(
        self, batch: Batch, support: TextSupport, prompts: Tokens, earlier_steps: jax.Array, longest: int
    ) -> None:
        self._batch, self._prompts = _with_limits(batch, longest - prompts.length), prompts
        self._earlier_steps = earlier_steps
        config, rules, grammar = batch.config, text_rules_of(batch) or TextRules(), column_of(batch, Grammar)
        self._has_grammar = grammar.used if grammar else jnp.zeros_like(batch.active)
        self._matcher = self._grammars = None
        if rules.stops is not None and support.table is not None:
            self._matcher = StopMatcher(rules.stops, support.table, self._has_grammar, config.eos_token_ids)
        if rules.grammars is not None and support.grammar_tokenizer is not None:
            self._grammars = HostGrammars(config, support.grammar_tokenizer.backend, len(batch.active))
            self._packed_grammars = rules.grammars.packed

    def start(self, max_tokens: int) -> TurnState:
        """The state before the first token, but for the processors' own."""
        rows = len(self._has_grammar)
        output = Tokens(jnp.full((rows, max_tokens), PAD, jnp.int32), jnp.zeros(rows, jnp.int32))
        matches = None if self._matcher is None else self._matcher.start(self._prompts)
        return TurnState(output, None, matches, jnp.zeros(rows, bool))

    def step(self, state: TurnState, logits: jax.Array, is_running: jax.Array) -> tuple[TurnState, Result]:
        """Draws the next token of the rows that are running."""
        mask = None
        if self._grammars:
            is_wanted = is_running & self._has_grammar
            mask = self._grammars.masks(is_wanted, self._packed_grammars, self._prompts, state.output)
        status = fail(jnp.zeros(len(is_running), jnp.int32), ~is_running, Status.INACTIVE)
        table = RequestTable(self._batch, self._prompts, state.output, state.processor_state)
        arrays = StepArrays(status=status, grammar_mask=mask, earlier_steps=self._earlier_steps)
        result = advance(logits, table, arrays, None)
        tokens = jnp.where(result.status == 0, result.tokens, PAD)
        state = state._replace(output=state.output.append(tokens), processor_state=result.processor_state)
        if self._matcher is None or state.matches is None:
            return state, result
        matches, stops_here = self._matcher.push(state.matches, tokens, state.output.length)
        state = state._replace(matches=matches, met_stop_string=state.met_stop_string | stops_here)
        return state, dataclasses.replace(result, finished=result.finished | stops_here)

    def judged(self, output: Tokens, result: Result) -> tuple[Tokens, Result]:
        """The outputs and the result of all steps, once the grammars have seen how each row ended."""
        if not self._grammars:
            return output, result
        is_wanted = self._has_grammar & (result.status != Status.INACTIVE.value)
        length, status = self._grammars.verdicts(is_wanted, self._packed_grammars, self._prompts, output)
        result = padded_outside(Tokens(output.ids, length).mask, result)
        result = dataclasses.replace(result, status=select(status == 0, result.status, status))
        return Tokens(result.tokens, length), result

    def is_cut(self, state: TurnState) -> jax.Array:
        """Whether `generate` would end each row with "length". A stop in the last place comes first."""
        output, capacity = state.output, state.output.ids.shape[1]
        if (stops := column_of(self._batch, Stops)) is None:  # All rows are padding.
            return jnp.zeros_like(state.met_stop_string)
        is_last = jnp.arange(capacity, dtype=jnp.int32)[None] == output.length[:, None] - 1
        last = jnp.where(is_last, output.ids, PAD).max(1, keepdims=True, initial=PAD)
        is_stop = ((last == stops.data.ids) & (last != PAD)).any(1) | state.met_stop_string
        return (output.length >= jnp.minimum(stops.data.max_tokens, capacity)) & ~is_stop


def _with_limits(batch: Batch, room: jax.Array) -> Batch:
    """The batch, where each row may fill its `room`, unless its request states a lower `max_tokens`."""
    stops, facts = column_of(batch, Stops), column_of(batch, ForRollout)
    if stops is None or facts is None:  # All rows are padding.
        return batch
    data = dataclasses.replace(stops.data, max_tokens=jnp.minimum(facts.data.max_tokens, room))
    return with_columns(batch, {Stops.field: stops._replace(data=data)})
