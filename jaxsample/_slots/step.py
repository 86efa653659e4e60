"""One step of decoding over slots."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.result import Result
from jaxsample._core.status import Status, fail
from jaxsample._core.tokens import PAD, Tokens
from jaxsample._sampler.arguments import RequestTable, StepArrays
from jaxsample._sampler.batch import keep_host_functions
from jaxsample._sampler.inputs import as_array, checked_logits, per_row
from jaxsample._sampler.mesh import keep_replicated, replicate
from jaxsample._slots.state import State, checked_state
from jaxsample._slots.verify import advance


def step(
    state: State,
    logits: ArrayLike,
    slots: ArrayLike | None = None,
    commit: ArrayLike | None = None,
    grammar_mask: ArrayLike | None = None,
    *,
    drafts: ArrayLike | None = None,
    draft_probs: ArrayLike | None = None,
    uniforms: ArrayLike | None = None,
) -> tuple[State, Result]:
    """Draws the next token of some slots, and appends it to their outputs.

    Call it as `jax.jit(step, donate_argnums=0)`, or inside a jit of your own, so that no state is copied.

    Args:
        state: From `init_state`, or from the last call.
        logits: `[B, V]`; with drafts `[B, K + 1, V]`.
        slots: int32 `[B]`: each row's slot, or -1 for padding. By default row `i` is slot `i`.
        commit: bool `[B]`. Where it is False the draw is returned, and the slot stays as it was.
        grammar_mask: As for `sample` or, with drafts, `verify`.
        drafts: As for `verify`. All the tokens that it gives are appended.
        draft_probs: As for `verify`.
        uniforms: As for `sample`.

    Returns:
        The new state, and the result. Its `finished` `[B]` says whether each row's slot has ended, now or
        before. A row whose status is not `OK` changes nothing.

    Examples:
        >>> import jaxsample as js
        >>> state = js.init_state(js.SamplerConfig(vocab_size=3, eos_token_ids=[2], pin=set()), num_slots=2)
        >>> state = js.admit(state, 1, js.SamplingParams(temperature=0), prompt_ids=[0])
        >>> state, out = step(state, jnp.array([[0.0, 1.0, 2.0]]), slots=[1])
        >>> out.tokens.tolist(), out.finished.tolist(), state.output.length.tolist()
        ([2], [True], [0, 1])
    """
    keep_host_functions(checked_state(state).batch)
    arrays = StepArrays.of(slots=slots, grammar_mask=grammar_mask, uniforms=uniforms, drafts=drafts)
    commit = None if commit is None else as_array("commit", commit)
    probs = None if draft_probs is None else as_array("draft_probs", draft_probs)
    return _step(state, as_array("logits", logits), arrays, commit, probs)


@jax.jit
def _step(
    state: State,
    logits: jax.Array,
    arrays: StepArrays,
    commit: jax.Array | None,
    draft_probs: jax.Array | None,
) -> tuple[State, Result]:
    num_rows, num_slots = len(checked_logits(logits, state.batch.config.vocab_axis)), len(state.finished)
    state, slots, commit = replicate((state, arrays.slots, commit), logits)
    is_every_slot = slots is None and num_rows == num_slots  # Then no request needs to be looked up.
    index, status, was_finished = look_up(state, slots, "logits", logits)
    commit = per_row("commit", True if commit is None else commit, (num_rows,), jnp.bool_)
    arrays = dataclasses.replace(arrays, slots=None if is_every_slot else index, status=status)
    table = RequestTable(state.batch, state.prompt, state.output, state._processor_state)
    result = advance(logits, table, arrays, draft_probs)
    assert result.finished is not None

    commit &= result.status == 0
    # Any slot past the last is dropped. Adding `finished` makes the writes wait for the last read of the
    # outputs. XLA would otherwise copy them all, and on CPU a barrier does not stop that.
    target = jnp.where(commit, index, num_slots + result.finished.astype(jnp.int32))
    # Without the barrier, each write reads the old state for itself, which XLA must then copy on a GPU.
    target, finishes, is_finished = jax.lax.optimization_barrier(
        (target, result.finished, was_finished | (commit & result.finished))
    )
    finished, processor_state = jax.tree.map(
        lambda old, new: old.at[target].set(new, mode="drop"),
        (state.finished, state._processor_state),
        (finishes, result.processor_state),
    )
    tokens = result.tokens if result.tokens.ndim == 2 else result.tokens[:, None]
    output = append_to_slots(state.output, target, tokens)
    state = dataclasses.replace(state, output=output, finished=finished, _processor_state=processor_state)
    return state, dataclasses.replace(result, finished=is_finished)


def look_up(
    state: State, slots: jax.Array | None, name: str, rows: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each of some `rows`, which go by `name`: a slot in range, its status, and whether it has ended."""
    num_rows, num_slots, are_given = len(rows), len(state.finished), slots is not None
    if not are_given and num_rows > num_slots:
        rule = f"has the shape {rows.shape}, and there are {num_slots} slots. Pass a row a slot, or slots=."
        raise ParameterError(name, ..., rule)
    slots = per_row("slots", slots if are_given else jnp.arange(num_rows), (num_rows,), jnp.int32)
    index, status = slots.clip(0, num_slots - 1), jnp.zeros_like(slots)
    if are_given:
        claims = jnp.zeros(num_slots, jnp.int32).at[index].add((slots == index).astype(jnp.int32))
        status = fail(status, slots == PAD, Status.INACTIVE)
        status = fail(status, (slots != index) | (claims[index] > 1), Status.INVALID_SLOT)
    was_finished = (status == 0) & state.finished[index]
    return keep_replicated((index, fail(status, was_finished, Status.INACTIVE), was_finished), rows)


def append_to_slots(output: Tokens, slots: jax.Array, tokens: jax.Array) -> Tokens:
    """Appends tokens `[B, n]`, padded with -1, to distinct slots. Those out of range are passed over."""
    counts = (tokens != PAD).sum(1, dtype=jnp.int32)
    length = output.length.at[slots].add(counts, mode="drop")
    starts = length.at[slots].get(mode="clip") - counts  # Reading the old lengths would make XLA copy them.
    places = starts[:, None] + jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    return Tokens(output.ids.at[slots[:, None], places].set(tokens, mode="drop"), length)
