"""One row's way from logits to token: masks, transforms, the draw and logprobs."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsample import _logprobs
from jaxsample._draw import inverse_cdf, race
from jaxsample._draw.draw import Logprobs, Result
from jaxsample._draw.keys import step_key
from jaxsample._draw.noise import BlockNoise, Noise
from jaxsample._draw.row import Row
from jaxsample._draw.schedule import take
from jaxsample._draw.status import Status, check_top, fail
from jaxsample._draw.truncation import Truncation
from jaxsample._draw.vllm_noise import VllmNoise
from jaxsample._logprobs import ListedLogprobs, TopLogprobs
from jaxsample._params.errors import ParameterError
from jaxsample._processors.grammar_mask import GrammarMask, NeedsMask
from jaxsample._processors.trace_replay import TraceReplay
from jaxsample._processors.transform import apply_if
from jaxsample._processors.watermark import Watermark, marked_noise
from jaxsample._sampler.features import STAGES
from jaxsample._sampler.job import Job

Chooser = Callable[[Job, Row, Truncation], jax.Array]


def _is_masked(job: Job) -> bool:
    return job.grammar_mask is not None or bool(job.config.masked_token_ids)


def _is_fitted(job: Job) -> bool:
    """Whether each feature in the program is there because some row uses it."""
    return job.config.pin is False


def _arrive(job: Job) -> tuple[jax.Array, Row]:
    """The status on arrival, and the row that "raw" logprobs describe."""
    row, status = job.context.row, fail(job.status, ~job.settings.is_valid, Status.INVALID_SETTINGS)
    if job.batch._streams is None:
        status = fail(status, job.settings.is_random, Status.INVALID_SETTINGS)
    if job.uniform is not None:
        status = fail(status, ~inverse_cdf.is_uniform(job.uniform), Status.INVALID_SETTINGS)
    if job.grammar_mask is None:
        status = fail(status, jnp.asarray(job.uses(NeedsMask)), Status.MISSING_MASK)
    status = fail(status, row.first.logit == jnp.inf, Status.INVALID_LOGITS)  # A mask must not hide a NaN.
    row = row.only_if(status == 0)
    if not _is_masked(job):
        return status, row
    logits = row.read_all().logit
    if job.grammar_mask is not None:
        logits = GrammarMask(job.grammar_mask).apply(logits, job.context)
    if job.config.masked_token_ids:
        logits = job.context.ban(logits, jnp.array(job.config.masked_token_ids, jnp.int32))
    return status, row.with_logits(logits)


def _transformed(job: Job, row: Row) -> Row:
    logits, context = row.read_all().logit, job.context.on(row)
    for kind in filter(job.has, STAGES):
        logits = apply_if(jnp.asarray(job.uses(kind)), job.get(kind), logits, context, likely=_is_fitted(job))
    return row.with_logits(logits)


def _noise(job: Job) -> Noise:
    assert job.streams is not None
    context, (words, seeded, sample_index) = job.context, job.streams
    if job.config.noise == "vllm":
        return VllmNoise.of(words, sample_index, context.prompt.length + context.position - 1)
    return BlockNoise(step_key(words, seeded, sample_index, context.position))


def draw_token(job: Job, row: Row, truncation: Truncation) -> jax.Array:
    """The token of plain decoding."""
    if job.batch._streams is None:
        return truncation.first.id
    if job.uniform is not None:
        if job.has(Watermark):
            raise ParameterError("uniforms", ..., "cannot carry a watermark. Leave out one of the two.")
        return inverse_cdf.invert(row, truncation, job.uniform)
    noise = _noise(job)
    if job.config.watermark is None or not job.has(Watermark):
        return race.winner(row, truncation, noise)
    secret = take(job.batch._secret, job.slot)
    assert secret is not None
    is_marked, marked = marked_noise(job.config.watermark, secret, noise, job.context)
    is_marked &= job.uses(Watermark)
    token = race.winner(row.only_if(~is_marked), truncation, noise)
    return row.when(is_marked, lambda row: race.winner(row, truncation, marked), token)


def _report(job: Job, row: Row, token: jax.Array, truncation: Truncation | None = None) -> Logprobs | None:
    """The logprobs of a row as it is or, given its truncation, as the draw sees it."""
    if not job.has(TopLogprobs) and not job.has(ListedLogprobs):
        return None
    top = job.get(TopLogprobs) if job.has(TopLogprobs) else None
    listed = job.get(ListedLogprobs) if job.has(ListedLogprobs) else None

    def report(row: Row) -> Logprobs:
        temperature = jnp.float32(1)
        if truncation is not None:
            row, temperature = row.with_logits(truncation.kept(row).logit), job.settings.temperature
        score = _logprobs.scorer(row, temperature, job.config.logprobs_mode.endswith("logprobs"))
        return _logprobs.report(row, token, score, top, listed)

    with jax.named_scope("logprobs"):
        nothing = _logprobs.nothing(1 + _logprobs.width(top, listed))
        return row.when(job.uses(TopLogprobs, ListedLogprobs), report, nothing, likely=_is_fitted(job))


def sample_row(job: Job, choose: Chooser = draw_token) -> Result:
    status, raw = _arrive(job)
    reports_raw = job.config.logprobs_mode.startswith("raw")

    def finish(row: Row) -> Result:
        truncation = Truncation(job.settings, row.first)
        final = check_top(status, truncation.first.logit)
        row = row.only_if(final == 0)
        token = choose(job, row, truncation)
        if job.has(TraceReplay):
            token = job.get(TraceReplay).replace_token(token, job.context)
        token = jnp.where(row.active, token, 0)
        return Result(token, final, None if reports_raw else _report(job, row, token, truncation))

    if not any(map(job.has, STAGES)):
        result = finish(raw)
    elif _is_masked(job) or _is_fitted(job):
        result = finish(_transformed(job, raw))
    else:  # A row that uses none of a pin's transforms is not copied.
        result = raw.either(
            jnp.asarray(job.uses(*STAGES)), lambda row: finish(_transformed(job, row)), finish
        )
    if reports_raw:
        return dataclasses.replace(
            result, logprobs=_report(job, raw.only_if(result.status == 0), result.tokens)
        )
    return result


def process_row(job: Job) -> jax.Array:
    status, raw = _arrive(job)
    row = _transformed(job, raw)
    truncation = Truncation(job.settings, row.first)
    status = check_top(status, truncation.first.logit)
    logits = truncation.kept(row.only_if(status == 0)).logit / job.settings.temperature
    without_error = (status == 0) | (status == Status.INACTIVE.value)
    return jnp.where(without_error, logits, jnp.where(status == Status.ALL_MASKED.value, -jnp.inf, jnp.nan))
