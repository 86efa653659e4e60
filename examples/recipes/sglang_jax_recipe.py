"""jaxsample in sglang-jax. docs/recipes.md says where each call goes."""

import logging
import queue
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sgl_jax.srt.managers.schedule_batch import FINISH_ABORT

import jaxsample as js

logger = logging.getLogger(__name__)

FILTER_ORDER = ("temperature", "top_p", "top_k", "min_p")  # SGLang takes top_p over the whole row.

_FAILED = 2**30  # A row that fails gets this plus its status for a token, which no vocabulary holds.
_SAME_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "logit_bias", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)


def regular_sampling(self: Any, operands: tuple) -> tuple[jax.Array, jax.Array]:
    """Replaces `Sampler._regular_sampling` in `srt/layers/sampler.py`."""
    logits, metadata, key, _ = operands
    if metadata.sampling_seeds is not None:
        keys = jax.vmap(jax.random.key)(metadata.sampling_seeds)
        key = jax.vmap(jax.random.fold_in)(keys, metadata.positions)
    filters = {"top_k": metadata.top_ks, "top_p": metadata.top_ps, "min_p": metadata.min_ps}
    result = js.draw(
        key, logits, temperature=metadata.temperatures[:, 0], **filters, filter_order=FILTER_ORDER
    )
    return _drawn(result, jax.nn.log_softmax(logits / metadata.temperatures).astype(logits.dtype), self.mesh)


def greedy_sampling(self: Any, operands: tuple) -> tuple[jax.Array, jax.Array]:
    """Replaces `Sampler._greedy_sampling`, which would take a NaN for the greatest logit."""
    logits, _, key = operands
    return _drawn(js.draw(key, logits, temperature=0), jax.nn.log_softmax(logits), self.mesh)


def end_if_failed(req: Any) -> None:
    """Ends a request whose row failed in one of those two. Call it at the start of `Req.check_finished`."""
    if req.output_ids and req.output_ids[-1] > _FAILED:
        _fail(req, req.output_ids[-1] - _FAILED, length=len(req.output_ids) - 1)
        req.output_ids[-1] = 0  # The stack counts it, but does not send it.


def _drawn(result: js.Result, logprobs: jax.Array, mesh: jax.sharding.Mesh) -> tuple[jax.Array, jax.Array]:
    tokens = jnp.where(result.status == js.Status.OK, result.tokens, _FAILED + result.status)
    return _by_rows(tokens, mesh), jnp.nan_to_num(logprobs)  # JSON has neither NaN nor -inf.


def _fail(req: Any, status: int, length: int) -> None:
    """Aborts a request, which keeps the first `length` tokens of its output."""
    cause = js.Status(status).name
    logger.error("Sampling failed for request %s: %s.", req.rid, cause)
    message = f"Sampling failed: {cause}."
    req.to_finish = FINISH_ABORT(message, HTTPStatus.INTERNAL_SERVER_ERROR, "InternalServerError")
    req.finished_len, req.grammar = length, None


def sampler_config(model_config: Any) -> js.SamplerConfig:
    """The config of both processes. The mesh is Explicit, so the vocabulary's axis needs no declaring."""
    return js.SamplerConfig(
        vocab_size=model_config.vocab_size,
        eos_token_ids=sorted(model_config.hf_eos_token_id or ()),
        max_model_len=model_config.context_len,
        logprobs_mode="processed_logprobs",
        pin={"penalties", "logit_bias", "min_tokens", "logprobs", "logprob_token_ids", "filter_order"},
    )


def sampling_params(request: Any) -> js.SamplingParams:
    """Reads a `TokenizedGenerateReqInput` or a `Req`. The stack keeps lengths, stop strings and grammars."""
    given = request.sampling_params
    values = {name: getattr(given, name) for name in _SAME_NAMES}
    if (given.temperature, given.top_k) == (1, 1):  # This is how the stack stores temperature=0.
        values |= {"temperature": 0, "top_k": None}
    if request.return_logprob and request.token_ids_logprob:
        if request.top_logprobs_num:
            rule = "cannot be combined with top_logprobs_num. Ask for one of the two."
            raise js.ParameterError("token_ids_logprob", request.token_ids_logprob, rule)
        values["logprob_token_ids"] = request.token_ids_logprob
    elif request.return_logprob or request.return_output_logprob_only:
        values["logprobs"] = request.top_logprobs_num if request.return_logprob else 0
    return js.SamplingParams.from_optional(
        **values,
        filter_order=FILTER_ORDER,
        seed=given.sampling_seed,
        min_tokens=given.min_new_tokens,
        max_tokens=None,
        stop_token_ids=[] if given.ignore_eos else sorted(given.stop_token_ids or ()),
        detokenize=False,
        output_kind=js.RequestOutputKind.FINAL_ONLY,
    )


def check_request(request: Any, config: js.SamplerConfig) -> None:
    """Raises `js.ParameterError` for a `TokenizedGenerateReqInput` that the pool would refuse."""
    js.RequestStream(sampling_params(request), config, request.input_ids)


class Row(NamedTuple):
    """A request as it was when its batch was scheduled. The scheduler goes on changing the `Req` itself.

    Attributes:
        req: The stack's `Req`.
        name: Its name in the pool, which is its `req_pool_idx`. So the next request with that index replaces
            it, and the scheduler need not say when a request finishes or is retracted.
        takes_token: False in the middle of a chunked prefill.
        history: The prompt and the output so far, if this batch completes the request's prefill.
    """

    req: Any
    name: str
    takes_token: bool
    history: tuple[list[int], list[int]] | None


def rows_of(batch: Any) -> list[Row]:
    """The requests of a `ScheduleBatch`, in the order of `logits_indices_selector`."""
    rows = []
    for info in batch.reqs_info:
        for req in info.reqs or ():
            is_prefill = batch.forward_mode.is_extend() and req not in (info.decoding_reqs or ())
            takes_token = not (is_prefill and req is info.chunked_req)
            history = (
                (list(req.origin_input_ids), list(req.output_ids)) if is_prefill and takes_token else None
            )
            rows.append(Row(req, str(req.req_pool_idx), takes_token, history))
    return rows


class PoolSampler:
    """Samples for a `ModelWorker`. `num_slots` is the size of its `req_to_token_pool`."""

    def __init__(self, config: js.SamplerConfig, num_slots: int, mesh: jax.sharding.Mesh, seed: int) -> None:
        self.mesh = mesh
        with jax.set_mesh(mesh):
            self.pool = js.RequestPool(config, num_slots, key=jax.random.key(seed))
        self._previous: Any = None
        self._unreported: queue.SimpleQueue[tuple[Sequence[Row], np.ndarray, jax.Array]] = queue.SimpleQueue()

    def sample(self, logits_output: Any, batch: Any, rows: Sequence[Row]) -> jax.Array:
        """Returns the tokens of a `ModelWorkerBatch`, and writes their logprobs to `logits_output`."""
        logits, places = logits_output.next_token_logits, batch.logits_indices_selector
        with jax.set_mesh(self.mesh):
            if self._previous is not None:  # The device is busy meanwhile, with this batch's forward pass.
                self.pool.collect(self._previous)
            for row in rows:
                if row.history is not None:
                    self._start(row, *row.history)
            self.pool.fill()
            slots = np.full(len(logits), -1, np.int32)
            slots[places] = [self.pool.slot_of(row.name) if row.takes_token else -1 for row in rows]
            self._previous = self.pool.step(logits, slots, grammar_mask=_grammar_mask(batch))
            result = self._previous.result
            tokens = _by_rows(result.tokens, self.mesh)
        self._unreported.put((rows, places, result.status))
        if any(row.req.return_logprob or row.req.return_output_logprob_only for row in rows):
            _write_logprobs(
                logits_output, jax.tree.map(lambda x: np.asarray(x)[places], result.logprobs), rows
            )
        return tokens

    def report_failures(self) -> None:
        """Ends the requests whose rows failed. The scheduler calls it once before it reads each batch."""
        rows, places, statuses = self._unreported.get()
        for row, status in zip(rows, np.asarray(statuses)[places], strict=True):
            req = row.req
            # Under overlap, a request that has just ended is in one more batch, where its row is inactive.
            if status and row.takes_token and not (req.finished() or req.is_retracted):
                _fail(req, status, length=len(req.output_ids))

    def _start(self, row: Row, prompt_ids: list[int], output_ids: list[int]) -> None:
        self.pool.abort(row.name)
        try:
            self.pool.add(row.name, sampling_params(row.req), prompt_ids, output_ids=output_ids)
        except js.ParameterError:  # It missed `check_request`. With no slot, its row will fail.
            logger.exception("Request %s cannot be sampled.", row.req.rid)


def _by_rows(tokens: jax.Array, mesh: jax.sharding.Mesh) -> jax.Array:
    return jax.sharding.reshard(tokens, jax.NamedSharding(mesh, jax.P("data")))


def _grammar_mask(batch: Any) -> np.ndarray | None:
    """The stack fills only the rows of running grammars. The others hold zeros, or an earlier step's bits."""
    info = batch.sampling_info
    if info.vocab_mask is None:
        return None
    mask = np.full_like(info.vocab_mask, -1)
    for index, grammar in enumerate(info.grammars or ()):
        if grammar and not grammar.finished and not grammar.is_terminated():
            mask[batch.logits_indices_selector[index]] = info.vocab_mask[index]
    return mask


def _write_logprobs(logits_output: Any, logprobs: js.Logprobs, rows: Sequence[Row]) -> None:
    """Fills a `LogitsProcessorOutput` as the scheduler reads it: on the host, with one entry a request."""
    values = np.maximum(logprobs.values, np.finfo(np.float32).min)  # As in the stack, since JSON has no -inf.
    top_values, top_ids, listed_values, listed_ids = [], [], [], []
    for row, ids, scores in zip(rows, logprobs.token_ids[:, 1:], values[:, 1:], strict=True):
        is_filled = ids >= 0
        is_listed = is_filled & bool(row.req.token_ids_logprob)
        top_ids.append(ids[is_filled & ~is_listed].tolist())
        top_values.append(scores[is_filled & ~is_listed].tolist())
        listed_ids.append(ids[is_listed].tolist())
        listed_values.append(scores[is_listed].tolist())
    logits_output.next_token_logprobs = values[:, 0]
    logits_output.next_token_top_logprobs_val = top_values
    logits_output.next_token_top_logprobs_idx = top_ids
    logits_output.next_token_token_ids_logprobs_val = listed_values
    logits_output.next_token_token_ids_logprobs_idx = listed_ids
