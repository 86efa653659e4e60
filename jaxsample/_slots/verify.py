"""Drawing a token, or a run of them under drafts, and telling whether it ends the request."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.id_lists import IdLists
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.result import Result
from jaxsample._core.tokens import Tokens
from jaxsample._sampler.arguments import RequestTable, StepArrays
from jaxsample._sampler.batch import Batch
from jaxsample._sampler.inputs import as_array
from jaxsample._sampler.pipeline import sample_rows
from jaxsample._sampler.report import is_finished
from jaxsample._sampler.rows import Rows, run_on_rows
from jaxsample._slots.decode import padded_outside
from jaxsample._slots.rejection import accept_or_resample


def verify(
    logits: ArrayLike,
    drafts: ArrayLike,
    batch: Batch,
    prompt: Tokens | None,
    output: Tokens,
    *,
    grammar_mask: ArrayLike | None = None,
    draft_probs: ArrayLike | None = None,
    processor_state: ProcessorState | None = None,
) -> Result:
    """Checks drafted tokens. It gives exactly the next tokens of plain decoding: from 1 to `K + 1` of them.

    Args:
        logits: `[B, K + 1, V]`: the target model's, after the output and after each draft.
        drafts: int32 `[B, K]`, padded with -1.
        batch: From `compile_params`.
        prompt: The prompts. If no feature reads them, None counts as empty towards `max_model_len`.
        output: The tokens generated so far, without the drafts.
        grammar_mask: int32 `[B, K + 1, ceil(V / 32)]`.
        draft_probs: `[B, K, V]`: the distributions that the drafts were drawn from. If given, each draft is
            accepted or resampled by the classic rule, which keeps the distribution but not a seed's tokens.
        processor_state: As for `sample`. A row with a stateful or a host processor accepts no drafts.

    Returns:
        `tokens` `[B, K + 1]`, padded with -1 after a rejection or a stop; `status` and `finished` `[B]`; and
        `logprobs` and `stats` `[B, K + 1, ...]`. A row fails if any position that it reaches does.

    Examples:
        >>> import jaxsample as js
        >>> batch = js.compile_params([js.SamplingParams(temperature=0)], js.SamplerConfig(vocab_size=3))
        >>> empty = js.Tokens.from_lists([[]])
        >>> verify(jnp.eye(3)[None], [[0, 2]], batch, empty, empty).tokens.tolist()
        [[0, 1, -1]]
    """
    if drafts is None:
        raise ParameterError("drafts", None, "is what verify checks. Pass integers [B, K], or call sample.")
    table = RequestTable.of(batch, prompt, output, processor_state)
    arrays = StepArrays.of(grammar_mask=grammar_mask, drafts=drafts)
    probs = None if draft_probs is None else as_array("draft_probs", draft_probs)
    return advance(as_array("logits", logits), table, arrays, probs)


@jax.jit
def advance(
    logits: jax.Array, table: RequestTable, arrays: StepArrays, draft_probs: jax.Array | None
) -> Result:
    """The result of `sample` or, with drafts, of `verify`, with `finished`."""
    logits, table, arrays, draft_probs = jax.lax.stop_gradient((logits, table, arrays, draft_probs))
    if arrays.drafts is not None and arrays.uniforms is not None:
        raise ParameterError("uniforms", ..., "has one number a row, and drafts need more. Leave one out.")
    if draft_probs is not None:
        shape = None if arrays.drafts is None else (*arrays.drafts.shape, logits.shape[-1])
        if draft_probs.shape != shape:
            rule = f"has the shape {draft_probs.shape}. Pass drafts [B, K], and probabilities [B, K, V]."
            raise ParameterError("draft_probs", ..., rule)
        draft_probs = jnp.pad(draft_probs, ((0, 0), (0, 1), (0, 0)))
    result, drafts = run_on_rows(_advance_rows, logits, table, arrays, draft_probs=draft_probs)
    return result if drafts is None else _cut(result, drafts)


def _advance_rows(rows: Rows) -> tuple[Result, jax.Array | None]:
    """Each row's result, and the draft that it was checked against."""
    result = sample_rows(rows, None if rows.draft_probs is None else accept_or_resample)
    output = rows.context.output + IdLists.of(result.tokens[:, None])
    finished = is_finished(
        rows.batch, dataclasses.replace(rows.context, used=result.status == 0, given_output=output)
    )
    return dataclasses.replace(result, finished=finished), rows.draft


def _cut(each: Result, drafts: jax.Array) -> Result:
    """From the results `[B, K + 1]` of every position, those up to the first that ends the run."""
    assert each.finished is not None
    goes_on = (each.tokens == drafts) & (each.status == 0) & ~each.finished
    last = jnp.cumprod(goes_on, axis=1, dtype=jnp.int32).sum(1, dtype=jnp.int32, keepdims=True)
    places = jnp.arange(drafts.shape[1], dtype=jnp.int32)[None]
    status = jnp.where(places == last, each.status, 0).max(1)
    emitted = (places <= last) & (status == 0)[:, None]
    padded = padded_outside(emitted, each)
    return Result(
        jnp.where(~emitted & (places == 0), 0, padded.tokens),
        status,
        padded.logprobs,
        finished=(each.finished & emitted).any(1),
        stats=padded.stats,
        # A row with a state has only its first position.
        processor_state=jax.tree.map(lambda leaf: leaf[:, 0], each.processor_state),
    )
