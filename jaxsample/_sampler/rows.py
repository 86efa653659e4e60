"""The first step of a call: check it, shard it, and pair each row of logits with its request."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.branching import take
from jaxsample._draw.filters import Filters, is_uniform
from jaxsample._draw.id_lists import IdLists, Segment
from jaxsample._draw.mesh import Operands, run_sharded
from jaxsample._draw.processor_state import ProcessorState
from jaxsample._draw.shard import Shard
from jaxsample._draw.status import Status, fail
from jaxsample._features.context import Context
from jaxsample._features.grammar import GRAMMAR
from jaxsample._processors.mirostat import MIROSTAT
from jaxsample._processors.user_list_feature import USER_PROCESSORS
from jaxsample._sampler.arguments import RequestTable, StepArrays, checked_shapes
from jaxsample._sampler.batch import Batch, column_of, seeds_of, settings_of
from jaxsample._tokens import PAD

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rows:
    """The `R` tokens that one device is to draw. With drafts, a request has a row for each position.

    Attributes:
        logits: `[R, W]`, as they were given.
        batch: Each row's request.
        context: Each row's histories, as they are once the drafts before it are accepted.
        status: What is known before the logits are read.
        filters: Each row's temperature, min-p, top-k and top-p. `Transformed.filters` adds its methods.
        processor_state: What the caller passed for each row.
        grammar_mask: int32 `[R, words]`.
        uniform: `[R]`, for a draw by inverse CDF.
        draft: `[R]`: the token that was drafted for this position, or -1.
        draft_probs: `[R, W]`: the distribution that it came from.
    """

    logits: jax.Array
    batch: Batch
    context: Context
    status: jax.Array
    filters: Filters
    processor_state: ProcessorState | None
    grammar_mask: jax.Array | None
    uniform: jax.Array | None
    draft: jax.Array | None
    draft_probs: jax.Array | None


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
    # Requests in the rows' own order are sharded as the rows are. Slots may be anywhere, so all are shared.
    if arrays.slots is None:
        operands = Operands(logits, per_row=(arrays, table), like_logits=draft_probs)
    else:
        operands = Operands(logits, per_row=(arrays, None), shared=table, like_logits=draft_probs)

    def on_device(part: Operands, shard: Shard) -> T:
        arrays, own_table = part.per_row
        return f(_rows(part.logits, own_table or part.shared, arrays, part.like_logits, shard))

    return run_sharded(
        on_device,
        operands,
        vocab_size=config.vocab_size,
        vocab_axis=config.vocab_axis,
        returns_logits=returns_logits,
    )


def _rows(
    logits: jax.Array, table: RequestTable, arrays: StepArrays, draft_probs: jax.Array | None, shard: Shard
) -> Rows:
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
    filters = Filters.of(config.vocab_size, **settings_of(batch), max_kept=config.max_kept)
    status = jnp.zeros(num_rows, jnp.int32) if arrays.status is None else arrays.status
    status = fail(status, ~is_active, Status.INACTIVE)
    status = fail(status, ~_is_valid(batch, filters, table, arrays, slot), Status.INVALID_SETTINGS)
    if mask is not None:
        mask = mask.reshape(num_rows, -1).astype(jnp.int32)
    elif grammar := column_of(batch, GRAMMAR):
        status = fail(status, grammar.used, Status.MISSING_MASK)
    context = Context(status == 0, shard, prompt, output, position, implementation=config.implementation)
    return Rows(
        logits, batch, context, status, filters, processor_state, mask, arrays.uniforms, draft, draft_probs
    )


def _draft_of_each_row(drafts: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """From drafts `[B, K + 1]`, each row's own `[R]`, and whether all those before it are tokens."""
    if processors := column_of(batch, USER_PROCESSORS):
        drafts = jnp.where(processors.data.rows_without_drafts().reshape(drafts.shape), PAD, drafts)
    if mirostat := column_of(batch, MIROSTAT):
        drafts = jnp.where(mirostat.used.reshape(drafts.shape), PAD, drafts)
    is_missing = (drafts < 0).astype(jnp.int32)
    return drafts.reshape(-1), (jnp.cumsum(is_missing, axis=1) == is_missing).reshape(-1)


def _is_valid(
    batch: Batch, filters: Filters, table: RequestTable, arrays: StepArrays, slot: jax.Array
) -> jax.Array:
    """Whether each row's traced settings have a meaning."""
    is_valid = filters.is_valid
    if seeds_of(batch) is None:
        is_valid &= ~filters.is_random
    if arrays.uniforms is not None:
        is_valid &= is_uniform(arrays.uniforms)
    if arrays.position is not None:
        is_valid &= arrays.position >= 0
    for tokens in (table.prompt, table.output):
        if tokens is not None:  # A history that has outgrown its buffer would repeat its noise.
            length = take(tokens.length, slot).astype(np.int32)
            is_valid &= (length >= 0) & (length <= tokens.ids.shape[1])
    return is_valid
