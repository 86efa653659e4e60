"""jaxsample in tpu-inference, vLLM's back end for TPUs. docs/recipes.md says where each call goes."""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsTensors
from vllm.v1.request import RequestStatus

import jaxsample as js

logger = logging.getLogger(__name__)

# vLLM's front end and scheduler, and the runner's code for prompt logprobs, go on applying these.
_LEFT_TO_VLLM = ("stop", "structured_outputs", "prompt_logprobs")


@functools.partial(jax.jit, static_argnames=["mesh", "allow_distributed_sampling", "config"])
def sample(
    rng: jax.Array,
    mesh: jax.sharding.Mesh,
    logits: jax.Array,
    metadata: Any,
    allow_distributed_sampling: bool = True,
    *,
    config: js.SamplerConfig,
) -> tuple[jax.Array, jax.Array]:
    """Replaces the function of this name in `layers/jax/sample/sampling.py`, once `config` is bound."""
    params = js.SamplingParams(temperature=float(metadata.do_sampling))
    batch = js.compile_params([params] * len(logits), config.clone(pin=False), key=rng)
    if metadata.do_sampling:  # A temperature of -1 is greedy here too, and a top_k of 0 or less is off.
        batch = batch.replace(temperature=metadata.temperature, top_k=metadata.top_k, top_p=metadata.top_p)
    tokens = js.sample(logits, batch, position=0).tokens
    return tokens, logits if allow_distributed_sampling else js.process(logits, batch)


def sampler_config(model_config: Any, vocab_axis: str | tuple[str, ...]) -> js.SamplerConfig:
    """The config of both processes. `vocab_axis` is the stack's `ShardingAxisName.MLP_TENSOR`."""
    eos_token_ids = model_config.try_get_generation_config().get("eos_token_id")
    return js.SamplerConfig(
        vocab_size=model_config.get_vocab_size(),
        eos_token_ids=() if eos_token_ids is None else np.ravel(eos_token_ids).tolist(),
        max_model_len=model_config.max_model_len,
        max_logprobs=model_config.max_logprobs,
        max_logprob_token_ids=max(model_config.max_logprobs, 0),  # vLLM decodes every column that it gets.
        logprobs_mode=model_config.logprobs_mode,
        vocab_axis=vocab_axis,
        pin=True,
    )


def sampling_params(given: Any) -> js.SamplingParams:
    """Reads vLLM's `SamplingParams`, as its input processor has completed them."""
    given = copy.copy(given)
    for name in (*_LEFT_TO_VLLM, "bad_words"):  # The bad words are already in `bad_words_token_ids`.
        setattr(given, name, None)
    params = js.SamplingParams.from_vllm(given)
    if params.prompt_logprob_token_ids is not None:
        rule = "is not computed by this runner. Use prompt_logprobs."
        raise js.ParameterError("prompt_logprob_token_ids", params.prompt_logprob_token_ids, rule)
    eos = [] if given.eos_token_id is None else [given.eos_token_id]
    return params.clone(
        stop_token_ids=[*params.stop_token_ids, *eos],
        detokenize=False,
        output_kind=js.RequestOutputKind.FINAL_ONLY,
    )


def check_request(request: Any, config: js.SamplerConfig) -> None:
    """Raises `js.ParameterError`, a `ValueError`, for an `EngineCoreRequest` that the pool would refuse."""
    if request.sampling_params is not None:
        js.RequestStream(sampling_params(request.sampling_params), config, request.prompt_token_ids or [])


class PoolSampler:
    """Samples for a `TPUModelRunner`. Make it, and call it, within the runner's mesh."""

    def __init__(self, runner: Any, config: js.SamplerConfig) -> None:
        self.runner = runner
        self.pool = js.RequestPool(config, runner.max_num_reqs, key=jax.random.key(runner.model_config.seed))
        self._previous: Any = None
        self._takers: list[str | None] = []  # For each row of the last step, who takes its tokens.

    def restore_outputs(self, scheduler_output: Any) -> None:
        """Gives resumed requests the scheduler's tokens. Call it before `update_states`.

        Under async scheduling, the runner keeps a placeholder for the last token of a preempted request.
        """
        cached = scheduler_output.scheduled_cached_reqs
        for req_id in cached.resumed_req_ids & cached.all_token_ids.keys():
            request = self.runner.requests[req_id]
            request.output_token_ids[:] = cached.all_token_ids[req_id][len(request.prompt_token_ids) :]

    def update(self, scheduler_output: Any) -> None:
        """Follows the scheduler. Call it after `update_states`, even if no token is scheduled."""
        new = [request.req_id for request in scheduler_output.scheduled_new_reqs]
        started = [*new, *sorted(scheduler_output.scheduled_cached_reqs.resumed_req_ids)]
        ended = [*scheduler_output.finished_req_ids, *(scheduler_output.preempted_req_ids or ())]
        for req_id in ended + started:
            self.pool.abort(req_id)
        for req_id in started:
            request = self.runner.requests[req_id]
            try:
                params = sampling_params(request.sampling_params)
                self.pool.add(req_id, params, request.prompt_token_ids, output_ids=request.output_token_ids)
            except js.ParameterError:  # It missed `check_request`. With no slot, its first row will fail.
                logger.exception("Request %s cannot be sampled.", req_id)
        self.pool.fill()

    def sample(self, state: Any, grammar_output: Any) -> tuple[jax.Array, LogprobsTensors | None]:
        """The tokens and logprobs of an `ExecuteModelState`, laid out as the runner's own are."""
        req_ids = _rows(state)
        self._takers = [
            req_id if req_id and self._is_prefilled(req_id, state) else None for req_id in req_ids
        ]
        slots = np.int32([-1 if req_id is None else self.pool.slot_of(req_id) for req_id in self._takers])
        logits, drafts, places = state.logits, None, np.arange(len(slots), dtype=np.int32)
        if state.spec_decode_metadata is not None:
            logits, drafts, places = self._unflatten(state)
        mask = _grammar_mask(grammar_output, state.scheduler_output, req_ids, logits.shape[:-1])
        previous, self._previous = (
            self._previous,
            self.pool.step(logits, slots, drafts=drafts, grammar_mask=mask),
        )
        if previous is not None:
            self.pool.collect(previous)
        result, requests = self._previous.result, self.runner.requests
        wants_logprobs = any(requests[r].sampling_params.num_logprobs is not None for r in self._takers if r)
        tokens, _ = _flatten(result.tokens, None, places)
        if not wants_logprobs:
            return tokens, None
        if drafts is not None and not state.spec_decode_metadata.draft_lengths_cpu.any():
            # If no request has a draft, the runner reads the logprobs by row, though not the tokens.
            places = np.arange(len(slots), dtype=np.int32) * result.tokens.shape[1]
        return tokens, _flatten(result.tokens, result.logprobs, places)[1]

    def with_failures(self, output: Any) -> Any:
        """Makes the runner's output tell `FailsRequests` which rows of the last `sample` failed."""
        takers, statuses = self._takers, self._previous.result.status

        def add_failures(output: Any) -> Any:
            rows = zip(takers, np.asarray(statuses).tolist(), strict=True)
            output.sampling_failures = {r: js.Status(status).name for r, status in rows if r and status}
            return output

        if isinstance(output, AsyncModelRunnerOutput):
            return _Deferred(lambda: add_failures(output.get_output()))
        return add_failures(output)

    def _is_prefilled(self, req_id: str, state: Any) -> bool:
        request, scheduled = self.runner.requests[req_id], state.scheduler_output.num_scheduled_tokens
        return request.num_computed_tokens + scheduled[req_id] >= request.num_tokens

    def _unflatten(self, state: Any) -> tuple[jax.Array, np.ndarray, np.ndarray]:
        """Logits `[B, K + 1, V]`, drafts `[B, K]`, and where each token of the runner's output comes from.

        For each data-parallel rank, the runner has a block of logits, in which each request has a row for
        each draft and one more. Its output has a block of that size for the drafts, then a token a request.
        """
        metadata, num_ranks = state.spec_decode_metadata, self.runner.dp_size
        width = self.runner.speculative_config.num_speculative_tokens + 1
        counts, block = metadata.draft_lengths_cpu.reshape(num_ranks, -1), len(state.logits) // num_ranks
        flat_drafts = self.runner._extract_draft_token_ids(
            state.input_ids, metadata.final_logits_indices, metadata.target_logits_indices
        )
        flat_drafts = np.asarray(flat_drafts).reshape(num_ranks, block)
        sources = np.zeros((counts.size, width), np.int32)
        drafts = np.full((counts.size, width - 1), -1, np.int32)
        places = np.full((num_ranks, block + counts.shape[1]), -1, np.int32)
        for rank in range(num_ranks):
            start = 0
            for index in range(len(metadata.req_ids_dp[rank])):
                row, count = rank * counts.shape[1] + index, counts[rank, index]
                sources[row] = rank * block + start + index + np.arange(width).clip(max=count)
                drafts[row, :count] = flat_drafts[rank, start : start + count]
                places[rank, start : start + count] = row * width + np.arange(count)
                places[rank, block + index] = row * width + count
                start += count
        return _take_rows(state.logits, sources), drafts, places.ravel()


class FailsRequests:
    """A mixin for vLLM's scheduler, which has no other way to hear that a row failed."""

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> dict[int, Any]:
        failures = getattr(model_runner_output, "sampling_failures", {})
        # This passes over requests that have ended. Under async scheduling, they have one more, inactive row.
        failed = self.finish_requests(list(failures), RequestStatus.FINISHED_ERROR) if failures else []
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for request in failed:
            reason, cause = request.get_finished_reason(), failures[request.request_id]
            output = EngineCoreOutput(request.request_id, [], finish_reason=reason, stop_reason=cause)
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(output)
        return outputs


class _Deferred(AsyncModelRunnerOutput):
    def __init__(self, make_output: Callable[[], Any]) -> None:
        self._make_output = make_output

    def get_output(self) -> Any:
        return self._make_output()


def _rows(state: Any) -> list[str | None]:
    """The request in each row. Each data-parallel rank has its own padding, which is None."""
    size = state.padded_num_reqs // len(state.req_ids_dp)
    return [req_id for ids in state.req_ids_dp.values() for req_id in [*ids, *[None] * (size - len(ids))]]


def _grammar_mask(
    grammar_output: Any, scheduler_output: Any, req_ids: list[str | None], shape: tuple[int, ...]
) -> np.ndarray | None:
    """vLLM sends masks only for the requests with a grammar: one for each draft, and one more."""
    if grammar_output is None:
        return None
    bitmask, start = grammar_output.grammar_bitmask, 0
    mask = np.full((*shape, bitmask.shape[1]), -1, np.int32)
    by_position = mask.reshape(len(req_ids), -1, bitmask.shape[1])
    row_of = {req_id: row for row, req_id in enumerate(req_ids)}
    for req_id in grammar_output.structured_output_request_ids:
        count = 1 + len(scheduler_output.scheduled_spec_decode_tokens.get(req_id, ()))
        by_position[row_of[req_id], :count] = bitmask[start : start + count]
        start += count
    return mask


@jax.jit
def _take_rows(logits: jax.Array, rows: jax.Array) -> jax.Array:
    return logits[rows]


@jax.jit
def _flatten(
    tokens: jax.Array, logprobs: js.Logprobs | None, places: jax.Array
) -> tuple[jax.Array, LogprobsTensors | None]:
    """Moves each position to its place in the runner's output. A place with no token gets -1."""
    tokens = jnp.where(places < 0, -1, tokens.ravel()[places])
    if logprobs is None:
        return tokens, None
    logprobs = jax.tree.map(lambda leaf: leaf.reshape(-1, leaf.shape[-1])[places], logprobs)
    # vLLM cannot decode the id -1, so an empty column names some token that is not in its row.
    ids = logprobs.token_ids
    absent = (ids[:, :, None] == jnp.arange(ids.shape[1])).any(1).argmin(1)
    ids = jnp.where(ids < 0, absent[:, None], ids).at[:, 0].set(tokens)
    return tokens, LogprobsTensors(ids, logprobs.values, logprobs.ranks[:, 0])
