"""Drafting a token with the noise and the settings that the target will draw it with."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.masks import mask_words
from jaxsample._core.status import Status, fail
from jaxsample._core.tokens import PAD, to_int32
from jaxsample._params.config import SamplerConfig
from jaxsample._sampler.arguments import RequestTable, StepArrays
from jaxsample._sampler.batch import keep_host_functions, stages_of
from jaxsample._sampler.inputs import as_array, checked_logits
from jaxsample._sampler.mesh import full_width, replicate
from jaxsample._slots.state import State, checked_state
from jaxsample._slots.step import append_to_slots, look_up
from jaxsample._slots.verify import advance


def draft(
    state: State,
    draft_logits: ArrayLike,
    drafts: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    vocab_ids: ArrayLike | None = None,
) -> jax.Array:
    """Draws the next draft from a drafter's logits, as `step` would draw from them. It changes nothing.

    The draft has its request's own noise, settings and history, so it is often the target's token. It does
    not follow a grammar.

    Args:
        state: From `init_state`, or a pool's `state`.
        draft_logits: `[B, V]`: the drafter's, after each row's output and its `drafts`.
        drafts: int32 `[B, k]`: the drafts so far. A row's end at its first -1, so one shape can serve all.
        slots: As for `step`.
        vocab_ids: int32 `[D]`, for a drafter with a smaller vocabulary: the target's id for each of the
            first `D` columns of `draft_logits`, or -1 for none.

    Returns:
        int32 `[B]`. It is -1 where the row is padding, has ended or fails, or where it accepts no drafts
        because of a stateful or a host processor.

    Examples:
        >>> import jaxsample as js
        >>> state = js.init_state(js.SamplerConfig(vocab_size=9, pin=set()), num_slots=2)
        >>> state = js.admit(state, 0, js.SamplingParams(temperature=0), prompt_ids=[0])
        >>> draft(state, jnp.array([[0.0, 1.0], [0.0, 1.0]]), vocab_ids=[3, 7]).tolist()
        [7, -1]
    """
    keep_host_functions(checked_state(state).batch)
    given = {"drafts": drafts, "slots": slots, "vocab_ids": vocab_ids}
    arrays = [None if value is None else as_array(name, value) for name, value in given.items()]
    return _draft(state, as_array("draft_logits", draft_logits), *arrays)


@jax.jit
def _draft(
    state: State,
    logits: jax.Array,
    drafts: jax.Array | None,
    slots: jax.Array | None,
    vocab_ids: jax.Array | None,
) -> jax.Array:
    state, drafts, slots = replicate((state, drafts, slots), logits)
    config = state.batch.config
    logits = _over_the_vocabulary(logits, vocab_ids, config)
    index, status, _ = look_up(state, slots, "draft_logits", logits)
    for used, stage in stages_of(state.batch):
        if stage.has_state or stage.runs_on_host:
            status = fail(status, stage.rows_without_drafts(used)[index], Status.INACTIVE)
    output = state.output
    if drafts is not None:
        target = jnp.where(status == 0, index, len(state.finished))
        output = append_to_slots(output, target, _up_to_padding(drafts, len(logits)))
    no_grammar = jnp.full((len(logits), mask_words(config.vocab_size)), -1, jnp.int32)
    table = RequestTable(state.batch, state.prompt, output, state._processor_state)
    result = advance(logits, table, StepArrays(slots=index, status=status, grammar_mask=no_grammar), None)
    return jnp.where(result.status == 0, result.tokens, PAD)


def _up_to_padding(drafts: jax.Array, num_rows: int) -> jax.Array:
    if drafts.ndim != 2 or len(drafts) != num_rows or (drafts.size and drafts.dtype.kind != "i"):
        rule = f"has the type {jax.typeof(drafts)}. Pass integers [{num_rows}, k], padded with -1."
        raise ParameterError("drafts", ..., rule)
    return jnp.where(jnp.cumsum(drafts < 0, axis=1) == 0, to_int32(drafts), PAD)


def _over_the_vocabulary(logits: jax.Array, vocab_ids: jax.Array | None, config: SamplerConfig) -> jax.Array:
    """A drafter's logits `[B, V]`, with -inf for the ids that it does not have."""
    if logits.ndim != 2:
        raise ParameterError("draft_logits", ..., f"has the shape {logits.shape}. Pass [B, V].")
    width, vocab_size = (
        full_width(checked_logits(logits, config.vocab_axis), config.vocab_axis),
        config.vocab_size,
    )
    if vocab_ids is None:
        if width < vocab_size:
            rule = f"has {width} columns, for {vocab_size} ids. Say which ids they are, with vocab_ids=."
            raise ParameterError("draft_logits", ..., rule)
        return logits
    if width != logits.shape[1]:
        rule = "cannot map columns that a shard_map has split. Call draft outside it."
        raise ParameterError("vocab_ids", ..., rule)
    if vocab_ids.ndim != 1 or vocab_ids.dtype.kind not in "iu" or len(vocab_ids) > width:
        rule = f"has the type {jax.typeof(vocab_ids)}. Pass an id for each of up to {width} columns."
        raise ParameterError("vocab_ids", ..., rule)
    logits, ids = replicate((logits, to_int32(vocab_ids)), logits)
    whole = jnp.full((len(logits), vocab_size), -jnp.inf, jnp.float32)
    columns = logits[:, : len(ids)].astype(whole.dtype)
    return whole.at[:, jnp.where(ids < 0, vocab_size, ids)].max(columns, mode="drop")
