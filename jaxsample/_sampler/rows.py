"""The first step of a call: check it, shard it, and pair each row of logits with its request."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxsample._core.branching import take
from jaxsample._core.id_lists import IdLists, Segment
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.status import Status, fail
from jaxsample._core.tokens import PAD, to_int32
from jaxsample._kernels.depth import TINY, is_uniform
from jaxsample._sampler.arguments import RequestTable, StepArrays, checked_shapes
from jaxsample._sampler.batch import Batch, secret_of, seeds_of, stages_of
from jaxsample._sampler.mesh import Operands, run_sharded
from jaxsample._stages.context import Context

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rows:
    """The `R` tokens that one device is to draw. With drafts, a request has a row for each position.

    Attributes:
        logits: `[R, W]`, as they were given.
        batch: Each row's request.
        context: Each row's histories, as they are once the drafts before it are accepted.
        status: What is known before any stage is planned.
        processor_state: What the caller passed for each row.
        grammar_mask: int32 `[R, words]`.
        uniform: `[R]`, for a draw by inverse CDF.
        draft: `[R]`: the token that was drafted for this position, or -1.
        draft_probs: `[R, W]`: the distribution that it came from.
        earlier_steps: `[R]`: how many tokens the row drew in the earlier turns of its episode.
    """

    logits: jax.Array
    batch: Batch
    context: Context
    status: jax.Array
    processor_state: ProcessorState | None
    grammar_mask: jax.Array | None
    uniform: jax.Array | None
    draft: jax.Array | None
    draft_probs: jax.Array | None
    earlier_steps: jax.Array | None

    @property
    def step(self) -> jax.Array:
        """How many tokens each row has drawn in all its turns. The noise and the states count these."""
        position = self.context.position
        return position if self.earlier_steps is None else position + self.earlier_steps


def run_on_rows(
    f: Callable[[Rows], T],
    logits: jax.Array,
    table: RequestTable,
    arrays: StepArrays,
    *,
    draft_probs: jax.Array | None = None,
    returns_logits: bool = False,
) -> T:
    """Calls `f` on each device's rows, and joins the results; see `run_sharded`."""
    config, arrays = table.batch.config, checked_shapes(logits, table, arrays)
    is_real = jnp.ones(len(logits), bool)  # It is False in the rows that the exchange adds.
    # Requests in the rows' own order are sharded as the rows are. Slots may be anywhere, so all are shared.
    own_table, shared_table = (table, None) if arrays.slots is None else (None, table)
    operands = Operands(logits, (arrays, own_table, is_real), shared_table, like_logits=draft_probs)

    def on_device(part: Operands) -> T:
        arrays, own_table, is_real = part.per_row
        status = fail(jnp.int32(0) if arrays.status is None else arrays.status, ~is_real, Status.INACTIVE)
        arrays = dataclasses.replace(arrays, status=status)
        return f(_rows(part.logits, own_table or part.shared, arrays, part.like_logits))

    return run_sharded(
        on_device,
        operands,
        vocab_axis=config.vocab_axis,
        returns_logits=returns_logits,
        has_effects=any(stage.runs_on_host for _, stage in stages_of(table.batch)),
    )


def _rows(logits: jax.Array, table: RequestTable, arrays: StepArrays, draft_probs: jax.Array | None) -> Rows:
    config, num_rows, drafts, mask = table.batch.config, len(logits), arrays.drafts, arrays.grammar_mask
    arrays = dataclasses.replace(arrays, drafts=None, grammar_mask=None)
    request = jnp.arange(num_rows, dtype=jnp.int32)
    if drafts is not None:
        request, num_accepted = jnp.divmod(request, drafts.shape[1] + 1)
        arrays = take(arrays, request)
    slot = request if arrays.slots is None else arrays.slots
    batch, processor_state = table.batch, table.processor_state
    if arrays.slots is not None or drafts is not None:
        batch, processor_state = take((batch, processor_state), slot)
    prompt, output = (
        None if tokens is None else IdLists.of_tokens(tokens, slot) for tokens in (table.prompt, table.output)
    )

    is_active, draft = batch.active, None
    if drafts is not None and output is not None:
        drafts = jnp.pad(drafts, [(0, 0), (0, 1)], constant_values=PAD)
        output += IdLists((Segment(drafts, request, num_accepted),))
        draft, is_reached = _draft_of_each_row(drafts, batch)
        is_active &= is_reached

    position = output.length if arrays.position is None and output is not None else arrays.position
    status = jnp.zeros(num_rows, jnp.int32) if arrays.status is None else arrays.status
    status = fail(status, ~is_active, Status.INACTIVE)
    status = fail(status, ~_is_valid(batch, table, arrays, slot), Status.INVALID_SETTINGS)
    if mask is not None:
        mask = mask.reshape(num_rows, -1).astype(jnp.int32)
    context = Context(
        status == 0,
        config,
        prompt,
        output,
        position,
        end_ids=_end_ids(batch),
        has_grammar_mask=mask is not None,
        secret=secret_of(batch),
    )
    return Rows(
        logits,
        batch,
        context,
        status,
        processor_state,
        mask,
        arrays.uniforms,
        draft,
        draft_probs,
        arrays.earlier_steps,
    )


def _end_ids(batch: Batch) -> jax.Array | None:
    lists = [ids for _, stage in stages_of(batch) if (ids := stage.ending_ids()) is not None]
    return jnp.concatenate(lists, axis=1) if lists else None


def _draft_of_each_row(drafts: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """From drafts `[B, K + 1]`, each row's own `[R]`, and whether all those before it are tokens."""
    for used, stage in stages_of(batch):
        if stage.has_state or stage.runs_on_host:
            drafts = jnp.where(stage.rows_without_drafts(used).reshape(drafts.shape), PAD, drafts)
    is_missing = (drafts < 0).astype(jnp.int32)
    return drafts.reshape(-1), (jnp.cumsum(is_missing, axis=1) == is_missing).reshape(-1)


def _is_valid(batch: Batch, table: RequestTable, arrays: StepArrays, slot: jax.Array) -> jax.Array:
    """Whether the call's traced arguments have a meaning in each row. The stages check their own."""
    is_valid = jnp.ones(len(slot), bool)
    if seeds_of(batch) is None:
        is_valid &= batch.temperature < TINY
    if arrays.uniforms is not None:
        is_valid &= is_uniform(arrays.uniforms)
    if arrays.position is not None:
        is_valid &= arrays.position >= 0
    for tokens in (table.prompt, table.output):
        if tokens is not None:  # A history that has outgrown its buffer would repeat its noise.
            length = to_int32(take(tokens.length, slot))
            is_valid &= (length >= 0) & (length <= tokens.ids.shape[1])
    return is_valid
