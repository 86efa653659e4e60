"""What the pool knows of each output of a request."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.status import Status
from jaxsample._params.outputs import for_one_output, wrap_host_functions
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import unchecked_clone
from jaxsample._pool.host_calls import HostCalls
from jaxsample._stages.custom.checked import with_settled_processors
from jaxsample._stages.custom.user_list import UserProcessors
from jaxsample._stages.registry import has_state
from jaxsample._streams.completion import Mark
from jaxsample._streams.stream import RequestStream, completion_of, request_of, rewind


@dataclasses.dataclass(frozen=True)
class StartedOutput:
    """An output that `RequestPool.fill` has started, and that the engine must now prefill.

    Attributes:
        slot: Its slot. None for a request with `max_tokens=0`, which only has its prompt scored.
        request_id: As given to `add`.
        index: Which of the request's `n` outputs it is.
        token_ids: The prompt and, after a preemption, the output so far.
        params: The request, as it was admitted.
        score_from: None, or the first position of the prompt whose logits `push_prompt_scores` still needs.
            Only one of a request's outputs is asked for them.
    """

    slot: int | None
    request_id: str
    index: int
    token_ids: list[int]
    params: SamplingParams
    score_from: int | None


Progress = tuple[Mark, tuple[ProcessorState, int] | None]
"""An output's mark, and its `state_row` there."""


class Entry:
    """An unfinished request.

    Attributes:
        params: The request as it was admitted, with copies of its processors' arrays.
        number: How many outputs were added before its first.
        num_outputs: How many it had when it was first added.
        outputs: Its unfinished outputs, by index. A request with `max_tokens=0` has none.
        scorer: The index of the output whose prefill is to score the prompt, while that one has a slot.
        max_slots: How many of its outputs may run at once. Its grammar's masks limit this and `max_drafts`.
        max_drafts: How many drafts each of them may have in a step. None for any number.
    """

    def __init__(self, stream: RequestStream, *, copy_processors: bool, max_masks: int | None) -> None:
        so_far, request = stream.result(), request_of(stream)
        self.stream, self.request_id, self.prompt_ids = stream, so_far.request_id, so_far.prompt_token_ids
        self.number = 0
        self.scorer: int | None = None
        self.max_slots = min(stream.params.n, max_masks or stream.params.n)
        self.max_drafts = max_masks // self.max_slots - 1 if max_masks else None
        packed = UserProcessors.pack(request)
        self.runs_on_host = packed is not None and packed.runs_on_host
        params = with_settled_processors(stream.params, request.config)  # Each `fill` packs them again.
        children = [] if params.max_tokens == 0 else params.children()
        if copy_processors and self.runs_on_host and len(children) == 1:  # Several have their own already.
            copies = tuple(map(for_one_output, params.logits_processors))
            children = [unchecked_clone(children[0], logits_processors=copies)]
        self.params, self.num_outputs = params, len(children)
        self.outputs = {index: Output(self, index, child) for index, child in enumerate(children)}


class Output:
    """One output, which waits for a slot or runs in one.

    Attributes:
        params: Its one-row request, with its own copies of the host processors.
        request: What is written to its slot. It reaches each host function through one of `host_calls`.
        key: The key that it has brought from another pool, if it has.
        num_columns: How many columns of logprobs it asked for, with the chosen token's. 0 for none.
        has_failed: Whether an uncollected step is known to have failed.
        cause: Why its next step will fail, if the pool knows.
        takes_drafts: Whether its drafts are passed on to the device.
        state_row: The processors' states of its last collected step, and its row among them.
    """

    def __init__(self, entry: Entry, index: int, params: SamplingParams) -> None:
        self.entry, self.index, self.params = entry, index, params
        self.key: np.ndarray | None = None
        self.stream, self.completion = entry.stream, completion_of(entry.stream, index)
        self.host_calls: list[HostCalls] = []
        if entry.runs_on_host:
            processors = [wrap_host_functions(each, self._stand_in) for each in params.logits_processors]
            params = unchecked_clone(params, logits_processors=tuple(processors))
        self.request = dataclasses.replace(request_of(entry.stream), params=params)
        self.slot: int | None = None
        asked, vocab_size = params.num_logprobs, self.request.config.vocab_size
        self.num_columns = 0 if asked is None else 1 + (vocab_size if asked == -1 else asked)
        self.has_failed = False
        self.cause: str | None = None
        self.takes_drafts = not entry.runs_on_host  # It would accept none, and so its failure is final.
        self.state_row: tuple[ProcessorState, int] | None = None

    @property
    def number(self) -> int:
        """How many outputs were added before it. That fixes its place in the queue, and any new key."""
        return self.entry.number + self.index

    @property
    def token_ids(self) -> Sequence[int]:
        """The tokens that have been collected."""
        return self.completion.token_ids

    def save_processor_state(self) -> ProcessorState | None:
        """The state after `token_ids`, on the host. The rest of that step's batch is let go."""
        if self.state_row is None:
            return None
        states, row = self.state_row
        saved = jax.tree.map(lambda leaf: leaf[row : row + 1].copy(), jax.device_get(states))
        self.state_row = saved, 0
        return saved

    def cause_of_error(self, status: int) -> str:
        """The metrics' label for its failure at a step. Under `OK`, only its grammar can have failed it."""
        if not status or (self.completion.grammar and self.completion.grammar.error):
            return "grammar"
        return "lost_state" if self.cause else Status(status).name.lower()

    def checkpoint(self) -> Progress:
        """How far it has come. It is never rewound to an earlier checkpoint than its last."""
        for calls in self.host_calls:
            calls.forget_before(len(self.token_ids))
        return self.completion.mark, self.state_row

    def rewind(self, progress: Progress) -> None:
        """Goes back to its last checkpoint, even from its end. `restart` must follow."""
        mark, self.state_row = progress
        rewind(self.stream, self.index, mark)
        self.completion = completion_of(self.stream, self.index)
        self.entry.outputs[self.index] = self

    def restart(self) -> None:
        """Forgets its slot, and all that it had of steps that were not collected."""
        self.slot, self.has_failed = None, False
        self.completion.replay_grammar()
        self.checkpoint()  # A `detach` that failed may have stopped its host calls.
        try:
            self.save_processor_state()
        except RuntimeError:  # The device has lost it. With a blank state, a stateful processor's row fails.
            self.state_row = None
            if has_state(self.request):
                self.cause = "the state of its processors was lost"

    def _stand_in(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.host_calls.append(HostCalls(function))
        return self.host_calls[-1].stand_in()
