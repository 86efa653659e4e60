"""From a request's tokens to its results."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.tokens import PAD, token_array
from jaxsample._grammar import Grammar
from jaxsample._params.admission import Request, resolve
from jaxsample._params.config import SamplerConfig, check_ids
from jaxsample._params.fields import one_or_many, plain
from jaxsample._params.frozen import FrozenList
from jaxsample._params.sampling import RequestOutputKind, SamplingParams
from jaxsample._sampler.compile import check_pin
from jaxsample._streams.completion import Completion, History, Mark
from jaxsample._streams.logprobs import ScoreLists
from jaxsample._streams.outputs import CompletionOutput, FinishReason, RequestOutput
from jaxsample._streams.prompt_scores import PromptHistory, PromptScores
from jaxsample._streams.scores import ScoresRow, read_scores
from jaxsample._streams.stats import StatsRow, TokenStats, read_stats
from jaxsample._streams.stop_strings import StopIndex
from jaxsample._tokenizer.tokenizer import AnyTokenizer, backend_of
from jaxsample._tokenizer.vocabulary import vocabulary_of


class RequestStream:
    """The host's side of one request: it takes tokens, and gives text, logprobs and the reason to stop.

    Making one runs every admission check and compiles the grammar, so a server makes it before `admit`.

    Args:
        params: The request. With `n > 1`, one stream serves all its outputs, by `index`.
        config: The sampler's config.
        prompt_ids: The prompt's tokens.
        tokenizer: From `load_tokenizer`, or a `tokenizers.Tokenizer`, or a fast one of transformers.
            Not needed with `detokenize=False`, unless there are bad words or a grammar.
        request_id: Copied to every result.
        prompt: The prompt's text, copied to every result.

    Attributes:
        params: The request as admitted, with `max_tokens`, the stop ids and the bad words worked out.
        max_masks_per_step: How many grammar masks its outputs and their drafts can have in one step without
            holding up the batch. A `RequestPool` keeps to it. None without a grammar.

    Examples:
        >>> config = SamplerConfig(vocab_size=10, eos_token_ids=[2])
        >>> stream = RequestStream(SamplingParams(detokenize=False), config, [5, 9])
        >>> output = stream.push([7, 2, 8]).outputs[0]
        >>> output.token_ids, output.finish_reason
        ([7, 2], 'stop')
    """

    def __init__(
        self,
        params: SamplingParams,
        config: SamplerConfig,
        prompt_ids: Sequence[int],
        tokenizer: AnyTokenizer | None = None,
        *,
        request_id: str = "0",
        prompt: str | None = None,
    ) -> None:
        self._prompt_ids = FrozenList(token_array("prompt_ids", prompt_ids).tolist())
        backend = None if tokenizer is None else backend_of(tokenizer)
        request = resolve(params, config, prompt_length=len(self._prompt_ids), tokenizer=backend)
        check_ids("prompt_ids", self._prompt_ids, config.vocab_size)
        check_pin(request)
        if backend is None and params.structured_outputs:
            rule = "needs a tokenizer to compile its grammar. Pass one, from load_tokenizer."
            raise ParameterError("structured_outputs", params.structured_outputs, rule)
        if backend is None and params.detokenize:
            raise ParameterError("detokenize", True, "needs a tokenizer. Pass one, or set detokenize=False.")

        self.params, self._given_params = request.params, params
        self._request, self._config, self._backend = request, config, backend
        self._request_id, self._prompt = request_id, prompt
        self._prompt_scores = PromptScores(request, self._prompt_ids, backend)
        self._sent_any = False
        self._is_delta = params.output_kind is RequestOutputKind.DELTA
        self._is_final_only = params.output_kind is RequestOutputKind.FINAL_ONLY
        stops = grammar = None
        if self.params.stop and backend is not None:
            skipped = vocabulary_of(backend).special.values() if params.skip_special_tokens else ()
            stops = StopIndex(self.params.stop, skipped)
        if params.structured_outputs and backend is not None:
            grammar = Grammar(request, self._prompt_ids, backend)
        self.max_masks_per_step = grammar.masks_in_step if grammar else None
        self._completions = [
            Completion(index, request, self._prompt_ids, backend, grammar, stops) for index in range(params.n)
        ]
        self._running = params.n
        self._end_if_only_scoring()

    @property
    def finished(self) -> bool:
        """Whether all `n` outputs have ended."""
        return self._running == 0

    def is_finished(self, index: int = 0) -> bool:
        """Whether one output has ended, so that its row or slot can be released."""
        return self._completion(index).finish_reason is not None

    def push(
        self,
        token_ids: ArrayLike,
        logprobs: ScoresRow | None = None,
        *,
        index: int = 0,
        stats: StatsRow | None = None,
    ) -> RequestOutput | None:
        """Appends one step's tokens to an output. Those after its end are dropped.

        Args:
            token_ids: One id, or `[T]` ids. Any -1, which `verify` pads with, is dropped.
            logprobs: This row of the sampler's logprobs: `token_ids`, `values` and `ranks`, each
                `[T, 1 + N]`, or `[1 + N]` for one id. Required if the request asked for logprobs.
            index: Which of the `n` outputs.
            stats: This row of the sampler's `stats`, if the config asks for them.

        Returns:
            What `output_kind` and `stream_interval` say to send now, or None. CUMULATIVE and DELTA
            results hold this output alone; the FINAL_ONLY one holds all `n`.
        """
        completion = self._completion(index)
        padded = self._read_tokens(token_ids)
        tokens = [token for token in padded if token != PAD]
        if completion.finish_reason or not tokens:
            return None
        self._prompt_scores.check_complete()
        scores = None
        if (count := self.params.num_logprobs) is not None:
            scores = read_scores("logprobs", logprobs, padded, count, self._config.vocab_size)
        token_stats = None if stats is None else read_stats(stats, padded)
        completion.check_stats(token_stats[0] if token_stats else None)
        return append_tokens(self, index, tokens, scores, token_stats)

    def push_prompt_scores(
        self, logprobs: ScoresRow | None = None, candidates: ArrayLike | None = None
    ) -> RequestOutput | None:
        """Takes the next chunk from `score_prompt`. All chunks come before the first `push`.

        Args:
            logprobs: For `prompt_logprobs`: `token_ids`, `values` and `ranks`, each `[positions, 1 + N]`.
            candidates: For `prompt_logprob_token_ids`: float32 `[positions, width]`.

        Returns:
            None, unless the request has `max_tokens=0` and this is its last chunk. The stream has then
            finished, and this is its final result.
        """
        self._prompt_scores.push(logprobs, candidates)
        return self._end_if_only_scoring()

    def fail(self, reason: str | None = None, *, index: int = 0) -> RequestOutput | None:
        """Ends one output with `finish_reason="error"`, as its row's bad status asks. Returns as `push` does.

        Its `stop_reason` is the grammar's error if there is one, else `reason`.
        """
        completion = self._completion(index)
        return self._end([completion], "error", (completion.grammar and completion.grammar.error) or reason)

    def abort(self, *, index: int | None = None) -> RequestOutput | None:
        """Ends all outputs, or one, with `finish_reason="abort"`. Returns as `push` does."""
        return self._end(self._completions if index is None else [self._completion(index)], "abort", None)

    def result(self) -> RequestOutput:
        """All `n` outputs so far, in full, whatever the `output_kind`. It does not affect `push`."""
        return self._output([completion.so_far() for completion in self._completions])

    def _completion(self, index: int) -> Completion:
        if not isinstance(index, int | np.integer) or not 0 <= index < self.params.n:
            raise ParameterError("index", index, f"must be an integer below n={self.params.n}.")
        return self._completions[index]

    def _read_tokens(self, token_ids: ArrayLike) -> list[int]:
        tokens = [plain(token) for token in one_or_many(token_ids)]
        if token_ids is None or any(type(token) is not int for token in tokens):
            raise ParameterError("token_ids", token_ids, "must be one id, or a flat list of ids: one row's.")
        check_ids("token_ids", tokens, self._config.vocab_size, lowest=PAD)
        return tokens

    def _end_if_only_scoring(self) -> RequestOutput | None:
        if self.params.max_tokens == 0 and self._prompt_scores.is_complete:
            return self._end(self._completions, "length", None)
        return None

    def _end(
        self, completions: list[Completion], reason: FinishReason, cause: str | None
    ) -> RequestOutput | None:
        running = [completion for completion in completions if not completion.finish_reason]
        if not running:
            return None
        for completion in running:
            completion.finish(reason, cause)
        self._running -= len(running)
        if self._is_final_only:
            return self.result() if self.finished else None
        return self._send([output for completion in running if (output := completion.send(self._is_delta))])

    def _send(self, outputs: list[CompletionOutput]) -> RequestOutput:
        if self._is_delta and self._sent_any:  # The prompt's scores have gone out.
            return RequestOutput(
                self._request_id, self._prompt, self._prompt_ids, None, outputs, not self._running
            )
        self._sent_any = True
        return self._output(outputs)

    def _output(self, outputs: list[CompletionOutput]) -> RequestOutput:
        return RequestOutput(
            request_id=self._request_id,
            prompt=self._prompt,
            prompt_token_ids=self._prompt_ids,
            prompt_logprobs=self._prompt_scores.logprobs,
            outputs=outputs,
            finished=self.finished,
            prompt_token_id_logprobs=self._prompt_scores.candidates,
        )


def append_tokens(
    stream: RequestStream,
    index: int,
    tokens: list[int],
    scores: Sequence[ScoreLists] | None = None,
    stats: Sequence[TokenStats] | None = None,
) -> RequestOutput | None:
    """`push` without its checks, for a caller whose tokens come straight from the sampler.

    Args:
        stream: A stream that has all its prompt scores.
        index: An output that has not finished.
        tokens: At least one id, and no -1.
        scores: One entry for each token if the request asked for logprobs, and otherwise None.
        stats: One entry for each token, or None.
    """
    completion = stream._completions[index]
    for position, token in enumerate(tokens):
        completion.push(token, scores[position] if scores else None, stats[position] if stats else None)
        if completion.finish_reason:
            stream._running -= 1
            break
    if stream._is_final_only:
        return None if stream._running else stream.result()
    output = completion.send(stream._is_delta)
    return None if output is None else stream._send([output])


def grammar_of(stream: RequestStream, index: int) -> Grammar | None:
    """The grammar that an output follows. None if it has none, or has finished."""
    completion = stream._completion(index)
    return None if completion.finish_reason else completion.grammar


def completion_of(stream: RequestStream, index: int) -> Completion:
    """One output's state. Its tokens must still go through `append_tokens`."""
    return stream._completion(index)


def request_of(stream: RequestStream) -> Request:
    """A stream's request, as it was admitted."""
    return stream._request


def fail_all(stream: RequestStream, reason: str) -> RequestOutput | None:
    """`fail`, for all the outputs that are running."""
    return stream._end(stream._completions, "error", reason)


def rewind(stream: RequestStream, index: int, mark: Mark) -> None:
    """Takes one output back to a mark, as if the results since then had never been made."""
    stream._completions[index] = stream._completions[index].rewound(mark)
    _recount(stream)


class StreamHistory(TypedDict):
    """All that a stream has taken, in Python's and NumPy's own types."""

    prompt: str | None
    prompt_ids: list[int]
    prompt_scores: PromptHistory
    outputs: list[History]


def history_of(stream: RequestStream) -> tuple[SamplingParams, StreamHistory]:
    """The request as it was given, and what takes a new stream of it to where this one is."""
    return stream._given_params, StreamHistory(
        prompt=stream._prompt,
        prompt_ids=list(stream._prompt_ids),
        prompt_scores=stream._prompt_scores.history(),
        outputs=[completion.history() for completion in stream._completions],
    )


def replay(stream: RequestStream, history: StreamHistory) -> None:
    """Takes a new stream through a history. What the earlier stream has sent counts as sent."""
    stream._prompt_scores.replay(history["prompt_scores"])
    for completion, own in zip(stream._completions, history["outputs"], strict=True):
        completion.replay(own)
        if completion.finish_reason and not own["ending"]:
            rule = f"cannot follow the tokens that it had before: {completion.so_far().stop_reason}."
            raise ParameterError("structured_outputs", ..., rule)
    _recount(stream)


def _recount(stream: RequestStream) -> None:
    stream._running = sum(not completion.finish_reason for completion in stream._completions)
    stream._sent_any = any(completion.has_sent for completion in stream._completions)


def forget_prompt_scores(stream: RequestStream) -> None:
    """Takes a stream that has no tokens back to its start."""
    stream._prompt_scores = PromptScores(stream._request, stream._prompt_ids, stream._backend)
    if stream.params.max_tokens == 0:
        stream._completions = [completion.rewound((0, 0)) for completion in stream._completions]
        stream._running, stream._sent_any = stream.params.n, False
        stream._end_if_only_scoring()


def first_unscored(stream: RequestStream) -> int:
    """The position in the prompt whose logits give the next score that `push_prompt_scores` expects."""
    return stream._prompt_scores.next_position - 1


def lacks_prompt_scores(stream: RequestStream) -> bool:
    """Whether a stream still waits for `push_prompt_scores`, and so can take no token yet."""
    return not stream._prompt_scores.is_complete
