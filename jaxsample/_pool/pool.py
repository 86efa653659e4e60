"""A server's requests from their arrival to their last token: the interface, and its checks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.masks import mask_words
from jaxsample._core.tokens import PAD, token_array
from jaxsample._params.config import SamplerConfig, check_config
from jaxsample._params.sampling import SamplingParams
from jaxsample._pool.arguments import drafts_of_rows, slots_of_rows
from jaxsample._pool.device import DecodeCall, DeviceSlots, Step
from jaxsample._pool.metrics import PoolMetrics
from jaxsample._pool.moving import MovedRequest, unpacked
from jaxsample._pool.output import Entry, StartedOutput
from jaxsample._pool.pending import PendingStep
from jaxsample._pool.scheduler import Scheduler
from jaxsample._sampler.compile import missing_key, needs_key
from jaxsample._sampler.inputs import as_array
from jaxsample._slots.decode import Forward
from jaxsample._slots.several_steps import checked_tokens
from jaxsample._slots.state import State, checked_slot, init_state, is_count, is_integer
from jaxsample._slots.warm_up import Sharding, blank_logits, checked_sizes
from jaxsample._stages.registry import has_state
from jaxsample._streams import masks
from jaxsample._streams.outputs import RequestOutput
from jaxsample._streams.scores import ScoresRow
from jaxsample._streams.stream import RequestStream, completion_of, request_of
from jaxsample._tokenizer.tokenizer import AnyTokenizer, backend_of
from jaxsample._tokenizer.vocabulary import vocabulary_of

C = TypeVar("C")


class RequestPool:
    """Requests from their arrival to their last token: the queue, the slots, the streams and the masks.

    The pool knows nothing of the model or its cache. An engine calls `fill`, `step` and `collect` in a loop,
    from one thread. `add`, `attach` and `abort` may be called from any thread. If a call fails or is
    interrupted, the pool refuses all work until `recover`.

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
        self._device = DeviceSlots(state, step, has_grammars=tokenizer is not None)
        self._scheduler = Scheduler(self._config, self._device)
        self._guard, self._num_slots = self._scheduler.guard, int(num_slots)

    @property
    def active(self) -> np.ndarray:
        """bool `[num_slots]`: which slots hold an output."""
        return np.array([output is not None for output in self._scheduler.running])

    @property
    def num_unfinished(self) -> int:
        """How many requests are waiting or running."""
        return self._scheduler.num_unfinished

    @property
    def state(self) -> State:
        """The slots on the device, for a drafter to read. The next `fill`, `step` or `decode` consumes it."""
        return self._device.state

    def metrics(self) -> PoolMetrics:
        """The load now, and the counts so far. Any thread may call it, even after a failure."""
        return self._scheduler.metrics()

    def slot_of(self, request_id: str, index: int = 0) -> int:
        """The slot of one of a request's outputs, or -1 if it is waiting, has ended or is unknown."""
        entry = self._scheduler.find(request_id)
        output = None if entry is None else entry.outputs.get(index)
        return PAD if output is None or output.slot is None else output.slot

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
        sizes = checked_sizes([self._num_slots] if batch_sizes is None else batch_sizes)
        if not is_integer(num_drafts) or num_drafts < 0:
            raise ParameterError("num_drafts", num_drafts, "must be an integer from 0.")
        if mask_width is not None and not is_count(mask_width):
            raise ParameterError("mask_width", mask_width, "must be an integer from 1, or left out.")
        own_width = None if self._tokenizer is None else mask_words(self._config.vocab_size)
        shapes: list[tuple[int, ...]] = [(size,) for size in sizes]
        shapes += [(size, num_drafts + 1) for size in sizes if num_drafts]
        inputs = inputs or blank_logits(self._config, dtype, width, sharding)
        mask_widths = dict.fromkeys([None, own_width, mask_width])
        self._guard.run(self._scheduler.warm_up, self._device.warm_up, shapes, inputs, mask_widths)
        self._prepare_tokenizer()

    def warm_up_decode(self, forward: Forward[C], carry: C, tokens: ArrayLike, num_steps: int = 4) -> C:
        """`warm_up`, for calls of `decode` with arguments like these. The model takes no step.

        Returns:
            The carry with the values that it had, since the one that was given is consumed.
        """
        call = DecodeCall(forward, carry, checked_tokens(tokens, carry), num_steps)
        self._prepare_tokenizer()
        return self._guard.run(self._scheduler.warm_up, self._device.warm_up_decode, call)

    def _prepare_tokenizer(self) -> None:
        if self._tokenizer is not None:
            masks.prepare_grammars(self._tokenizer, self._config)
            _ = vocabulary_of(self._tokenizer).digest  # For the first `detach`, which holds up the loop.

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
        self._scheduler.check_unused(request_id)
        stream = RequestStream(
            params, self._config, prompt_ids, self._tokenizer, request_id=request_id, prompt=prompt
        )
        if earlier := token_array("output_ids", output_ids, self._config.vocab_size).tolist():
            _resume(stream, earlier)
        add_stream(self, stream, copy_processors=True, max_masks=stream.max_masks_per_step)

    def fill(self, limit: int | None = None) -> list[StartedOutput]:
        """Gives the free slots to the waiting outputs, oldest first. Call it at every turn of the loop.

        A preempted output keeps its age, so it goes ahead of those that were added after it. A request
        with a grammar gets at most its stream's `max_masks_per_step` slots at a time.

        Args:
            limit: The most outputs to start, for an engine that is short of cache.
        """
        if limit is not None and not (is_integer(limit) and limit >= 0):
            raise ParameterError("limit", limit, "must be an integer from 0, or left out.")
        return self._guard.run(self._scheduler.fill, limit)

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

        If a row has a grammar, it first waits for the earlier steps that have such rows.

        Args:
            logits: `[B, V]`; with drafts `[B, K + 1, V]`.
            slots: int32 `[B]`: each row's slot, or -1 for padding. By default row `i` is slot `i`. A row
                whose slot is empty is padding too.
            commit: bool `[B]`. A row where it is False takes no token, as in the middle of a chunked prefill.
            drafts: int32 `[B, K]`, padded with -1. Like `slots` and `commit`, they are read on the host.
            grammar_mask: For a stack that follows its grammars itself, as for `js.step`. No row may then have
                `structured_outputs`.
        """
        self._guard.check()
        numbers = slots_of_rows("logits", logits, slots, commit, self._scheduler.running)
        drafts = None if drafts is None else drafts_of_rows(drafts, len(numbers))
        mask = None if grammar_mask is None else as_array("grammar_mask", grammar_mask)
        return self._guard.run(self._scheduler.step, logits, numbers, drafts, mask)

    def decode(
        self,
        forward: Forward[C],
        carry: C,
        tokens: ArrayLike,
        num_steps: int = 4,
        slots: ArrayLike | None = None,
    ) -> tuple[PendingStep, C]:
        """Starts several steps of a model and the sampler as one program, and does not wait for them.

        It counts as one step for `collect`, which drops any tokens after a stop string. A row with a grammar
        or a host processor takes one token, while the others take all of theirs.

        Args:
            forward: As for `js.decode`. The pool's `step=` plays no part.
            carry: As for `js.decode`. It is consumed.
            tokens: int32 `[B]`: the first step's inputs. They may be on the device.
            num_steps: The most tokens that a row takes. Each number is a program of its own.
            slots: As for `step`.

        Returns:
            The pending step, whose `tokens` are `[B, num_steps]` and padded with -1, and the new carry.
        """
        self._guard.check()
        call = DecodeCall(forward, carry, checked_tokens(tokens, carry), num_steps)
        numbers = slots_of_rows("tokens", call.tokens, slots, None, self._scheduler.running)
        if len(numbers) != len(call.tokens):
            raise ParameterError("slots", numbers, f"must have a slot for each of {len(call.tokens)} tokens.")
        return self._guard.run(self._scheduler.decode, call, numbers)

    def collect(self, pending: PendingStep) -> list[RequestOutput]:
        """Waits for a step, and returns what there is to send. The slots of outputs that ended become free.

        Steps are collected in the order in which they were started. A row that fails ends only its own
        output, with `finish_reason="error"`. If it had drafts, it is preempted instead, and goes on without
        drafts, so that it still gets the tokens before the fault.
        """
        return self._guard.run(self._scheduler.collect, pending)

    def push_prompt_scores(
        self, request_id: str, logprobs: ScoresRow | None = None, candidates: ArrayLike | None = None
    ) -> RequestOutput | None:
        """Takes the next chunk from `score_prompt`. All come before the request's first token is collected.

        Returns:
            The final result if this ends a request with `max_tokens=0`, and otherwise None. Such a request
            needs this call even if its prompt has one token. For an unknown request, nothing is done.
        """
        logprobs, candidates = jax.device_get((logprobs, candidates))
        return self._guard.run(self._scheduler.push_prompt_scores, request_id, logprobs, candidates)

    def abort(self, request_id: str, *, error: str | None = None) -> RequestOutput | None:
        """Ends a request and frees its slots. Its uncollected tokens are dropped.

        Args:
            request_id: As given to `add`.
            error: If given, the outputs end with `finish_reason="error"`, and this as their `stop_reason`.

        Returns:
            The request's final result, or None if it is unknown or has finished.
        """
        return self._guard.run(self._scheduler.abort, request_id, error)

    def preempt(self, slot: int) -> None:
        """Frees a slot. Its output waits again, and later gets the tokens that it would have got.

        Its uncollected tokens are discarded, and drawn again. Preempting an empty slot does nothing.
        """
        self._guard.check()
        self._guard.run(self._scheduler.preempt, int(checked_slot(self.state, slot)))

    def detach(self, request_id: str) -> MovedRequest | None:
        """Takes a request out of the pool, for another's `attach`. It frees its slots, and sends nothing.

        Its uncollected tokens are discarded, and drawn again in the other pool.

        Returns:
            The request with all its state, or None if it is unknown or has finished.
        """
        return self._guard.run(self._scheduler.detach, request_id, self._tokenizer)

    def attach(self, moved: MovedRequest) -> None:
        """Queues a request that `detach` has returned. Its results go on as they would have without the move.

        Raises:
            ParameterError: It comes from another release, or from a pool whose tokenizer or settings would
                give it other results; or `add` would refuse it. The pool and `moved` are unchanged.
        """
        self._guard.check()
        self._guard.run(self._scheduler.add, unpacked(moved, self._config, self._device, self._tokenizer))

    def recover(self) -> None:
        """Makes the pool sound after an exception, an interrupt or a lost step.

        A call that raised counts as never made, and steps that were not collected are discarded. Every
        unfinished output waits again, comes back through `fill`, and gets the tokens that it would have got.
        One whose processor's state is lost ends with `finish_reason="error"` at its next step.
        """
        self._scheduler.recover()


def add_stream(
    pool: RequestPool, stream: RequestStream, *, copy_processors: bool, max_masks: int | None = None
) -> None:
    """`add`, for a caller that has made the stream itself, with a request that fits the pool's pin."""
    if not pool._has_key and needs_key(request_of(stream)):
        raise missing_key()
    pool._guard.run(pool._scheduler.add, Entry(stream, copy_processors=copy_processors, max_masks=max_masks))


def _resume(stream: RequestStream, output_ids: list[int]) -> None:
    if stream.params.n > 1:
        rule = (
            f"is one output, and the request has n={stream.params.n}. Add each of params.children() instead."
        )
        raise ParameterError("output_ids", ..., rule)
    if has_state(request_of(stream)):
        rule = "cannot restore the state of a stateful processor. Keep the request in the pool, with preempt."
        raise ParameterError("output_ids", ..., rule)
    completion = completion_of(stream, 0)
    if stream.params.max_tokens != 0:
        completion.resume(output_ids)
    if completion.finish_reason == "error":
        cause = stream.result().outputs[0].stop_reason
        rule = f"cannot be an output of this request: {cause}. Pass its own tokens."
        raise ParameterError("output_ids", ..., rule)
    if reason := "length" if stream.params.max_tokens == 0 else completion.finish_reason:
        rule = f"has ended the request already, with finish_reason={reason!r}. Do not add it again."
        raise ParameterError("output_ids", ..., rule)
