"""Drawing a token, or a run of them under drafts, and telling whether it ends the request."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample import _logprobs
from jaxsample._draw.draw import Result
from jaxsample._draw.inputs import as_array
from jaxsample._draw.mesh import replicate
from jaxsample._draw.status import Status, fail
from jaxsample._params.errors import ParameterError
from jaxsample._sampler.batch import Batch
from jaxsample._sampler.job import Call, Job, Requests, map_jobs
from jaxsample._sampler.pipeline import sample_row
from jaxsample._sampler.sample import call_of, requests_of
from jaxsample._serving.finish import is_finished
from jaxsample._serving.rejection import accept_or_resample, has_bad_probs
from jaxsample._tokens import PAD, Tokens


def verify(
    logits: ArrayLike,
    drafts: ArrayLike,
    batch: Batch,
    prompt: Tokens | None,
    output: Tokens,
    *,
    grammar_mask: ArrayLike | None = None,
    draft_probs: ArrayLike | None = None,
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

    Returns:
        `tokens` `[B, K + 1]`, padded with -1 after a rejection or a stop; `status` and `finished` `[B]`; and
        `logprobs` `[B, K + 1, 1 + N]`. A row fails if any position that it reaches does.

    Examples:
        >>> import jaxsample as js
        >>> batch = js.compile_params([js.SamplingParams(temperature=0)], js.SamplerConfig(vocab_size=3))
        >>> empty = js.Tokens.from_lists([[]])
        >>> verify(jnp.eye(3)[None], [[0, 2]], batch, empty, empty).tokens.tolist()
        [[0, 1, -1]]
    """
    if drafts is None:
        raise ParameterError("drafts", None, "is what verify checks. Pass integers [B, K], or call sample.")
    requests, call = requests_of(batch, prompt, output), call_of(grammar_mask=grammar_mask, drafts=drafts)
    probs = None if draft_probs is None else as_array("draft_probs", draft_probs)
    return advance(as_array("logits", logits), requests, call, probs)


@jax.jit
def advance(logits: jax.Array, requests: Requests, call: Call, draft_probs: jax.Array | None) -> Result:
    """The result of `sample` or, with drafts, of `verify`, with `finished`."""
    if call.drafts is not None and call.uniforms is not None:
        raise ParameterError("uniforms", ..., "has one number a row, and drafts need more. Leave one out.")
    if draft_probs is not None:
        shape = None if call.drafts is None else (*call.drafts.shape, logits.shape[-1])
        if draft_probs.shape != shape:
            rule = f"has the shape {draft_probs.shape}. Pass drafts [B, K], and probabilities [B, K, V]."
            raise ParameterError("draft_probs", ..., rule)
        draft_probs = jnp.pad(draft_probs, ((0, 0), (0, 1), (0, 0)))
    result = map_jobs(_advance_row, logits, requests, call, draft_probs=draft_probs)
    return result if call.drafts is None else _cut(result, replicate(call.drafts, logits))


def _advance_row(job: Job) -> Result:
    if job.draft_probs is None:
        result = sample_row(job)
    else:
        job = dataclasses.replace(job, status=fail(job.status, has_bad_probs(job), Status.INVALID_SETTINGS))
        result = sample_row(job, accept_or_resample)
    prompt = job.context.given_prompt
    output = job.context.output.followed_by(result.tokens[None], jnp.int32(1))
    finished = is_finished(job.batch, job.slot, prompt.length if prompt else 0, output, result.status == 0)
    return dataclasses.replace(result, finished=finished)


def _cut(each: Result, drafts: jax.Array) -> Result:
    """From the results `[B, K + 1]` of every position, those up to the first that ends the run."""
    assert each.finished is not None
    goes_on = (each.tokens[:, :-1] == drafts) & (each.status[:, :-1] == 0) & ~each.finished[:, :-1]
    last = jnp.cumprod(goes_on, axis=1, dtype=jnp.int32).sum(1, dtype=jnp.int32, keepdims=True)
    places = jnp.arange(drafts.shape[1] + 1, dtype=jnp.int32)[None]
    status = jnp.where(places == last, each.status, 0).max(1)
    emitted = (places <= last) & (status == 0)[:, None]
    tokens = jnp.where(emitted, each.tokens, jnp.where(places == 0, np.int32(0), np.int32(PAD)))
    logprobs = each.logprobs and jax.tree.map(
        lambda x, nothing: jnp.where(emitted[..., None], x, nothing[0]), each.logprobs, _logprobs.nothing(1)
    )
    return Result(tokens, status, logprobs, (each.finished & emitted).any(1))
