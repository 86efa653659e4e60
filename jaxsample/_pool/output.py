"""What the pool knows of each output of a request."""

import dataclasses
from collections.abc import Sequence

import jax

from jaxsample._draw.processor_state import ProcessorState
from jaxsample._params.admission import Request
from jaxsample._params.internal import unchecked_clone
from jaxsample._params.outputs import for_one_output
from jaxsample._params.sampling import SamplingParams
from jaxsample._processors.user_list_feature import USER_PROCESSORS
from jaxsample._text.stream import RequestStream, completion_of, request_of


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


class Entry:
    """An unfinished request.

    Attributes:
        outputs: Its `n` outputs, or none if it has `max_tokens=0`.
        scorer: The index of the output whose prefill is to score the prompt, while that one has a slot.
    """

    def __init__(self, stream: RequestStream, *, copy_processors: bool) -> None:
        so_far, request = stream.result(), request_of(stream)
        self.stream, self.request_id, self.prompt_ids = stream, so_far.request_id, so_far.prompt_token_ids
        self.scorer: int | None = None
        packed = USER_PROCESSORS.pack(request)
        kinds = packed.kinds if packed else ()
        self.runs_on_host = any(kind.runs_on_host for kind in kinds)
        children = [] if stream.params.max_tokens == 0 else stream.params.children()
        if copy_processors and self.runs_on_host and len(children) == 1:  # Several have their own already.
            copies = tuple(map(for_one_output, stream.params.logits_processors))
            children = [unchecked_clone(children[0], logits_processors=copies)]
        self.outputs = [
            Output(self, index, dataclasses.replace(request, params=child))
            for index, child in enumerate(children)
        ]


class Output:
    """One output, which waits for a slot or runs in one.

    Attributes:
        number: How many outputs were added before it. That fixes its key, and its place in the queue.
        num_columns: How many columns of logprobs it asked for, with the chosen token's. 0 for none.
        is_watched: Whether a step needs the result of its last one, for a mask or for a host processor.
        has_failed: Whether an uncollected step is known to have failed.
        takes_drafts: Whether its drafts are passed on to the device.
        state_row: The processors' states of its last collected step, and its row among them.
    """

    def __init__(self, entry: Entry, index: int, request: Request) -> None:
        self.entry, self.index, self.request = entry, index, request
        self.stream, self.completion = entry.stream, completion_of(entry.stream, index)
        self.number = 0
        self.slot: int | None = None
        asked = request.params.num_logprobs
        self.num_columns = 0 if asked is None else 1 + (request.config.vocab_size if asked == -1 else asked)
        self.is_watched = entry.runs_on_host or self.completion.grammar is not None
        self.has_failed = False
        self.takes_drafts = not entry.runs_on_host  # So that its failure is final, and no call is repeated.
        self.state_row: tuple[ProcessorState, int] | None = None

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
