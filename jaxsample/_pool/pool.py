"""The bookkeeping of a server: which request waits, which slot it runs in, and what it is sent."""

import bisect
import collections
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxsample._draw.inputs import as_array
from jaxsample._draw.masks import mask_words
from jaxsample._draw.status import Status
from jaxsample._params.config import SamplerConfig, check_config
from jaxsample._params.errors import ParameterError
from jaxsample._params.sampling import SamplingParams
from jaxsample._pool.arguments import drafts_of_rows, slots_of_rows
from jaxsample._pool.device import DeviceSlots, Step
from jaxsample._pool.output import Entry, Output, StartedOutput
from jaxsample._pool.pending import PendingStep, Transfer
from jaxsample._processors.user_list_feature import processors_have_state
from jaxsample._sampler.compile import missing_key, needs_key
from jaxsample._serving.state import State, checked_slot, init_state, is_count, is_integer
from jaxsample._serving.warm_up import Sharding, blank_logits, checked_sizes
from jaxsample._text import masks
from jaxsample._text.outputs import RequestOutput
from jaxsample._text.scores import ScoresRow
from jaxsample._text.stream import (
    RequestStream,
    append_tokens,
    completion_of,
    fail_all,
    first_unscored,
    lacks_prompt_scores,
    request_of,
)
from jaxsample._text.tokenizer import AnyTokenizer, backend_of
from jaxsample._tokens import PAD, token_array

_by_arrival = operator.attrgetter("number")


class RequestPool:
    """Requests from their arrival to their last token: the queue, the slots, the streams and the masks.

    The pool knows nothing of the model or its cache. An engine calls `fill`, `step` and `collect` in a loop,
    from one thread. `add` and `abort` may be called from any thread.

    Args:
        config: The model's and the server's settings. Without a `pin`, it gets `pin=True`.
        num_slots: How many outputs can run at once.
        tokenizer: Needed for text, stop strings, bad words and grammars.
        key: One key, from which unseeded requests take their noise.
        step: Replaces `js.step`, for a stack that samples inside its own `jit`. It is called as
            `step(state, logits, slots=, commit=, grammar_mask=, drafts=)`, and returns `(state, result)`.
            Its `logits` is whatever was passed to `RequestPool.step`, such as the model's inputs.

    Examples:
        >>> pool = RequestPool(SamplerConfig(vocab_size=3, eos_token_ids=[2], pin=set()), num_slots=1)
        >>> pool.add("a", SamplingParams(temperature=0, detokenize=False), prompt_ids=[0])
        >>> [(started.slot, started.token_ids) for started in pool.fill()]
        [(0, [0])]
        >>> (result,) = pool.collect(pool.step(jnp.array([[0.0, 1.0, 2.0]])))
        >>> result.outputs[0].token_ids, result.finished
        ([2], True)
    """

    def __init__(
        self,
        config: SamplerConfig,
        num_slots: int,
        *,
        tokenizer: AnyTokenizer | None = None,
        key: jax.Array | None = None,
        step: Step | None = None,
    ) -> None:
        check_config(config)
        if step is not None and not callable(step):
            raise ParameterError("step", step, "must be a function like js.step, or left out.")
        self._config = config.clone(pin=True) if config.pin is False else config
        self._tokenizer = None if tokenizer is None else backend_of(tokenizer)
        self._has_key = key is not None
        # Without a key no request reads one, but a state that has one shares its compiled programs.
        state = init_state(self._config, num_slots, jax.random.key(0) if key is None else key)
        self._device = DeviceSlots(state, step)
        self._uncollected: collections.deque[Transfer] = collections.deque()

        self._lock = threading.Lock()  # For the streams and all that follows. Never held to wait for a step.
        self._entries: dict[str, Entry] = {}
        self._running: list[Output | None] = [None] * int(num_slots)
        self._waiting: list[Output] = []  # In order of arrival.
        self._only_scored: list[Entry] = []  # Requests for no tokens, until `fill` has returned them.
        self._awaiting_scores: set[Entry] = set()
        self._num_added = 0

    @property
    def active(self) -> np.ndarray:
        """bool `[num_slots]`: which slots hold an output."""
        return np.array([output is not None for output in self._running])

    @property
    def num_unfinished(self) -> int:
        """How many requests are waiting or running."""
        return len(self._entries)

    @property
    def state(self) -> State:
        """The slots on the device, for a drafter to read. The next `fill` or `step` consumes this state."""
        return self._device.state

    def slot_of(self, request_id: str, index: int = 0) -> int:
        """The slot of one of a request's outputs, or -1 if it is waiting, has ended or is unknown."""
        entry = self._find(request_id)
        outputs = entry.outputs if entry else []
        slot = outputs[index].slot if 0 <= index < len(outputs) else None
        return PAD if slot is None else slot

    def warm_up(
        self,
        batch_sizes: Sequence[int] | None = None,
        *,
        dtype: DTypeLike = jnp.float32,
        width: int | None = None,
        sharding: Sharding | None = None,
        num_drafts: int = 0,
        mask_width: int | None = None,
        inputs: Callable[[tuple[int, ...]], Any] | None = None,
    ) -> None:
        """Compiles all that the pool runs, and prepares the tokenizer for grammars. No request is affected.

        Args:
            batch_sizes: Each number of rows `B` that a step will have. By default, only `num_slots`.
            dtype: That of the logits.
            width: That of the logits, if it is more than the config's `vocab_size`.
            sharding: That of logits `[B, V]`. By default, by columns over the config's `vocab_axis`.
            num_drafts: The `K` of the steps that have drafts. Steps without drafts are compiled too.
            mask_width: If steps will be given a `grammar_mask`, the length of its last axis.
            inputs: For a `step=` that does not take logits: a function that makes its input, from the shape
                `(B,)` or, with drafts, `(B, K + 1)`.
        """
        sizes = checked_sizes([len(self._running)] if batch_sizes is None else batch_sizes)
        if not is_integer(num_drafts) or num_drafts < 0:
            raise ParameterError("num_drafts", num_drafts, "must be an integer from 0.")
        if mask_width is not None and not is_count(mask_width):
            raise ParameterError("mask_width", mask_width, "must be an integer from 1, or left out.")
        own_width = None if self._tokenizer is None else mask_words(self._config.vocab_size)
        shapes: list[tuple[int, ...]] = [(size,) for size in sizes]
        shapes += [(size, num_drafts + 1) for size in sizes if num_drafts]
        inputs = inputs or blank_logits(self._config, dtype, width, sharding)
        self._device.warm_up(shapes, inputs, mask_widths=dict.fromkeys([None, own_width, mask_width]))
        if self._tokenizer is not None:
            masks.prepare_grammars(self._tokenizer, self._config)

    def add(
        self,
        request_id: str,
        params: SamplingParams,
        prompt_ids: Sequence[int],
        output_ids: Sequence[int] = (),
        *,
        prompt: str | None = None,
    ) -> None:
        """Checks a request and queues its `n` outputs. If it raises `ParameterError`, the pool is unchanged.

        Args:
            request_id: A name that no unfinished request has. It is copied to every result.
            params: The request.
            prompt_ids: The prompt's tokens.
            output_ids: What a request with `n=1` has generated elsewhere. It goes on from there, and its
                results hold only the new tokens.
            prompt: The prompt's text, copied to every result.
        """
        self._check_unused(request_id)
        stream = RequestStream(
            params, self._config, prompt_ids, self._tokenizer, request_id=request_id, prompt=prompt
        )
        if earlier := token_array("output_ids", output_ids, self._config.vocab_size).tolist():
            _resume(stream, earlier)
        add_stream(self, stream, copy_processors=True)

    def fill(self, limit: int | None = None) -> list[StartedOutput]:
        """Gives the free slots to the waiting outputs, oldest first. Call it at every turn of the loop.

        A preempted output keeps its age, so it goes ahead of those that were added after it.

        Args:
            limit: The most outputs to start, for an engine that is short of cache.
        """
        if limit is not None and not (is_integer(limit) and limit >= 0):
            raise ParameterError("limit", limit, "must be an integer from 0, or left out.")
        if not self._waiting and not self._only_scored:
            return []
        with self._lock:
            free = [slot for slot, output in enumerate(self._running) if output is None][:limit]
            # A preempted output that keeps its uncollected tokens must wait for them.
            ready = (output for output in self._waiting if not self._is_uncollected(output))
            outputs = []
            for slot, output in zip(free, ready, strict=False):
                output.slot, self._running[slot] = slot, output
                outputs.append(output)
            for output in outputs:
                self._waiting.remove(output)
            started = [self._started(output.entry, output.index, output.slot) for output in outputs]
            started += [self._started(entry, 0, None) for entry in self._only_scored]
            self._only_scored.clear()
        self._device.admit(list(zip(free, outputs, strict=False)))
        return started

    def step(
        self,
        logits: Any,
        slots: ArrayLike | None = None,
        commit: ArrayLike | None = None,
        drafts: ArrayLike | None = None,
        *,
        grammar_mask: ArrayLike | None = None,
    ) -> PendingStep:
        """Starts to draw the next tokens, and does not wait for them. Earlier steps may be uncollected.

        If a row has a grammar or a host processor, it first waits for the earlier steps that have such rows.

        Args:
            logits: `[B, V]`; with drafts `[B, K + 1, V]`.
            slots: int32 `[B]`: each row's slot, or -1 for padding. By default row `i` is slot `i`. A row
                whose slot is empty is padding too.
            commit: bool `[B]`. A row where it is False takes no token, as in the middle of a chunked prefill.
            drafts: int32 `[B, K]`, padded with -1. Like `slots` and `commit`, they are read on the host.
            grammar_mask: For a stack that follows its grammars itself, as for `js.step`. No row may then have
                `structured_outputs`.
        """
        running = [*self._running, None]  # So that slot -1 has no output.
        numbers = slots_of_rows(logits, slots, commit, len(self._running))
        if slots is None and any(running[len(numbers) :]):
            rule = f"has {len(numbers)} rows, and a later slot is in use. Pass a row a slot, or slots=."
            raise ParameterError("logits", ..., rule)
        outputs = [running[slot] for slot in numbers]
        if drafts is not None:
            drafts = drafts_of_rows(drafts, len(outputs))
            drafts[[not (output and output.takes_drafts) for output in outputs]] = PAD
        mask = None if grammar_mask is None else as_array("grammar_mask", grammar_mask)
        if any(output.is_watched for output in outputs if output):
            for transfer in self._uncollected:
                transfer.foresee()
            outputs = [output if output and not output.has_failed else None for output in outputs]
            grammars = [
                o.completion.grammar if o and not o.completion.finish_reason else None for o in outputs
            ]
            if any(grammars):
                if mask is not None:
                    rule = (
                        "came with a row that has structured_outputs. Leave all masks to the pool, or none."
                    )
                    raise ParameterError("grammar_mask", ..., rule)
                mask = masks.masks_of(grammars, self._config, drafts)  # type: ignore[arg-type]
        taken = np.array([slot if o else PAD for slot, o in zip(numbers, outputs, strict=True)], np.int32)
        self._uncollected.append(Transfer(self._device.step(logits, taken, mask, drafts), outputs, drafts))
        return self._uncollected[-1].pending

    def collect(self, pending: PendingStep) -> list[RequestOutput]:
        """Waits for a step, and returns what there is to send. The slots of outputs that ended become free.

        Steps are collected in the order in which they were started. A row that fails ends only its own
        output, with `finish_reason="error"`. If it had drafts, it is preempted instead, and goes on without
        drafts, so that it still gets the tokens before the fault.
        """
        transfer = self._next_transfer(pending)
        rows = zip(transfer.status, transfer.tokens, transfer.scores(), transfer.stats(), strict=False)
        states, results = pending.result.processor_state, []
        with self._lock:
            self._check_prompt_scores(transfer)
            self._uncollected.popleft()
            for row, (status, tokens, scores, stats) in enumerate(rows):
                output = transfer.outputs[row]
                if output is None or output.completion.finish_reason:
                    continue
                if not status:
                    result = append_tokens(output.stream, output.index, tokens, scores, stats)
                    if states is not None:
                        output.state_row = states, row
                elif transfer.had_drafts(row):
                    output.takes_drafts = False
                    self._preempt(output)
                    continue
                else:
                    result = output.stream.fail(Status(status).name, index=output.index)
                if result is not None:
                    results.append(result)
                if output.completion.finish_reason:
                    self._remove(output)
                    if output.stream.finished:
                        self._forget(output.entry)
        return results

    def push_prompt_scores(
        self, request_id: str, logprobs: ScoresRow | None = None, candidates: ArrayLike | None = None
    ) -> RequestOutput | None:
        """Takes the next chunk from `score_prompt`. All come before the request's first token is collected.

        Returns:
            The final result if this ends a request with `max_tokens=0`, and otherwise None. Such a request
            needs this call even if its prompt has one token. For an unknown request, nothing is done.
        """
        logprobs, candidates = jax.device_get((logprobs, candidates))
        with self._lock:
            if (entry := self._find(request_id)) is None:
                return None
            stream, result = entry.stream, None
            if stream.finished:
                result = stream.result()
            elif lacks_prompt_scores(stream) or _has_positions(logprobs, candidates):
                result = stream.push_prompt_scores(logprobs, candidates)
            if stream.finished:
                self._forget(entry)
            elif not lacks_prompt_scores(stream):
                self._awaiting_scores.discard(entry)
            return result

    def abort(self, request_id: str, *, error: str | None = None) -> RequestOutput | None:
        """Ends a request and frees its slots. Its uncollected tokens are dropped.

        Args:
            request_id: As given to `add`.
            error: If given, the outputs end with `finish_reason="error"`, and this as their `stop_reason`.

        Returns:
            The request's final result, or None if it is unknown or has finished.
        """
        with self._lock:
            if (entry := self._find(request_id)) is None:
                return None
            for output in entry.outputs:
                if not output.completion.finish_reason:
                    self._remove(output)
            self._forget(entry)
            result = entry.stream.abort() if error is None else fail_all(entry.stream, error)
            return result or entry.stream.result()

    def preempt(self, slot: int) -> None:
        """Frees a slot. Its output waits again, and later gets the tokens that it would have got.

        Its uncollected tokens are discarded, and drawn again. The exception is an output with a host
        processor, which must see each token once: it keeps them. Preempting an empty slot does nothing.
        """
        index = checked_slot(self.state, slot)
        with self._lock:
            output = self._running[index]
            if output is None:
                return
            self._preempt(output)
        output.save_processor_state()

    def _check_unused(self, request_id: str) -> None:
        if self._find(request_id) is not None:
            rule = "is that of an unfinished request. Give each request its own."
            raise ParameterError("request_id", request_id, rule)

    def _find(self, request_id: str) -> Entry | None:
        try:
            return self._entries.get(request_id)
        except TypeError:
            raise ParameterError("request_id", request_id, "cannot name a request. Use a string.") from None

    def _started(self, entry: Entry, index: int, slot: int | None) -> StartedOutput:
        score_from = None
        if entry.scorer is None and (slot is None or entry in self._awaiting_scores):
            entry.scorer, score_from = index, first_unscored(entry.stream)
        token_ids = [*entry.prompt_ids, *(() if slot is None else entry.outputs[index].token_ids)]
        return StartedOutput(slot, entry.request_id, index, token_ids, entry.stream.params, score_from)

    def _is_uncollected(self, output: Output) -> bool:
        return output.entry.runs_on_host and any(output in each.outputs for each in self._uncollected)

    def _next_transfer(self, pending: PendingStep) -> Transfer:
        if self._uncollected and self._uncollected[0].pending is pending:
            return self._uncollected[0]
        if not isinstance(pending, PendingStep):
            rule = "is not a pending step. Pass what pool.step returned."
        elif any(transfer.pending is pending for transfer in self._uncollected):
            rule = "comes after a step that is not yet collected. Collect steps in the order of their start."
        else:
            rule = "was collected already, or is another pool's. Collect each step once."
        raise ParameterError("pending", ..., rule)

    def _check_prompt_scores(self, transfer: Transfer) -> None:
        if self._awaiting_scores:
            for output in transfer.outputs:
                if output and output.entry in self._awaiting_scores:
                    rule = (
                        "has a token in this step, but still lacks prompt scores. "
                        "Call push_prompt_scores, and then collect the step again. "
                        "In a chunked prefill, keep commit False for all its outputs until then."
                    )
                    raise ParameterError("request_id", output.entry.request_id, rule)

    def _preempt(self, output: Output) -> None:
        self._remove(output)
        bisect.insort(self._waiting, output, key=_by_arrival)
        if output.entry.scorer == output.index:
            output.entry.scorer = None
        if not output.entry.runs_on_host:
            for transfer in self._uncollected:
                transfer.outputs[:] = [None if each is output else each for each in transfer.outputs]
            output.completion.forget_foreseen()
            output.has_failed = False

    def _remove(self, output: Output) -> None:
        """Takes an output out of its slot, or out of the queue."""
        if output.slot is None:
            del self._waiting[bisect.bisect_left(self._waiting, output.number, key=_by_arrival)]
        else:
            self._running[output.slot], output.slot = None, None

    def _forget(self, entry: Entry) -> None:
        del self._entries[entry.request_id]
        self._awaiting_scores.discard(entry)
        if entry in self._only_scored:
            self._only_scored.remove(entry)
        entry.outputs = []  # They point back at it, and would else stay until the garbage collector runs.


def add_stream(pool: RequestPool, stream: RequestStream, *, copy_processors: bool) -> None:
    """`add`, for a caller that has made the stream itself, with a request that fits the pool's pin."""
    if not pool._has_key and needs_key(request_of(stream)):
        raise missing_key()
    entry = Entry(stream, copy_processors=copy_processors)
    with pool._lock:
        pool._check_unused(entry.request_id)
        pool._entries[entry.request_id] = entry
        if lacks_prompt_scores(stream):
            pool._awaiting_scores.add(entry)
        if not entry.outputs:
            pool._only_scored.append(entry)
        for output in entry.outputs:
            output.number = pool._num_added
            pool._num_added += 1
        pool._waiting += entry.outputs


def _resume(stream: RequestStream, output_ids: list[int]) -> None:
    if stream.params.n > 1:
        rule = (
            f"is one output, and the request has n={stream.params.n}. Add each of params.children() instead."
        )
        raise ParameterError("output_ids", ..., rule)
    if processors_have_state(request_of(stream)):
        rule = "cannot restore the state of a stateful processor. Keep the request in the pool, with preempt."
        raise ParameterError("output_ids", ..., rule)
    completion = completion_of(stream, 0)
    if stream.params.max_tokens != 0:
        completion.resume(output_ids)
    if reason := "length" if stream.params.max_tokens == 0 else completion.finish_reason:
        rule = f"has ended the request already, with finish_reason={reason!r}. Do not add it again."
        raise ParameterError("output_ids", ..., rule)


def _has_positions(logprobs: ScoresRow | None, candidates: ArrayLike | None) -> bool:
    return any(np.size(x) for x in (getattr(logprobs, "token_ids", None), candidates) if x is not None)
