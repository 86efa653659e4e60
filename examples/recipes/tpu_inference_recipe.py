"""jaxsample in tpu-inference, vLLM's back end for TPUs. docs/recipes.md says where each call goes."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput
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
    """Replaces the function of this name in `layers/jax/sample/sampling.py`, once `config` is bound.

    The runner passes on nothing but tokens. So a row that fails gets its negated status for a token, at which
    `FailsRequests` ends the request.
    """
    params = js.SamplingParams(temperature=float(metadata.do_sampling))
    batch = js.compile_params([params] * len(logits), config.clone(pin=False), key=rng)
    if metadata.do_sampling:  # A temperature of -1 is greedy here too, and a top_k of 0 or less is off.
        batch = batch.replace(temperature=metadata.temperature, top_k=metadata.top_k, top_p=metadata.top_p)
    result = js.sample(logits, batch, position=0)
    tokens = jnp.where(result.status == js.Status.OK, result.tokens, -result.status)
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
        if runner.enable_continue_decode:
            _check_continue_decode(runner)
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
        req_ids = _rows(state.req_ids_dp, state.padded_num_reqs)
        self._takers = [r if r and self._is_prefilled(r, state.scheduler_output) else None for r in req_ids]
        slots = self._slots()
        logits, drafts, places = state.logits, None, np.arange(len(slots), dtype=np.int32)
        if state.spec_decode_metadata is not None:
            logits, drafts, places = self._unflatten(state)
        mask = _grammar_mask(grammar_output, state.scheduler_output, req_ids, logits.shape[:-1])
        result = self._follow(self.pool.step(logits, slots, drafts=drafts, grammar_mask=mask))
        tokens, _ = _flatten(result.tokens, None, places)
        if not self._wants_logprobs():
            return tokens, None
        if drafts is not None and not state.spec_decode_metadata.draft_lengths_cpu.any():
            # If no request has a draft, the runner reads the logprobs by row, though not the tokens.
            places = np.arange(len(slots), dtype=np.int32) * result.tokens.shape[1]
        return tokens, _flatten(result.tokens, result.logprobs, places)[1]

    def with_failures(self, output: Any) -> Any:
        """Makes the runner's output tell `FailsRequests` which rows of the last `sample` failed."""
        takers, statuses = self._takers, self._previous.result.status

        def add_failures(output: Any) -> Any:
            output.sampling_failures = _causes(takers, statuses)
            return output

        if isinstance(output, AsyncModelRunnerOutput):
            return _Deferred(lambda: add_failures(output.get_output()))
        return add_failures(output)

    def drafter(self) -> Callable[[jax.Array, Sequence[jax.Array]], jax.Array]:
        """`draw(logits, earlier_drafts)`, for the drafts that follow the last `sample`.

        It is a pytree that holds the slots, so pass it into the proposer's `jit` as an argument.
        """
        # The proposer pads each rank to its share of `max_num_reqs`, and not to the step's bucket.
        slots = self._slots().reshape(self.runner.dp_size, -1)
        padding = self.runner.max_num_reqs // len(slots) - slots.shape[1]
        slots = np.pad(slots, ((0, 0), (0, padding)), constant_values=-1)
        return jax.tree_util.Partial(_draw_draft, self.pool.state, slots.ravel())

    def can_decode(self, scheduler_output: Any) -> bool:
        """False if a request is in mid-prompt. The runner takes a chunk of one token for a decode step."""
        return all(self._is_prefilled(r, scheduler_output) for r in scheduler_output.num_scheduled_tokens)

    def decode(self, scheduler_output: Any) -> ModelRunnerOutput:
        """Takes the place of `continue_decode`: up to `max_decode_steps` tokens a request, in one program."""
        runner, batch = self.runner, self.runner.input_batch
        input_ids, _, attention, *_, req_ids_dp, _, _, shared = runner._prepare_inputs(scheduler_output)
        self._takers = _rows(req_ids_dp, len(input_ids))
        forward, carry = self.loop(attention, shared)
        pending, (runner.kv_caches, _, _) = self.pool.decode(
            forward, carry, input_ids, runner.static_max_decode_steps, self._slots()
        )
        result, req_ids = self._follow(pending), batch.req_ids[: batch.num_reqs]
        row_of = {req_id: row for row, req_id in enumerate(self._takers)}
        rows, tokens = [row_of[req_id] for req_id in req_ids], np.asarray(result.tokens)
        sampled = [tokens[row][tokens[row] >= 0].tolist() for row in rows]
        for index, (req_id, new) in enumerate(zip(req_ids, sampled, strict=True)):
            start = batch.num_tokens_no_spec[index]
            batch.token_ids_cpu[index, start : start + len(new)] = new
            batch.num_tokens_no_spec[index] = batch.num_tokens[index] = start + len(new)
            runner.requests[req_id].output_token_ids.extend(new)
        output = ModelRunnerOutput(req_ids, dict(batch.req_id_to_index), sampled)
        if self._wants_logprobs():
            _, logprobs = _flatten(result.tokens, result.logprobs, np.arange(tokens.size, dtype=np.int32))
            starts = [row * tokens.shape[1] for row in rows]
            output.logprobs = LogprobsLists(*jax.device_get(logprobs)[:3], starts)
        output.failures_after_tokens = _causes(self._takers, result.status)
        return output

    def loop(self, attention: Any, shared_attention: Any) -> tuple[Callable, tuple]:
        """The `forward` and `carry` for `pool.decode` or `pool.warm_up_decode`, from a step's metadata."""
        runner, zeros = self.runner, np.zeros(len(attention.input_positions), np.int32)
        lora = runner.lora_utils.extract_lora_metadata()
        forward = jax.tree_util.Partial(self._forward, runner.state_leaves, lora, attention, shared_attention)
        return forward, (runner.kv_caches, zeros, zeros)

    def _forward(
        self,
        weights: Any,
        lora: Any,
        attention: Any,
        shared_attention: Any,
        carry: tuple,
        tokens: jax.Array,
        is_running: jax.Array,
    ) -> tuple[tuple, jax.Array]:
        """One step of the model. A row that has stopped repeats its last step, which writes the same KV."""
        runner, (caches, num_taken, last_tokens) = self.runner, carry
        num_taken, tokens = num_taken + is_running, jnp.where(is_running, tokens, last_tokens)
        ahead = jnp.maximum(num_taken - 1, 0).reshape(runner.dp_size, -1)
        padding = len(attention.seq_lens) // runner.dp_size - ahead.shape[1]
        moved = {
            "input_positions": attention.input_positions + ahead.ravel(),
            "seq_lens": attention.seq_lens + jnp.pad(ahead, ((0, 0), (0, padding))).ravel(),
        }
        caches, hidden_states, _, _ = runner.model.step_fn_no_options(
            weights,
            caches,
            tokens,
            dataclasses.replace(attention, **moved),
            None,  # The inputs' embeddings.
            moved["input_positions"],
            tuple(runner.layer_name_to_kvcache_index.items()),
            lora,
            None,  # The tensors of an earlier stage of a pipeline.
            runner.is_first_rank,
            runner.is_last_rank,
            shared_attention_metadata=dataclasses.replace(shared_attention, **moved),
        )
        return (caches, num_taken, tokens), runner.compute_logits_fn(weights, hidden_states, None)

    def _follow(self, pending: js.PendingStep) -> js.Result:
        """Collects the step before this one, while the device is busy."""
        previous, self._previous = self._previous, pending
        if previous is not None:
            self.pool.collect(previous)
        return pending.result

    def _slots(self) -> np.ndarray:
        return np.int32([-1 if req_id is None else self.pool.slot_of(req_id) for req_id in self._takers])

    def _wants_logprobs(self) -> bool:
        return any(
            self.runner.requests[r].sampling_params.num_logprobs is not None for r in self._takers if r
        )

    def _is_prefilled(self, req_id: str, scheduler_output: Any) -> bool:
        request, scheduled = self.runner.requests[req_id], scheduler_output.num_scheduled_tokens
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
        failed = self._fail(_failures(model_runner_output))
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        failed += self._fail(getattr(model_runner_output, "failures_after_tokens", {}))
        for request, cause in failed:
            reason = request.get_finished_reason()
            logger.error("Sampling failed for request %s: %s.", request.request_id, cause)
            output = EngineCoreOutput(request.request_id, [], finish_reason=reason, stop_reason=cause)
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(output)
        return outputs

    def _fail(self, causes: dict[str, str]) -> list[tuple[Any, str]]:
        # This passes over requests that have ended. Under async scheduling, they have one more, inactive row.
        ended = self.finish_requests(list(causes), RequestStatus.FINISHED_ERROR) if causes else []
        return [(request, causes[request.request_id]) for request in ended]


def _check_continue_decode(runner: Any) -> None:
    for name, is_on in {
        # Its scheduler counts one token for a call that is under way, however many the call takes.
        "async_scheduling": runner.scheduler_config.async_scheduling,
        "speculative_config": runner.speculative_config,
        "enable_return_routed_experts": runner.vllm_config.aux_output_config.enable_return_routed_experts,
    }.items():
        if is_on:
            raise ValueError(f"PoolSampler cannot combine enable_continue_decode with {name}. Turn one off.")


def _draw_draft(
    state: js.State, slots: jax.Array, logits: jax.Array, earlier: Sequence[jax.Array]
) -> jax.Array:
    drafts = js.draft(state, logits, jnp.stack(earlier, axis=1) if earlier else None, slots)
    return jnp.maximum(drafts, 0)  # The proposer needs an id even for a row that is padding or has ended.


def _causes(req_ids: list[str | None], statuses: jax.Array) -> dict[str, str]:
    rows = zip(req_ids, np.asarray(statuses).tolist(), strict=True)
    return {req_id: js.Status(status).name for req_id, status in rows if req_id and status}


def _failures(output: Any) -> dict[str, str]:
    """The status of each request whose row failed: from `with_failures`, or else from `sample`'s tokens."""
    if hasattr(output, "sampling_failures"):
        return output.sampling_failures
    rows = zip(output.req_ids, output.sampled_token_ids or (), strict=False)  # A step may sample nothing.
    return {req_id: js.Status(-token).name for req_id, tokens in rows for token in tokens if token < -1}


class _Deferred(AsyncModelRunnerOutput):
    def __init__(self, make_output: Callable[[], Any]) -> None:
        self._make_output = make_output

    def get_output(self) -> Any:
        return self._make_output()


def _rows(req_ids_dp: dict[int, list[str]], num_rows: int) -> list[str | None]:
    """The request in each row. Each data-parallel rank has its own padding, which is None."""
    size = num_rows // len(req_ids_dp)
    return [req_id for ids in req_ids_dp.values() for req_id in [*ids, *[None] * (size - len(ids))]]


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
