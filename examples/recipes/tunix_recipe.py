"""jaxsample in Tunix's sampler. docs/recipes.md says how to use it."""

import dataclasses
import logging
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tunix.generate import base_sampler, sampler

import jaxsample as js

logger = logging.getLogger(__name__)

LogprobsKind = Literal["uncut", "drawn"]


def sample_top_p(
    logits: jax.Array,
    key: jax.Array,
    temperature: float,
    top_p: float,
    top_k: int | None,
    return_logprobs: bool = False,
    *,
    eos_token_id: int | None = None,
    **options: Any,
) -> tuple[jax.Array, jax.Array | None]:
    """Replaces Tunix's function of this name. `options` are `logprobs=` and those of `js.draw`.

    A row that fails is logged and gets `eos_token_id`, which ends it. Without one, the call fails.
    """
    result, logprobs = draw(key, logits[:, -1], temperature, top_p=top_p, top_k=top_k, **options)
    return _ending_failed_rows(result, eos_token_id), logprobs if return_logprobs else None


def sample_best(
    logits: jax.Array, return_logprobs: bool = False, **options: Any
) -> tuple[jax.Array, jax.Array | None]:
    """Replaces Tunix's greedy function, which would take a NaN for the greatest logit."""
    return sample_top_p(logits, jax.random.key(0), 0.0, 1.0, None, return_logprobs, **options)


def _ending_failed_rows(result: js.Result, eos_token_id: int | None) -> jax.Array:
    """The tokens, with EOS for a row that failed. The host is called only in a step that has such a row."""

    def report(statuses: np.ndarray) -> None:
        _log_failures(statuses)
        if eos_token_id is None and statuses.any():
            raise RuntimeError("Sampling failed, as the log says. To end only that row, bind eos_token_id.")

    has_failed = result.status != js.Status.OK
    jax.lax.cond(has_failed.any(), lambda: jax.debug.callback(report, result.status), lambda: None)
    return result.tokens if eos_token_id is None else jnp.where(has_failed, eos_token_id, result.tokens)


def _log_failures(statuses: np.ndarray) -> None:
    for row, status in enumerate(np.ravel(statuses).tolist()):
        if status:
            logger.error("Sampling failed in row %d: %s.", row, js.Status(status).name)


def draw(
    key: jax.Array, logits: jax.Array, temperature: float, logprobs: LogprobsKind = "uncut", **settings: Any
) -> tuple[js.Result, jax.Array]:
    """A token for each row of `[B, V]`, and its logprob: before the filters cut, or as it was drawn."""
    if logprobs not in ("uncut", "drawn"):
        raise js.ParameterError("logprobs", logprobs, 'must be "uncut" or "drawn".')
    stats = logprobs == "drawn" or settings.get("max_kept") is not None
    result = js.draw(key, logits, temperature=temperature, stats=stats, **settings)
    if logprobs == "drawn":
        return result, result.stats.logprob
    uncut = jax.nn.log_softmax(logits.astype(jnp.float32) / (temperature or 1))
    chosen = jnp.take_along_axis(uncut, result.tokens[:, None], axis=-1)[:, 0]
    return result, jnp.where(result.status == js.Status.OK, chosen, 0)  # A NaN would spread through a loss.


@dataclasses.dataclass
class SamplerOutput(base_sampler.SamplerOutput):
    """Tunix's output, with three more fields. All are None after a beam search.

    Attributes:
        status: int32 `[B]`, each a `js.Status`. A row that failed holds the tokens before the failure.
        kept_ids: int32 `[B, max_generation_steps, max_kept]`: the ids that each generated token was drawn
            among, padded with -1. A set that does not fit is a row of -2. None without `max_kept`.
        kept_logmass: float32 `[B, max_generation_steps]`: as in `js.Stats`, for the model's own logits.
    """

    status: np.ndarray | None = None
    kept_ids: np.ndarray | None = None
    kept_logmass: np.ndarray | None = None


class _Record(NamedTuple):
    """What the decoding loop carries for those fields."""

    status: jax.Array
    kept_ids: jax.Array | None = None
    kept_logmass: jax.Array | None = None


class Sampler(sampler.Sampler):
    """Tunix's sampler, drawing with jaxsample.

    Args:
        logprobs: `"uncut"` is Tunix's meaning: after the temperature, and before the filters. `"drawn"` is
            the logprob under the distribution that the token was really drawn from.
        max_kept: How many kept ids to record for each token.
        draw_options: More arguments for `js.draw`, such as `min_p` and `vocab_axis`.
    """

    def __init__(
        self,
        *args: Any,
        logprobs: LogprobsKind = "uncut",
        max_kept: int | None = None,
        draw_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._options = {"logprobs": logprobs, "max_kept": max_kept, **(draw_options or {})}
        self._record: _Record | None = None
        decode = self._compiled_decode_fn

        def decode_and_keep_record(params: Any, state: Any) -> Any:
            state = decode(params, state)
            self._record = None if state.sampling_mode == "beam_search" else state.beam_search_sampling_state
            return state

        self._compiled_decode_fn = decode_and_keep_record

    def __call__(self, *args: Any, **kwargs: Any) -> SamplerOutput:
        output = SamplerOutput(**vars(super().__call__(*args, **kwargs)))
        if self._record is not None:
            output.status, kept_ids, kept_logmass = jax.device_get(self._record)
            _log_failures(output.status)  # Tunix's trainers do not know that field.
            if kept_ids is not None:
                start = output.padded_prompt_tokens.shape[1]
                output.kept_ids, output.kept_logmass = kept_ids[:, start:], kept_logmass[:, start:]
        return output

    def _sample(self, logits: jax.Array, eos: jax.Array, cache: Any, sampler_state: Any) -> Any:
        state = sampler_state
        if state.sampling_mode == "beam_search":
            return super()._sample(logits, eos, cache, state)
        logits = given = logits[:, -1]
        if state.forbidden_token_ids:
            logits = logits.at[:, state.forbidden_token_ids].set(-jnp.inf)
        key = jax.random.fold_in(state.seed, state.decoding_step)
        temperature = 0.0 if state.sampling_mode == "greedy" else state.temperature
        result, logprobs = draw(key, logits, temperature, **state.sampling_parameters, **self._options)

        place, length = state.decoding_step + 1, state.token_buffer.shape[1]
        # Only beam search uses this field of Tunix's state, so it is free to carry the record.
        record = state.beam_search_sampling_state or _blank_record(result, length)
        is_running = ~state.done & (place < length)  # Tunix's loop takes one step past its buffers.
        record = record._replace(status=jnp.where(is_running, result.status, record.status))
        if record.kept_ids is not None:
            ids = jnp.where(is_running[:, None], result.stats.kept_ids, -1)
            logmass = result.stats.kept_logmass
            if state.forbidden_token_ids:  # The draw did not see their share of the model's probability.
                logmass += _log_total(logits, temperature) - _log_total(given, temperature)
            record = record._replace(
                kept_ids=record.kept_ids.at[:, place].set(ids),
                kept_logmass=record.kept_logmass.at[:, place].set(jnp.where(ids[:, 0] == -2, logmass, 0)),
            )
        tokens = jnp.where(result.status == js.Status.OK, result.tokens, eos[0])  # This ends a failed row.
        if state.logprobs_buffer is not None:
            state = state.replace(logprobs_buffer=state.logprobs_buffer.at[:, place].set(logprobs))
        return state.replace(
            decoding_step=place,
            token_buffer=state.token_buffer.at[:, place].set(tokens),
            cache=cache,
            done=state.done | jnp.isin(tokens, eos),
            beam_search_sampling_state=record,
        )


def _log_total(logits: jax.Array, temperature: float) -> jax.Array:
    return jax.nn.logsumexp(logits.astype(jnp.float32) / (temperature or 1), axis=-1)


def _blank_record(result: js.Result, length: int) -> _Record:
    status = jnp.zeros_like(result.status)
    if result.stats is None or result.stats.kept_ids is None:
        return _Record(status)
    rows, max_kept = result.stats.kept_ids.shape
    ids = jnp.full((rows, length, max_kept), -1, jnp.int32)
    return _Record(status, ids, jnp.zeros((rows, length), jnp.float32))
